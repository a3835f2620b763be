"""`carry`: the steps that add, update, drop and refit items. Each merges the patches above again, on the same pin."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.migrations import unordered_fingerprint
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.series.carried import LONGEST_NAME, NAME_PATTERN, Listed, find_item, list_items, read_items
from llama_suffix.series.change import Change, describe, identified
from llama_suffix.series.compose import compose, load_series
from llama_suffix.series.mail import read_commit
from llama_suffix.stack.origins import Offered, Origin, borrow_originals, local_clones
from llama_suffix.stack.picking import clean_merge
from llama_suffix.stack.steps import Drop, Pick, Replace, Step
from llama_suffix.stack.transaction import Going, Transaction
from llama_suffix.upstream import source_cache

_Key = tuple[str, int]  # a subject, and how often it has occurred so far


@dataclass(frozen=True)
class CarryReport:
    items: list[Listed]
    changed: list[Path]
    dropped: list[str]
    range_diff: str  # of the items that were updated
    tests: list[str]


@dataclass
class _Edit:
    """The fork's commits as they are, and the steps for each item and, under None, for the series."""

    transaction: Transaction
    repo: Repo
    base: str
    present: dict[str, Change] = field(default_factory=dict)
    steps: dict[str | None, list[Step]] = field(default_factory=dict)

    @property
    def project(self) -> Project:
        return self.transaction.project

    def load(self) -> None:
        tip = compose(self.repo, self.base, load_series(self.project, self.repo))
        self.present = describe(self.repo, f"{self.base}..{tip}")
        for commit, change in self.present.items():
            self.steps.setdefault(change.item, []).append(Pick(commit=commit))

    def commits_of(self, item: str | None) -> dict[str, Change]:
        return {commit: change for commit, change in self.present.items() if change.item == item}

    def fetch(self, item: str, origin: Origin, reason: str | None) -> list[Offered]:
        first = next(iter(self.commits_of(item) or self.commits_of(None)), None)
        line = [self.base, *self.present]
        below = line[line.index(first) - 1] if first else line[-1]
        fetched, tip = origin.fetch(self.project, self.repo, below, item)
        of_series = {change.subject for change in self.commits_of(None).values()}
        offered = [each for each in fetched if each.change.subject not in of_series]
        if repeated := len(fetched) - len(offered):
            console.warn(f"Left out {repeated} of its commits, since the series has patches with their subjects.")
        if not offered:
            raise Failure(f"{item} has no change to carry.", "Check that it is the right one.")
        self.transaction.state.records[item] = origin.record(self.project, offered, tip, reason)
        return offered

    def run(self, *, check: bool) -> CarryReport:
        steps = [step for item in sorted(self.steps, key=lambda item: item is None) for step in self.steps[item]]
        self.transaction.plan(self.base, [self.base, *self.present][-1], steps, check=check)
        return _finish(self.transaction)


@contextmanager
def _editing(project: Project, kind: SourceKind | None) -> Iterator[_Edit]:
    with Transaction.begin(project, "carry") as transaction:
        source = source_cache.obtain(transaction.project.pin, kind)
        yield _Edit(transaction, transaction.tree.open(source), source.base)


def add(
    project: Project,
    origin: Origin,
    *,
    name: str | None = None,
    reason: str | None = None,
    kind: SourceKind | None = None,
    check: bool = True,
) -> CarryReport:
    name = origin.default_name if name is None else name
    if not re.fullmatch(NAME_PATTERN, name):
        raise Failure(
            f"An item cannot be called {name[:LONGEST_NAME]!r}.",
            f"Give --name up to {LONGEST_NAME} small letters and digits, with - or _ between them.",
        )
    with _editing(project, kind) as edit:
        for item in read_items(project):
            if item.name == name or (origin.pull_request and item.record.pull_request == origin.pull_request):
                raise Failure(
                    f"{item.name} is carried already, from {item.record.origin}.",
                    f"Take its newer commits with `{PROGRAM} carry --update {item.name}`. "
                    "For an item from another origin, give another --name.",
                )
        edit.load()
        edit.steps[name] = [each.step for each in edit.fetch(name, origin, reason)]
        return edit.run(check=check)


def update(
    project: Project,
    name: str | None,
    origin: Origin | None = None,
    *,
    reason: str | None = None,
    kind: SourceKind | None = None,
    check: bool = True,
) -> CarryReport:
    """With no name, every item that came from a pull request or a branch. `origin` replaces the recorded one."""
    with _editing(project, kind) as edit:
        moving = [item for item in read_items(project) if item.record.pull_request or item.record.branch]
        items = moving if name is None else [find_item(project, name)]
        edit.load()
        for item in items:
            record = item.record
            if not (origin or record.has_origin):
                raise Failure(f"{item.name} has no origin to update it from.", "Name one with --pr, --from or --patch.")
            theirs = edit.fetch(item.name, origin or Origin.of_record(project, record), reason)
            edit.steps[item.name] = _update_steps(edit.repo, record.taken, edit.commits_of(item.name), theirs)
        return edit.run(check=check)


