"""Upstream's release binaries: downloaded once, checked by digest, unpacked in the per-user cache."""

import os
import platform
import re
import sys
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import requests
from pydantic import BaseModel
from rich.progress import track

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import appearing, remove
from llama_suffix.core.listings import made_once
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import MIB
from llama_suffix.core.settings import TAG_PATTERN

Read = TypeVar("Read")

API_VARIABLE = "LLAMA_SUFFIX_RELEASES_API"
DEFAULT_API = "https://api.github.com/repos/ggml-org/llama.cpp"

_TIMEOUT = (5, 30)
_BY_HAND = "Or download the release yourself, and give it to `build --stock` or `gate --baseline`."
_ASSETS = {
    ("win32", "cpu"): "win-cpu-x64.zip",
    ("win32", "sycl"): "win-sycl-x64.zip",
    ("win32", "graft"): "win-sycl-x64.zip",
    ("win32", "vulkan"): "win-vulkan-x64.zip",
    ("linux", "cpu"): "ubuntu-x64.tar.gz",
    ("linux", "sycl"): "ubuntu-sycl-fp16-x64.tar.gz",
    ("linux", "graft"): "ubuntu-x64.tar.gz",  # the Linux SYCL assets have no loadable back ends
    ("linux", "vulkan"): "ubuntu-vulkan-x64.tar.gz",
}


class _Asset(BaseModel):
    name: str
    size: int
    browser_download_url: str
    digest: str | None = None


def asset_name(tag: str, profile: str, system: str = sys.platform, machine: str | None = None) -> str | None:
    """The stock counterpart of a profile, where upstream releases one that runs by itself."""
    suffix = _ASSETS.get((system, profile))
    is_x64 = (machine or platform.machine()).lower() in ("x86_64", "amd64")
    return f"llama-{tag}-bin-{suffix}" if suffix and is_x64 else None


def downloaded(tag: str, asset_name: str) -> Path:
    """The folder into which a file of the release is unpacked. A warm cache needs no network."""
    folder = _folder(tag, asset_name)
    archive = folder.with_name(asset_name)

    def fetch(into: Path) -> None:
        if not archive.exists():  # it outlives a failure to unpack it
            with appearing(archive) as draft:
                _download(tag, asset_name, draft)
        _unpack(archive, into)

    if not folder.exists():
        made_once(folder, f"the releases of {tag}", fetch)
        remove(archive)
    return folder


def unpacked(archive: Path) -> Path:
    """The folder into which an archive of the user's is unpacked. The archive is only read."""
    folder = cache_dir() / "releases" / "local" / fingerprints.of_file(archive)[:16]
    return made_once(folder, "the unpacked releases", lambda draft: _unpack(archive, draft))


def are_published_for(url: str) -> bool:
    """Whether the releases that this module knows belong to that repository."""
    return API_VARIABLE in os.environ or url.removesuffix(".git").endswith("github.com/ggml-org/llama.cpp")


def is_ready(tag: str, profile: str | None) -> bool:
    """Upstream pushes a tag first, and uploads the files of its release one by one."""
    assets = _assets(tag) or {}
    return name in assets if (name := asset_name(tag, profile or "cpu")) else bool(assets)


def newest(profile: str) -> str:
    """The tag of the newest release that has a server for the profile."""

    def ready(listed: Any) -> list[str]:
        names = {each["tag_name"]: [asset["name"] for asset in each["assets"]] for each in listed}
        return [tag for tag in names if re.fullmatch(TAG_PATTERN, tag) and asset_name(tag, profile) in names[tag]]

    # The b-tags are prereleases, which /releases/latest never names.
    if not (tags := _ask("releases?per_page=20", "the list of releases", ready)):
        raise Failure(f"No recent release has a server for the profile {profile}.", _BY_HAND)
    return max(tags, key=lambda tag: int(tag[1:]))


