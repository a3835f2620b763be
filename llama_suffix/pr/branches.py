"""`invoke pr`: every branch is built and checked in a temporary workspace before the clone is touched."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import AUTHOR_EMAIL
from llama_suffix.core.reading import read_text
from llama_suffix.core.templates import render
from llama_suffix.measure.runs import latest_markdown
from llama_suffix.pr.checks import StackedBranch, message_problems, require_flags
from llama_suffix.pr.offer import CARRIED_PREFIX, UNWRITTEN, BranchTexts, Offer
from llama_suffix.series.carried import find_item
from llama_suffix.series.change import Change, describe
from llama_suffix.series.patch_folder import Group, read_groups, read_series, series_hash
from llama_suffix.series.render import Templates
from llama_suffix.stack.rebase import overlaps

_SQUASHED = "squashed"
_ASKS_FOR_A_GROUP = re.compile(r"""["']\s+(not\s+)?in\s+groups\b""")


def make_branches(offer: Offer, wanted: str | None = None, *, squash: bool = False) -> list[dict[str, Any]]:
    """A branch for each group or for the `wanted` one, or one for the whole series."""
    repo, clone, groups = offer.repo, offer.clone, read_groups(offer.project.resource("patches"))
    chosen = None if wanted is None else _groups_for(wanted, groups)[-1]
    stacked = stacked_branches(offer, groups, wanted, squash)
    if not (offered := [each for each in stacked if chosen in (None, each.group)]):
        raise Failure(f"Upstream has all of {wanted or 'the series'} already.", "There is nothing to offer.")
    messages = {each.branch: BranchTexts(offer.texts / each.group.name).message() for each in stacked}
    for each in stacked:  # the commits below a chosen branch are published with it
        offer.checks.rules(each.branch, each.tip)
        require_flags(repo, each)
    passed = {each.branch: offer.checks.tests(each) for each in offered}

    branches, commits = [], {offer.base: offer.base}
    for each in stacked:
        texts, parent = BranchTexts(offer.texts / each.group.name), commits[each.parent]
        repo.copy_commit_to(clone.repo, each.tip, offer.base)
        message = messages[each.branch] or f"{UNWRITTEN} ({each.group.name})"
        commit = commits[each.tip] = clone.commit(each.branch, repo.tree_of(each.tip), parent, message, offer.user)
        if each in offered:
            branches.append(offer.publish(each.branch, commit, texts))
            below = next((other.group.name for other in stacked if other.tip == each.parent), None)
            facts = {"branch": branches[-1]["name"], "parent": parent, "below": below} | _facts(offer, each, groups)
            template = offer.project.resource("templates") / "pr-facts.md.j2"
            texts.write_facts(render(template, facts | passed[each.branch].model_dump()))
        elif clone.log("-1", "--format=%s", commit).startswith(UNWRITTEN):
            console.warn(f"The commit of {each.group.name} below it has no message. Write {texts.message_file}.")
    _mention_texts_of_former_groups(offer, groups)
    if offer.left_out:
        console.warn("\n  ".join(["Left out, since patches/groups.toml does not name them:", *offer.left_out]))
    return branches


def stacked_branches(offer: Offer, groups: Sequence[Group], wanted: str | None, squash: bool) -> list[StackedBranch]:
    """One for each group that upstream lacks; or for the `wanted` one and those below it."""
    repo, base, templates = offer.repo, offer.base, offer.series.templates
    _require_whole_patches(templates)
    if not (public := offer.select(lambda change: _group_of(change, groups, templates))):
        raise Failure("patches/groups.toml names none of the patches.", "List the subjects of those to publish there.")
    for overlap in overlaps(repo, base, templates.options()):
        console.warn(overlap)
    if squash:
        whole, tip = Group(name=_SQUASHED, flags=_top_of_stack(groups).flags), offer.merged(public)
        return [StackedBranch(whole, "suffix-squashed", base, tip)] if repo.changed_files(base, tip) else []
    stack: list[StackedBranch] = []
    for group in groups if wanted is None else _groups_for(wanted, groups):
        included = [each.name for each in _groups_for(group.name, groups)]
        tip = offer.merged(each for each in public if _group_of(public[each], groups, templates) in included)
        parent = next((each.tip for each in reversed(stack) if each.group.name in included), base)
        if repo.changed_files(parent, tip):
            name = offer.clone.name_in_use(f"suffix-{groups.index(group) + 1}-{group.name}")
            stack.append(StackedBranch(group, name, parent, tip))
    return stack


def _top_of_stack(groups: Sequence[Group]) -> Group:
    return next((each for each in reversed(groups) if not each.alone), groups[-1])


