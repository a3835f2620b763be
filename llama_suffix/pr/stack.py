"""Which patches each branch holds: those of its group, whole, on top of the groups before it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.reading import read_text
from llama_suffix.series.change import Change
from llama_suffix.series.patch_folder import Group
from llama_suffix.series.render import Templates
from llama_suffix.stack.merge import Merger
from llama_suffix.stack.merge_tree import MergeTree
from llama_suffix.stack.steps import Pick, Progress

_ASKS_FOR_A_GROUP = re.compile(r"""["']\s+(not\s+)?in\s+groups\b""")


@dataclass(frozen=True)
class StackedBranch:
    group: Group
    branch: str
    parent: str  # the tip of the branch below, or upstream's commit
    tip: str  # the series' own commits, of which the branch takes only the tree


def group_of(change: Change, groups: Sequence[Group], templates: Templates) -> str | None:
    """None for a patch that nobody has named for publishing, and that is therefore private."""
    if change.item:
        return None
    listed = next((group.name for group in groups if change.subject in group.patches), None)
    return (change.template and templates.spec(change.template).group) or listed


def require_whole_patches(templates: Templates) -> None:
    """Such a template would put the code of every group into the first branch."""
    for name in templates.names():
        spec = templates.spec_path(name)
        for path in (spec, *sorted(spec.parent.glob("*.j2"))):
            if _ASKS_FOR_A_GROUP.search(read_text(path)):
                raise Failure(
                    f"{path} is cut up by `groups`, as in earlier releases. A branch is now made of whole patches.",
                    f"Run `{PROGRAM} upgrade` first. If the template is your own, split it into one for each group.",
                )


def groups_for(wanted: str, groups: Sequence[Group]) -> list[Group]:
    """The group with that name or branch, after those that it stands on."""
    for number, group in enumerate(groups):
        if re.fullmatch(rf"(suffix-\d+-)?{group.name}", wanted):
            return [each for each in groups[:number] if not (each.alone or group.alone)] + [group]
    raise Failure(
        f"patches/groups.toml has no group {wanted!r}.",
        f"Use --branch with one of: {', '.join(group.name for group in groups)}.",
    )


def merged(repo: Repo, base: str, commits: list[str], templates: Templates) -> str:
    """Merge only those commits onto the base. Returns the last."""
    progress = Progress(base=base, tip=base, steps=[Pick(commit=commit) for commit in commits])
    return Merger(MergeTree(repo.path), templates, progress).run()


def stacked_branches(
    repo: Repo,
    base: str,
    patches: Mapping[str, Change],
    templates: Templates,
    groups: Sequence[Group],
    wanted: str | None = None,
) -> list[StackedBranch]:
    """One for each group that upstream lacks; or for the `wanted` one and those below it."""
    membership = {commit: group_of(change, groups, templates) for commit, change in patches.items()}
    stack, below = [], base
    for group in groups if wanted is None else groups_for(wanted, groups):
        included = [each.name for each in groups_for(group.name, groups)]
        tip = merged(repo, base, [commit for commit, name in membership.items() if name in included], templates)
        parent = base if group.alone else below
        if repo.tree_of(tip) != repo.tree_of(parent):
            stack.append(StackedBranch(group, f"suffix-{groups.index(group) + 1}-{group.name}", parent, tip))
            below = below if group.alone else tip
    return stack


def require_flags(repo: Repo, stacked: StackedBranch) -> None:
    """The fact sheet's command must not use what only a later branch has."""
    flags = stacked.group.flags or ""
    types = [name for names in re.findall(r"--spec-type\s+(\S+)", flags) for name in names.split(",")]
    for word in re.findall(r"(?<!\S)--?[a-z][\w-]*", flags) + types:
        if repo.attempt("grep", "--quiet", "--fixed-strings", "-e", f'"{word}"', stacked.tip, "--", "common") is None:
            raise Failure(
                f"The flags of the group {stacked.group.name} name {word}, which {stacked.branch} does not have.",
                "No branch was changed. Correct `flags` in patches/groups.toml.",
            )
