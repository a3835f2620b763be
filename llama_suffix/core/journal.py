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
from llama_suffix.core.errors import PROGRAM
from llama_suffix.core.files import appearing, remove, remove_drafts, write_atomic
from llama_suffix.core.git import merge_text
from llama_suffix.core.reading import Stored, load_json

Files = dict[Path, bytes | None]  # None stands for no file

_PENDING, _DONE = ".llama-suffix-journal.json", ".change.json"


class _Written(Stored):
    format_name: ClassVar[str] = "journal"
    version: Literal[2] = 2
    command: str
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
        folder = self._folder(number)
        command, after = self._load(folder / _DONE)
        return PastChange(number, command, {path: self._copy_in(folder, path) for path in after}, after)

    def write(self, command: str, files: Mapping[Path, bytes | None], earlier: Files | None = None) -> list[Path]:
        """Returns the files that changed. `earlier` is what some were before the edits that belong to this change."""
        before = {path: content_of(path) for path in files} | (earlier or {})
        changed = {path: new for path, new in files.items() if new != before[path]}
        if changed:
            self._back_up({path: before[path] for path in changed})
            encoded = {path.relative_to(self.root).as_posix(): _encode(new) for path, new in changed.items()}
            write_atomic(self.root / _PENDING, _Written(command=command, files=encoded).model_dump_json(), private=True)
            self._replace_files(changed)
        remove(self.state)
        return list(changed)

    def finish(self) -> None:
        """Finish the change of an interrupted command."""
        remove_drafts(self.root)
        if not self.is_unfinished:
            return
        console.note("Finishing the changes of a command that was interrupted ...")
        command, files = self._load(self.root / _PENDING)
        # Without the copies of what the command had read, all that differs is replaced after a new backup.
        self._replace_files(files) if self._folder(self.last_number + 1).exists() else self.write(command, files)
        remove(self.root / _PENDING)

    def _replace_files(self, files: Files) -> None:
        number = self.last_number + 1
        folder = self._folder(number)
        for path, new in files.items():
            self._replace(path, new, folder)
        remove_drafts(*{path.parent for path in files})
        for emptied in sorted({path.parent for path, new in files.items() if new is None}, reverse=True):
            with suppress(OSError):  # as git does, remove a folder with its last file
                emptied.rmdir()
        remove(self.state)
        write_atomic(folder / _DONE, (self.root / _PENDING).read_bytes())
        console.note(f"`{PROGRAM} undo --change {number}` takes this back. The files as they were are in {folder}")
        remove(self.root / _PENDING)

    def _replace(self, path: Path, new: bytes | None, backup: Path) -> None:
        old, now = self._copy_in(backup, path), content_of(path)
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

    def _back_up(self, files: Files) -> None:
        folder = self._folder(self.last_number + 1)
        remove(folder)  # of a command that was killed before it had written its journal
        with appearing(folder) as draft:
            draft.mkdir(mode=0o700)  # settings may be private
            for path, content in files.items():
                if content is not None:
                    write_atomic(draft / path.relative_to(self.root), content)

    def _folder(self, number: int) -> Path:
        return self.backups / f"{number:06}"

    def _copy_in(self, folder: Path, path: Path) -> bytes | None:
        return content_of(folder / path.relative_to(self.root))

    def _load(self, path: Path) -> tuple[str, Files]:
        written = load_json(_Written, path)
        return written.command, {self.root / name: _decode(text) for name, text in written.files.items()}


def _encode(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


def _decode(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)