def drop(project: Project, name: str, *, kind: SourceKind | None = None, check: bool = True) -> CarryReport:
    with _editing(project, kind) as edit:
        item = find_item(project, name).name
        edit.load()
        edit.steps[item] = [Drop(commit=commit) for commit in edit.commits_of(item)]
        return edit.run(check=check)


def refit(project: Project, *, kind: SourceKind | None = None, check: bool = True) -> CarryReport:
    """Merge every patch onto those before it, when the files no longer apply as they are."""
    with _editing(project, kind) as edit:
        series = load_series(project, edit.repo)
        with suppress(Failure):  # as far as it gets, it makes the files that a merge needs
            compose(edit.repo, edit.base, series)
        borrow_originals(edit.repo, series.changes, local_clones(edit.project))
        edit.steps[None] = [Pick.of_diff(edit.repo, change) for change in series.changes]
        return edit.run(check=check)


def resume(project: Project, going: Going = "continue", *, check: bool = True) -> CarryReport:
    with Transaction.stopped(project, "carry") as transaction:
        return _finish(transaction, going, check=check)


def _update_steps(repo: Repo, taken: list[str], ours: Mapping[str, Change], theirs: list[Offered]) -> list[Step]:
    """`taken` says what the origin had before. The user's edits, removals and patches of their own are kept."""
    known, subjects = ([line.partition(" ")[part] for line in taken] for part in (0, 2))
    before = {key: set(line.split(",")) for key, line in zip(_keys(subjects), known, strict=True)}
    ours = {commit: read_commit(repo, commit, change) for commit, change in identified(repo, ours).items()}
    mine = dict(zip(_keys(each.subject for each in ours.values()), ours, strict=True))
    offered = {identity for each in theirs for identity in each.identities}

    def is_as_taken(key: _Key, change: Change, *identities: str) -> bool:
        unordered = unordered_fingerprint(change.subject, change.body, b"".join(change.diffs))
        return not before.get(key, set()).isdisjoint([unordered, *identities])

    def is_edited(key: _Key, commit: str) -> bool:
        return not (ours[commit].identity in offered or is_as_taken(key, ours[commit], ours[commit].identity))

    steps: list[Step] = []
    for key, new in zip(_keys(each.change.subject for each in theirs), theirs, strict=True):
        commit, is_unchanged = mine.get(key), is_as_taken(key, new.change, *new.identities)
        if commit is None:
            steps += [] if is_unchanged else [new.step]
        elif is_unchanged and (is_edited(key, commit) or not _merges_differently(repo, new.step, commit)):
            steps.append(Pick(commit=commit))
        elif is_unchanged or (is_edited(key, commit) and (key in before or not taken)):
            steps += [new.step, Replace(commit=commit, contested=True)]
        else:
            steps.append(new.step)
            if is_edited(key, commit):
                continue  # it only shares a subject with a new commit of the origin
        mine.pop(key, None)
    own = {key: commit for key, commit in mine.items() if is_edited(key, commit)}
    return steps + [Pick(commit=commit, contested=key in before) for key, commit in own.items()]


def _merges_differently(repo: Repo, theirs: Pick, ours: str) -> bool:
    """A fingerprint misses a line that moves between like neighbours. Git sees it, but cannot say who moved it."""
    merged = None if theirs.loose else clean_merge(repo, f"{ours}^", f"{theirs.commit}^", theirs.commit)
    return merged not in (None, repo.tree_of(ours))


def _keys(subjects: Iterable[str]) -> Iterator[_Key]:
    counts: Counter[str] = Counter()
    for subject in subjects:
        counts[subject] += 1
        yield subject, counts[subject]


def _finish(transaction: Transaction, going: Going | None = None, *, check: bool = True) -> CarryReport:
    project, records = transaction.project, transaction.state.records
    before = [item.name for item in read_items(project)]
    transaction.merge(going, check=check)
    changed, items = transaction.write_merged(), list_items(project)
    if going != "skip" and (absent := records.keys() - {*before, *(item.name for item in items)}):
        raise Failure(
            f"The fork has all that {', '.join(absent)} changes, so it is not carried.", "Nothing was changed."
        )
    range_diff = "\n".join(filter(None, (_range_diff(transaction, name) for name in records)))
    return CarryReport(items, changed, transaction.dropped, range_diff, transaction.tests)


def _range_diff(transaction: Transaction, item: str) -> str:
    repo, state = transaction.tree.repo, transaction.state
    old, new = (
        [commit for commit, change in describe(repo, f"{state.old_base}..{tip}").items() if change.item == item]
        for tip in (state.old_tip, state.progress.tip)
    )
    if not (old and new) or old == new:
        return ""
    ranges = (f"{commits[0]}^..{commits[-1]}" for commits in (old, new))
    return f"{item}:\n" + repo.text("range-diff", "--creation-factor=200", *ranges)
