"""The tree in which the user resolves conflicts and corrects code, and how a conflict is shown."""

import re
from contextlib import suppress
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import AUTHOR_EMAIL, GitFailure, Repo
from llama_suffix.series.worktree import Checkout, remove_stale_locks
from llama_suffix.upstream import source_cache
from llama_suffix.upstream.source import Source

_REJECTS = ".rej"
_CONFLICT = re.compile(rb"^<{7} .*?^>{7} [^\n]*", re.M | re.S)
_MARKER = re.compile(rb"^(<{7}|>{7}) [^\n]*", re.M)
_HUNK_LINES_SHOWN = 24


class MergeTree(Checkout):
    def open(self, *sources: Source) -> Repo:
        """The repository, with these sources. The last is the base."""
        remove_stale_locks(self.path)
        repo = Repo.create(self.path)
        for name in ("rerere.enabled", "rerere.autoUpdate"):
            repo.run("config", name, "true")
        for source in sources:
            source_cache.copy_into(source, repo)
            repo.run("update-ref", "refs/tags/base", source.base)
        return repo

    def is_touched(self) -> bool:
        """Whether it has edits, or someone else has moved its HEAD."""
        moved_by = self.repo.attempt("log", "--walk-reflogs", "-1", "--format=%ge", "HEAD", "--")
        return moved_by is not None and bool(
            moved_by not in ("", AUTHOR_EMAIL) or self.contents().edited or self.unfinished
        )

    def check_out(self, commit: str, *, keep: bool = False) -> None:
        """Whatever the user has here is first kept under a ref."""
        is_kept = self.is_touched() or (keep and self.repo.resolve("HEAD"))
        self.move(self.keep() if is_kept else self.stage_all(), commit)
        # Git logs no move that leaves HEAD where it is, so the user's last one would still count.
        self.repo.run("reset", "--quiet", "--soft", "HEAD")
        self.repo.run("rerere", "clear")

    def merge(self, subject: str, *command: str, stdin: bytes = b"") -> list[str]:
        """Run a git command that merges. Returns the files with a conflict that no remembered resolution settles."""
        try:
            # `git apply` would call rerere while it holds the index's lock, and die with half of its work done.
            self.repo.run("-c", "rerere.enabled=false", *command, stdin=stdin)
        except GitFailure:
            if not self._unmerged():
                raise
            self.repo.run("rerere")
            if files := self._unmerged():
                return files
            console.warn(
                f"A remembered resolution was used for {subject!r}. "
                "To forget them all, delete rebase/tree/.git/rr-cache in the work folder."
            )
        return []

    def apply(self, subject: str, diff: bytes) -> list[str]:
        """Apply a diff whose own base is unknown, as far as it goes. Returns the files that need the user."""
        repo, apply = self.repo, ("apply", "--index", "--whitespace=nowarn")
        with suppress(GitFailure):
            return self.merge(subject, *apply, "--3way", stdin=diff)
        if repo.attempt(*apply, "--reverse", "--check", stdin=diff) is not None:
            return []
        try:
            repo.run(*apply, "--reject", stdin=diff)
        except GitFailure as error:
            # Where a file is missing, or is there already, git skips it and leaves no trace.
            if skipped := re.findall(r"^error: (?!while searching|patch failed)(.+\n)", error.output, re.M):
                (self.path / f"whole-patch{_REJECTS}").write_bytes("".join(skipped).encode() + diff)
        return [name for name in repo.text("ls-files", "-z", "--others").split("\0") if name.endswith(_REJECTS)]

    def resolution(self) -> str:
        """The tree with which the user has settled a conflict. Git remembers how."""
        # `git mergetool` leaves .orig files behind.
        if strays := self.repo.lines("ls-files", "--others", "--exclude-standard", "--exclude=*.orig"):
            raise Failure(
                f"{self.path} has files that git does not track: {', '.join(strays)}.",
                "`git add` those that belong to the patch, delete the rest, and continue.",
            )
        self.repo.run("rerere")
        self.repo.run("add", "--update")
        return self.repo.text("write-tree")

    def _unmerged(self) -> list[str]:
        return self.repo.text("diff", "-z", "--name-only", "--diff-filter=U").split("\0")[:-1]


def unresolved(folder: Path, files: list[str]) -> list[str]:
    """Those of the files that still have conflict markers, or that hold rejected hunks."""
    return [
        name
        for name in files
        if (folder / name).is_file() and (name.endswith(_REJECTS) or _MARKER.search((folder / name).read_bytes()))
    ]


def show_hunks(folder: Path, files: list[str]) -> str:
    lines = []
    for name in files:
        content = (folder / name).read_bytes() if (folder / name).is_file() else b""
        hunks = list(_CONFLICT.finditer(content)) or list(_MARKER.finditer(content))
        if name.endswith(_REJECTS):
            lines += [f"{name} holds what did not apply; make that change by hand, and delete it:", *_first_of(content)]
        elif not hunks:
            lines.append(f"{name}: deleted on one side, or not text; keep it as it is, or delete it")
        for hunk in hunks:
            line = content.count(b"\n", 0, hunk.start()) + 1
            lines += [f"{name}, hunk at line {line}:", *_first_of(hunk[0])]
    return "\n".join(f"  {line}" for line in lines)


def _first_of(text: bytes) -> list[str]:
    return [f"  {line}" for line in text.decode(errors="replace").splitlines()[:_HUNK_LINES_SHOWN]]