def _group_of(change: Change, groups: Sequence[Group], templates: Templates) -> str | None:
    """None for a patch that nobody has named for publishing, and that is therefore private."""
    if change.item:
        return None
    listed = next((group.name for group in groups if change.subject in group.patches), None)
    return (change.template and templates.spec(change.template).group) or listed


def _require_whole_patches(templates: Templates) -> None:
    """Such a template would put the code of every group into the first branch."""
    for name in templates.names():
        spec = templates.spec_path(name)
        for path in (spec, *sorted(spec.parent.glob("*.j2"))):
            if _ASKS_FOR_A_GROUP.search(read_text(path)):
                raise Failure(
                    f"{path} is cut up by `groups`, as in earlier releases. A branch is now made of whole patches.",
                    f"If `init` wrote it, run `{PROGRAM} upgrade` first. If it is your own, make one for each group.",
                )


def _groups_for(wanted: str, groups: Sequence[Group]) -> list[Group]:
    """The group with that name or branch, after those that it stands on."""
    for number, group in enumerate(groups):
        if re.fullmatch(rf"(suffix-\d+-)?{group.name}", wanted):
            stacked = [each for each in groups[:number] if not (each.alone or group.alone)]
            return [*(_groups_for(group.after, groups) if group.after else stacked), group]
    raise Failure(
        f"patches/groups.toml has no group {wanted!r}.",
        f"Use --branch with one of: {', '.join(group.name for group in groups)}.",
    )


def _facts(offer: Offer, stacked: StackedBranch, groups: Sequence[Group]) -> dict[str, object]:
    project, repo, ends = offer.project, offer.repo, (stacked.parent, stacked.tip)
    rows = (row.split("\t", 2) for row in repo.text("diff-tree", "-r", "-z", "--numstat", *ends).split("\0")[:-1])
    lines = {name: int(added) + int(removed) for added, removed, name in rows if added != "-"}
    ours = repo.changed_files(offer.base, stacked.tip, "--diff-filter=A")
    # Runs measure the whole series, so only the branch that comes nearest to it quotes them.
    is_whole = stacked.group.name == _SQUASHED or (stacked.group == _top_of_stack(groups) and not stacked.group.alone)
    # A build with carried items has another hash, so what was measured on it is never quoted.
    measured = series_hash(read_series(project.resource("patches")))
    return {
        "group": stacked.group,
        "base": offer.base,
        "tag": project.pin.name,
        "diffstat": repo.text("diff", "--stat=100", *ends),
        "lines": sum(lines.values()),
        "lines_beside_tests": sum(count for name, count in lines.items() if "tests" not in name.split("/")),
        "upstream_files": {name: count for name, count in lines.items() if name not in ours},
        "format_checked": offer.checks.clang_format is not None,
        "gate": latest_markdown(project, "gate", measured) if is_whole else None,
        "bench": latest_markdown(project, "bench", measured) if is_whole else None,
    }


def _mention_texts_of_former_groups(offer: Offer, groups: Sequence[Group]) -> None:
    names = {_SQUASHED, *(group.name for group in groups)}
    for folder in sorted(path.parent for path in offer.texts.glob("*/message.txt")):
        if folder.name not in names and BranchTexts(folder).has_users_words(offer.description_template):
            console.warn(
                f"{folder} holds words of yours, but patches/groups.toml has no such group any more. "
                "Copy what you still need to the folder of another branch, and delete it."
            )


def make_carried_branch(offer: Offer, wanted: str) -> dict[str, Any]:
    """One carried item as a branch of its own, with each commit's author and message."""
    item = find_item(offer.project, wanted).name
    repo, base, name = offer.repo, offer.base, CARRIED_PREFIX + item
    if (last := offer.merged(offer.select(lambda change: change.item == item))) == base:
        raise Failure(f"Upstream has all of {item} already.", "There is nothing to offer.")
    offer.checks.rules(name, last)
    offer.checks.compiles(name, last)
    tip = base
    for commit, change in describe(repo, f"{base}..{last}").items():
        for problem in message_problems(f"{change.subject}\n\n{change.body}"):
            console.warn(f"Reword {change.subject!r} before you submit it: {problem}.")
        # A plain diff that was carried with no git identity has no author yet.
        author, email = offer.user if change.email == AUTHOR_EMAIL else change.person
        public = replace(change, item=None, author=author, email=email)
        tip = public.commit(repo, repo.tree_of(commit), tip, committer=offer.user)
    repo.copy_commit_to(offer.clone.repo, tip, base)
    console.warn("The series and all other carried items are left out.")
    return offer.publish(name, tip, BranchTexts(offer.texts / name))
