"""What is known about a verified copy of upstream."""

from pathlib import Path

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import Strict
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.upstream import tested

TAG_ARCHIVES = "llama-cpp-bin"
ARCHIVE_MARK = "imported from a source archive"


class Unreachable(Failure):
    """The other side did not answer, as opposed to answering wrongly."""


class Source(Strict):
    kind: SourceKind
    tag: str | None
    proof: str  # the commit for git, the sha256 for an archive
    base: str  # the commit that holds the tree, here

    @property
    def repository(self) -> Path:
        return cached_repository(self.kind, self.tag, self.proof)

    @property
    def package(self) -> str | None:
        return package_of(self.tag, self.base) if self.kind == "archive" else None

    def satisfies(self, pin: Pin, kind: SourceKind | None) -> bool:
        return kind in (None, self.kind) and (self.tag, self.proof) == (pin.tag, proof_for(pin, self.kind))


def proof_for(pin: Pin, kind: SourceKind) -> str | None:
    """Only tags and tested commits have archives."""
    if kind == "git":
        return pin.commit
    return known.archive_sha256 if (known := tested.known(pin.commit)) else pin.tag and pin.archive_sha256


def package_of(tag: str | None, commit: str | None) -> str:
    """The source archive, as pip would name it."""
    return known.package if (known := tested.known(commit)) else f"{TAG_ARCHIVES}=={(tag or '')[1:]}.0.0"


def cached_repository(kind: SourceKind, tag: str | None, proof: str) -> Path:
    return cache_dir() / "sources" / f"{tag or 'commit'}-{kind}-{proof}"
