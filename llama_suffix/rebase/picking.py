"""Bringing one change into the rebase's work tree, and showing where that fails."""

import re
from contextlib import suppress
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.git import GitFailure, Repo

REJECTS = ".rej"
LINES_SHOWN = 80  # of a difference
_WHOLE_PATCH = f"whole-patch{REJECTS}"
_CONFLICT = re.compile(rb"^<{7} .*?^>{7} [^\n]*", re.M | re.S)
_MARKER = re.compile(rb"^(<{7}|>{7}) [^\n]*", re.M)
_HUNK_LINES_SHOWN = 24


def check_out(repo: Repo, commit: str) -> None:
    repo.run("checkout", "--quiet", "--force", "--detach", commit)
    repo.run("clean", "--quiet", "--force", "-d")
    repo.run("rerere", "clear")


def unmerged(repo: Repo) -> list[str]:
    return repo.text("diff", "-z", "--name-only", "--diff-filter=U").split("\0")[:-1]


def merge(repo: Repo, subject: str, *command: str, stdin: bytes = b"") -> list[str]:
    """Run a git command that merges. Returns the files with a conflict that no remembered resolution settles."""
    try:
        # `git apply` would call rerere while it holds the index's lock, and die with half of its work done.
        repo.run("-c", "rerere.enabled=false", *command, stdin=stdin)
    except GitFailure:
        if not unmerged(repo):
            raise
        repo.run("rerere")
        if files := unmerged(repo):
            return files
        console.warn(
            f"A remembered resolution was used for {subject!r}. "
            "To forget them all, delete rebase/tree/.git/rr-cache in the work folder."
        )
    return []


def forced_pick(repo: Repo, onto: str, commit: str) -> tuple[str, list[str]]:
    """The tree in which the commit wins every conflict, and the files that had one. `onto` is left checked out."""
    conflicts: list[str] = []
    for options in ((), ("--strategy-option=theirs",)):
        check_out(repo, onto)
        try:
            repo.run("-c", "rerere.enabled=false", "cherry-pick", "--no-commit", *options, commit)
            break
        except GitFailure:
            if not (conflicts := conflicts or unmerged(repo)):
                raise
    repo.run("add", "--update")  # of a file that one side deleted, the other side's version stays
    tree = repo.text("write-tree")
    check_out(repo, onto)
    return tree, conflicts


def has_change(repo: Repo, tip: str, old: str, new: str) -> bool:
    """Whether `tip` has everything that leads from `old` to `new`. The work tree is not used."""
    diff, apply = ("diff", "--binary", "--full-index", "--no-renames"), ("apply", "--cached", "--whitespace=nowarn")
    with repo.scratch_index(tip) as index:
        if index.attempt(*apply, "--check", "--reverse", stdin=repo.run(*diff, old, new)) is None:
            return False
        # In repetitive code a hunk also fits in the wrong place. A merge knows which lines it is meant for.
        edits = repo.run(*diff, "--diff-filter=M", old, new)
        is_merged = not edits or index.attempt(*apply, "--3way", stdin=edits) is not None
        return is_merged and index.text("write-tree") == repo.tree_of(tip)


def apply_diff(repo: Repo, subject: str, diff: bytes) -> list[str]:
    """Apply a diff whose own base is unknown, as far as it goes. Returns the files that need the user."""
    apply = ("apply", "--index", "--whitespace=nowarn")
    if repo.attempt(*apply, stdin=diff) is not None:
        return []
    with suppress(GitFailure):
        return merge(repo, subject, *apply, "--3way", stdin=diff)
    if repo.attempt(*apply, "--reverse", "--check", stdin=diff) is not None:
        return []
    try:
        repo.run(*apply, "--reject", stdin=diff)
    except GitFailure as error:
        # Where a file is missing, or is there already, git skips it and leaves no trace.
        if skipped := re.findall(r"^error: (?!while searching|patch failed)(.+)", error.output, re.M):
            (repo.path / _WHOLE_PATCH).write_bytes("".join(f"{line}\n" for line in skipped).encode() + diff)
    return [name for name in repo.text("ls-files", "-z", "--others").split("\0") if name.endswith(REJECTS)]


def unresolved(folder: Path, files: list[str]) -> list[str]:
    """Those of the files that still have conflict markers, or that hold rejected hunks."""
    return [
        name
        for name in files
        if (folder / name).is_file() and (name.endswith(REJECTS) or _MARKER.search((folder / name).read_bytes()))
    ]


def show_hunks(folder: Path, files: list[str]) -> str:
    lines = []
    for name in files:
        content = (folder / name).read_bytes() if (folder / name).is_file() else b""
        hunks = list(_CONFLICT.finditer(content)) or list(_MARKER.finditer(content))
        if name.endswith(REJECTS):
            lines += [f"{name} holds what did not apply; make that change by hand, and delete it:", *_first_of(content)]
        elif not hunks:
            lines.append(f"{name}: deleted on one side, or not text; keep it as it is, or delete it")
        for hunk in hunks:
            line = content.count(b"\n", 0, hunk.start()) + 1
            lines += [f"{name}, hunk at line {line}:", *_first_of(hunk[0])]
    return "\n".join(f"  {line}" for line in lines)


def show_difference(repo: Repo, tip: str, tree: str, conflicts: list[str]) -> list[str]:
    """What a forced pick onto `tip` has changed."""
    if tree == repo.tree_of(tip):
        return [f"It changes {', '.join(conflicts)}, which one side has deleted."]
    lines = repo.text("diff", tip, tree).split("\n")
    rest = f"... For all of it: {for_shell(['git', '-C', repo.path, 'diff', tip[:12], tree[:12]])}"
    return lines[:LINES_SHOWN] + [rest] * bool(lines[LINES_SHOWN:])


def _first_of(text: bytes) -> list[str]:
    return [f"  {line}" for line in text.decode(errors="replace").splitlines()[:_HUNK_LINES_SHOWN]]
