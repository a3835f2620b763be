"""The web UI and HTTPS. The official builds have both, and a stage has them if their sources can be had."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.build.plan import BuildPlan
from llama_suffix.build.stage import Extra
from llama_suffix.core import console, fingerprints, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove, scratch_folder, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.listings import made_once
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import read_text
from llama_suffix.core.settings import CMakeOptions
from llama_suffix.toolchain.cmake import CMakeBuild, CompileFailure
from llama_suffix.toolchain.profile import is_on
from llama_suffix.upstream import releases, remote

_NPM_SECONDS = 1800

BORINGSSL_OPTIONS = {"BORINGSSL_GIT", "BORINGSSL_VERSION"}  # we read them too, so CMake may call them unused

_TLS_LIBRARIES = {"LLAMA_BUILD_BORINGSSL": "BoringSSL", "LLAMA_BUILD_LIBRESSL": "LibreSSL", "LLAMA_OPENSSL": "OpenSSL"}
_BORINGSSL_SOURCE = "FETCHCONTENT_SOURCE_DIR_BORINGSSL"


def provide_web_ui(plan: BuildPlan, build_folder: Path) -> Extra:
    """Put the UI where upstream's build keeps one that it has downloaded, and from where it embeds it."""
    files, extra = _obtain(plan)
    destination = build_folder / _layout(plan)[1] / "dist"
    remove(destination)
    if files:
        shutil.copytree(files, destination)
    return extra


def web_ui_as_served(provided: Extra, *, served: bool) -> Extra:
    """What the server did in the smoke test is what counts."""
    if served == provided.present:
        return provided
    if served:
        return Extra(present=True, detail="llama.cpp's own build provided it.")
    fix = "Set LLAMA_USE_PREBUILT_UI = true under [build.cmake], so that llama.cpp downloads it."
    return Extra(present=False, detail="This version of llama.cpp did not embed the files that it was given.", fix=fix)


def _layout(plan: BuildPlan) -> tuple[str, str]:
    """The folder of all the UI's sources, and that of its npm project. The chat app uses libraries beside it."""
    chat = "ui/apps/chat"
    return ("ui", chat) if (plan.project.workspace.tree / chat).is_dir() else ("tools/ui", "tools/ui")


def _obtain(plan: BuildPlan) -> tuple[Path | None, Extra]:
    if not (setting := plan.project.config.build.web_ui):
        return None, Extra(present=False, detail="It is turned off by build.web_ui.")
    if isinstance(setting, str):
        folder = releases.unpacked(path) if (path := plan.project.path(setting)).is_file() else path
        return _page_folder(folder), Extra(present=True, detail="It is the one in build.web_ui.")
    pin, (sources, is_changed) = plan.project.pin, plan.sources_in(_layout(plan)[0])
    asset, built = f"llama-{pin.name}-ui.tar.gz", cache_dir() / "web-ui" / f"{pin.name}-{sources[:16]}"
    not_official = "The series changes its sources, so the official one does not fit."
    if not pin.tag:
        not_official = "The pin has no tag, so there is no official one."
    elif not (is_changed or built.exists()):
        try:
            folder = _page_folder(releases.downloaded(pin.name, asset))
            return folder, Extra(present=True, detail=f"It is the official {asset}.")
        except Failure as failure:
            not_official = failure.cause
    try:
        made_once(built, "the web UI", lambda draft: _build_with_npm(plan, draft))
    except Failure as failure:
        official = f"llama-{pin.release or 'TAG'}-ui.tar.gz"
        fix = f"Install a current Node.js, or download llama.cpp's release file {official} and name it as build.web_ui."
        return None, Extra(present=False, detail=f"{not_official} {failure.cause}", fix=fix)
    return built, Extra(present=True, detail="It was built with npm from the source tree.")


def _page_folder(root: Path) -> Path:
    """The official archive has one top folder."""
    for pattern in ("index.html", "*/index.html"):
        if page := next(root.glob(pattern), None):
            return page.parent
    raise Failure(f"{root} holds no web UI: it has no index.html.", "Correct or remove the setting build.web_ui.")


