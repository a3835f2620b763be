"""`invoke pr`: every branch is built and checked in a temporary workspace before the clone is touched."""

from collections.abc import Sequence
from dataclasses import replace

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import AUTHOR_EMAIL
from llama_suffix.core.project import Project
from llama_suffix.measure.runs import latest_markdown
from llama_suffix.pr.checks import Passed, message_problems
from llama_suffix.pr.clone import Update
from llama_suffix.pr.offer import CARRIED_PREFIX, UNWRITTEN, BranchTexts, Offer, Outcome, PrRequest, offering
from llama_suffix.pr.stack import (
    SQUASHED,
    StackedBranch,
    group_of,
    groups_for,
    merged,
    require_flags,
    require_whole_patches,
    stacked_branches,
)
from llama_suffix.series.carried import find_item
from llama_suffix.series.change import describe
from llama_suffix.series.patch_folder import Group, read_groups, read_series, series_hash
from llama_suffix.stack.rebase import overlaps


def make_branches(project: Project, request: PrRequest) -> Outcome:
    with offering(project, request) as offer:
        project, repo, base, clone = offer.project, offer.repo, offer.base, offer.clone
        groups = read_groups(project.resource("patches"))
        chosen = None if request.branch is None else groups_for(request.branch, groups)[-1]
        stack = [replace(each, branch=clone.name_in_use(each.branch)) for each in _stack(offer, groups, request)]
        if not (offered := [each for each in stack if chosen in (None, each.group)]):
            raise Failure(
                f"Upstream has all of {request.branch or 'the series'} already.", "There is nothing to offer."
            )
        messages = {each.branch: BranchTexts(offer.texts / each.group.name).message() for each in stack}
        for each in stack:  # the commits below a chosen branch are published with it
            offer.checks.rules(each.branch, each.tip)
            require_flags(repo, each)
        passed = {each.branch: offer.checks.tests(each) for each in offered}

        branches, commits = [], {base: base}
        for each in stack:
            texts = BranchTexts(offer.texts / each.group.name)
            repo.copy_commit_to(clone.repo, each.tip, base)
            message = messages[each.branch] or f"{UNWRITTEN} ({each.group.name})"
            commit = clone.commit(each.branch, repo.tree_of(each.tip), commits[each.parent], message, offer.user)
            commits[each.tip] = commit
            if each in offered:
                update = clone.update(each.branch, commit)
                below = next((other.group.name for other in stack if other.tip == each.parent), None)
                facts = _facts(offer, each, passed[each.branch], update) | _measurements(project, each.group, groups)
                texts.write_facts(project.resource("templates"), facts | {"below": below})
                branches.append(offer.branch(update, texts, clone.message_of(commit)))
            elif clone.message_of(commit).startswith(UNWRITTEN):
                console.warn(f"The commit of {each.group.name} below it has no message. Write {texts.message_file}.")
        _mention_texts_of_former_groups(offer, groups)
        return offer.outcome(branches)


def _stack(offer: Offer, groups: Sequence[Group], request: PrRequest) -> list[StackedBranch]:
    repo, base, templates = offer.repo, offer.base, offer.templates
    require_whole_patches(templates)
    if not (public := offer.select(lambda change: group_of(change, groups, templates))):
        raise Failure("patches/groups.toml names none of the patches.", "List the subjects of those to publish there.")
    for overlap in overlaps(repo, base, templates.options()):
        console.warn(overlap)
    if not request.squash:
        return stacked_branches(repo, base, public, templates, groups, request.branch)
    whole, tip = Group(name=SQUASHED, flags=groups[-1].flags), merged(repo, base, list(public), templates)
    return [StackedBranch(whole, f"suffix-{SQUASHED}", base, tip)] if repo.tree_of(tip) != repo.tree_of(base) else []


def _facts(offer: Offer, stacked: StackedBranch, passed: Passed, update: Update) -> dict[str, object]:
    repo, ends = offer.repo, (stacked.parent, stacked.tip)
    rows = (row.split("\t", 2) for row in repo.text("diff-tree", "-r", "-z", "--numstat", *ends).split("\0")[:-1])
    lines = {name: int(added) + int(removed) for added, removed, name in rows if added != "-"}
    ours = repo.changed_files(offer.base, stacked.tip, "--diff-filter=A")
    return passed.model_dump() | {
        "branch": update.branch,
        "group": stacked.group,
        "base": offer.base,
        "parent": offer.clone.repo.resolve(f"{update.commit}^"),
        "diffstat": repo.text("diff", "--stat=100", *ends),
        "lines": sum(lines.values()),
        "lines_beside_tests": sum(count for name, count in lines.items() if "tests" not in name.split("/")),
        "upstream_files": {name: count for name, count in lines.items() if name not in ours},
        "format_checked": offer.checks.clang_format is not None,
    }


def _measurements(project: Project, group: Group, groups: Sequence[Group]) -> dict[str, object]:
    """Runs measure the whole series, so only the branch that comes nearest to it quotes them."""
    is_whole = group.name == SQUASHED or [group] == [each for each in groups if not each.alone][-1:]
    # A build with carried items has another hash, so what was measured on it is never quoted.
    measured = series_hash(read_series(project.resource("patches")))
    return {
        "tag": project.pin.name,
        "gate": latest_markdown(project, "gate", measured) if is_whole else None,
        "bench": latest_markdown(project, "bench", measured) if is_whole else None,
    }


def _mention_texts_of_former_groups(offer: Offer, groups: Sequence[Group]) -> None:
    names = {SQUASHED, *(group.name for group in groups)}
    for folder in sorted(path.parent for path in offer.texts.glob("*/message.txt")):
        if folder.name not in names and BranchTexts(folder).has_users_words(offer.description_template):
            console.warn(
                f"{folder} holds words of yours, but patches/groups.toml has no such group any more. "
                "Copy what you still need to the folder of another branch, and delete it."
            )


def make_carried_branch(project: Project, request: PrRequest, wanted: str) -> Outcome:
    """One carried item as a branch of its own, with each commit's author and message."""
    with offering(project, request) as offer:
        item = find_item(offer.project, wanted).name
        repo, base, clone, name = offer.repo, offer.base, offer.clone, CARRIED_PREFIX + item
        last = merged(repo, base, list(offer.select(lambda change: change.item == item)), offer.templates)
        if last == base:
            raise Failure(f"Upstream has all of {item} already.", "There is nothing to offer.")
        offer.checks.rules(name, last)
        offer.checks.compiles(name, last)
        tip, changes = base, describe(repo, f"{base}..{last}")
        for commit, change in changes.items():
            for problem in message_problems(f"{change.subject}\n\n{change.body}"):
                console.warn(f"Reword {change.subject!r} before you submit it: {problem}.")
            # A plain diff that was carried with no git identity has no author yet.
            author, email = offer.user if change.email == AUTHOR_EMAIL else change.person
            public = replace(change, item=None, author=author, email=email)
            tip = public.commit(repo, repo.tree_of(commit), tip, committer=offer.user)
        repo.copy_commit_to(clone.repo, tip, base)
        texts, bodies = BranchTexts(offer.texts / name), "\n".join(change.body for change in changes.values())
        return offer.outcome([offer.branch(clone.update(name, tip), texts, bodies, is_carried=True)])
