"""Which tags upstream has, and the pin of a tag, branch or commit that the user names."""

import re
from contextlib import suppress
from dataclasses import dataclass

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import again
from llama_suffix.core.project import Project
from llama_suffix.core.settings import TAG_PATTERN, Pin, SourceKind
from llama_suffix.upstream import archive, releases, remote, source_cache, tested
from llama_suffix.upstream.source import USE_GIT, Unreachable, known_proofs, pin_at

_RELEASES_ASKED = 10  # GitHub allows 60 anonymous calls an hour

LATEST = "latest"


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
                f"Try again later, or run {again(onto=newest[0])}. The gate then builds stock itself.",
            )
        if tag != newest[0]:
            console.note(f"Taking {tag}, since the newest tag has no release yet. `--onto {newest[0]}` takes that one.")
        return tag

    def pin(self, wanted: str) -> Pin:
        tag = self._latest() if wanted == "latest" and self.proofs else wanted
        if tag not in self.proofs:
            nearest = ", ".join(sorted(self.tags, key=lambda each: abs(tag_number(each) - tag_number(tag)))[:3])
            fix = f"Upstream skips some numbers. The nearest tags are {nearest}." if nearest else "Check the mirror."
            raise Failure(f"There is no tag {tag} in {'git' if self.kind == 'git' else 'the source archives'}.", fix)
        known = known_proofs(self.project, tag)
        if self.kind == "archive":
            return pin_at(self.project, tag, known.commit, known.archive_sha256 or self.proofs[tag])
        if known.commit not in (None, self.proofs[tag]):
            console.warn(f"{tag} is {self.proofs[tag]} in this repository, but {known.commit} in ci/known-tags.toml.")
        return pin_at(self.project, tag, self.proofs[tag], known.archive_sha256)


def names_a_tag(wanted: str) -> bool:
    """A short commit can look like a tag, but upstream is far from a million builds."""
    return wanted == LATEST or (len(wanted) < tested.SHORTEST_COMMIT and bool(re.fullmatch(TAG_PATTERN, wanted)))


def require_revision(wanted: str, forced: SourceKind | None) -> None:
    if not re.fullmatch(r"\w[\w./+@~^-]{0,199}", wanted):
        raise Failure(
            f"{wanted[:40]!r} is not an upstream tag, branch or commit.",
            "Give a tag such as b10825, a branch such as master, a commit, latest or tested.",
        )
    if forced == "archive" and not (names_a_tag(wanted) or tested.commit_named(wanted)):
        raise Failure(f"{wanted} is no tag, and no source archive of it is known.", USE_GIT)


def resolve_target(project: Project, wanted: str, forced: SourceKind | None) -> tuple[Pin, SourceKind]:
    """The pin for `--onto`, and the kind of source that has it."""
    require_revision(wanted, forced)
    if commit := tested.commit_named(wanted):
        kinds = [forced] if forced else list(source_cache.KINDS)
        return source_cache.first_reachable(kinds, lambda kind: (_tested_pin(project, commit, kind), kind))
    if not names_a_tag(wanted):
        with remote.all_commits(project) as commits:
            return commits.pin(commits.find(wanted)), "git"
    known = known_proofs(project, wanted)
    if forced == "archive" and known.archive_sha256:
        return pin_at(project, wanted, known.commit, known.archive_sha256), forced
    tag_list = TagList.fetch(project, forced)
    pin = tag_list.pin(wanted)
    if not (pin.archive_sha256 or forced or pin.mirror):
        with suppress(Failure):  # the archive is only the new pin's fallback
            pin = pin_at(project, pin.tag, pin.commit, archive.tag_hashes(pin).get(pin.name))
    return pin, tag_list.kind


def _tested_pin(project: Project, commit: str, kind: SourceKind) -> Pin:
    """Only git can tell the commit's tag, or how far it is from one."""
    if kind == "archive":
        return project.pin if project.pin.commit == commit else pin_at(project, None, commit, None)
    with remote.all_commits(project) as commits:
        try:
            return commits.pin(commits.find(commit))
        except Failure as lacking:  # a mirror that is behind
            raise Unreachable(lacking.cause, lacking.next_step) from None


def last_release_number(project: Project, forced: SourceKind | None = None) -> int:
    """Of the last tag known to be at or before the pin. Upstream is asked about a commit that has no description."""
    pin, known = project.pin, tested.known(project.pin.commit)
    release = pin.release or resolve_target(project, pin.commit or "", forced if known else "git")[0].release
    return tag_number(release or (known.after if known else "b0"))
