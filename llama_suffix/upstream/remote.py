"""Upstream's git repository, a mirror of it or a local clone. It has the history that the cached sources lack."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import remove, scratch_folder
from llama_suffix.core.git import GitFailure, Repo
from llama_suffix.core.process import TimedOut
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SHORT_COMMIT, TAG_PATTERN, Pin, SourceKind
from llama_suffix.upstream.source import Unreachable, known_proofs, pin_at

PROBE_SECONDS = 10
_GIVE_UP_WHEN_STALLED = ("-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=30")

WITHOUT_FILES = "--filter=blob:none"  # git fetches a file later, if it needs one
_WITHOUT_TREES = "--filter=tree:0"
_EVERYTHING = ("+refs/heads/*:refs/heads/*", "+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")


def location(pin: Pin) -> str:
    return pin.mirror or pin.url


def tag_commits(pin: Pin, pattern: str = "b*") -> dict[str, str]:
    """The commit of each b-tag that matches. This is also the quick test of whether git can be reached."""
    patterns = (f"refs/tags/{pattern}", f"refs/tags/{pattern}^{{}}")
    listing = _list_refs(location(pin), *patterns, seconds=PROBE_SECONDS * (3 if "*" in pattern else 1))
    # An annotated tag is listed twice, its commit last.
    return {tag: commit for commit, tag in re.findall(r"^(\w+)\trefs/tags/(b\d+)(?:\^\{\})?$", listing, re.M)}


def fetch_pin(pin: Pin, commit: str, into: Repo) -> str:
    tagged = tag_commits(pin, pin.name).get(pin.name)
    where = console.without_credentials(location(pin))
    if tagged not in (None, commit):
        raise Failure(
            f"Wrong commit: {pin.tag} is {tagged} in {where}, but the pin says {commit}.",
            "Correct upstream.commit or upstream.mirror, or empty upstream.tag if the commit has none. "
            f"To move to that tag, restore the pin and run `{PROGRAM} rebase --onto {pin.tag}`.",
        )
    fetch(location(pin), into, [f"refs/tags/{pin.tag}" if tagged else commit], "--depth=1")
    if into.resolve("FETCH_HEAD") != commit:
        raise Failure(f"{where} did not send the pinned commit {commit}.", "Check upstream.mirror.")
    remove(into.path / "FETCH_HEAD")  # it names the mirror
    return commit


def fetch(url: str, into: Repo, refs: Sequence[str], *options: str) -> None:
    _talk(into.path, url, "-c", "fetch.unpackLimit=1", "fetch", "-q", "--no-tags", *options, "--", url, *refs)


def has_ref(url: str, ref: str, seconds: float = PROBE_SECONDS * 3) -> bool:
    return bool(_list_refs(url, ref, seconds=seconds))


def _list_refs(url: str, *patterns: str, seconds: float) -> str:
    tags_only = ["--tags"] if patterns[0].startswith("refs/tags/") else []  # upstream has a ref for each pull request
    with scratch_folder() as folder:
        return _talk(folder, url, "ls-remote", *tags_only, "--", url, *patterns, timeout=seconds)


def _talk(folder: Path, url: str, *args: str, timeout: float | None = None) -> str:
    where = console.without_credentials(url)
    try:
        repo = Repo(folder, shielded=False)
        return repo.run(*_GIVE_UP_WHEN_STALLED, *args, timeout=timeout, slow=not timeout).decode(errors="replace")
    except GitFailure as error:
        said = console.without_credentials(error.output).strip()
    except TimedOut as error:
        raise Unreachable(f"Cannot reach {where}: {error.cause}", "Check the connection, and try again.") from None
    lines = said.split("\n")
    reason = next((line for line in lines if line.startswith("fatal: ")), lines[-1]).removeprefix("fatal: ")
    if re.search(r"error: 429|rate limit", said, re.I):
        raise Unreachable(f"{where} is limiting requests: {reason}", "Wait, or set upstream.mirror to a local clone.")
    raise Unreachable(f"Cannot fetch from {where}: {reason}", "Check the connection and upstream.mirror.")


@contextmanager
def repository_for(url: str) -> Iterator[tuple[Repo, bool]]:
    """The local clone, or else an empty repository to fetch into; and whether it is that one."""
    if Path(url).is_dir():
        yield Repo(Path(url), shielded=False), False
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
        url = location(self.project.pin)
        found = self.repo.first_of([wanted, f"refs/remotes/origin/{wanted}"])
        if found is None and self.is_fetched:
            with suppress(Unreachable):  # a commit or a ref that is on no branch, such as a pull request's
                fetch(url, self.repo, [wanted], _WITHOUT_TREES)
                found = self.repo.resolve("FETCH_HEAD")
        if found is None:
            raise Failure(
                f"{console.without_credentials(url)} has no tag, branch or commit {wanted}.",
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
    url = location(project.pin)
    with repository_for(url) as (repo, is_empty):
        if is_empty:
            tag_commits(project.pin, project.pin.name)  # it gives up soon if nobody answers
            console.note("Fetching the list of upstream's commits ...")
            fetch(url, repo, _EVERYTHING, _WITHOUT_TREES)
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
    url = location(newer)
    with repository_for(url) as (repo, is_empty):
        span = None
        with suppress(Failure):
            if is_empty:
                span = _fetch_span(url, repo, older, newer)
            elif (old := repo.first_of(older.revisions)) and (new := repo.first_of(newer.revisions)):
                span = Span(repo, [new, f"^{old}"])
        yield span


def _fetch_span(url: str, repo: Repo, older: Pin, newer: Pin) -> Span:
    wanted = newer.revisions[-1:]
    if older.release:
        fetch(url, repo, wanted, WITHOUT_FILES, f"--shallow-exclude=refs/tags/{older.release}")
    # One more, or the oldest commit would seem to have created every file.
    fetch(url, repo, wanted, WITHOUT_FILES, *(["--deepen=1"] if older.release else []))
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