def in_cache(profile: str) -> list[str]:
    """The tags whose server for the profile needs no download."""
    tags = [folder.name for folder in (cache_dir() / "releases").glob("b*")]
    return [tag for tag in tags if (name := asset_name(tag, profile)) and _folder(tag, name).is_dir()]


def _folder(tag: str, asset_name: str) -> Path:
    return cache_dir() / "releases" / tag / asset_name.removesuffix(".zip").removesuffix(".tar.gz")


def _assets(tag: str) -> dict[str, _Asset] | None:
    """None if the tag has no release."""
    return _ask(
        f"releases/tags/{tag}", f"the release {tag}", lambda got: {a["name"]: _Asset(**a) for a in got["assets"]}
    )


def _ask(route: str, what: str, read: Callable[[Any], Read]) -> Read | None:
    api = os.environ.get(API_VARIABLE, DEFAULT_API).rstrip("/")
    headers = {"Accept": "application/vnd.github+json"}
    if api == DEFAULT_API and (token := os.environ.get("GITHUB_TOKEN", "").strip()):
        headers["Authorization"] = f"Bearer {token}"
    try:
        response = requests.get(f"{api}/{route}", headers=headers, timeout=_TIMEOUT)
    except requests.RequestException as error:
        raise _unreachable(what, error) from None
    if response.status_code == 429 or (not response.ok and response.headers.get("x-ratelimit-remaining") == "0"):
        reset = response.headers.get("x-ratelimit-reset", "")
        when = f"until {time.strftime('%H:%M', time.localtime(int(reset)))}" if reset.isdigit() else "for now"
        raise Failure(f"GitHub's rate limit is used up {when}.", f"Wait, or set GITHUB_TOKEN. {_BY_HAND}")
    if response.status_code == 404:
        return None
    if response.status_code == 401:
        raise Failure("GitHub rejected GITHUB_TOKEN.", "Renew it or unset it; the release is public.")
    if not response.ok:
        raise Failure(f"Asking for {what} gave HTTP {response.status_code}.", f"Try again. {_BY_HAND}")
    try:
        return read(response.json())
    except (ValueError, LookupError, TypeError):
        raise Failure(f"The answer about {what} is not a GitHub release.", f"Check your proxy. {_BY_HAND}") from None


def _download(tag: str, name: str, target: Path) -> None:
    if (assets := _assets(tag)) is None:
        raise Failure(f"Upstream has no release {tag}.", "Pin a tag that has one; upstream skips some numbers.")
    if not (asset := assets.get(name)):
        raise Failure(f"The release {tag} has no {name}. It has: {', '.join(assets) or 'nothing yet'}.", _BY_HAND)
    algorithm, _, expected = (asset.digest or "").partition(":")
    if algorithm != "sha256":
        raise Failure(f"GitHub gives no sha256 digest for {asset.name}, so it cannot be checked.", _BY_HAND)
    console.note(f"Downloading {asset.name} ({asset.size / 1e6:.0f} MB) ...")
    bar: dict[str, Any] = {"console": console.err, "transient": True, "disable": not console.err.is_terminal}
    try:
        with requests.get(asset.browser_download_url, stream=True, timeout=_TIMEOUT) as response:
            response.raise_for_status()
            with target.open("wb") as stream:
                stream.writelines(track(response.iter_content(MIB), "", asset.size / MIB, **bar))
    except requests.RequestException as error:
        raise _unreachable(asset.name, error) from None
    if (actual := fingerprints.of_file(target)) != expected.lower():
        raise Failure(
            f"{asset.name} arrived with sha256 {actual}, but its release says {expected}.",
            "Try again; if it repeats, something between you and GitHub changes downloads.",
        )


def _unreachable(what: str, error: requests.RequestException) -> Failure:
    # The error's own text may quote a header or a proxy's password.
    reason = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
    return Failure(f"Cannot download {what} ({reason}).", f"Check the network. {_BY_HAND}")


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as bundle:
                bundle.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError):
        raise Failure(f"{archive} is not a whole zip or tar archive.", "Delete it and download it again.") from None
