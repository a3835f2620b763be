"""HTTPS as the official builds have it: BoringSSL compiled in on Windows, and the system's OpenSSL elsewhere."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.build.stage import Extra
from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.core.git import Repo
from llama_suffix.core.listings import made_once
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import read_text
from llama_suffix.core.settings import CMakeOptions
from llama_suffix.toolchain.cmake import CMakeBuild, CompileFailure, compiled_macros
from llama_suffix.toolchain.profile import is_on
from llama_suffix.upstream import remote

SOURCE_OPTIONS = {"BORINGSSL_GIT", "BORINGSSL_VERSION"}  # we read them too, so CMake may call them unused

_LIBRARIES = {"LLAMA_BUILD_BORINGSSL": "BoringSSL", "LLAMA_BUILD_LIBRESSL": "LibreSSL", "LLAMA_OPENSSL": "OpenSSL"}
_BORINGSSL_SOURCE = "FETCHCONTENT_SOURCE_DIR_BORINGSSL"


@dataclass(frozen=True)
class HttpsChoice:
    options: CMakeOptions
    why_not: str = "HTTPS is turned off in the settings."
    fix: str = ""

    def compile_first(self, build: CMakeBuild, jobs: int | None) -> None:
        """So that a compiler which BoringSSL does not support stops the build early, and with a way out."""
        try:
            if _BORINGSSL_SOURCE in self.options:
                build.compile(["ssl"], jobs)
        except CompileFailure as failure:
            raise Failure(
                f"BoringSSL, which the server needs for HTTPS, does not compile. {failure.cause}",
                "To build without HTTPS, set https = false under [build] in fork.local.toml.",
            ) from None

    def outcome(self, build: CMakeBuild) -> Extra:
        """CMake goes on without HTTPS when it finds no library, so its result is what counts."""
        if "CPPHTTPLIB_OPENSSL_SUPPORT" not in compiled_macros(build):
            return Extra(present=False, detail=self.why_not, fix=self.fix)
        cache = build.cache()
        library = next(name for option, name in _LIBRARIES.items() if is_on(cache.get(option, False)))
        return Extra(present=True, detail=f"It uses {library}.")


def choose(
    tree: Path, requested: CMakeOptions, *, wanted: bool, windows: bool = sys.platform == "win32"
) -> HttpsChoice:
    """`requested` are the user's own CMake options. If they choose a library, or none, that holds."""
    chosen = [is_on(requested[option]) for option in _LIBRARIES if option in requested]
    if not any(chosen) and (not wanted or "LLAMA_OPENSSL" in requested):
        return HttpsChoice({})
    why_not = "CMake did not find OpenSSL 3."
    fix = "Install OpenSSL's development files" + ("." if windows else " (`apt install libssl-dev`).")
    if windows and not chosen:
        try:
            source = _boringssl(tree, requested)
            return HttpsChoice({"LLAMA_BUILD_BORINGSSL": True, _BORINGSSL_SOURCE: source.as_posix()})
        except Failure as failure:
            why_not = f"BoringSSL could not be fetched. {failure.cause} {why_not}"
            fix = "Connect to the network, or name a mirror of BoringSSL as BORINGSSL_GIT under [build.cmake]."
    return HttpsChoice({"LLAMA_OPENSSL": True}, why_not, fix)


def library_folders(build: CMakeBuild) -> list[Path]:
    """Where the DLLs of an installed OpenSSL are. Linux has its own copy, which the stage leaves to it."""
    headers = Path(build.cache().get("OPENSSL_INCLUDE_DIR", ""))
    return [headers.parent / "bin"] if sys.platform == "win32" and headers.is_absolute() else []


def _boringssl(tree: Path, requested: CMakeOptions) -> Path:
    """The version that llama.cpp names, kept in the cache so that later builds need no network."""
    script = read_text(tree / "vendor" / "cpp-httplib" / "CMakeLists.txt")
    named = dict(re.findall(r'set\((BORINGSSL_\w+) "([^"]+)"', script)) | requested
    if SOURCE_OPTIONS - named.keys():
        raise Failure("This version of llama.cpp does not say where it is.")
    url, version = str(named["BORINGSSL_GIT"]), str(named["BORINGSSL_VERSION"])
    folder = cache_dir() / "sources" / f"boringssl-{fingerprints.of_values(url, version)[:8]}"

    def fetch(draft: Path) -> None:
        console.note(f"Fetching BoringSSL {version} for HTTPS ...")
        repo = Repo.create(draft)
        remote.fetch_elsewhere(url, repo, version)
        repo.run("checkout", "--quiet", "--detach", "FETCH_HEAD")
        remove(draft / ".git")

    return made_once(folder, "the source of BoringSSL", fetch)
