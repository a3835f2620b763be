"""One small bare repository for each verified source. It appears whole or not at all."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import appearing, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.listings import made_once
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.upstream import archive, remote
from llama_suffix.upstream.source import TAG_ARCHIVES, USE_GIT, Source, Unreachable, cached_repository, proof_for

Result = TypeVar("Result")
KINDS: tuple[SourceKind, ...] = ("git", "archive")
_BASE = "refs/heads/suffix"


def obtain(pin: Pin, forced: SourceKind | None = None) -> Source:
    """The pin's source: from the cache with no network, else from git, else from the archive."""
    if not (proofs := {kind: proof for kind, proof in _proofs(pin).items() if forced in (None, kind)}):
        if forced == "archive" and not pin.tag:
            raise Failure(f"{pin.name} has no tag, and no source archive of it is known.", USE_GIT)
        missing = {"git": "commit", "archive": "archive_sha256", None: "commit or archive_sha256"}[forced]
        raise Failure(f"The pin of {pin.name} has no {missing} to verify the source by.", "Add it to fork.toml.")
    cached = [kind for kind in cached_kinds(pin) if kind in proofs]
    kinds = cached[:1] if cached and not Path(remote.location(pin)).is_dir() else list(proofs)  # a local clone wins
    source = first_reachable(kinds, lambda kind: _fetch(pin, kind, proofs[kind]))
    if source.base != pin.commit:
        _announce_archive(pin.name)
    return source


def cached_kinds(pin: Pin) -> list[SourceKind]:
    return [kind for kind, proof in _proofs(pin).items() if cached_repository(kind, pin.tag, proof).exists()]


def _proofs(pin: Pin) -> dict[SourceKind, str]:
    return {kind: proof for kind in KINDS if (proof := proof_for(pin, kind))}


@functools.cache
def _announce_archive(tag: str) -> None:
    console.warn(
        f"{tag} comes from the {TAG_ARCHIVES} source archive, a third party's copy checked by its sha256. "
        "Nobody has proven that it equals upstream's git. Use `--source git` to refuse it."
    )


def obtain_any(pin: Pin, preferred: SourceKind | None) -> Source:
    """Like `obtain`, for when either kind will do: whichever is cached, else the preferred one."""
    return obtain(pin, preferred if preferred in _proofs(pin) and not cached_kinds(pin) else None)


def first_reachable(kinds: list[SourceKind], use: Callable[[SourceKind], Result]) -> Result:
    for kind in kinds[:-1]:
        try:
            return use(kind)
        except Unreachable as error:
            console.warn(f"{error.cause}\nFalling back to the source archive.")
    return use(kinds[-1])


def _fetch(pin: Pin, kind: SourceKind, proof: str) -> Source:
    def fetch(draft: Path) -> None:
        console.note(f"Fetching {pin.name} ({kind}) ...")
        repo = Repo.create(draft, bare=True)
        repo.run("update-ref", _BASE, (remote if kind == "git" else archive).fetch_pin(pin, proof, repo))

    folder = made_once(cached_repository(kind, pin.tag, proof), "the cached sources", fetch)
    if not (base := Repo(folder).resolve(_BASE)):
        raise Failure(f"The cached source in {folder} is damaged.", "Delete that folder.")
    return Source(kind=kind, tag=pin.tag, proof=proof, base=base)


def copy_into(source: Source, repo: Repo) -> None:
    """Give `repo` its own copy, so that the user's commits outlive the cache. Copying packs beats fetching them."""
    if repo.resolve(source.base):
        return
    git_dir = repo.path / ".git"
    boundary = source.repository / "shallow"
    if boundary.exists():
        known = (git_dir / "shallow").read_bytes() if (git_dir / "shallow").exists() else b""
        write_atomic(git_dir / "shallow", known + boundary.read_bytes())
    # Git sees a pack only once its index is there.
    for pattern in ("*.pack", "*.idx"):
        for pack in (source.repository / "objects" / "pack").glob(pattern):
            with appearing(git_dir / "objects" / "pack" / pack.name, draft_name="tmp_copy") as draft:
                shutil.copyfile(pack, draft)
