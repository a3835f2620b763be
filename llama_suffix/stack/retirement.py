"""Tells whether upstream has taken carried patches between two pins: as they are, or in another version."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

from llama_suffix.core.git import Repo
from llama_suffix.series.change import Change, patch_id_between
from llama_suffix.stack.picking import LINES_SHOWN, forced_pick, show_difference
from llama_suffix.upstream.remote import Span

# For each file and line of text, how many more times it occurs after a change than before.
_LineCounts = dict[tuple[bytes, bytes], int]

_TRIVIAL_LENGTH = 3  # of lines such as `});`, which anyone may add


@dataclass(frozen=True)
class Taken:
    count: int  # how many patches, from the first
    files: list[str]
    difference: str | None = None  # None if upstream has them as they are


@dataclass(frozen=True)
class _UpstreamCommit:
    id: str
    email: str
    subject: str
    files: frozenset[str]

    @property
    def pull_request(self) -> int | None:
        found = re.search(r"\(#(\d{1,9})\)$|^Merge pull request #(\d{1,9}) ", self.subject)
        return int(found[1] or found[2]) if found else None

    @property
    def title(self) -> str:
        return re.sub(r" \(#\d+\)$", "", self.subject)


@dataclass(frozen=True)
class _Signs:
    """What suggests that upstream took some patches. Only a trial merge tells for sure."""

    named: list[_UpstreamCommit] = field(default_factory=list)  # by the pull request's number, or by a subject
    same_change: bool = False  # one of upstream's commits changed exactly these lines, and none may have undone it
    most_lines: bool = False  # upstream added most of the lines that they add

    def __bool__(self) -> bool:
        return bool(self.named or self.same_change or self.most_lines)


@dataclass(frozen=True)
class Retirement:
    repo: Repo
    old_base: str
    new_base: str
    pull_requests: Mapping[str, int]  # of the items that came from one
    history: Span | None  # without it, only the files can tell
    _seen_files: set[str] = field(default_factory=set)
    _seen_counts: _LineCounts = field(default_factory=dict)

    def examine(self, tip: str, patches: Mapping[str, Change]) -> Taken | None:
        """`patches` is what is left of one item. Upstream may have squashed them all, or taken some one by one."""
        commits = list(patches)
        number = self.pull_requests.get(patches[commits[0]].item or "")
        merged = [each for each in self._commits if number and each.pull_request == number]
        of_all = self._signs(commits, patches, merged)
        if of_all and (taken := self._try(tip, commits, of_all)) and (merged or not taken.difference):
            return taken if taken.difference else self._with_surplus(taken, commits, of_all)
        if not (of_first := self._signs(commits[:1], patches, merged)):
            return None
        first = self._try(tip, commits[:1], of_first)
        if not first.difference:
            return self._with_surplus(first, commits, of_first)
        similar = list(takewhile(lambda commit: self._signs([commit], patches, merged), commits))
        return self._try(tip, similar, self._signs(similar, patches, merged)) if similar[1:] else first

    def _signs(self, commits: Sequence[str], patches: Mapping[str, Change], merged: list[_UpstreamCommit]) -> _Signs:
        ends = f"{commits[0]}^", commits[-1]
        files = set(self.repo.changed_files(*ends))
        if not files & self._changed_upstream:
            return _Signs(merged)
        nearby = [each for each in self._commits if each.files & files]
        named = merged or [each for each in nearby if each.title in {patches[one].subject for one in commits}]
        by_its_authors = [each for each in nearby if each.email in {patches[one].email for one in commits}]
        ours = _line_counts(self.repo, *ends, files)
        theirs = self._upstreams_counts(files & self._changed_upstream)
        added = [key for key, count in ours.items() if count > 0 and len(key[1]) > _TRIVIAL_LENGTH]
        may_stand = bool(ours) and not any("revert" in each.subject.lower() for each in nearby)
        same_change = may_stand and any(self._is_same(ends, each, files) for each in {*named, *by_its_authors})
        return _Signs(named, same_change, 2 * sum(theirs.get(key, 0) > 0 for key in added) > len(added))

    def _is_same(self, ends: tuple[str, str], commit: _UpstreamCommit, files: set[str]) -> bool:
        assert self.history
        theirs = patch_id_between(self.history.repo, f"{commit.id}^", commit.id, files)
        return theirs == patch_id_between(self.repo, *ends, files)

    def _try(self, tip: str, commits: Sequence[str], signs: _Signs) -> Taken:
        repo, parent = self.repo, f"{commits[0]}^"
        squashed = repo.text("commit-tree", f"{commits[-1]}^{{tree}}", "-p", parent, "-m", "As one")
        tree, conflicts = forced_pick(repo, tip, squashed)
        files = repo.changed_files(parent, squashed)
        # A conflict with the very change that upstream merged means that it has since built on it.
        if signs.same_change if conflicts else tree == repo.tree_of(tip):
            return Taken(len(commits), files)
        lines = ["This is what yours would change in upstream's version:", *show_difference(repo, tip, tree, conflicts)]
        return Taken(len(commits), files, _about(signs, lines))

    def _with_surplus(self, taken: Taken, commits: Sequence[str], signs: _Signs) -> Taken:
        """Upstream's commit is also another version if it changes lines that none of the item's patches do."""
        if not (signs.named and self.history):
            return taken
        theirs: Counter[tuple[bytes, bytes]] = Counter()
        for commit in signs.named:
            theirs.update(_line_counts(self.history.repo, f"{commit.id}^", commit.id, ()))
        ours = {line for commit in commits for _, line in _line_counts(self.repo, f"{commit}^", commit, ())}
        surplus: dict[bytes, list[bytes]] = {}
        for (file, line), count in theirs.items():
            if count and line and line not in ours:
                surplus.setdefault(file, [file]).append((b"+" if count > 0 else b"-") + line)
        if not surplus:
            return taken
        lines = [line.decode(errors="replace") for of_file in surplus.values() for line in of_file]
        shown = ["It has all of yours, and also changes these lines:", *lines[:LINES_SHOWN]]
        return replace(taken, difference=_about(signs, shown + ["..."] * bool(lines[LINES_SHOWN:])))

    def _upstreams_counts(self, files: set[str]) -> _LineCounts:
        if unseen := files - self._seen_files:
            self._seen_counts.update(_line_counts(self.repo, self.old_base, self.new_base, unseen))
            self._seen_files.update(unseen)
        return self._seen_counts

    @cached_property
    def _changed_upstream(self) -> set[str]:
        return set(self.repo.changed_files(self.old_base, self.new_base))

    @cached_property
    def _commits(self) -> list[_UpstreamCommit]:
        log = self.history.log("--format=%x00%H%n%ae%n%s", "--name-only", "--no-renames") if self.history else ""
        entries = (f"{entry}\n".split("\n") for entry in log.split("\0")[1:])
        return [_UpstreamCommit(id, email, subject, frozenset(files)) for id, email, subject, *files in entries]


def _about(signs: _Signs, lines: list[str]) -> str:
    commits = [f"Upstream's commit: {each.id[:9]} {each.subject}" for each in signs.named]
    return "\n".join(f"  {line}" for line in commits + lines)


def _line_counts(repo: Repo, old: str, new: str, files: Collection[str]) -> _LineCounts:
    """With no files, of all."""
    options = ("-r", "--unified=0", "--output-indicator-new=>", "--output-indicator-old=<")
    counts: Counter[tuple[bytes, bytes]] = Counter()
    file = b""
    for line in repo.run("diff-tree", *options, old, new, "--", *sorted(files)).split(b"\n"):
        if line.startswith(b"diff --git "):
            file = line
        elif line[:1] in (b">", b"<"):
            counts[file, line[1:].strip()] += 1 if line[:1] == b">" else -1
    return {key: count for key, count in counts.items() if count}
