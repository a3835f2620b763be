"""The three-way merge of an upgrade, patch by patch and file by file: the old release, the user's, and the new one."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llama_suffix.core.files import scratch_folder, write_atomic
from llama_suffix.core.git import Repo, merge_text
from llama_suffix.core.reading import saved_like
from llama_suffix.series.change import Change
from llama_suffix.series.compose import changes_in
from llama_suffix.series.patch_folder import read_series
from llama_suffix.stack.picking import forced_pick
from llama_suffix.stack.releases import Release, files_under
from llama_suffix.stack.steps import Pick, Replace, Step

CONFLICT = "conflicts with your edits"

_FOLDERS = ("templates", "buildenv", "ci")
_GROUPS = "patches/groups.toml"

Commits = Mapping[Change, str]


@dataclass(frozen=True)
class Patch:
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
        return bool(self.old and self.ours and not self.ours.template and self.ours.identity != self.old.identity)

    @property
    def is_as_released(self) -> bool:
        return not self.is_edited and bool(self.old) == bool(self.ours)

    @property
    def action(self) -> str | None:
        """None where the release changes nothing."""
        old, ours, new = (side and side.identity for side in (self.old, self.ours, self.new))
        if new in (old, ours):
            return None
        if not ours:
            return "stays removed" if old else "added"
        if not new:
            return "removed, and your edits become a patch of their own" if self.is_edited else "removed"
        return "merged with your edits" if self.is_edited else "updated"


def series_in(folder: Path) -> list[Change]:
    with scratch_folder() as nowhere:
        files = read_series(folder).items()
        changes = [change for name, content in files for change in changes_in(Repo(nowhere), name, content)]
        return [change.identified_by_its_diff(Repo(nowhere)) for change in changes]


def series_of(release: Release) -> list[Change]:
    with scratch_folder() as folder:
        for name, content in release.items():
            if name.startswith("patches/"):
                write_atomic(folder / name, content)
        return series_in(folder / "patches")


def match_up(old: Sequence[Change], ours: Sequence[Change], new: Sequence[Change]) -> list[Patch]:
    """In the new release's order. A patch of the user's follows the one that it followed, or stays at the end."""
    before, after = ({_key(change): change for change in side} for side in (old, new))
    missing = {key: change for key, change in before.items() if key not in map(_key, ours)}
    mine: dict[str, Change] = {}
    for change in ours:
        key = _key(change)
        if key not in before and not change.template:  # it may be one of the release's with another subject
            key = next((name for name, each in missing.items() if each.files == change.files and name not in mine), key)
        is_both_sides_own = key not in before and key in after and after[key].identity != change.identity
        mine[f"{len(mine)} {key}" if key in mine or (is_both_sides_own and not change.template) else key] = change
    order, place = list(after), 0
    keys = list(mine)
    for position, key in enumerate(keys):
        if key not in after:
            is_trailing = not any(later in after for later in keys[position:])
            order.insert(len(order) if is_trailing else place, key)
        place = order.index(key) + 1
    return [Patch(before.get(key), mine.get(key), after.get(key)) for key in order]


def _key(change: Change) -> str:
    return f"templates/{change.template}" if change.template else change.subject


def upgrade_steps(
    repo: Repo, patches: Sequence[Patch], old: Callable[[], Commits], ours: Commits, new: Commits
) -> list[Step]:
    """What to merge onto the carried items. `old` is asked only if the user's patch differs from it."""
    steps: list[Step] = []
    at_the_end: list[Step] = []
    for patch in patches:
        mine = ours.get(patch.ours) if patch.ours else None
        if patch.old and not mine:
            continue
        if mine and _is_same(patch.old, patch.new):  # the user's commit already fits their pin and carried items
            steps.append(Pick(commit=mine))
            continue
        steps += [Pick(commit=new[patch.new])] if patch.new else []
        if mine and patch.old and patch.ours and not (patch.ours.template or _is_same(patch.old, patch.ours)):
            unedited, _ = forced_pick(repo, f"{mine}^", old()[patch.old])
            if unedited != repo.tree_of(mine) or (patch.new and patch.is_edited):
                change = _message_for_edits(patch.old, patch.ours, patch.new)
                edits = change.commit(repo, repo.tree_of(mine), change.commit(repo, unedited, None))
                steps.append(Replace(commit=edits)) if patch.new else at_the_end.append(Pick(commit=edits))
    return steps + at_the_end


def _is_same(one: Change | None, other: Change | None) -> bool:
    """To the byte. Whether other patches differ in effect is left to git's merge."""
    return (one and (one.subject, one.body, one.diffs)) == (other and (other.subject, other.body, other.diffs))


def _message_for_edits(old: Change, ours: Change, new: Change | None) -> Change:
    if new is None:
        return replace(ours, subject=f"Edits to: {ours.subject}", body="The patch that they were made in is gone.")
    subject = new.subject if ours.subject == old.subject else ours.subject
    return replace(ours, subject=subject, body=new.body if ours.body == old.body else ours.body)


def _own(root: Path, files: Release) -> Release:
    """A project that lacks one of the folders uses the installed one, and must go on doing so."""
    folders = tuple(f"{name}/" for name in _FOLDERS if (root / name).is_dir())
    return {name: content for name, content in files.items() if name == _GROUPS or name.startswith(folders)}


def read_definitions(root: Path) -> Release:
    return _own(root, files_under(root))


def merge_definitions(root: Path, old: Release, new: Release) -> tuple[Release, dict[str, str]]:
    """All templates, profiles, definitions and groups as they are to be, and what happens to those that change."""
    old, new, files = _own(root, old), _own(root, new), read_definitions(root)
    actions = {}
    for name in sorted(old.keys() | new.keys()):
        base, theirs, ours = (_as_written(side.get(name)) for side in (old, new, files))
        if theirs in (base, ours):
            continue
        if ours == base and theirs is None:
            actions[name] = "removed"
            del files[name]
        elif ours == base:
            actions[name] = "added" if base is None else "updated"
            files[name] = saved_like(root / name, new[name].decode(errors="surrogateescape").replace("\r\n", "\n"))
        elif theirs is None or ours is None:
            actions[name] = "stays deleted" if ours is None else "kept for your edits, though the release removes it"
        else:
            text, is_clean = merge_text(base or b"", ours, theirs)
            actions[name] = "merged with your edits" if is_clean else CONFLICT
            files[name] = saved_like(root / name, text.decode(errors="surrogateescape"))
    return files, actions


def _as_written(saved: bytes | None) -> bytes | None:
    """What an editor or git on Windows did to a file is no edit."""
    return saved and saved.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").rstrip(b"\n") + b"\n"
