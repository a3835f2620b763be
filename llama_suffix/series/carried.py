"""carried/ on disk: for each item a numbered folder, with its patch files and an item.toml that gives their origin."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, cast

from pydantic import Field

from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import typed
from llama_suffix.core.project import CONFIG, Project
from llama_suffix.core.reading import StrictWithPaths, load_toml, saved_like, toml_text

FOLDER = "carried"
RECORD = "item.toml"
LONGEST_NAME = 40
NAME_PATTERN = rf"[a-z0-9](?:[a-z0-9_-]{{0,{LONGEST_NAME - 2}}}[a-z0-9])?"
_STEP = 10  # leaves room to move a folder between two others


class Record(StrictWithPaths):
    """Where an item came from. One that was made in the work tree has no origin."""

    format_name: ClassVar[str] = "carried item"
    version: Literal[2] = 2
    reason: str | None = None
    pull_request: int | None = Field(default=None, gt=0)
    repository: str | None = None
    branch: str | None = None
    since: str | None = None  # the commit that the branch starts from, if the user named one
    file: str | None = None
    commit: str | None = None
    taken: list[str] = Field(default_factory=list)  # each commit's fingerprints and subject, as the origin had it

    @property
    def has_origin(self) -> bool:
        return bool(self.pull_request or self.branch or self.file)

    @property
    def origin(self) -> str:
        if self.pull_request:
            return f"pull request {self.pull_request} of {self.repository}"
        return f"branch {self.branch} of {self.repository}" if self.branch else self.file or "the work tree"


@dataclass(frozen=True)
class Item:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name.partition("-")[2]

    @property
    def patches(self) -> list[Path]:
        return sorted(self.folder.glob("*.patch"), key=lambda path: path.name)

    @property
    def record(self) -> Record:
        path = self.folder / RECORD
        return load_toml(Record, path) if path.exists() else Record()


def read_items(project: Project) -> list[Item]:
    """In the order in which they are applied."""
    root = project.root / FOLDER
    if not (project.root / CONFIG).exists():
        return []
    files = [path for pattern in ("*.patch", "*.diff", f"*/{RECORD}") for path in root.rglob(pattern)]
    for path in files:
        is_placed = path.parent.parent == root and re.fullmatch(rf"[0-9]{{4}}-{NAME_PATTERN}", path.parent.name)
        if not is_placed or path.suffix == ".diff":
            raise Failure(
                f"{path} is not part of an item: those are .patch files in folders such as {FOLDER}/0010-my-fix.",
                f"Rename it, or move it to {project.root} and run `{typed('carry', patch=project.root / path.name)}`.",
            )
    items = [Item(folder) for folder in sorted({path.parent for path in files})]
    names = [item.name for item in items]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise Failure(f"Two folders in {root} hold an item {twice}.", "Rename or delete one of them.")
    return items


def find_item(project: Project, wanted: str) -> Item:
    """By its name, its folder, or the number of its pull request."""
    items = read_items(project)
    for item in items:
        if wanted == item.name or Path(wanted).name == item.folder.name:
            return item
    for item in items:
        if wanted.removeprefix("#") == str(item.record.pull_request):
            return item
    known = f"These are carried: {', '.join(item.name for item in items)}." if items else "Nothing is carried."
    raise Failure(f"There is no carried item {wanted[:LONGEST_NAME]!r}.", known)


def folders_for(project: Project, names: Iterable[str]) -> dict[str, Path]:
    """Where the items go, in this order. Each keeps its folder unless that would sort wrongly."""
    present = {item.name: int(item.folder.name[:4]) for item in read_items(project)}
    folders, last = {}, 0
    for name in names:
        last = present[name] if present.get(name, 0) > last else last + _STEP
        folders[name] = project.root / FOLDER / f"{last:04}-{name}"
    return folders


def record_file(path: Path, record: Record) -> bytes:
    """The record, with the comments of the file that it replaces, and with its reason unless there is a new one."""
    import tomlkit  # a build with nothing to do must not load this
    from tomlkit.items import Array

    document = tomlkit.parse(toml_text(path, holds_paths=True) if path.exists() else "")
    for key, value in record.model_dump(exclude=set() if record.reason else {"reason"}).items():
        if not value:
            document.pop(key, None)
        elif document.get(key) != value:
            document[key] = value
            if isinstance(value, list):
                cast(Array, document[key]).multiline(True)
    return saved_like(path, document.as_string())


@dataclass(frozen=True)
class Listed:
    name: str
    origin: str
    commit: str | None
    reason: str | None
    folder: Path
    patches: list[str]


def list_items(project: Project) -> list[Listed]:
    return [
        Listed(
            item.name, record.origin, record.commit, record.reason, item.folder, [each.name for each in item.patches]
        )
        for item in read_items(project)
        for record in [item.record]
    ]
