"""Runs git without the user's settings, so that results are the same on every machine."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_suffix.core import process
from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure, disk_full
from llama_suffix.core.files import scratch_folder

OLDEST_GIT = (2, 39)  # for `patch-id --verbatim` and `merge-tree --stdin`
AUTHOR, AUTHOR_EMAIL = "llama-suffix", "llama-suffix@example.invalid"

# git often leaves out why it could not write, and deletes the part that it wrote.
_CANNOT_WRITE = re.compile(r"(?im)^(error|fatal): (.*: )?(unable to|failed to|could not|couldn't) write (?!.*: ).*")
_FULL_BELOW = 64 << 20  # bytes

_NOTHING = "/dev/null"  # git itself understands this name on Windows

# What must also hold when the user runs git in a tree of ours.
_TREE_SETTINGS = {"core.autocrlf": "false", "core.eol": "lf", "core.longpaths": "true"}
_QUIET_SETTINGS = {
    "core.hooksPath": _NOTHING,
    "core.longpaths": "true",
    "core.quotePath": "false",
    "commit.gpgSign": "false",
    "color.ui": "false",
    # These start background processes, which would keep the tree open on Windows.
    "core.fsmonitor": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
}
_SHIELD_SETTINGS = {"core.attributesFile": _NOTHING, "safe.directory": "*", **_TREE_SETTINGS}

# Inside a git hook these name another repository. GitPython passes our environment on, so they must leave it.
for _name in ("DIR", "WORK_TREE", "INDEX_FILE", "COMMON_DIR", "OBJECT_DIRECTORY", "DIFF_OPTS", "DEFAULT_HASH"):
    os.environ.pop(f"GIT_{_name}", None)


class GitFailure(Failure):
    def __init__(self, command: str, folder: Path, output: str) -> None:
        output = without_credentials(output)
        damaged = "not a git repository" in output
        next_step = "If this tool made that folder, move it away." if damaged else "Correct that, and try again."
        super().__init__(f"git {command} failed in {folder}:\n{process.tail(output)}", next_step)
        self.output = output


@dataclass(frozen=True)
class Repo:
    """A repository. One that is not `shielded` keeps the user's proxies, credentials and identity."""

    path: Path
    shielded: bool = True
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def create(cls, path: Path, *, bare: bool = False) -> "Repo":
        path.mkdir(parents=True, exist_ok=True)
        repo = cls(path)
        version = repo.text("version").split()[2]
        if tuple(map(int, version.split(".")[:2])) < OLDEST_GIT:
            raise Failure(f"git {version} is too old.", "Install git {}.{} or newer.".format(*OLDEST_GIT))
        repo.run("init", "--quiet", "--template=", "--initial-branch=suffix", *(["--bare"] if bare else []))
        for name, value in _TREE_SETTINGS.items():
            repo.run("config", name, value)
        return repo

    def with_env(self, **variables: str) -> "Repo":
        return replace(self, env={**self.env, **variables})

    def user(self) -> tuple[str, str]:
        """The name and address in git's settings, each empty if it is not set."""
        return self.attempt("config", "user.name") or "", self.attempt("config", "user.email") or ""

    def _argv(self, *args: str | Path) -> list[str]:
        if not (program := process.find_program("git")):
            raise Failure("git is not on PATH.", "Install it: `winget install Git.Git`, or `apt install git`.")
        settings = _QUIET_SETTINGS | (_SHIELD_SETTINGS if self.shielded else {})
        options = [word for pair in settings.items() for word in ("-c", "=".join(pair))]
        return [str(program), *options, *map(str, args)]

    def _environment(self) -> dict[str, str]:
        env = os.environ | {"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "GIT_EDITOR": "true"}
        env["GIT_LITERAL_PATHSPECS"] = "1"  # the paths that we pass are names, and may hold * or [
        if self.shielded:
            env |= {"GIT_CONFIG_GLOBAL": _NOTHING, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
            env |= {"GIT_CONFIG_COUNT": "0"} | identity(AUTHOR, AUTHOR_EMAIL)
        # If the repository is damaged, git must not look further up and find the project's own.
        return env | {"GIT_CEILING_DIRECTORIES": str(self.path.resolve().parent)} | dict(self.env)

    def run(
        self, *args: str | Path, stdin: bytes | Iterable[bytes] = b"", timeout: float | None = None, slow: bool = False
    ) -> bytes:
        """Every git command goes through here. A `slow` one is ended even if this process is killed."""
        argv = self._argv(*args)
        os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # on import it looks for git, less well than we did
        import git

        if not self.path.is_dir():
            raise Failure(f"{self.path} is not a folder.", "Check the path.")
        with tempfile.TemporaryFile() as feed:
            feed.writelines([stdin] if isinstance(stdin, bytes) else stdin)
            feed.seek(0)
            options: dict[str, Any] = {"istream": feed, "env": self._environment(), **process.CHILD_GROUP}
            started = git.Git(self.path).execute(argv, as_process=True, **options)
            assert started.proc
            with process.supervised(started.proc, guarded=slow):
                output, errors = process.output_of(started.proc, "git", timeout)
        if started.proc.returncode:
            _raise_unless_an_answer(started.proc.returncode, errors.decode(errors="replace"), self.path)
            raise GitFailure(str(args[0]), self.path, (output + errors).decode(errors="replace"))
        return output

    def text(self, *args: str | Path, stdin: bytes = b"") -> str:
        return self.run(*args, stdin=stdin).decode(errors="replace").rstrip("\n")

    def lines(self, *args: str | Path) -> list[str]:
        return [line for line in self.text(*args).split("\n") if line]

    def attempt(self, *args: str | Path, stdin: bytes = b"") -> str | None:
        """The output, or None where git answers no."""
        with suppress(GitFailure):
            return self.text(*args, stdin=stdin)
        return None

    def resolve(self, name: str) -> str | None:
        return self.attempt("rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")

    def first_of(self, names: Iterable[str]) -> str | None:
        return next(filter(None, map(self.resolve, names)), None)

    def tree_of(self, commit: str) -> str:
        return self.text("rev-parse", f"{commit}^{{tree}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.attempt("merge-base", "--is-ancestor", older, newer) is not None

    def file_at(self, commit: str, path: str) -> bytes | None:
        with suppress(GitFailure):
            return self.run("cat-file", "blob", f"{commit}:{path}")
        return None

    def store(self, content: bytes) -> str:
        return self.text("hash-object", "-w", "--no-filters", "--stdin", stdin=content)

    def changed_files(self, old: str, new: str, *options: str) -> list[str]:
        return self.text("diff-tree", "-r", "-z", "--name-only", *options, old, new).split("\0")[:-1]

    def commits(self, base: str, tip: str) -> list[str]:
        return self.lines("rev-list", "--reverse", f"{base}..{tip}")

    @contextmanager
    def scratch_index(self, commit: str) -> Iterator["Repo"]:
        """This repository with an index of its own, so that the work tree and the real index stay as they are."""
        with scratch_folder() as folder:
            staged = self.with_env(GIT_INDEX_FILE=str(folder / "index"))
            staged.run("read-tree", commit)
            yield staged

    def copy_commit_to(self, other: "Repo", commit: str, base: str) -> None:
        """Give `other`, which has `base`, the objects that lead from there to `commit`."""
        pack = self.run("pack-objects", "--quiet", "--revs", "--stdout", stdin=f"{commit}\n^{base}\n".encode())
        other.run("unpack-objects", "-q", stdin=pack)

    def copy_blobs_to(self, other: "Repo", blobs: Iterable[str]) -> None:
        listing = "".join(f"{blob}\n" for blob in blobs).encode()
        other.run("unpack-objects", "-q", stdin=self.run("pack-objects", "--quiet", "--stdout", stdin=listing))


def _raise_unless_an_answer(code: int, errors: str, folder: Path) -> None:
    """Callers take a GitFailure for a no, such as "this patch does not apply". A failed write is none."""
    process.raise_if_disk_full(errors, folder)
    if code < 0 or _CANNOT_WRITE.search(errors):
        for place in (folder, tempfile.gettempdir()):
            if shutil.disk_usage(place).free < _FULL_BELOW:
                raise disk_full(place)
        raise Failure(
            f"git could not finish writing in {folder}:\n{process.tail(errors or f'It was ended by signal {-code}.')}",
            "Check that there is room on the disk and in memory, and that no other program holds those files.",
        )


def identity(name: str, email: str, date: str | None = None) -> dict[str, str]:
    """The variables that make one person both author and committer."""
    fields = {"NAME": name, "EMAIL": email} | ({"DATE": date} if date else {})
    return {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in fields.items()}


def merge_text(before: bytes, yours: bytes, new: bytes, *options: str) -> tuple[bytes, bool]:
    """The three-way merge of one file, and whether it is clean. Conflict markers bear these three names."""
    sides = {"yours": yours, "before": before, "new": new}
    with scratch_folder() as folder:
        for name, content in sides.items():
            (folder / name).write_bytes(content)
        is_clean = Repo(folder).attempt("merge-file", "--quiet", *options, *sides) is not None
        return (folder / "yours").read_bytes(), is_clean
