"""From a tag, branch or commit that the user names to its pin."""

import re
from contextlib import suppress

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.settings import TAG_PATTERN, Pin, SourceKind
from llama_suffix.upstream import archive, history, source_cache, tested
from llama_suffix.upstream.source import Unreachable
from llama_suffix.upstream.tags import TagList, known_proofs, pin_at, tag_number

LATEST = "latest"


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
        raise Failure(f"{wanted} is no tag, and no source archive of it is known.", "Use `--source git`.")


def resolve_target(project: Project, wanted: str, forced: SourceKind | None) -> tuple[Pin, SourceKind]:
    """The pin for `--onto`, and the kind of source that has it."""
    require_revision(wanted, forced)
    if commit := tested.commit_named(wanted):
        kinds = [forced] if forced else list(source_cache.KINDS)
        return source_cache.first_reachable(kinds, lambda kind: (_tested_pin(project, commit, kind), kind))
    if not names_a_tag(wanted):
        with history.all_commits(project) as commits:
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
    with history.all_commits(project) as commits:
        try:
            return commits.pin(commits.find(commit))
        except Failure as lacking:  # a mirror that is behind
            raise Unreachable(lacking.cause, lacking.next_step) from None


def last_release_number(project: Project, forced: SourceKind | None = None) -> int:
    """Of the last tag known to be at or before the pin. Upstream is asked about a commit that has no description."""
    pin, known = project.pin, tested.known(project.pin.commit)
    release = pin.release or resolve_target(project, pin.commit or "", forced if known else "git")[0].release
    return tag_number(release or (known.after if known else "b0"))
