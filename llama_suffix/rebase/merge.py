"""Replays the fork's commits on another base: plain ones by three-way merge, generated ones by rendering."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from pydantic import Field

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.reading import Strict
from llama_suffix.rebase import loose, picking
from llama_suffix.rebase.retirement import Retirement
from llama_suffix.series.change import Change, describe_one, series_base
from llama_suffix.series.compose import commit_generated
from llama_suffix.series.render import AnchorFailure, Templates
from llama_suffix.series.worktree import remove_stale_locks


class SeriesDoesNotFit(Failure):
    """The patches do not fit the new base as they are."""

    def __init__(self, kind: str, patch: Change, files: list[str], detail: str) -> None:
        super().__init__(f"{kind.capitalize()} in the patch {patch.label}:\n{detail}")
        self.kind = kind
        self.files = files


class TakenDifferently(SeriesDoesNotFit):
    def __init__(self, heading: str, patches: list[Change], files: list[str], difference: str) -> None:
        super().__init__("different version", patches[0], files, difference)
        labels = "".join(f"  {patch.label}\n" for patch in patches)
        self.cause = f"{heading}:\n{labels}{difference}"
        self.count = len(patches)


class Progress(Strict):
    """How far a replay has come: enough to take it up again after a kill."""

    base: str
    tip: str
    pending: list[str]
    loose: list[str] = Field(default_factory=list)  # those that only hold a diff
    amends: list[str] = Field(default_factory=list)  # those that go into the commit before them
    rivals: list[str] = Field(default_factory=list)  # those that the user edited, and their origin changed or removed
    kept: list[str] = Field(default_factory=list)  # those that the user wants although there is another version
    conflicted: list[str] = Field(default_factory=list)  # the files in which pending[0] waits for the user
    disputed: int = 0  # how many wait for the user to choose between them and the other version
    dropped: list[str] = Field(default_factory=list)  # subjects of the series
    retired: list[tuple[str, str]] = Field(default_factory=list)  # items and subjects


@dataclass(frozen=True)
class Merger:
    repo: Repo
    templates: Templates
    retirement: Retirement | None = None
    keeps_retired: bool = False  # as empty commits
    _changes: dict[str, Change] = field(default_factory=dict)

    @staticmethod
    def open(tree: Path) -> Repo:
        remove_stale_locks(tree)
        repo = Repo.create(tree)
        for name in ("rerere.enabled", "rerere.autoUpdate"):
            repo.run("config", name, "true")
        return repo

    def steps(self, progress: Progress) -> Iterator[Progress]:
        """Yields after each patch, with its tip checked out, and once more before it stops for the user."""
        if progress.conflicted:
            yield (progress := self._take_resolution(progress))
        if progress.disputed:
            kept = progress.kept + progress.pending[: progress.disputed]
            yield (progress := progress.model_copy(update={"kept": kept, "disputed": 0}))
        picking.check_out(self.repo, progress.tip)
        while progress.pending:
            change = self._change(progress.pending[0])
            try:
                if change.template:
                    progress = self._render(progress, change)
                else:
                    self._require_no_rival(progress, change)
                    progress = self._retire(progress) or self._pick(progress, change)
            except TakenDifferently as stop:
                yield progress.model_copy(update={"disputed": stop.count})
                raise
            except SeriesDoesNotFit as stop:
                if not (taken := self._count_taken_upstream(progress)):
                    if not change.template:
                        yield progress.model_copy(update={"conflicted": stop.files})
                    raise
                progress = self._leave_out(progress, taken)
            yield progress

    def skip(self, progress: Progress) -> Progress:
        """Leave out what the replay stopped at."""
        return self._leave_out(progress, progress.disputed or 1)

    def _change(self, commit: str) -> Change:
        if commit not in self._changes:
            self._changes[commit] = describe_one(self.repo, commit)
        return self._changes[commit]

    def _rest_of_item(self, progress: Progress) -> list[str]:
        """The pending commits of the item, or of the series, that comes next."""
        item = self._change(progress.pending[0]).item
        return list(
            takewhile(lambda each: each not in progress.loose and self._change(each).item == item, progress.pending)
        )

    def _require_no_rival(self, progress: Progress, change: Change) -> None:
        """What the origin had before is not stored, so only the user can tell their edits from its old lines."""
        commit, tip = progress.pending[0], progress.tip
        if commit not in progress.rivals or commit in progress.kept:
            return
        tree, conflicts = picking.forced_pick(self.repo, tip, commit)
        if conflicts or tree != self.repo.tree_of(tip):
            lines = ["This is what yours would change in the origin's version:"]
            lines += picking.show_difference(self.repo, tip, tree, conflicts)
            heading = "The origin has changed or removed a commit that you have edited or ported"
            raise TakenDifferently(heading, [change], conflicts, "\n".join(f"  {line}" for line in lines))

    def _retire(self, progress: Progress) -> Progress | None:
        first = progress.pending[0]
        if not (self.retirement and self._change(first).item) or first in progress.kept:
            return None
        patches = {commit: self._change(commit) for commit in self._rest_of_item(progress)}
        taken = self.retirement.examine(progress.tip, patches)
        if taken and taken.difference:
            disputed = list(patches.values())[: taken.count]
            raise TakenDifferently("Upstream has taken a different version of", disputed, taken.files, taken.difference)
        return self._advance(progress, progress.tip, taken.count) if taken else None

    def _render(self, progress: Progress, change: Change) -> Progress:
        upstream = series_base(self.repo, progress.base, progress.tip)
        try:
            with self.repo.scratch_index(progress.tip) as index:
                tip = commit_generated(index, upstream, progress.tip, change, self.templates)
        except AnchorFailure as error:
            raise SeriesDoesNotFit("missing anchor", change, [error.file], f"  {error.cause}") from None
        if not self.keeps_retired and self.repo.tree_of(tip) == self.repo.tree_of(progress.tip):
            tip = progress.tip
        picking.check_out(self.repo, tip)
        return self._advance(progress, tip)

    def _pick(self, progress: Progress, change: Change) -> Progress:
        commit = progress.pending[0]
        if commit in progress.loose:
            conflicts = picking.apply_diff(self.repo, change.subject, loose.unwrap(self.repo, commit))
        else:
            conflicts = picking.merge(self.repo, change.subject, "cherry-pick", "--no-commit", commit)
        if conflicts:
            raise self._conflict(change, conflicts)
        return self._commit_index(progress, change)

    def _conflict(self, change: Change, files: list[str]) -> SeriesDoesNotFit:
        return SeriesDoesNotFit("conflict", change, files, picking.show_hunks(self.repo.path, files))

    def _take_resolution(self, progress: Progress) -> Progress:
        change = self._change(progress.pending[0])
        if files := picking.unresolved(self.repo.path, progress.conflicted):
            raise self._conflict(change, files)
        # `git mergetool` leaves .orig files behind.
        if strays := self.repo.lines("ls-files", "--others", "--exclude-standard", "--exclude=*.orig"):
            raise Failure(
                f"{self.repo.path} has files that git does not track: {', '.join(strays)}.",
                "`git add` those that belong to the patch, delete the rest, and continue.",
            )
        self.repo.run("rerere")
        self.repo.run("add", "--update")
        return self._commit_index(progress, change)

    def _commit_index(self, progress: Progress, change: Change) -> Progress:
        tree, tip = self.repo.text("write-tree"), progress.tip
        if progress.pending[0] in progress.amends:
            tip = self.repo.text("rev-parse", f"{tip}^")
        if tree != self.repo.tree_of(tip):
            tip = change.commit(self.repo, tree, tip)
        self.repo.run("update-ref", "--no-deref", "HEAD", tip)
        return self._advance(progress, tip)

    def _leave_out(self, progress: Progress, count: int) -> Progress:
        picking.check_out(self.repo, progress.tip)
        return self._advance(progress, progress.tip, count)

    def _advance(self, progress: Progress, tip: str, count: int = 1) -> Progress:
        done, pending = progress.pending[:count], progress.pending[count:]
        gone = [self._change(each) for each in done if tip == progress.tip and each not in progress.amends]
        update = {
            "tip": tip,
            "pending": pending,
            # With nothing left to go into, an amendment is a patch of its own.
            "amends": [each for each in progress.amends if not (gone and [each] == pending[:1])],
            "conflicted": [],
            "disputed": 0,
            "dropped": progress.dropped + [each.subject for each in gone if not each.item],
            "retired": progress.retired + [(each.item, each.subject) for each in gone if each.item],
        }
        return progress.model_copy(update=update)

    def _count_taken_upstream(self, progress: Progress) -> int:
        """Upstream may have merged several patches as one, after which the first alone conflicts."""
        commits = self._rest_of_item(progress)
        for count in range(len(commits), 0, -1):
            ends = f"{commits[0]}^", commits[count - 1]
            if self.repo.commits(*ends) == commits[:count] and picking.has_change(self.repo, progress.tip, *ends):
                return count
        return 0
