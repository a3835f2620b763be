"""The user's clone of upstream: its base, their identity, and branches that are never overwritten."""

import re
from pathlib import Path

from llama_suffix.core.command_line import for_shell
from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo, identity
from llama_suffix.core.settings import Pin
from llama_suffix.upstream.source import ARCHIVE_MARK

_MADE = "refs/suffix-made/"  # the commit that was last made for each branch
_BESIDE = "-new"


class Clone:
    def __init__(self, path: Path) -> None:
        self.repo = Repo(path.resolve(), shielded=False)
        if self.repo.attempt("rev-parse", "--git-dir") is None:
            raise Failure(f"{path} is not the top folder of a git clone.", "Give --clone your llama.cpp clone.")

    def base(self, pin: Pin, onto: str | None) -> str:
        base = self.repo.first_of([onto] if onto else [*pin.revisions, "refs/tags/base"])
        if base is None:
            raise Failure(
                f"{self.repo.path} has no {onto or pin.name}.", "Fetch it from upstream there, or name another --onto."
            )
        if ARCHIVE_MARK in self.log("--max-parents=0", "--format=%s", base):
            raise Failure(
                f"The base in {self.repo.path} was imported from an archive. It shares no history with upstream, "
                "so a branch on it could not be merged.",
                f"Run `{for_shell(['git', 'clone', without_credentials(pin.url)])}`, and give --clone that folder.",
            )
        return base

    def author(self, given: str | None) -> tuple[str, str]:
        name, email = self.repo.user()
        found = re.fullmatch(r"\s*([^<>\n]*[^<>\s])\s*<([^<>\s]+@[^<>\s]+)>\s*", given or f"{name} <{email}>")
        if not found:
            raise Failure(
                f"{given!r} is not a name and an address." if given else "Git does not know who you are.",
                'Give --author "Name <address>", or set user.name and user.email.',
            )
        return found[1], found[2]

    def fork(self, upstream_url: str) -> tuple[str, str] | None:
        """The remote and the GitHub owner of the user's fork."""
        for remote in self.repo.lines("remote"):
            owner = re.search(r"github\.com[:/]([\w-]+)/", self.repo.text("remote", "get-url", "--push", remote))
            if owner and owner[1] != "ggerganov" and f"/{owner[1]}/" not in upstream_url:
                return remote, owner[1]
        return None

    def name_in_use(self, branch: str) -> str:
        """A branch keeps its number when the groups are reordered, since a pull request is tied to its name."""
        pattern = re.sub(r"^suffix-\d+-", r"suffix-\\d+-", branch)
        newest_first = self.repo.lines("for-each-ref", "--sort=-committerdate", "--format=%(refname:lstrip=2)", _MADE)
        made = (name for name in (branch, *newest_first) if re.fullmatch(pattern, name))
        return next((name for name in made if self.repo.resolve(f"refs/heads/{name}")), branch)

    def log(self, *arguments: str) -> str:
        return self.repo.text("log", "--no-show-signature", *arguments)

    def commit(self, branch: str, tree: str, parent: str, message: str, author: tuple[str, str]) -> str:
        """The commit for the branch. An existing one is reused if it has this content, even if the user reworded it."""
        tip = self.repo.resolve(f"refs/heads/{branch}")
        if tip and tip not in self._made_for(branch) and self.log("-1", "--format=%T %P", tip) == f"{tree} {parent}":
            return tip
        for earlier in self.log("-z", "--format=%H %T %P %an %ae %B", f"--glob={_MADE}*", f"^{parent}").split("\0"):
            if earlier.partition(" ")[2] == f"{tree} {parent} {' '.join(author)} {message}\n":
                return earlier.split()[0]
        as_author = self.repo.with_env(**identity(*author))
        return as_author.text("commit-tree", "--no-gpg-sign", tree, "-p", parent, stdin=f"{message}\n".encode())

    def update(self, branch: str, commit: str) -> tuple[str, str | None]:
        """Point the branch at the commit, or one beside it if that would drop commits of the user's.

        Returns the branch that has the commit, and the commit that was made for it before.
        """
        tip, made = self.repo.resolve(f"refs/heads/{branch}"), self._made_for(branch)
        if tip == commit and commit not in made:
            return branch, None
        previous = next((each for each in made if tip and self.repo.is_ancestor(each, tip)), None)
        if (tip and self.repo.is_ancestor(commit, tip)) or (tip in (None, *made) and self._move(branch, commit)):
            self.repo.run("update-ref", _MADE + branch, commit)
            return branch, previous
        if previous:
            self.repo.run("update-ref", _MADE + branch, previous)
        return self.update(branch + _BESIDE, commit)[0], previous

    def _made_for(self, branch: str) -> list[str]:
        return list(filter(None, (self.repo.resolve(_MADE + name) for name in (branch + _BESIDE, branch))))

    def _move(self, branch: str, commit: str) -> bool:
        if self.repo.attempt("symbolic-ref", "--quiet", "HEAD") == f"refs/heads/{branch}":
            return self.repo.attempt("reset", "--quiet", "--keep", commit) is not None
        return self.repo.attempt("branch", "--force", "--no-track", branch, commit) is not None
