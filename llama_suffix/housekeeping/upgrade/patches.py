"""The three-way merge of the series, patch by patch: the old release's, the user's, and the new release's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llama_suffix.core.files import scratch_folder, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.housekeeping.releases import Release
from llama_suffix.rebase.merge import Progress
from llama_suffix.rebase.picking import forced_pick
from llama_suffix.series.change import Change
from llama_suffix.series.compose import changes_in, commit_plain
from llama_suffix.series.patch_folder import read_series

Commits = Mapping[Change, str]


@dataclass(frozen=True)
class Step:
    """One patch, on each side that has it."""

    old: Change | None = None
    ours: Change | None = None
    new: Change | None = None

    @property
    def subject(self) -> str:
        return next(side.subject for side in (self.ours, self.new, self.old) if side)

    @property
    def is_edited(self) -> bool:
        """A generated patch is edited in its template."""
        return bool(self.old and self.ours and not self.ours.template and self.ours.essence != self.old.essence)

    @property
    def is_as_released(self) -> bool:
        return not self.is_edited and bool(self.old) == bool(self.ours)

    @property
    def action(self) -> str | None:
        """None where the release changes nothing."""
        old, ours, new = (side and side.essence for side in (self.old, self.ours, self.new))
        if new in (old, ours):
            return None
        if not ours:
            return "stays removed" if old else "added"
        if not new:
            return "removed, and your edits become a patch of their own" if self.is_edited else "removed"
        return "merged with your edits" if self.is_edited else "updated"


def series_in(folder: Path) -> list[Change]:
    with scratch_folder() as nowhere:
        files = read_series(folder, with_retired=True).items()
        return [change for name, content in files for change in changes_in(Repo(nowhere), name, content)]


def series_of(release: Release) -> list[Change]:
    with scratch_folder() as folder:
        for name, content in release.items():
            if name.startswith("patches/"):
                write_atomic(folder / name, content)
        return series_in(folder / "patches")


def match_up(old: Sequence[Change], ours: Sequence[Change], new: Sequence[Change]) -> list[Step]:
    """In the new release's order. A patch of the user's follows the one that it followed, or stays at the end."""
    before, after = ({_key(change): change for change in side} for side in (old, new))
    missing = {key: change for key, change in before.items() if key not in map(_key, ours)}
    mine: dict[str, Change] = {}
    for change in ours:
        key = _key(change)
        if key not in before and not change.template:  # it may be one of the release's with another subject
            key = next((name for name, each in missing.items() if each.files == change.files and name not in mine), key)
        is_both_sides_own = key not in before and key in after and after[key].essence != change.essence
        mine[f"{len(mine)} {key}" if key in mine or (is_both_sides_own and not change.template) else key] = change
    order, place = list(after), 0
    keys = list(mine)
    for position, key in enumerate(keys):
        if key not in after:
            is_trailing = not any(later in after for later in keys[position:])
            order.insert(len(order) if is_trailing else place, key)
        place = order.index(key) + 1
    return [Step(before.get(key), mine.get(key), after.get(key)) for key in order]


def _key(change: Change) -> str:
    return f"templates/{change.template}" if change.template else change.subject


def commit_each(repo: Repo, base: str, changes: Sequence[Change]) -> dict[Change, str]:
    """The patches as they are stored, generated ones too. A plain one that changes nothing is left out."""
    commits, tip = {}, base
    with repo.scratch_index(base) as index:
        for change in changes:
            parent, tip = tip, commit_plain(index, tip, change)
            if tip != parent:
                commits[change] = tip
    return commits


def replay_of(
    repo: Repo, start: Progress, steps: Sequence[Step], old: Commits, ours: Commits, new: Commits
) -> Progress:
    """What to merge onto the carried items. `old` needs to hold only the patches that the user edited."""
    pending: list[str] = []
    amends: list[str] = []
    at_the_end: list[str] = []
    for step in steps:
        mine = ours.get(step.ours) if step.ours else None
        if step.old and not mine:
            continue
        if mine and (not (step.old or step.new) or _needs_no_change(step)):
            pending.append(mine)
            continue
        pending += [new[step.new]] if step.new else []
        if mine and step.old and step.ours and step.is_edited:
            edits = _edits(repo, _message_for_edits(step.old, step.ours, step.new), old[step.old], mine)
            (pending if step.new else at_the_end).append(edits)
            amends += [edits] if step.new else []
    return start.model_copy(update={"pending": pending + at_the_end, "amends": amends})


def _needs_no_change(step: Step) -> bool:
    """The user's commit is then the better one, as it already fits their pin and carried items."""
    if not (step.old and step.new and step.old.essence == step.new.essence):
        return False
    return step.is_edited or step.old.diffs == step.new.diffs


def _message_for_edits(old: Change, ours: Change, new: Change | None) -> Change:
    if new is None:
        return replace(ours, subject=f"Edits to: {ours.subject}", body="The patch that they were made in is gone.")
    subject = new.subject if ours.subject == old.subject else ours.subject
    return replace(ours, subject=subject, body=new.body if ours.body == old.body else ours.body)


def _edits(repo: Repo, change: Change, released: str, edited: str) -> str:
    """A commit that leads from the release's patch, in the place of the user's, to the user's."""
    unedited, _ = forced_pick(repo, f"{edited}^", released)
    return change.commit(repo, repo.tree_of(edited), change.commit(repo, unedited, None))
