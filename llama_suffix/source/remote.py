"""Upstream's git repository, a mirror of it or a local clone."""

import re
import tempfile
from pathlib import Path

from llama_suffix import process
from llama_suffix.config import Pin
from llama_suffix.errors import Failure
from llama_suffix.gitrepo import Repo
from llama_suffix.source.model import Unreachable, without_credentials

PROBE_SECONDS = 10
_GIVE_UP_WHEN_STALLED = ("-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=30")


def location(pin: Pin) -> str:
    return pin.mirror or pin.url


def tag_commits(pin: Pin, pattern: str = "b*") -> dict[str, str]:
    """The commit of each b-tag that matches. This is also the quick test of whether git can be reached."""
    with tempfile.TemporaryDirectory() as folder:
        patterns = (f"refs/tags/{pattern}", f"refs/tags/{pattern}^{{}}")
        seconds = PROBE_SECONDS * (3 if "*" in pattern else 1)
        listing = _talk(Path(folder), pin, "ls-remote", "--tags", "--", location(pin), *patterns, timeout=seconds)
    # An annotated tag is listed twice, its commit last.
    return {tag: commit for commit, tag in re.findall(r"^(\w+)\trefs/tags/(b\d+)(?:\^\{\})?$", listing, re.M)}


def fetch_pin(pin: Pin, commit: str, into: Repo) -> str:
    tagged = tag_commits(pin, pin.tag).get(pin.tag)
    where = without_credentials(location(pin))
    if tagged not in (None, commit):
        raise Failure(
            f"Wrong commit: {pin.tag} is {tagged} in {where}, but the pin says {commit}.",
            "Correct upstream.commit or upstream.mirror; `invoke rebase --onto TAG` is the way to move the pin.",
        )
    fetch(pin, into, f"refs/tags/{pin.tag}" if tagged else commit, "--depth=1")
    if into.resolve("FETCH_HEAD") != commit:
        raise Failure(f"{where} did not send the pinned commit {commit}.", "Check upstream.mirror.")
    (into.path / "FETCH_HEAD").unlink()  # it names the mirror
    return commit


def fetch(pin: Pin, into: Repo, ref: str, *options: str) -> None:
    _talk(into.path, pin, "-c", "fetch.unpackLimit=1", "fetch", "-q", "--no-tags", *options, "--", location(pin), ref)


def _talk(folder: Path, pin: Pin, *args: str, timeout: float | None = None) -> str:
    repo = Repo(folder, shielded=False)
    argv = repo.argv(*_GIVE_UP_WHEN_STALLED, *args)
    where = without_credentials(location(pin))
    try:
        done = process.run(argv, cwd=folder, env=repo.environment(), timeout=timeout, check=False, guarded=not timeout)
    except Failure as error:
        raise Unreachable(f"Cannot reach {where}: {error.cause}", "Check the connection, and try again.") from None
    if done.returncode == 0:
        return done.stdout
    process.raise_if_disk_full(done.stderr, folder)
    said = without_credentials(done.stderr).strip().split("\n")
    reason = next((line for line in said if line.startswith("fatal: ")), said[-1]).removeprefix("fatal: ")
    if re.search(r"error: 429|rate limit", done.stderr, re.I):
        raise Unreachable(f"{where} is limiting requests: {reason}", "Wait, or set upstream.mirror to a local clone.")
    raise Unreachable(f"Cannot fetch from {where}: {reason}", "Check the connection and upstream.mirror.")
