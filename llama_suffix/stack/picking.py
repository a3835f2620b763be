"""Three-way merges in git's object store, which touch no file."""

import re

from llama_suffix.core.command_line import for_shell
from llama_suffix.core.git import Repo, merge_text

LINES_SHOWN = 80  # of a difference

_Conflicts = dict[bytes, dict[int, tuple[bytes, bytes]]]  # for each path and side, the mode and the blob
_OLD, _ONTO, _NEW = 1, 2, 3


def _merge(repo: Repo, onto: str, old: str, new: str) -> tuple[str, _Conflicts]:
    """What leads from `old` to `new`, merged into `onto`. Git finds the base by ancestry, so it is made a parent."""
    sides = (repo.text("commit-tree", f"{side}^{{tree}}", "-p", old, "-m", "A side") for side in (onto, new))
    _, tree, *rest = repo.run("merge-tree", "--stdin", "--no-messages", stdin=" ".join(sides).encode()).split(b"\0")
    conflicts: _Conflicts = {}
    for entry in filter(None, rest):
        mode, blob, side, path = re.split(rb"[ \t]", entry, maxsplit=3)
        conflicts.setdefault(path, {})[int(side)] = mode, blob
    return tree.decode(), conflicts


def clean_merge(repo: Repo, onto: str, old: str, new: str) -> str | None:
    """The merged tree, or None if there is a conflict."""
    tree, conflicts = _merge(repo, onto, old, new)
    return None if conflicts else tree


def forced_pick(repo: Repo, onto: str, commit: str) -> tuple[str, list[str]]:
    """The tree in which the commit wins every conflict, and the files that had one.

    Of a file that one side deleted, the other side's version stays.
    """
    tree, conflicts = _merge(repo, onto, f"{commit}^", commit)
    entries = b""
    for path, sides in conflicts.items():
        if _ONTO in sides and _NEW in sides:
            texts = {side: repo.run("cat-file", "blob", blob.decode()) for side, (_, blob) in sides.items()}
            merged, is_text = merge_text(texts.get(_OLD, b""), texts[_ONTO], texts[_NEW], "--theirs")
            blob = repo.store(merged if is_text else texts[_NEW])
            entries += b"%b %b\t%b\0" % (sides[_NEW][0], blob.encode(), path)
    if entries:
        with repo.scratch_index(tree) as index:
            index.run("update-index", "-z", "--index-info", stdin=entries)
            tree = index.text("write-tree")
    return tree, [path.decode(errors="replace") for path in conflicts]


def show_difference(repo: Repo, tip: str, tree: str, conflicts: list[str]) -> list[str]:
    """What a forced pick onto `tip` has changed."""
    if tree == repo.tree_of(tip):
        return [f"It changes {', '.join(conflicts)}, which one side has deleted."]
    lines = repo.text("diff", tip, tree).split("\n")
    rest = f"... For all of it: {for_shell(['git', '-C', repo.path, 'diff', tip[:12], tree[:12]])}"
    return lines[:LINES_SHOWN] + [rest] * bool(lines[LINES_SHOWN:])