def _build_with_npm(plan: BuildPlan, draft: Path) -> None:
    if not (npm := process.find_program("npm")):
        raise Failure("npm is not installed.")
    console.note("Building the web UI with npm, which is done once for each pin ...")
    with scratch_folder() as scratch:
        top, app = _layout(plan)
        shutil.copytree(plan.project.workspace.tree / top, scratch / top, ignore=shutil.ignore_patterns("node_modules"))
        sources = scratch / app
        names = {"LLAMA_UI_VERSION": plan.project.pin.name, "LLAMA_BUILD_NUMBER": str(plan.project.pin.number)}
        env = os.environ | names | {"LLAMA_UI_OUT_DIR": str(sources / "dist")}
        log = plan.project.workspace.logs / "build-web-ui.log"
        for step in (("ci", "--no-audit", "--no-fund", "--fetch-retries=0"), ("run", "build")):
            done = process.run([npm, *step], cwd=sources, env=env, timeout=_NPM_SECONDS, check=False, guarded=True)
            write_atomic(log, console.without_credentials(done.stdout + done.stderr))
            if done.returncode and (needed := re.search(r'Required: .*"node":"([^"]+)"', done.stderr)):
                raise Failure(f"Building it needs Node.js {needed[1]}, and the installed one does not fit.")
            if done.returncode:
                raise Failure(f"`npm {step[0]}` failed, and {log.name} in the work folder's logs says why.")
        shutil.copytree(_page_folder(sources / "dist"), draft)


@dataclass(frozen=True)
class HttpsChoice:
    options: CMakeOptions
    why_not: str = "HTTPS is turned off in the settings."
    fix: str = ""

    def compile_first(self, build: CMakeBuild) -> None:
        """So that a compiler which BoringSSL does not support stops the build early, and with a way out."""
        try:
            if _BORINGSSL_SOURCE in self.options:
                build.compile(["ssl"])
        except CompileFailure as failure:
            raise Failure(
                f"BoringSSL, which the server needs for HTTPS, does not compile. {failure.cause}",
                "To build without HTTPS, set https = false under [build] in fork.local.toml.",
            ) from None

    def outcome(self, build: CMakeBuild) -> Extra:
        """CMake goes on without HTTPS when it finds no library, so its result is what counts."""
        if "CPPHTTPLIB_OPENSSL_SUPPORT" not in build.compiled_macros():
            return Extra(present=False, detail=self.why_not, fix=self.fix)
        cache = build.cache()
        library = next(name for option, name in _TLS_LIBRARIES.items() if is_on(cache.get(option, False)))
        return Extra(present=True, detail=f"It uses {library}.")


def choose_https(
    tree: Path, requested: CMakeOptions, *, wanted: bool, windows: bool = sys.platform == "win32"
) -> HttpsChoice:
    """BoringSSL on Windows and the system's OpenSSL elsewhere, unless the user's `requested` options choose."""
    chosen = [is_on(requested[option]) for option in _TLS_LIBRARIES if option in requested]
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


def openssl_folders(build: CMakeBuild) -> list[Path]:
    """Where the DLLs of an installed OpenSSL are. Linux has its own copy, which the stage leaves to it."""
    headers = Path(build.cache().get("OPENSSL_INCLUDE_DIR", ""))
    return [headers.parent / "bin"] if sys.platform == "win32" and headers.is_absolute() else []


def _boringssl(tree: Path, requested: CMakeOptions) -> Path:
    """The version that llama.cpp names, kept in the cache so that later builds need no network."""
    script = read_text(tree / "vendor" / "cpp-httplib" / "CMakeLists.txt")
    named = dict(re.findall(r'set\((BORINGSSL_\w+) "([^"]+)"', script)) | requested
    if BORINGSSL_OPTIONS - named.keys():
        raise Failure("This version of llama.cpp does not say where it is.")
    url, version = str(named["BORINGSSL_GIT"]), str(named["BORINGSSL_VERSION"])
    folder = cache_dir() / "sources" / f"boringssl-{fingerprints.of_values(url, version)[:8]}"

    def fetch(draft: Path) -> None:
        console.note(f"Fetching BoringSSL {version} for HTTPS ...")
        repo = Repo.create(draft)
        remote.has_ref(url, version, remote.PROBE_SECONDS)  # it gives up soon if nobody answers
        remote.fetch(url, repo, [version], "--depth=1")
        repo.run("checkout", "--quiet", "--detach", "FETCH_HEAD")
        remove(draft / ".git")

    return made_once(folder, "the source of BoringSSL", fetch)
