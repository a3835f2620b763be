"""Finds a pull request or a branch, and tells its own commits from upstream's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.settings import Pin
from llama_suffix.upstream import remote

_TIP, _MASTER = "refs/wanted", "refs/remotes/upstream/master"
_RELEASE_TAGS = ("--exclude=b*[!0-9]*", "--tags=b[0-9]*")
_NAME_THE_START = "name the commit that it starts from with --since."


@dataclass(frozen=True)
class Branch:
    repo: Repo
    tip: str
    commits: list[str]  # its own, oldest first, without merges
    merges: list[str]
    last_upstream: str  # the newest of upstream's commits in it
    is_ahead_of_pin: bool  # whether the pin lacks that commit


def where_pull_request_is(pin: Pin, number: int) -> tuple[str, str]:
    """The repository and the ref. An ordinary clone, which often serves as the mirror, has no pull requests."""
    ref = f"refs/pull/{number}/head"
    places = list(dict.fromkeys([remote.location(pin), pin.url]))
    for place in places:
        if remote.has_ref(place, ref):
            return place, ref
    raise Failure(
        f"There is no pull request {number} in {console.without_credentials(' or '.join(places))}.",
        "Check the number. Issues share the numbers of pull requests.",
    )


@contextmanager
def opened(pin: Pin, location: str, name: str, since: str | None) -> Iterator[Branch]:
    shown = f"{name} in {console.without_credentials(location)}"
    with remote.repository_for(location) as (repo, is_empty):
        if is_empty:
            console.note(f"Fetching {shown} ...")
            upstream = remote.location(pin)
            master = "refs/heads/master" if Path(upstream).is_dir() else "HEAD"
            remote.fetch(location, repo, [f"{name}:{_TIP}"], remote.WITHOUT_FILES)
            remote.fetch(upstream, repo, [f"{master}:{_MASTER}"], remote.WITHOUT_FILES)
        tip = repo.first_of([_TIP] if is_empty else [f"refs/heads/{name}", name, f"refs/remotes/origin/{name}"])
        if tip is None:
            raise Failure(f"{location} is not a git clone with a branch {name}.", "Check --from and --branch.")
        if since is None:
            theirs = [*_RELEASE_TAGS, *([_MASTER] if is_empty else _masters(repo, pin, name, tip))]
            theirs += filter(None, map(repo.resolve, [*pin.revisions, "refs/tags/base"]))
        elif start := repo.resolve(since):
            theirs = [start]
        else:
            raise Failure(f"There is no commit {since} below {shown}.", "Check --since.")
        yield _own_part(repo, pin, tip, theirs, shown)


def _masters(clone: Repo, pin: Pin, name: str, tip: str) -> list[str]:
    """If upstream is not among the clone's remotes, any master will do for it, unless that is the user's own work."""
    if masters := remote.upstream_masters(clone, pin):
        return masters
    if (clone.attempt("rev-parse", "--symbolic-full-name", name) or name).endswith("/master"):
        return []
    masters = clone.lines("for-each-ref", "--format=%(objectname)", "refs/heads/master", "refs/remotes/*/master")
    return [master for master in masters if not clone.is_ancestor(tip, master)]


def _own_part(repo: Repo, pin: Pin, tip: str, theirs: list[str], shown: str) -> Branch:
    listing = repo.lines("rev-list", "--topo-order", "--reverse", "--parents", tip, "--not", *theirs, "--")
    parents = {commit: others for commit, *others in map(str.split, listing)}
    if not parents:
        raise Failure(
            f"{shown} has no commits that upstream lacks.",
            f"If upstream has merged it after your pin, run `{PROGRAM} rebase --onto latest`. Or {_NAME_THE_START}",
        )
    if not all(parents.values()):
        raise Failure(
            f"The history of {shown} does not reach a commit that is known to be upstream's.",
            f"If the clone is shallow, run `git fetch --unshallow --tags` there. Or {_NAME_THE_START}",
        )
    boundary = {parent for others in parents.values() for parent in others} - parents.keys()
    last_upstream = repo.lines("merge-base", "--independent", *sorted(boundary))[0]
    pinned = repo.first_of(pin.revisions)
    return Branch(
        repo,
        tip,
        commits=[commit for commit, others in parents.items() if len(others) == 1],
        merges=[commit for commit, others in parents.items() if len(others) > 1],
        last_upstream=last_upstream,
        is_ahead_of_pin=pinned is not None and not repo.is_ancestor(last_upstream, pinned),
    )
