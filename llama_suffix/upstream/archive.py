"""The fallback source: a third party's sdist with one tag's files or one commit's git objects. Nothing in it is run."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
from pypi_simple import PYPI_SIMPLE_ENDPOINT, DistributionPackage, NoSuchProjectError, PyPISimple

from llama_suffix.core import fingerprints, process
from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove, scratch_folder
from llama_suffix.core.git import AUTHOR, AUTHOR_EMAIL, GitFailure, Repo
from llama_suffix.core.settings import Pin
from llama_suffix.upstream import tested
from llama_suffix.upstream.source import ARCHIVE_MARK, TAG_ARCHIVES, USE_GIT, Unreachable, package_of

_GIT_OBJECT = re.compile(
    r"[^/]+/\.git/modules/vendor/llama\.cpp/objects/(?:([0-9a-f]{2}/[0-9a-f]{38})|pack/[^/]+\.pack)"
)
_TIMEOUT = (10, 120)


def tag_hashes(pin: Pin) -> dict[str, str]:
    """The sha256 that the index gives for each tag's archive."""
    with _index(pin, TAG_ARCHIVES) as (_, sdists):
        return {
            f"b{number[1]}": each.digests["sha256"]
            for version, each in sdists.items()
            if "sha256" in each.digests and (number := re.fullmatch(r"(\d+)\.0\.0", version))
        }


def fetch_pin(pin: Pin, expected: str, into: Repo) -> str:
    download = into.path / "download.tar.gz"
    name, _, version = package_of(pin.tag, pin.commit).partition("==")
    with _index(pin, name) as (index, sdists):
        if not (package := sdists.get(version)):
            raise Failure(f"There is no source archive of {pin.name}.", f"Check the tag. {USE_GIT}")
        _require_hash(pin, package.digests.get("sha256", expected), expected)
        index.download_package(package, download, verify=False, timeout=_TIMEOUT)
    _require_hash(pin, fingerprints.of_file(download), expected)
    try:
        if pin.commit and tested.known(pin.commit):
            commit = _import_objects(download, pin.commit, into)
        else:
            commit = import_archive(download, pin.name, into)
    except GitFailure as error:
        cause = f"The source archive does not hold the whole commit {pin.name}:\n{process.tail(error.output)}"
        raise Failure(cause, f"Do not trust the archive. {USE_GIT}") from None
    remove(download)
    return commit


def _import_objects(archive: Path, commit: str, into: Repo) -> str:
    """A fetch hashes every object that it receives and requires the whole tree, so the archive is not trusted."""
    with scratch_folder() as folder, tarfile.open(archive, "r|gz") as members:
        unproven = Repo.create(folder, bare=True)
        (folder / "shallow").write_bytes(f"{commit}\n".encode())
        for member in members:
            found = _GIT_OBJECT.fullmatch(member.name)
            if not (found and member.isfile() and (content := members.extractfile(member))):
                continue
            if found[1]:
                (folder / "objects" / found[1]).parent.mkdir(exist_ok=True)
                (folder / "objects" / found[1]).write_bytes(content.read())
            else:
                unproven.run("index-pack", "--stdin", stdin=content.read(), slow=True)
        unproven.run("update-ref", "HEAD", commit)
        fetch = ("-c", "fetch.unpackLimit=1", "fetch", "-q", "--no-write-fetch-head", "--depth=1")
        into.run(*fetch, "--", folder, commit, slow=True)
    return commit


def import_archive(archive: Path, tag: str, into: Repo) -> str:
    """Commit the archive's llama.cpp/ folder without unpacking it, so modes survive on Windows."""
    quickly = ("-c", "core.compression=1", "-c", "fastimport.unpackLimit=0")
    into.run(*quickly, "fast-import", "--quiet", "--done", stdin=_as_commit(archive, tag), slow=True)
    return into.text("rev-parse", "refs/imported")


def _as_commit(archive: Path, tag: str) -> Iterator[bytes]:
    message = f"llama.cpp {tag}, {ARCHIVE_MARK}\n"
    committer = f"committer {AUTHOR} <{AUTHOR_EMAIL}> 0 +0000"
    yield f"commit refs/imported\n{committer}\ndata {len(message)}\n{message}".encode()
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            path = re.fullmatch(r"[^/]+/llama\.cpp/(?!\.git(?:/|$))(.+)", member.name)
            if path and member.isfile() and (content := members.extractfile(member)):
                mode = "755" if member.mode & 0o100 else "644"
                yield f"M {mode} inline {path[1]}\ndata {member.size}\n".encode() + content.read() + b"\n"
    yield b"done\n"


def _require_hash(pin: Pin, actual: str, expected: str) -> None:
    if actual != expected:
        raise Failure(
            f"Wrong hash: the archive of {pin.name} has sha256 {actual}, but the pin says {expected}.",
            f"Restore upstream.archive_sha256 if it was changed. Otherwise do not trust the archive. {USE_GIT}",
        )


@contextmanager
def _index(pin: Pin, name: str) -> Iterator[tuple[PyPISimple, dict[str, DistributionPackage]]]:
    """The package index, and the project's sdist of each version."""
    try:
        with PyPISimple(pin.archive_index or PYPI_SIMPLE_ENDPOINT) as index:
            packages = index.get_project_page(name, timeout=_TIMEOUT).packages
            yield index, {each.version: each for each in packages if each.package_type == "sdist" and each.version}
    except NoSuchProjectError:
        raise Failure(f"The package index has no {name}.", "Check upstream.archive_index.") from None
    except requests.RequestException as error:
        if error.response is not None and error.response.status_code == 429:
            raise Unreachable("The package index is limiting requests.", "Wait a while, and try again.") from None
        raise Unreachable(
            f"The connection to the package index failed: {without_credentials(str(error))}",
            "Check the connection and try again, or set upstream.mirror to a local clone.",
        ) from None
