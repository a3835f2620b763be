"""One patch of the fork, and the commit that it becomes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import AUTHOR, AUTHOR_EMAIL, Repo
from llama_suffix.series.carried import NAME_PATTERN

GENERATED_TRAILER = "Generated-from: templates/"
# In a work tree, this line ties a commit to its item, also through `git rebase -i`. Patch files do not have it.
CARRIED_TRAILER = "Carried-in: "
EPOCH = "Thu, 1 Jan 2026 00:00:00 +0000"

_CARRIED_LINE = re.compile(rf"^{CARRIED_TRAILER}({NAME_PATTERN})$\n?", re.M)
# Git merges cleanly only where the other side has not changed the next line. So with one line of context, a patch
# keeps its id when it is merely moved, and gets another when its lines land elsewhere.
_DIFF_TO_IDENTIFY = (
    *("-c", "diff.suppressBlankEmpty=false", "diff-tree", "--stdin", "-r", "--unified=1", "--full-index"),
    *("--no-renames", "--histogram", "--indent-heuristic"),
)
_timestamps: dict[str, str] = {}


@dataclass(frozen=True)
class Change:
    name: str  # how messages refer to it
    subject: str
    body: str
    diffs: tuple[bytes, ...] = ()  # its own, then those of its fixups
    author: str = AUTHOR
    email: str = AUTHOR_EMAIL
    date: str = EPOCH
    item: str | None = None  # the carried item that it is part of; None in the series
    patch_id: str = field(default="", compare=False)  # git's, where it has been asked

    @property
    def template(self) -> str | None:
        """The folder of templates/ that a generated patch is rendered from."""
        found = re.search(rf"^{GENERATED_TRAILER}([\w-]+)$", self.body, re.M)
        return found[1] if found and not self.item else None

    @property
    def label(self) -> str:
        """Which patch it is, and whose."""
        by = "" if self.email == AUTHOR_EMAIL else f", by {self.author}"
        if self.item:
            return f"{self.subject!r} (in the carried item {self.item}{by})"
        return f"{self.subject!r} (in patches/{by})" if by else f"{self.subject!r} (in the suffix series)"

    @property
    def files(self) -> set[bytes]:
        """As git's diffs spell them, so they are good only for comparing two changes."""
        return {name for diff in self.diffs for name in re.findall(rb"^diff --git (.*)", diff, re.M)}

    @property
    def identity(self) -> str:
        """Equal for two changes with the same message and the same `patch_id`."""
        return fingerprints.of_values(self.subject, self.body, self.patch_id)[:16]

    def identified_by_its_diff(self, repo: Repo) -> "Change":
        """For a change that is no commit. Such ids agree only where all the context does."""
        return replace(self, patch_id=patch_id(repo, b"".join(self.diffs)))

    def with_message(self, subject: str, body: str) -> "Change":
        """White space is tidied as `git am` would, and a trailer names the item."""
        body = re.sub(r"[ \t\r]+$", "", body, flags=re.M)
        items = _CARRIED_LINE.findall(body)
        subject = re.sub(r"\s+", " ", subject, flags=re.ASCII).strip(" ")
        body = _CARRIED_LINE.sub("", body).strip("\n")
        return replace(self, subject=subject, body=body, item=items[-1] if items else self.item)

    def commit(self, repo: Repo, tree: str, parent: str | None, committer: tuple[str, str] | None = None) -> str:
        """The same change on the same parent always gives the same commit. `commit-tree` would trim some names."""
        when = self._timestamp(repo)
        header = [f"tree {tree}", *([f"parent {parent}"] if parent else [])]
        for role, (name, email) in {"author": self.person, "committer": committer or self.person}.items():
            header.append(f"{role} {name} <{email}> {when}")
        parts = ("\n".join(header), self.subject, self.body, self.item and CARRIED_TRAILER + self.item)
        content = "\n\n".join(filter(None, parts)) + "\n"
        return repo.text("hash-object", "-t", "commit", "-w", "--stdin", stdin=content.encode())

    @property
    def person(self) -> tuple[str, str]:
        return self.author, self.email

    def _timestamp(self, repo: Repo) -> str:
        if self.date not in _timestamps:
            as_author = repo.with_env(GIT_AUTHOR_DATE=self.date, GIT_AUTHOR_NAME=AUTHOR, GIT_AUTHOR_EMAIL=AUTHOR_EMAIL)
            if not (said := as_author.attempt("var", "GIT_AUTHOR_IDENT")):
                raise Failure(f"{self.name} has the date {self.date!r}, which `git am` cannot read.", "Correct it.")
            _timestamps[self.date] = said.rpartition("> ")[2]
        return _timestamps[self.date]


def describe(repo: Repo, *revisions: str) -> dict[str, Change]:
    """The commits that `git log` selects, oldest first, each without its diff."""
    options = ("--reverse", "-z", "--no-show-signature", "--encoding=UTF-8", "--format=%H%n%an%n%ae%n%aD%n%s%n%b")
    changes = {}
    for entry in repo.run("log", *options, *revisions, "--").split(b"\0")[:-1]:
        try:
            commit, author, email, date, subject, body = entry.decode().split("\n", 5)
        except UnicodeDecodeError:
            raise Failure(
                f"The message or the author of commit {entry[:9].decode()} is not valid UTF-8.",
                f"Reword it with `git rebase -i {entry[:9].decode()}~`.",
            ) from None
        blank = Change(f"commit {commit[:9]} ({subject})", "", "", (), author, email, date)
        changes[commit] = blank.with_message(subject, body)
    return changes


def patch_id(repo: Repo, diff: bytes) -> str:
    return repo.text("patch-id", "--verbatim", stdin=diff).partition(" ")[0]


def patch_id_between(repo: Repo, old: str, new: str, files: Iterable[str]) -> str:
    commit, parent = repo.lines("rev-parse", new, old)
    return patch_id(repo, repo.run(*_DIFF_TO_IDENTIFY, "--", *files, stdin=f"{commit} {parent}\n".encode()))


def identified(repo: Repo, changes: Mapping[str, Change]) -> dict[str, Change]:
    """Those commits with their `patch_id`, which is empty for an empty one."""
    diffs = repo.run(*_DIFF_TO_IDENTIFY, stdin="".join(f"{commit}\n" for commit in changes).encode())
    words = repo.text("patch-id", "--verbatim", stdin=diffs).split()
    ids = dict(zip(words[1::2], words[::2], strict=True))
    return {commit: replace(change, patch_id=ids.get(commit, "")) for commit, change in changes.items()}


def describe_one(repo: Repo, commit: str) -> Change:
    [change] = describe(repo, "-1", commit).values()
    return change


def series_base(repo: Repo, base: str, tip: str) -> str:
    """The commit that the series starts from: the last carried one, or else `base`."""
    return next((commit for commit, each in reversed(describe(repo, f"{base}..{tip}").items()) if each.item), base)
