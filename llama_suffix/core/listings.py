"""Which files in a folder this tool put there. Any other file, and any that has changed since, is the user's."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from llama_suffix.core import fingerprints
from llama_suffix.core.files import appearing, locked, write_atomic
from llama_suffix.core.reading import Stored

_FOLDER = "folder"


class Listing(Stored):
    """The manifest of a folder that is no stage. It lies beside the folder, which others copy or embed as it is."""

    version: Literal[1] = 1
    files: dict[str, str]


def listing_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.files.json")


def write_listing(folder: Path, draft: Path) -> None:
    files = {path.relative_to(draft).as_posix(): _mark(path) for path in draft.rglob("*")}
    write_atomic(listing_of(folder), Listing(files=files).model_dump_json())


def made_once(folder: Path, what: str, make: Callable[[Path], object]) -> Path:
    """A folder of the cache. If it is not there, `make` creates it at the path that it is given."""
    with nullcontext() if folder.exists() else locked(folder.parent / "lock", what):
        if not folder.exists():
            with appearing(folder) as draft:
                make(draft)
                write_listing(folder, draft)
    return folder


def unlisted(folder: Path, files: Mapping[str, str], prefix: str = "") -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if (name := prefix + path.name) not in files or files[name] != _mark(path):
            found.append(path)
        elif files[name] == _FOLDER:
            found += unlisted(path, files, f"{name}/")
    return found


def all_but(path: Path, kept: Collection[Path]) -> list[Path]:
    """What to remove, so that only `kept` is left of `path`. Folders come before the files that may list them."""
    if not any(each.is_relative_to(path) for each in kept):
        return [path]
    inside = [] if path in kept else sorted(path.iterdir(), key=lambda each: (each.is_file(), each))
    return [part for each in inside for part in all_but(each, kept)]


def _mark(path: Path) -> str:
    if path.is_symlink():
        return f"link to {path.readlink()}"
    return fingerprints.of_file(path) if path.is_file() else _FOLDER
