"""What is known about a verified copy of upstream, and what proves one."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project, cache_dir
from llama_suffix.core.reading import Strict, load_toml, validate
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.upstream import tested

TAG_ARCHIVES = "llama-cpp-bin"
ARCHIVE_MARK = "imported from a source archive"

# Not every command that needs the source has --source, and without that flag git has been tried already.
USE_GIT = "To use git, leave out `--source archive`, or set upstream.mirror if upstream cannot be reached."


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


class Proofs(Strict):
    commit: str | None = None
    archive_sha256: str | None = None


class _KnownTags(Strict):
    version: Literal[1] = 1
    tags: dict[str, Proofs] = Field(default_factory=dict)


def known_proofs(project: Project, tag: str) -> Proofs:
    path = project.resource("ci") / "known-tags.toml"
    return (load_toml(_KnownTags, path) if path.exists() else _KnownTags()).tags.get(tag, Proofs())


def pin_at(
    project: Project, tag: str | None, commit: str | None, archive_sha256: str | None, described: str | None = None
) -> Pin:
    """Another pin, to be fetched from the same places as the project's."""
    fields = {"tag": tag, "commit": commit, "archive_sha256": archive_sha256, "described": described}
    return validate(Pin, project.pin.model_dump() | fields, f"The pin of {tag or commit}")
