"""The git work tree in which the series is compiled and edited. Nothing of the user's in it is ever lost."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
from pydantic import Field

from llama_suffix.core import console, fingerprints
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import remove, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.reading import Strict, load_json
from llama_suffix.upstream.source import Source

BRANCH = "suffix"
KEPT_REFS = "refs/kept"

# In .git, while a command waits for the user; and the edits that such a command has set aside.
_UNFINISHED = ("rebase-apply", "rebase-merge", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_AUTOSTASHES = ("rebase-apply/autostash", "rebase-merge/autostash", "MERGE_AUTOSTASH")


class Applied(Strict):
    """What the tool last put into the tree."""

    version: Literal[1] = 1
    source: Source
    tip: str
    inputs_hash: str
    series_hash: str
    carried: list[str] = Field(default_factory=list)
    without: list[str] = Field(default_factory=list)  # carried items that are switched off for one build
    complete: bool = True  # false while the files are being switched


@dataclass(frozen=True)
class Contents:
    head: str
    branch: str
    edited: dict[str, str]  # the hash of each file that differs from HEAD

    @property
    def fingerprint(self) -> str:
        return fingerprints.of_values(self.head, sorted(self.edited.items()))


class OwnWork(Failure):
    def __init__(self, tree: Path, own: str) -> None:
        super().__init__(
            f"The work tree {tree} has {own}.",
            f"Commit your work on the branch {BRANCH} and run `{PROGRAM} export`, "
            f"or run `{PROGRAM} apply --force` to set it aside under a git ref.",
        )


@dataclass(frozen=True)
class Checkout:
    """Files of ours that the user edits too. Git is never forced here, so it erases nothing that is saved meanwhile."""

    path: Path

    @property
    def repo(self) -> Repo:
        return Repo(self.path)

    @property
    def unfinished(self) -> list[Path]:
        return [path for name in _UNFINISHED if (path := self.path / ".git" / name).exists()]

    def contents(self) -> Contents:
        entries = self.repo.text("status", "--porcelain=v2", "-z", "--branch", "--no-renames", "-uall").split("\0")
        head, branch = (entry.split()[2] for entry in entries if entry.startswith(("# branch.oid", "# branch.head")))
        fields_before_path = {"1": 8, "u": 10, "?": 1}
        names = [e.split(" ", fields_before_path[e[0]])[-1] for e in entries if e[:1] in fields_before_path]
        return Contents(
            head, branch, {n: fingerprints.of_file(self.path / n) if (self.path / n).is_file() else "" for n in names}
        )

    def stage_all(self) -> str:
        """Returns the tree of the files as they are."""
        self.repo.run("add", "--all")
        return self.repo.text("write-tree")

    def keep(self) -> str:
        """Save HEAD, our branch, the index and every edit under a new ref. Returns the tree of the files."""
        repo = self.repo
        stashed = (path.read_text().strip() for name in _AUTOSTASHES if (path := self.path / ".git" / name).exists())
        staged, tree = repo.attempt("write-tree"), self.stage_all()
        commits = list(dict.fromkeys(filter(None, map(repo.resolve, ("HEAD", BRANCH, *stashed)))))
        if staged and staged not in (tree, repo.tree_of(commits[0])):
            commits.append(repo.text("commit-tree", staged, "-p", commits[0], "-m", "Staged edits"))
        kept = repo.text("commit-tree", tree, *(word for each in commits for word in ("-p", each)), "-m", "Edits")
        ref = f"{KEPT_REFS}/{time.strftime('%Y%m%d-%H%M%S')}-{kept[:7]}"
        shows_it = for_shell(["git", "-C", self.path, "log", "-p", "-m", ref, "^base"])
        console.warn(f"What was in the work tree is kept: {shows_it}")
        repo.run("update-ref", ref, kept)
        return tree

    def move(self, start: str, commit: str, branch: str | None = None) -> None:
        """From the files of `start` to the commit. Edits made since stay, or stop it if their file has to change."""
        repo = self.repo
        for path in self.unfinished:
            remove(path)
        repo.run("read-tree", "-m", "-u", start, commit)
        repo.run("update-ref", "--no-deref", f"refs/heads/{branch}" if branch else "HEAD", commit)
        if branch:
            repo.run("symbolic-ref", "HEAD", f"refs/heads/{branch}")


class WorkTree(Checkout):
    @property
    def _record(self) -> Path:
        return self.path / ".git" / "llama-suffix.json"

    def applied(self) -> Applied | None:
        return load_json(Applied, self._record) if self._record.exists() else None

    def require_applied(self) -> Applied:
        applied = self.applied()
        if applied is None or not applied.complete:
            raise Failure(f"There is no work tree in {self.path} yet.", f"Run `{PROGRAM} apply`.")
        return applied

    def open(self) -> Repo:
        """The repository, created if need be. Call it under the workspace's lock."""
        if not self._record.exists() and self.path.exists() and any(e.name != ".git" for e in self.path.iterdir()):
            raise Failure(f"{self.path} holds files that llama-suffix did not put there.", "Move that folder away.")
        remove_stale_locks(self.path)
        repo = self.repo if self._record.exists() else Repo.create(self.path)
        # The one setting of the user's that we follow: their editor's files are not edits.
        if excludes := Repo(self.path, shielded=False).attempt("config", "--global", "core.excludesFile"):
            repo.run("config", "core.excludesFile", excludes)
        return repo

    def settle(self) -> None:
        """Refresh git's index. While it is no newer than a file, every `git status` reads that file again."""
        self.repo.attempt("update-index", "-q", "--refresh")

    def own_work(self, applied: Applied, contents: Contents) -> str | None:
        """What the user has in the tree that patches/ does not have."""
        found = []
        on_branch = contents.branch == BRANCH
        if (contents.head if on_branch else self.repo.resolve(BRANCH) or applied.tip) != applied.tip:
            found.append("commits that are not exported")
        if not on_branch and contents.head != applied.tip:
            found.append(f"something other than the branch {BRANCH} checked out")
        if contents.edited:
            names = sorted(contents.edited)
            found.append(f"uncommitted edits ({', '.join(names[:3])}{', ...' if names[3:] else ''})")
        return " and ".join(found + ["an unfinished git command"] * bool(self.unfinished)) or None

    def interrupted(self, applied: Applied) -> bool:
        """An unfinished checkout or `git am` leaves a mixture of old and new files."""
        return not applied.complete or (self.path / ".git" / "rebase-apply" / "applying").exists()

    def pending_work(self) -> str | None:
        applied = self.applied()
        return self.own_work(applied, self.contents()) if applied and applied.complete else None

    def require_no_own_work(self) -> None:
        if own := self.pending_work():
            raise OwnWork(self.path, own)

    def switch(self, applied: Applied, *, force: bool = False, exported: str | None = None) -> None:
        """Check out `applied.tip`. The user's own work stops that, or with `force` is kept under a ref.

        `exported` is a commit of theirs that the new tip holds, so that edits on top of it go along.
        """
        repo, before = self.open(), self.applied()
        self.settle()  # or a file that was merely saved again would count as edited
        if before is None or not repo.first_of(["HEAD", BRANCH]):
            start = self.stage_all()
        else:
            self._add_ignored_files_of(applied.tip)
            contents = self.contents()
            start, own = contents.head, self.own_work(before, contents)
            is_saved = start == exported or (start == applied.tip and not contents.edited)
            if own and not (is_saved and contents.branch == BRANCH and not self.unfinished):
                if not (force or self.interrupted(before)):
                    raise OwnWork(self.path, own)
                start = self.keep()
            if repo.attempt("read-tree", "--dry-run", "-m", "-u", start, applied.tip) is None:
                raise OwnWork(self.path, "edits that were saved just now")
        write_atomic(self._record, applied.model_copy(update={"complete": False}).model_dump_json())
        self.move(start, applied.tip, BRANCH)
        repo.run("update-ref", "refs/tags/base", applied.source.base)
        write_atomic(self._record, applied.model_dump_json())

    def _add_ignored_files_of(self, commit: str) -> None:
        """Git would replace them without a word, so they are made to count as edits."""
        added = self.repo.text("diff-index", "--cached", "-z", "--name-only", "--diff-filter=D", commit).split("\0")[
            :-1
        ]
        if present := [name for name in added if (self.path / name).is_file()]:
            self.repo.run("add", "--force", "--", *present)


def remove_stale_locks(tree: Path) -> None:
    """A killed git leaves its lock files behind."""
    locks = [*tree.glob(".git/*.lock"), *tree.glob(".git/refs/**/*.lock")]
    if locks and not _git_is_running_in(tree):
        for lock in locks:
            remove(lock)


def _git_is_running_in(tree: Path) -> bool:
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            if each.name().startswith("git") and Path(each.cwd()).is_relative_to(tree.resolve()):
                return True
    return False
