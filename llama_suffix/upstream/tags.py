"""Which tags upstream has, and the pin of each."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Strict, load_toml, validate
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.upstream import archive, releases, remote, source_cache

_RELEASES_ASKED = 10  # GitHub allows 60 anonymous calls an hour


class Proofs(Strict):
    commit: str | None = None
    archive_sha256: str | None = None


class _KnownTags(Strict):
    version: Literal[1] = 1
    tags: dict[str, Proofs] = Field(default_factory=dict)


def tag_number(tag: str) -> int:
    return int(tag[1:])


@dataclass(frozen=True)
class TagList:
    """Upstream's tags as one kind of source lists them."""

    project: Project
    kind: SourceKind
    proofs: dict[str, str]

    @classmethod
    def fetch(cls, project: Project, forced: SourceKind | None) -> "TagList":
        def listed_by(kind: SourceKind) -> TagList:
            return cls(project, kind, (remote.tag_commits if kind == "git" else archive.tag_hashes)(project.pin))

        return source_cache.first_reachable([forced] if forced else list(source_cache.KINDS), listed_by)

    @property
    def tags(self) -> list[str]:
        return sorted(self.proofs, key=tag_number)

    def _latest(self) -> str:
        """The newest tag with a release, which the gate, a graft and the web UI download."""
        newest = self.tags[::-1][:_RELEASES_ASKED]
        if self.kind != "git" or not releases.are_published_for(self.project.pin.url):
            return newest[0]
        try:
            tag = next((tag for tag in newest if releases.is_ready(tag, self.project.config.build.profile)), None)
        except Failure as failure:
            console.warn(f"{failure.cause} Taking {newest[0]}, which may not have a release yet.")
            return newest[0]
        if tag is None:
            raise Failure(
                f"None of the tags from {newest[-1]} to {newest[0]} has a release for this machine.",
                f"Try again later, or name a tag: with `--onto {newest[0]}`, the gate builds stock itself.",
            )
        if tag != newest[0]:
            console.note(f"Taking {tag}, since the newest tag has no release yet. `--onto {newest[0]}` takes that one.")
        return tag

    def pin(self, wanted: str) -> Pin:
        tag = self._latest() if wanted == "latest" and self.proofs else wanted
        if tag not in self.proofs:
            nearest = sorted(self.tags, key=lambda each: abs(tag_number(each) - tag_number(tag)))[:3]
            raise Failure(
                f"There is no tag {tag} in {'git' if self.kind == 'git' else 'the source archives'}.",
                f"Upstream skips some numbers. The nearest tags are {', '.join(nearest)}."
                if nearest
                else "Check the mirror.",
            )
        known = known_proofs(self.project, tag)
        if self.kind == "archive":
            return pin_at(self.project, tag, known.commit, known.archive_sha256 or self.proofs[tag])
        if known.commit not in (None, self.proofs[tag]):
            console.warn(f"{tag} is {self.proofs[tag]} in this repository, but {known.commit} in ci/known-tags.toml.")
        return pin_at(self.project, tag, self.proofs[tag], known.archive_sha256)


def known_proofs(project: Project, tag: str) -> Proofs:
    path = project.resource("ci") / "known-tags.toml"
    return (load_toml(_KnownTags, path) if path.exists() else _KnownTags()).tags.get(tag, Proofs())


def pin_at(
    project: Project, tag: str | None, commit: str | None, archive_sha256: str | None, described: str | None = None
) -> Pin:
    """Another pin, to be fetched from the same places as the project's."""
    fields = {"tag": tag, "commit": commit, "archive_sha256": archive_sha256, "described": described}
    return validate(Pin, project.pin.model_dump() | fields, f"The pin of {tag or commit}")
