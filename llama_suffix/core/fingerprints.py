"""Fingerprints, all SHA-256. Manifests, run records and llama-swap entries store them, so none may ever change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def of_bytes(pieces: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as stream:
        return of_bytes(iter(lambda: stream.read(1 << 20), b""))


def of_values(*values: object) -> str:
    return of_bytes([repr(values).encode()])


def stamp(path: Path) -> tuple[str, int, int] | None:
    """A value that changes when the file does, for files that are too large to read at every command."""
    return (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def of_stamps(path: Path) -> str:
    """Changes when a file, or any file in a folder, does."""
    return of_values(*map(stamp, sorted(path.rglob("*")) if path.is_dir() else [path]))
