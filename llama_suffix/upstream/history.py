"""Upstream's history, which the cached sources lack. It is read from a local clone, or fetched for the moment."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SHORT_COMMIT, TAG_PATTERN, Pin, SourceKind
from llama_suffix.upstream import remote
from llama_suffix.upstream.source import Unreachable
from llama_suffix.upstream.tags import known_proofs, pin_at

WITHOUT_FILES = "--filter=blob:none"  # git fetches a file later, if it needs one
_WITHOUT_TREES = "--filter=tree:0"
_EVERYTHING = ("+refs/heads/*:refs/heads/*", "+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")


@contextmanager
def repository_for(location: str) -> Iterator[tuple[Repo, bool]]:
    """The local clone, or else an empty repository to fetch into; and whether it is that one."""
    if Path(location).is_dir():
        yield Repo(Path(location), shielded=False), False
        return
    with scratch_folder() as folder:
        yield replace(Repo.create(folder, bare=True), shielded=False), True


@dataclass(frozen=True)
class Commits:
    """All of upstream's commits, tags and branches."""

    project: Project
    repo: Repo
    is_fetched: bool

    def find(self, wanted: str) -> str:
        location = remote.location(self.project.pin)
        found = self.repo.first_of([wanted, f"refs/remotes/origin/{wanted}"])
        if found is None and self.is_fetched:
            with suppress(Unreachable):  # a commit or a ref that is on no branch, such as a pull request's
                remote.fetch(location, self.repo, [wanted], _WITHOUT_TREES)
                found = self.repo.resolve("FETCH_HEAD")
        if found is None:
            raise Failure(
                f"{console.without_credentials(location)} has no tag, branch or commit {wanted}.",
                "Check the name. If it is in a clone of yours, fetch there, and name that clone with --mirror.",
            )
        return found

    def pin(self, commit: str) -> Pin:
        said = self.repo.attempt("describe", "--tags", "--long", "--match=b[0-9]*", "--exclude=b*[!0-9]*", commit)
        found = re.fullmatch(rf"({TAG_PATTERN})-(\d+)-g\w+", said or "")
        if found and found[2] == "0":
            return pin_at(self.project, found[1], commit, known_proofs(self.project, found[1]).archive_sha256)
        described = f"{found[1]}-{found[2]}-g{commit[:SHORT_COMMIT]}" if found else None
        return pin_at(self.project, None, commit, None, described)

    def path(self, start: str, end: str) -> list[str]:
        """The commits from one to the other, with both. Between two branches it goes down one, and up the other."""
        down, up = (self.repo.lines("rev-list", "--first-parent", a, f"^{b}") for a, b in ((start, end), (end, start)))
        fork = self.repo.attempt("merge-base", start, end)
        return list(dict.fromkeys([start, *down, *filter(None, [fork]), *reversed(up), end]))


@contextmanager
def all_commits(project: Project) -> Iterator[Commits]:
    location = remote.location(project.pin)
    with repository_for(location) as (repo, is_empty):
        if is_empty:
            remote.tag_commits(project.pin, project.pin.name)  # it gives up soon if nobody answers
            console.note("Fetching the list of upstream's commits ...")
            remote.fetch(location, repo, _EVERYTHING, _WITHOUT_TREES)
        yield Commits(project, repo, is_empty)


@dataclass(frozen=True)
class Span:
    """The commits that upstream made between two pins."""

    repo: Repo
    revisions: list[str]

    def log(self, *options: str, files: list[str] | None = None) -> str:
        return self.repo.text("log", "--no-show-signature", *options, *self.revisions, "--", *files or [])


@contextmanager
def between(older: Pin, newer: Pin, kind: SourceKind) -> Iterator[Span | None]:
    """None where that history cannot be had, as when the source is an archive."""
    if kind != "git":
        yield None
        return
    location = remote.location(newer)
    with repository_for(location) as (repo, is_empty):
        span = None
        with suppress(Failure):
            if is_empty:
                span = _fetch_span(location, repo, older, newer)
            elif (old := repo.first_of(older.revisions)) and (new := repo.first_of(newer.revisions)):
                span = Span(repo, [new, f"^{old}"])
        yield span


def _fetch_span(location: str, repo: Repo, older: Pin, newer: Pin) -> Span:
    wanted = newer.revisions[-1:]
    if older.release:
        remote.fetch(location, repo, wanted, WITHOUT_FILES, f"--shallow-exclude=refs/tags/{older.release}")
    # One more, or the oldest commit would seem to have created every file.
    remote.fetch(location, repo, wanted, WITHOUT_FILES, *(["--deepen=1"] if older.release else []))
    fetched = repo.lines("rev-list", "FETCH_HEAD")
    return Span(repo, [fetched[0], f"^{older.commit}" if older.commit in fetched else "--min-parents=1"])


def upstream_masters(clone: Repo, pin: Pin) -> list[str]:
    """Upstream's master as a clone last saw it, if upstream or the mirror is one of its remotes."""
    repository = "/".join(pin.url.removesuffix(".git").split("/")[-2:])
    mirror = Path(pin.mirror).as_posix().removesuffix(".git") if pin.mirror else repository
    masters = []
    for name in clone.lines("remote"):
        url = Path(clone.text("remote", "get-url", name)).as_posix().removesuffix(".git")
        if url.endswith((repository, "ggerganov/llama.cpp", mirror)):
            masters.append(clone.resolve(f"refs/remotes/{name}/master"))
    return list(filter(None, masters))
