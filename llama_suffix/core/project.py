"""Where a project's inputs are, and where the tool puts what it makes."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from llama_suffix.core import fingerprints
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import locked
from llama_suffix.core.journal import Journal
from llama_suffix.core.reading import Stored, load_json
from llama_suffix.core.settings import Config, Pin, load_config

CONFIG = "fork.toml"
LOCAL_CONFIG = "fork.local.toml"
RESOURCES = ("patches", "templates", "buildenv", "ci", CONFIG)

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the resources inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

# Object paths take about 170 of the 260 characters that Windows compilers accept.
_LONGEST_WINDOWS_ROOT = 70


def cache_dir() -> Path:
    """The per-user cache, which all projects share."""
    chosen = os.environ.get("LLAMA_SUFFIX_CACHE")
    return Path(chosen).resolve() if chosen else platformdirs.user_cache_path("llama-suffix", appauthor=False)


def default_work_dir(root: Path, platform: str = sys.platform) -> Path:
    if platform == "win32" and len(str(root)) > _LONGEST_WINDOWS_ROOT:
        # Shells and editors spell one folder in different cases. The first release named its folder by the spelling.
        as_spelt, resolved = (cache_dir() / fingerprints.of_values(str(each))[:8] for each in (root, root.resolve()))
        return as_spelt if as_spelt.exists() else resolved
    return root / ".work"


def find_root() -> Path:
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / CONFIG).exists() or (folder / LOCAL_CONFIG).exists() or here.is_relative_to(folder / ".work"):
            return folder
    return here


class _Stopped(Stored):
    command: str = "rebase"


@dataclass(frozen=True)
class Workspace:
    """A source tree with its builds. All have one layout, so that ccache sees the same relative paths."""

    root: Path

    @property
    def tree(self) -> Path:
        return self.root / "tree"

    @property
    def stages(self) -> Path:
        return self.root / "stages"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def drafter_caches(self) -> Path:
        return self.root / "drafter-caches"

    @property
    def promotions(self) -> Path:
        return self.root / "promotions"

    @property
    def backups(self) -> Path:
        return self.root / "backups"

    @property
    def pull_requests(self) -> Path:
        return self.root / "pull-requests"

    @property
    def rebase_state(self) -> Path:
        """Exists while a `rebase`, `carry` or `upgrade` is in progress."""
        return self.root / "rebase" / "state.json"

    def stopped_command(self) -> str | None:
        """The command that waits for --continue or --abort."""
        return load_json(_Stopped, self.rebase_state).command if self.rebase_state.exists() else None

    def require_no_rebase(self) -> None:
        if command := self.stopped_command():
            raise Failure(
                f"A run of `{command}` is in progress.",
                f"Run `{PROGRAM} {command} --continue`, or `{PROGRAM} {command} --abort`.",
            )

    def build_dir(self, profile: str) -> Path:
        return self.root / "b" / profile

    def nested(self, name: str) -> "Workspace":
        return Workspace(self.root / name)

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.root / "lock", str(self.root))


@dataclass(frozen=True)
class Project:
    root: Path
    config: Config
    named_mirror: str | None = None  # on the command line

    @classmethod
    def at(cls, root: Path) -> "Project":
        """The project in `root`; a folder with no fork.toml uses the bundled pin and series."""
        shared = root / CONFIG if (root / CONFIG).exists() else BUNDLED / CONFIG
        return cls(root, load_config(shared, root / LOCAL_CONFIG))

    @classmethod
    def find(cls) -> "Project":
        return cls.at(find_root())

    @contextmanager
    def locked(self) -> Iterator["Project"]:
        """Hold the work folder's lock, with the project as the command before this one has left it."""
        with self.workspace.lock():
            self.journal.finish()
            yield Project.at(self.root).with_mirror(self.named_mirror)

    @property
    def pin(self) -> Pin:
        """The pin, with a mirror that is a folder made absolute."""
        pin = self.config.upstream
        is_folder = pin.mirror and "://" not in pin.mirror and self.path(pin.mirror).is_dir()
        return pin.model_copy(update={"mirror": str(self.path(pin.mirror))}) if pin.mirror and is_folder else pin

    def with_mirror(self, mirror: str | None) -> "Project":
        """This project with a mirror from the command line, where a relative path starts at the current folder."""
        if mirror is None:
            return self
        named = str(Path(mirror).resolve()) if "://" not in mirror and Path(mirror).is_dir() else mirror
        pin = self.config.upstream.model_copy(update={"mirror": named})
        return Project(self.root, self.config.model_copy(update={"upstream": pin}), named)

    @property
    def workspace(self) -> Workspace:
        chosen = self.config.build.work_dir
        return Workspace(self.path(chosen) if chosen else default_work_dir(self.root))

    @property
    def journal(self) -> Journal:
        return Journal(self.root, self.workspace.backups, self.workspace.rebase_state)

    def path(self, setting: str) -> Path:
        """A path from the settings, where a relative one starts at the project."""
        return (self.root / Path(setting).expanduser()).resolve()

    def resource(self, name: str) -> Path:
        """One of RESOURCES: the project's own copy, else the bundled one."""
        own = self.root / name
        return own if (self.root / CONFIG).exists() and own.exists() else BUNDLED / name

    def require_editable(self) -> None:
        if self.resource("patches") != self.root / "patches":
            raise Failure(
                f"{self.root} has no series of its own to change.", "Run `llama-suffix init` for an editable copy."
            )
