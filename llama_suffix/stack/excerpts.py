"""Copies a branch's commits into our repository, with none of its history and only the files that it changes."""

from dataclasses import dataclass, replace
from functools import cached_property

from llama_suffix.core import console
from llama_suffix.core.git import Repo
from llama_suffix.series.change import Change, describe_one
from llama_suffix.series.mail import made_storable, read_commit
from llama_suffix.stack.branches import Branch
from llama_suffix.stack.picking import forced_pick

_Entries = dict[bytes, bytes]  # for each path, its mode, type and id
_STARTING_POINT = Change("a starting point", "What the next commit was made on", "")
_MERGES_BODY = "The branch's merge commits resolved conflicts, or made other changes. This patch holds those."


@dataclass(frozen=True)
class Excerpts:
    branch: Branch
    repo: Repo
    base: str  # lends its files in place of those that the branch does not change
    item: str

    def commits(self) -> dict[str, Change]:
        """Commits to cherry-pick, in order. Their parents need not be each other."""
        self._copy_files()
        copies = {}
        for commit in self.branch.commits:
            change = self._describe(commit)
            parent, tree = self._start_at(f"{commit}^"), self._tree(commit)
            if tree == self.repo.tree_of(parent):
                console.warn(f"Left out {change.name}, which changes nothing.")
            else:
                copies[change.commit(self.repo, tree, parent)] = change
        if self.branch.merges:
            copies = self._with_what_merges_changed(copies)
        return {commit: read_commit(self.repo, commit, change) for commit, change in copies.items()}

    def _with_what_merges_changed(self, copies: dict[str, Change]) -> dict[str, Change]:
        """In a straight line on the last upstream commit, plus one patch for the rest, they give the branch's tree."""
        repo, tip = self.repo, self._start_at(self.branch.last_upstream)
        line, resolved = {}, set()
        for commit, change in copies.items():
            tree, conflicts = forced_pick(repo, tip, commit)
            resolved.update(conflicts)
            if tree != repo.tree_of(tip):
                tip = change.commit(repo, tree, tip)
                line[tip] = change
        wanted = self._tree(self.branch.tip)
        files = set(repo.changed_files(tip, wanted))
        if self.branch.is_ahead_of_pin:  # the conflicts were with code that the pin does not have yet
            line = copies
            if left_out := sorted(files & resolved):
                console.warn(f"Left out how the branch's merges of a newer master resolved {', '.join(left_out)}.")
            files -= resolved
        if not files:
            return line
        with repo.scratch_index(tip) as index:
            diff = index.run("diff-tree", "-p", "--binary", tip, wanted, "--", *sorted(files))
            index.run("apply", "--cached", "--whitespace=nowarn", stdin=diff)
            tree = index.text("write-tree")
        rest = replace(self._describe(self.branch.merges[-1]), subject="Changes made in merges", body=_MERGES_BODY)
        return line | {rest.commit(repo, tree, tip): rest}

    def _describe(self, commit: str) -> Change:
        return made_storable(replace(describe_one(self.branch.repo, commit), item=self.item))

    def _start_at(self, commit: str) -> str:
        return _STARTING_POINT.commit(self.repo, self._tree(commit), None)

    def _tree(self, commit: str) -> str:
        """A file that the commit lacks is left out, so that git can follow it if upstream has renamed it since."""
        theirs = _entries(self.branch.repo, commit)
        entries = {path: theirs[path] if path in self._files else self._ours.get(path) for path in theirs}
        listing = b"".join(entry + b"\t" + path + b"\0" for path, entry in entries.items() if entry)
        with self.repo.scratch_index("--empty") as index:
            index.run("update-index", "-z", "--index-info", stdin=listing)
            return index.text("write-tree")

    def _copy_files(self) -> None:
        """All at once, because a partial clone has to download them."""
        sides = {side for pair in self._pairs for side in pair}
        listings = (_entries(self.branch.repo, side) for side in sides)
        entries = {entry for listing in listings for path, entry in listing.items() if path in self._files}
        self.branch.repo.copy_blobs_to(self.repo, (each.split()[2].decode() for each in entries if b" blob " in each))

    @cached_property
    def _pairs(self) -> list[tuple[str, str]]:
        return [(self.branch.last_upstream, self.branch.tip), *((f"{each}^", each) for each in self.branch.commits)]

    @cached_property
    def _files(self) -> set[bytes]:
        listings = (self.branch.repo.run("diff-tree", "-r", "-z", "--name-only", *pair) for pair in self._pairs)
        return {path for listing in listings for path in listing.split(b"\0")}

    @cached_property
    def _ours(self) -> _Entries:
        return _entries(self.repo, self.base)


def _entries(repo: Repo, commit: str) -> _Entries:
    lines = (line.partition(b"\t") for line in repo.run("ls-tree", "-r", "-z", commit).split(b"\0")[:-1])
    return {path: entry for entry, _, path in lines}
