"""Replays the series' commits on another base: plain ones by three-way merge, generated ones by rendering."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import GitFailure, Repo
from llama_suffix.core.reading import Strict
from llama_suffix.series.change import Change, read_commit
from llama_suffix.series.compose import commit_generated
from llama_suffix.series.render import AnchorFailure, Templates
from llama_suffix.series.worktree import remove_stale_locks

_CONFLICT = re.compile(rb"^<{7} .*?^>{7} [^\n]*", re.M | re.S)
_MARKER = re.compile(rb"^(<{7}|>{7}) [^\n]*", re.M)
_HUNK_LINES_SHOWN = 24


class SeriesDoesNotFit(Failure):
    """The series does not fit the new base as it is."""

    def __init__(self, kind: str, patch: str, files: list[str], detail: str) -> None:
        super().__init__(f"{kind.capitalize()} in the patch {patch!r}:\n{detail}")
        self.kind = kind
        self.patch = patch
        self.files = files


class Progress(Strict):
    """How far a replay has come: enough to take it up again after a kill."""

    base: str
    tip: str
    pending: list[str]
    conflicted: list[str] = Field(default_factory=list)  # the files in which pending[0] waits for the user
    dropped: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Merger:
    repo: Repo
    templates: Templates

    @staticmethod
    def open(tree: Path) -> Repo:
        remove_stale_locks(tree)
        repo = Repo.create(tree)
        for name in ("rerere.enabled", "rerere.autoUpdate"):
            repo.run("config", name, "true")
        return repo

    def steps(self, progress: Progress) -> Iterator[Progress]:
        """Yields after each patch, and once more before it raises `Stopped` for a conflict."""
        if progress.conflicted:
            yield (progress := self._take_resolution(progress))
        while progress.pending:
            self.check_out(progress.tip)
            change = self._change(progress.pending[0])
            try:
                progress = self._render(progress, change) if change.template else self._pick(progress, change)
            except SeriesDoesNotFit as stop:
                if not (taken := self._count_taken_upstream(progress)):
                    if not change.template:
                        yield progress.model_copy(update={"conflicted": stop.files})
                    raise
                progress = self._advance(progress, progress.tip, taken)
            yield progress
        self.check_out(progress.tip)

    def check_out(self, commit: str) -> None:
        self.repo.run("checkout", "--quiet", "--force", "--detach", commit)
        self.repo.run("clean", "--quiet", "--force", "-d")
        self.repo.run("rerere", "clear")

    def _change(self, commit: str) -> Change:
        change = read_commit(self.repo, commit)
        assert change
        return change

    def _render(self, progress: Progress, change: Change) -> Progress:
        try:
            tip = commit_generated(self.repo, progress.base, progress.tip, change, self.templates)
        except AnchorFailure as error:
            raise SeriesDoesNotFit("missing anchor", change.subject, [error.file], f"  {error.cause}") from None
        return self._advance(progress, tip)

    def _pick(self, progress: Progress, change: Change) -> Progress:
        try:
            self.repo.run("cherry-pick", "--no-commit", progress.pending[0])
        except GitFailure as error:
            if files := self.repo.lines("diff", "--name-only", "--diff-filter=U"):
                raise SeriesDoesNotFit("conflict", change.subject, files, self._hunks(files)) from None
            if "using previous resolution" not in error.output:
                raise
            console.warn(
                f"A remembered resolution was used for {change.subject!r}. "
                "To forget them all, delete rebase/tree/.git/rr-cache in the work folder."
            )
        return self._commit_index(progress, change)

    def _take_resolution(self, progress: Progress) -> Progress:
        change = self._change(progress.pending[0])
        marked = [name for name in progress.conflicted if _MARKER.search(self._content(name))]
        if marked:
            raise SeriesDoesNotFit("conflict", change.subject, marked, self._hunks(marked))
        # `git mergetool` leaves .orig files behind.
        if strays := self.repo.lines("ls-files", "--others", "--exclude-standard", "--exclude=*.orig"):
            raise Failure(
                f"{self.repo.path} has files that git does not track: {', '.join(strays)}.",
                "`git add` those that belong to the patch, delete the rest, and continue.",
            )
        self.repo.run("rerere")
        self.repo.run("add", "--update")
        return self._commit_index(progress, change)

    def _commit_index(self, progress: Progress, change: Change) -> Progress:
        tree = self.repo.text("write-tree")
        empty = tree == self.repo.tree_of(progress.tip)
        return self._advance(progress, progress.tip if empty else change.commit(self.repo, tree, progress.tip))

    def _advance(self, progress: Progress, tip: str, count: int = 1) -> Progress:
        dropped = [self._change(each).subject for each in progress.pending[:count]] if tip == progress.tip else []
        return Progress(
            base=progress.base, tip=tip, pending=progress.pending[count:], dropped=progress.dropped + dropped
        )

    def _count_taken_upstream(self, progress: Progress) -> int:
        """Upstream may have merged several patches as one, after which the first alone conflicts."""
        with self.repo.scratch_index(progress.tip) as index:
            for count in range(len(progress.pending), 0, -1):
                diff = index.run("diff", "--binary", f"{progress.pending[0]}^", progress.pending[count - 1])
                if index.attempt("apply", "--cached", "--check", "--reverse", stdin=diff) is not None:
                    return count
        return 0

    def _content(self, name: str) -> bytes:
        path = self.repo.path / name
        return path.read_bytes() if path.is_file() else b""

    def _hunks(self, files: list[str]) -> str:
        lines = []
        for name in files:
            content = self._content(name)
            hunks = list(_CONFLICT.finditer(content)) or list(_MARKER.finditer(content))
            if not hunks:
                lines.append(f"{name}: deleted on one side, or not text; keep it as it is, or delete it")
            for hunk in hunks:
                line = content.count(b"\n", 0, hunk.start()) + 1
                shown = hunk[0].decode(errors="replace").splitlines()[:_HUNK_LINES_SHOWN]
                lines += [f"{name}, hunk at line {line}:", *(f"  {each}" for each in shown)]
        return "\n".join(f"  {line}" for line in lines)
