"""The upstream commits without a known tag that this release was tested on."""

import functools
from pathlib import Path

from llama_suffix.core.reading import Strict, load_toml
from llama_suffix.core.settings import Pin

SHORTEST_COMMIT = 7


class KnownCommit(Strict):
    after: str
    package: str
    archive_sha256: str


class Record(Strict):
    newest: str
    commits: dict[str, KnownCommit]


@functools.cache
def record() -> Record:
    return load_toml(Record, Path(__file__).with_suffix(".toml"))


def known(commit: str | None) -> KnownCommit | None:
    return record().commits.get(commit or "")


def commit_named(wanted: str) -> str | None:
    """The one of these commits that is meant by `tested`, or by the start of its hash."""
    if wanted == "tested":
        return record().newest
    found = [commit for commit in record().commits if commit.startswith(wanted.lower())]
    return found[0] if len(found) == 1 and len(wanted) >= SHORTEST_COMMIT else None


def newer_than(pin: Pin) -> str | None:
    """The newest tested commit, if the pin is known to be older."""
    newest = record().newest
    return newest if 0 < position(pin) <= int(record().commits[newest].after[1:]) else None


def position(pin: Pin) -> int:
    """Orders pins. It is the build number, or else the least that the number can be."""
    commit = known(pin.commit)
    return pin.number or (int(commit.after[1:]) + 1 if commit else 0)
