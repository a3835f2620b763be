"""Whose lines are at fault after a compile error, and taking the user's corrections back into those patches."""

import re
from collections.abc import Iterable

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.series.branch import read_branch, read_commits, refuse_edits_to_generated, sorted_into_items
from llama_suffix.series.change import Change, describe
from llama_suffix.series.compose import Series, compose
from llama_suffix.series.render import AnchorFailure, Templates
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.steps import Progress


def writers_of(repo: Repo, base: str, tip: str, file: str, lines: Iterable[int]) -> list[Change]:
    """The patches that wrote these lines of the file. Upstream's lines have none."""
    blamed = (repo.attempt("blame", "-l", "-s", f"{base}..{tip}", "--", file) or "").split("\n")
    commits = {blamed[line - 1][:40] for line in lines if 0 < line <= len(blamed)}
    return [change for commit, change in describe(repo, f"{base}..{tip}").items() if commit in commits]


def corrected_tip(repo: Repo, progress: Progress, templates: Templates) -> str:
    """Fold the edits and fixups in the work tree into the patches, and render the generated ones again."""
    base = progress.base
    repo.run("add", "--all")
    for name in repo.text("diff", "-z", "--cached", "--name-only", "--no-renames").split("\0")[:-1]:
        repo.run("commit", "--quiet", "--no-verify", "-m", f"fixup! {_patch_for_edit(repo, base, name)}", "--", name)
    before = read_commits(repo, base, progress.tip).values()
    changes = sorted_into_items(read_branch(repo, base, "HEAD", before), before, ())
    try:
        tip = compose(repo, base, Series(changes, templates))
    except AnchorFailure as error:
        patch = next(each for each in changes if each.template == error.template)
        raise SeriesDoesNotFit("missing anchor", patch, [error.file], f"  {error.cause}") from None
    refuse_edits_to_generated(repo, changes, before, f"{base}..{tip}")
    return tip


def _patch_for_edit(repo: Repo, base: str, name: str) -> str:
    """The last plain patch that touches the file, in the item or the series that wrote the edited lines."""
    hunks = re.findall(r"^@@ -(\d+)(?:,(\d+))?", repo.text("diff", "--cached", "--unified=0", "--", name), re.M)
    lines = [int(start) + offset for start, length in hunks for offset in range(int(length or 1) or 1)]
    owners = {each.item for each in writers_of(repo, base, "HEAD", name, lines) if _is_plain(each)}
    if len(owners) > 1:
        raise Failure(
            f"The edits to {name} belong to several of the carried items and the series.",
            f"Commit each part with `git commit --fixup COMMIT` in {repo.path}, and continue.",
        )
    changes = describe(repo, f"{base}..HEAD")
    for commit in repo.lines("rev-list", f"{base}..HEAD", "--", name):
        if _is_plain(changes[commit]) and owners <= {changes[commit].item}:
            return commit
    raise Failure(
        f"{name} is edited, but no hand-written patch touches it.",
        f"If it holds generated code, edit templates/ and undo this edit; else commit it in {repo.path}.",
    )


def _is_plain(change: Change) -> bool:
    return bool(change.item) or not (change.template or change.subject.startswith(("fixup! ", "squash! ", "amend! ")))
