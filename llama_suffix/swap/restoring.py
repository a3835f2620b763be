"""Puts llama-swap back as it was. What is owed is on disk from before anything is changed until it is done."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from llama_suffix.core import console, fingerprints, reaper
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import remove, rename
from llama_suffix.core.process import GUARD_GROUP
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import StoredFile
from llama_suffix.swap.api import READY
from llama_suffix.swap.config import SwapConfig, group_of, may_evict
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.control import Control

_APART = GUARD_GROUP
if sys.platform == "win32":  # closing a console ends every process that shares it
    _APART = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}

# Nothing is imported until its standard input closes without a word, which is when the command has died.
_PROGRAM = """
import sys
if not sys.stdin.buffer.read():
    from pathlib import Path
    sys.path.insert(0, sys.argv[1])
    from llama_suffix.core.project import Project
    from llama_suffix.swap.reservation import restore_after_kill
    restore_after_kill(Project.at(Path(sys.argv[2])))
"""


class TentativeChange(BaseModel):
    file: Path
    backup: Path
    sha256: str  # of what was written
    backup_sha256: str | None = None  # None where it was not noted
    fields: dict[str, list[str]] = Field(default_factory=dict)  # that were set, by entry
    seals: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, file: ConfigFile) -> "TentativeChange":
        seals = {id: file.seal_of(id, names) for id, names in file.fields_set.items()}
        new, old, backup = fingerprints.of_bytes([file.content]), fingerprints.of_bytes([file.original]), file.back_up()
        return cls(file=file.path, backup=backup, sha256=new, backup_sha256=old, fields=file.fields_set, seals=seals)

    @property
    def has_backup(self) -> bool:
        return self.backup.exists() and self.backup_sha256 in (None, fingerprints.of_file(self.backup))

    def undone(self) -> bytes | None:
        """The file without this change and with any later edits, if the two can be told apart."""
        if not self.has_backup:
            return None
        with suppress(Failure, FileNotFoundError):
            if fingerprints.of_file(self.file) == self.sha256:
                return self.backup.read_bytes()
            file = ConfigFile.read(self.file)
            if self.seals and all(file.seal_of(id, names) == self.seals[id] for id, names in self.fields.items()):
                for id, names in self.fields.items():
                    file.take_fields(id, names, ConfigFile.read(self.backup))
                return file.content
        return None

    def put_back(self, content: bytes) -> None:
        try:
            ConfigFile.read(self.file).write(content)
        except OSError:
            if content != self.backup.read_bytes():
                raise
            rename(self.backup, self.file.resolve())  # this needs no room on the disk


class Owed(StoredFile):
    version: Literal[1] = 1
    models: list[str]
    newcomers: list[str] = Field(default_factory=list)  # that traffic loaded meanwhile, and we unloaded
    profile: str | None = None
    changes: list[TentativeChange] = Field(default_factory=list)
    reload_by: float = 0  # until this time, a reload may still come and unload everything
    server: list[str] = Field(default_factory=list)  # the process of ours that last used the cards

    def note(self, **changes: object) -> None:
        """While things are put back. The file only serves after a kill, so a full disk is no reason to stop."""
        with suppress(OSError):
            self.update(**changes)


def owed_file(url: str) -> Path:
    """Per user and not per project, since all projects share the one llama-swap."""
    return cache_dir() / "swap" / f"{fingerprints.of_values(url)[:16]}.json"


class Ledger:
    """What is owed to one llama-swap, and the steps that put it back. Hold the lock of its file."""

    def __init__(self, control: Control) -> None:
        self.control, file = control, owed_file(control.swap.url)
        try:
            self.owed = Owed.at(file) if file.exists() else Owed(file=file, models=[])
        except Failure as failure:
            cause = f"What an earlier command still has to put back in llama-swap is unknown. {failure.cause}"
            raise Failure(cause, "Check llama-swap's config and its loaded models, then delete that file.") from None

    def restore(self) -> None:
        """Raises a Failure unless, at the end, llama-swap runs all that it ran before."""
        if not self.owed.file.exists():
            return
        try:
            if self.owed.server and reaper.identify(int(self.owed.server[0])) == self.owed.server:
                reaper.kill_tree(int(self.owed.server[0]))
            unwritten = self._undo_changes()
            if not self.control.is_stopped():
                self._await_reload()
                self._load_again()
        except (Failure, OSError) as error:
            models = ", ".join(self.owed.models) or "its config"
            raise Failure(
                f"llama-swap has not loaded {models} again. {error}",
                f"Check llama-swap, where {models} is not loaded, then run `{PROGRAM} restore`. "
                f"To give up on that, delete {self.owed.file}.",
            ) from None
        if unwritten:
            raise Failure(
                f"The config could not be put back. {unwritten}",
                f"Correct that, then run `{PROGRAM} restore`. Until then the entry as it was is not loaded.",
            )
        remove(self.owed.file)
        self.owed = Owed(file=self.owed.file, models=[])

    def _await_reload(self) -> None:
        if self.owed.reload_by:
            self.control.await_reload(self.control.feed.streams, self.owed.reload_by)

    def _undo_changes(self) -> OSError | None:
        """Returns what kept a file from being written. Its change then stays owed."""
        stays = list(self.owed.changes)

        def write() -> None:
            for each in reversed(self.owed.changes):
                if (content := each.undone()) is not None:
                    each.put_back(content)
                    stays.remove(each)

        if any(each.undone() is not None for each in stays):
            say("Putting the config back ...")
            with suppress(Failure):  # the file goes back even if llama-swap is down
                self._await_reload()
                self.control.unload_for_reload()
            self.owed.note(reload_by=self.control.reload_deadline())
            try:
                self.control.reloads_after(write)
            except OSError as error:
                return error
            self.owed.note(reload_by=0)
        for each in stays:
            if not each.has_backup:
                say(f"The backup {each.backup} is missing or damaged, so any change to {each.file} stays. Check it.")
            elif each.file.exists() and each.file.read_bytes() != each.backup.read_bytes():
                say(f"{each.file} was edited meanwhile, so the change to it stays. The old text is in {each.backup}.")
        self.owed.note(changes=[])
        return None

    def _load_again(self) -> None:
        self.put_profile_back()
        known = self.control.known_models()
        for gone in set(self.owed.models) - known:
            say(f"llama-swap no longer has the model {gone}.")
        wanted = [model for model in self.owed.models if model in known]
        newcomers = dict.fromkeys([*self.owed.newcomers, *self.control.settled()])
        try:
            config = SwapConfig.of(self.control.project)
        except Failure:
            config = SwapConfig({})
        wanted.sort(key=lambda model: not group_of(config, model).exclusive)

        failures: dict[str, str] = {}
        # One load may evict another, and so may traffic or the preload hook.
        for _ in range(len(wanted) + 1):
            running = self.control.settled()
            for model in (each for each in wanted if running.get(each) != READY and each not in failures):
                say(f"Loading {model} ...")
                try:
                    self.load_model(model)
                except Failure as failure:
                    failures[model] = failure.cause
        running = self.control.settled()
        for model in (each for each in newcomers if each in known and each not in wanted):
            if model not in running and not any(may_evict(config, model, each) for each in running):
                with suppress(Failure):
                    self.load_model(model)
                    running = self.control.settled()
        if missing := [model for model in wanted if running.get(model) != READY]:
            causes = [failures.get(model, f"{model} does not stay loaded.") for model in missing]
            raise Failure(" ".join(causes))

    def put_profile_back(self) -> None:
        """A reload clears it."""
        if wanted := self.owed.profile:
            active, known = self.control.swap.profiles()
            if not active and wanted in known:
                self.control.swap.activate(wanted)

    def load_model(self, model: str) -> None:
        swap = self.control.swap
        if name := swap.name_for(model):
            return self.control.load(model, name)
        # The active profile redirects every name of the model.
        profile, _ = swap.profiles()
        self.owed.note(profile=profile)
        swap.activate(None)
        try:
            return self.control.load(model, model)
        finally:
            swap.activate(profile)


def say(message: str) -> None:
    """A closed terminal or pipe must not keep production from coming back."""
    with suppress(OSError, SystemExit):
        console.note(message)


@contextmanager
def guarded(root: Path, owed: Path) -> Iterator[None]:
    argv = [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2]), str(root)]
    log, is_dismissed = owed.with_suffix(".log"), True
    with log.open("wb") as stream:
        guardian = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=stream, stderr=stream, **_APART)
    try:
        yield
    except KeyboardInterrupt:
        is_dismissed = not owed.exists()  # else the restoring itself was interrupted
        raise
    finally:
        with suppress(OSError):
            if is_dismissed:
                guardian.communicate(b"done")
            elif guardian.stdin:
                guardian.stdin.close()
                say(f"llama-swap is being put back in the background. The log of that is {log}.")
