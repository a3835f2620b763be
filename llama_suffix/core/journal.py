"""Changes several files of a project together, and keeps each such change so that it can be taken back.

The journal is written before the first file is replaced. After a kill or a full disk, the next command finishes it.
"""

import base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import appearing, remove, remove_drafts, write_atomic
from llama_suffix.core.git import merge_text
from llama_suffix.core.reading import Stored, load_json

Files = dict[Path, bytes | None]  # None stands for no file

_PENDING, _DONE = ".llama-suffix-journal.json", ".change.json"


class _Written(Stored):
    format_name: ClassVar[str] = "journal"
    version: Literal[2] = 2
    number: int
    command: str
    created: list[str]  # the other files have a copy in the change's folder
    files: dict[str, str | None]  # by the path from the project, in base64


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def with_edits(path: Path, old: bytes | None, edited: bytes | None, new: bytes | None) -> tuple[bytes | None, bool]:
    """`new` with the edits that the user made to `old`, and whether they could be merged. A patch's text cannot."""
    if edited in (old, new):
        return new, True
    if old is not None and edited is not None and new is not None and path.suffix != ".patch":
        merged, is_clean = merge_text(old, edited, new)
        if is_clean:
            return merged, True
    return new, False


@dataclass(frozen=True)
class PastChange:
    number: int
    command: str
    before: Files
    after: Files


@dataclass(frozen=True)
class Journal:
    root: Path
    backups: Path  # a numbered folder for each change, with the files that it replaced
    state: Path  # of a stopped command, which ends with the next change

    @property
    def is_unfinished(self) -> bool:
        return (self.root / _PENDING).exists()

    @property
    def last_number(self) -> int:
        return max((int(path.parent.name) for path in self.backups.glob(f"{'[0-9]' * 6}/{_DONE}")), default=0)

    def past(self, number: int) -> PastChange:
        return self._load(self._folder(number) / _DONE)

    def write(self, command: str, files: Mapping[Path, bytes | None], earlier: Files | None = None) -> list[Path]:
        """Returns the files that changed. `earlier` is what some were before the edits that belong to this change."""
        before = {path: content_of(path) for path in files} | (earlier or {})
        changed = {path: new for path, new in files.items() if new != before[path]}
        if changed:
            change = PastChange(self.last_number + 1, command, {path: before[path] for path in changed}, changed)
            self._back_up(change)
            written = _Written(
                number=change.number,
                command=command,
                created=[self._name(path) for path in changed if before[path] is None],
                files={self._name(path): _encode(new) for path, new in changed.items()},
            )
            write_atomic(self.root / _PENDING, written.model_dump_json(), private=True)
            self._replace_files(change)
        remove(self.state)
        return list(changed)

    def finish(self) -> None:
        """Finish the change of an interrupted command."""
        remove_drafts(self.root)
        if not self.is_unfinished:
            return
        console.note("Finishing the changes of a command that was interrupted ...")
        written = load_json(_Written, self.root / _PENDING)
        if self._folder(written.number).exists():
            self._replace_files(self._load(self.root / _PENDING))
        else:  # without the copies of what it had read, all that differs is replaced after a new backup
            self.write(written.command, {self.root / name: _decode(text) for name, text in written.files.items()})
            remove(self.root / _PENDING)

    def _replace_files(self, change: PastChange) -> None:
        folder = self._folder(change.number)
        for path, new in [] if (folder / _DONE).exists() else change.after.items():
            self._replace(path, change.before[path], new, folder)
        remove_drafts(*{path.parent for path in change.after})
        for emptied in sorted({path.parent for path, new in change.after.items() if new is None}, reverse=True):
            with suppress(OSError):  # as git does, remove a folder with its last file
                emptied.rmdir()
        remove(self.state)
        write_atomic(folder / _DONE, (self.root / _PENDING).read_bytes())
        console.note(
            f"`{PROGRAM} undo --change {change.number}` takes this back. The files as they were are in {folder}"
        )
        remove(self.root / _PENDING)

    def _replace(self, path: Path, old: bytes | None, new: bytes | None, backup: Path) -> None:
        now = content_of(path)
        content, is_merged = with_edits(path, old, now, new)
        if not is_merged and now is not None:
            if path.suffix == ".patch" or new is None:
                return console.warn(f"{path} was edited meanwhile, so it keeps your version.")
            # The pin and the order of the patches must agree with the other files.
            write_atomic(backup / path.relative_to(self.root), now)
            console.warn(f"{path} was edited meanwhile, and is replaced. The undo below brings your version back.")
        elif content != new:
            console.warn(f"{path} was edited meanwhile, and keeps your edit.")
        if content != now:
            remove(path) if content is None else write_atomic(path, content)

    def _back_up(self, change: PastChange) -> None:
        folder = self._folder(change.number)
        remove(folder)  # of a command that was killed before it had written its journal
        with appearing(folder) as draft:
            draft.mkdir(mode=0o700)  # settings may be private
            for path, content in change.before.items():
                if content is not None:
                    write_atomic(draft / path.relative_to(self.root), content)

    def _folder(self, number: int) -> Path:
        return self.backups / f"{number:06}"

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _load(self, path: Path) -> PastChange:
        if not path.exists():
            raise Failure(
                f"{path.parent} is gone, so that change cannot be taken back.", "Name a later one with --change."
            )
        written = load_json(_Written, path)
        before = {name: content_of(self._folder(written.number) / name) for name in written.files}
        if lost := [name for name, content in before.items() if content is None and name not in written.created]:
            folder = self._folder(written.number)
            raise Failure(f"The copy of {lost[0]} in {folder} is gone.", "Put it back, or else delete that folder.")
        after = {self.root / name: _decode(text) for name, text in written.files.items()}
        return PastChange(written.number, written.command, {self.root / name: before[name] for name in before}, after)


def _encode(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


def _decode(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)
