"""Turns changes into commits in git's object store alone, so that a failure or a kill touches no work tree."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import GitFailure, Repo
from llama_suffix.core.project import Project
from llama_suffix.series.carried import Item
from llama_suffix.series.change import GENERATED_TRAILER, Change
from llama_suffix.series.mail import parse_patches
from llama_suffix.series.patch_folder import read_groups, retired_template
from llama_suffix.series.render import Templates
from llama_suffix.series.stored import read_stack

_AFTER_A_BAD_PATCH = (
    "Correct the patch, or its place in patches/series and groups.toml. "
    f"If a `git pull` changed what your carried items apply to, run `{PROGRAM} carry --refit`."
)
_AFTER_A_BAD_FIXUP = (
    "Make it a fixup of the patch that last changed those lines, with `git rebase -i base`. "
    "Generated lines are changed in templates/."
)


class DoesNotApply(Failure):
    """A patch does not fit those before it."""


@dataclass(frozen=True)
class Series:
    changes: Sequence[Change]  # those of carried items come first
    templates: Templates


def load_templates(patches: Path, templates: Path) -> Templates:
    return Templates(templates, [group.name for group in read_groups(patches)])


def patch_name(project: Project, path: Path) -> str:
    return path.name if path.parent == project.resource("patches") else path.relative_to(project.root).as_posix()


def load_series(project: Project, repo: Repo) -> Series:
    patches = project.resource("patches")
    changes = [
        replace(change, item=None if path.parent == patches else Item(path.parent).name)
        for path, content in read_stack(project).items()
        for change in changes_in(repo, patch_name(project, path), content)
    ]
    return Series(changes, load_templates(patches, project.resource("templates")))


def changes_in(repo: Repo, name: str, content: bytes) -> list[Change]:
    if template := retired_template(content):
        return [replace(generated_change(template), name=f"The retired patch {name} in patches/series")]
    return parse_patches(repo, name, content)


def generated_change(name: str) -> Change:
    return Change(f"templates/{name}", name, GENERATED_TRAILER + name)


def compose(repo: Repo, base: str, series: Series) -> str:
    """Commit the series on `base`, rendering its generated patches afresh. Returns the last commit."""
    own = [change for change in series.changes if not change.item]
    carried = {file for change in series.changes if change.item for file in change.files}
    if any(change.files & carried for change in own):
        with suppress(Failure):  # on the bare base, the series makes the files that a release's patches were made from
            compose(repo, base, replace(series, changes=own))
    tip = below_series = base
    with repo.scratch_index(base) as index:
        for change in series.changes:
            if change.template:
                tip = commit_generated(index, below_series, tip, change, series.templates)
            else:
                tip = commit_plain(index, tip, change)
            below_series = tip if change.item else below_series
    return tip


def commit_each(repo: Repo, base: str, changes: Sequence[Change]) -> dict[Change, str]:
    """The patches as they are stored, generated ones too. A plain one that changes nothing is left out."""
    commits, tip = {}, base
    with repo.scratch_index(base) as index:
        for change in changes:
            parent, tip = tip, commit_plain(index, tip, change)
            if tip != parent:
                commits[change] = tip
    return commits


def commit_plain(index: Repo, parent: str, change: Change) -> str:
    """`index` has a scratch index that holds `parent`, and afterwards the new commit."""
    for number, diff in enumerate(change.diffs):
        _apply(index, change, diff, None if number else parent)
    tree = index.text("write-tree")
    return parent if tree == index.tree_of(parent) and not change.template else change.commit(index, tree, parent)


def commit_generated(index: Repo, upstream: str, parent: str, change: Change, templates: Templates) -> str:
    """Like `commit_plain`. The template's facts are read from `upstream`, which includes what is carried.

    A patch that renders to nothing is retired. It is an empty commit, which keeps its place until it is needed again.
    """
    name = change.template
    assert name
    if name not in templates.names():
        raise Failure(
            f"{change.name} says that it is generated, but there is no {templates.spec_path(name)}.",
            f"Restore the template, or remove the line that names templates/{name}.",
        )
    files = templates.render(name, cache(partial(index.file_at, upstream)), partial(index.file_at, parent))
    spec = templates.spec(name)
    body = f"{spec.reason.strip()}\n\n{GENERATED_TRAILER}{name}"
    for path, content in files.items():
        mode = index.text("ls-files", "--stage", "--", path)[:6] or "100644"
        index.run("update-index", "--add", "--cacheinfo", mode, index.store(content), path)
    return replace(change, subject=spec.subject, body=body).commit(index, index.text("write-tree"), parent)


def _apply(index: Repo, change: Change, diff: bytes, parent: str | None) -> None:
    """By a merge wherever git has the files that the diff was made from, since a hunk can also fit the wrong lines.

    After a conflict, a whole patch on `parent` may still apply as `git am` applies it. A fixup has no such second try.
    """
    apply = ("apply", "--cached", "--whitespace=nowarn")
    try:
        if parent is None:
            index.run(*apply, "--3way", stdin=diff)
        elif index.attempt(*apply, "--3way", stdin=diff) is None:
            index.run("read-tree", "--reset", parent)
            index.run(*apply, stdin=diff)
    except GitFailure as error:
        next_step = _AFTER_A_BAD_PATCH if parent else _AFTER_A_BAD_FIXUP
        raise DoesNotApply(
            f"{change.name} does not apply: {_describe_rejection(diff, error.output)}.", next_step
        ) from None


def _describe_rejection(diff: bytes, complaint: str) -> str:
    rejected = re.search(r"patch failed: (.+):(\d+)$", complaint, re.M)
    if not rejected:
        conflicts = ", ".join(re.findall(r"^U (.+)", complaint, re.M))
        return (
            f"it conflicts in {conflicts}" if conflicts else complaint.strip().split("\n")[-1].removeprefix("error: ")
        )
    file, line = rejected.groups()
    sections = re.split(r"^diff --git ", diff.decode(errors="replace"), flags=re.M)
    section = next((each for each in sections if each.startswith(f"a/{file} ")), "")
    for number, (header, start) in enumerate(re.findall(r"^(@@ -(\d+)[^@]*@@)", section, re.M), 1):
        if start == line:
            return f"{file}, hunk #{number} ({header})"
    return f"{file}, hunk at line {line}"
