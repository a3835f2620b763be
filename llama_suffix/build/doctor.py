"""What a machine lacks for a profile. `doctor` prints every finding; `build` stops at those that failed."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from llama_suffix.build import graft
from llama_suffix.core import console, process
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import Repo
from llama_suffix.host import oneapi
from llama_suffix.host.vendor_scripts import folders, joined
from llama_suffix.llama.server import LEVEL_ZERO
from llama_suffix.setups import sycl_backend_wanted
from llama_suffix.toolchain import libraries
from llama_suffix.toolchain.build_tools import CheckWarning, Toolchain, is_older, version_of
from llama_suffix.toolchain.cmake import unsafe_path
from llama_suffix.toolchain.profile import Platform, is_on
from llama_suffix.upstream import tested

_FOR_A_COMPILER = ("Visual Studio", "oneAPI", "compiler")
_OLDEST = {"cmake": (3, 28), "ninja": (1, 11)}
_WINDOWS = sys.platform == "win32"
_MACHINE = "PE AMD64" if _WINDOWS else "ELF x64"
_ARCHITECTURES = "include/sycl/ext/oneapi/experimental/device_architecture.def"
# A card's back end and name in sycl-ls. The second bracket is absent under ONEAPI_DEVICE_SELECTOR, and older versions
# put the index in the first.
CARD = re.compile(r"^\[(?:ext_oneapi_)?(\w+):gpu(?::\d+)?\](?:\[[\w:]+\])? [^,]*, (.*?)\s*(?:\[[^][]*\])?\s*$", re.M)

_CALLS_ZES_INIT = 11434  # the first build of llama.cpp that is known to
_LEVEL_ZERO_RELEASES = "https://github.com/oneapi-src/level-zero/releases"
_SDK = f"{_LEVEL_ZERO_RELEASES}/download/v1.28.2/level-zero-win-sdk-1.28.2.zip"
_INSTALL_LEVEL_ZERO = (
    f"curl.exe -L -o level-zero.zip {_SDK}; Expand-Archive level-zero.zip C:\\level-zero-sdk\n"
    "Then set level_zero_sdk = 'C:\\level-zero-sdk' under [sycl] in fork.local.toml."
    if _WINDOWS
    else "apt install libze-dev"
)
_DRIVER = (
    "Install Intel's latest graphics driver." if _WINDOWS else "Install Intel's compute run-time (libze-intel-gpu1)."
)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


def examine(tools: Toolchain, *, use_cards: bool = True) -> Iterator[Finding]:
    if sys.platform not in ("win32", "linux"):
        raise Failure(f"Stages are made for Windows and Linux, not for {sys.platform}.", "Build on one of those.")
    sycl, has_compiler = _SyclChecks(tools, use_cards).by_name() if tools.profile.is_intel else {}, True
    for name, check in (_checks(tools) | sycl).items():
        if not has_compiler and name in ("compiler", *sycl):
            yield Finding(name, "skipped", "not checked, because a check above failed")
            continue
        try:
            yield Finding(name, "ok", str(check()))
        except CheckWarning as warning:
            yield Finding(name, "warning", warning.cause, warning.next_step)
        except Failure as failure:
            has_compiler &= name not in _FOR_A_COMPILER
            yield Finding(name, "failed", failure.cause, failure.next_step)


def require_ready(tools: Toolchain, *, use_cards: bool = True) -> Toolchain:
    console.note(f"Checking the toolchain for the profile {tools.profile.name} ...")
    findings = list(examine(tools, use_cards=use_cards))
    if failed := {each.detail: each.fix for each in findings if each.status == "failed"}:
        raise Failure("\n".join(failed), "\n".join(dict.fromkeys(failed.values())))
    for finding in findings:
        if finding.status == "warning":
            console.warn(f"{finding.detail} {finding.fix}")
    return tools


def _checks(tools: Toolchain) -> dict[str, Callable[[], object]]:
    """Each returns what it saw, or raises."""
    checks: dict[str, Callable[[], object]] = {"git": _git}
    for name in ("cmake", "ninja", *tools.profile.here.programs):
        checks[name] = partial(_program, tools, name)
    checks |= {"work folder": partial(_work_folder, tools), "disk": partial(_disk, tools)}
    if _WINDOWS:
        checks["Visual Studio"] = lambda: tools.studio or "not needed, since CXX names MinGW"
    if tools.profile.is_intel:
        checks["oneAPI"] = lambda: tools.intel.among_its_versions() if tools.intel else "the compiler on PATH"
    checks |= {"compiler": partial(_compiler, tools), "compiler cache": partial(_cache, tools)}
    return checks | ({"stock": partial(graft.describe_stock, tools.project)} if tools.profile.graft else {})


def _git() -> str:
    with scratch_folder() as folder:
        return Repo.create(folder).text("version")


def _program(tools: Toolchain, name: str) -> str:
    if is_older(version := version_of(tools.program(name)), oldest := _OLDEST.get(name, ())):
        raise Failure(
            "{} is older than {}.{}.".format(version, *oldest),
            for_shell([sys.executable, "-m", "pip", "install", "--upgrade", name]),
        )
    return version


def _work_folder(tools: Toolchain) -> str:
    if unsafe := unsafe_path(tools.project.workspace.root):
        raise CheckWarning(unsafe.cause, unsafe.next_step)
    return str(tools.project.workspace.root)


def _disk(tools: Toolchain) -> str:
    workspace, needed = tools.project.workspace, tools.profile.disk_gb
    existing = next((folder for folder in (workspace.root, *workspace.root.parents) if folder.exists()), None)
    elsewhere = "set build.work_dir in fork.local.toml to another disk."
    if existing is None:
        raise Failure(f"The drive of {workspace.root} does not exist.", f"Connect it, or {elsewhere}")
    if (free := shutil.disk_usage(existing).free / 1e9) < needed:
        kind = CheckWarning if workspace.build_dir(tools.profile.name).exists() else Failure  # a rebuild needs less
        cause = f"The disk of {workspace.root} has {free:.1f} GB free; a first build needs {needed:g}."
        raise kind(cause, f"Free some space, or {elsewhere}")
    return f"{free:.0f} GB free for {workspace.root}"


def _compiler(tools: Toolchain) -> str:
    version = version_of(tools.cxx, tools.scripted)
    chosen, actual = tools.project.config.sycl.oneapi_version, re.search(r"\d{4}\.\d+", version)
    if tools.profile.is_intel and chosen and not (actual and oneapi.same_version(actual[0], chosen)):
        raise Failure(f"sycl.oneapi_version is {chosen}, but the compiler is {version}.", "Correct the setting.")
    return f"{version}, with {tools.cc.name} for C"


def _cache(tools: Toolchain) -> str:
    if ccache := tools.compiler_cache():
        return version_of(ccache)
    is_wanted = tools.project.config.build.ccache
    return "not used with icx on Windows, where it could leave stale objects" if is_wanted else "turned off"


@dataclass
class _SyclChecks:
    """They find faults that would otherwise show after a long compile, or only as slowness."""

    tools: Toolchain
    use_cards: bool

    def by_name(self) -> dict[str, Callable[[], str]]:
        parts = {"oneMKL": self.onemkl, "oneDNN": self.onednn, "Level Zero": self.level_zero, "run-time": self.runtime}
        return {"card support": self.card_support, **parts, "kernels": self.kernels, "devices": self.devices}

    def card_support(self) -> str:
        header = next((path for prefix in self.tools.prefixes if (path := prefix / _ARCHITECTURES).exists()), None)
        known = set(re.findall(r"intel_gpu_\w+", header.read_text(encoding="utf-8"))) if header else set()
        if unknown := [name for name in self.tools.profile.architectures if name not in known]:
            raise Failure(
                f"{self.tools.cxx} is too old: it does not know {', '.join(unknown)}. "
                "Do not remove the names from the source: such a build has run at a third of stock's speed.",
                oneapi.INSTALL + oneapi.GRAFT_OFFER,
            )
        for backend, card in self._cards:
            # Level Zero ends a card's name with its generation, release and stepping.
            version = re.search(r" (\d+)\.(\d+)\.\d+$", card) if backend == LEVEL_ZERO else None
            if version and not any(name.startswith(f"intel_gpu_{version[1]}_{version[2]}_") for name in known):
                raise CheckWarning(f"The compiler does not know {card}, so it may run slowly.", oneapi.INSTALL)
        return f"the compiler knows {', '.join(self.tools.profile.architectures)}"

    def onemkl(self) -> str:
        library = "mkl_sycl_blas.*.dll" if _WINDOWS else "libmkl_sycl_blas.so.*"
        return self._library("oneMKL", "mkl/MKLConfig.cmake", library, oneapi.INSTALL)

    def onednn(self) -> str:
        if not is_on(self.tools.profile.cmake["GGML_SYCL_DNN"]):
            return "turned off in the settings"
        fix = f"{oneapi.INSTALL}\nOr build a slower server without it: set onednn = false under [sycl]."
        return self._library("oneDNN", "dnnl/dnnl-config.cmake", "dnnl.dll" if _WINDOWS else "libdnnl.so.*", fix)

    def level_zero(self) -> str:
        if not is_on(self.tools.profile.cmake["GGML_SYCL_SUPPORT_LEVEL_ZERO_API"]):
            return "its memory API is turned off in the settings"
        header = next(self._files("INCLUDE", "include", "level_zero/ze_api.h"), None)
        loader = next(self._files("LIB", "lib*", "ze_loader.lib" if _WINDOWS else "libze_loader.so"), None)
        without = "Or build without its memory API: set level_zero = false under [sycl]."
        if not (header and loader):
            raise Failure(
                f"Level Zero's SDK was not found (no {'ze_loader library' if header else 'level_zero/ze_api.h'}).",
                f"{_INSTALL_LEVEL_ZERO}\n{without}",
            )
        pin, sysman = self.tools.project.pin, header.with_name("zes_api.h")
        if tested.position(pin) >= _CALLS_ZES_INIT and not (sysman.exists() and b"zesInit" in sysman.read_bytes()):
            raise Failure(
                f"Level Zero's SDK in {header.parent} is too old for {pin.name}: it has no zesInit.",
                f"Install a newer one from {_LEVEL_ZERO_RELEASES}; that of Debian 12 is too old.\n{without}",
            )
        return str(header.parent)

    def runtime(self) -> str:
        needed = libraries.Closure([], self.tools.runtime_folders, _MACHINE, self.tools.profile.here)
        if remarks := "; ".join(needed.passed_over):
            raise CheckWarning(f"{remarks}.", "The stage gets the good copy, so you need not do anything.")
        return f"{len(needed.files)} libraries are present and readable"

    def kernels(self) -> str:
        targets = self.tools.profile.cmake.get("GGML_SYCL_DEVICE_ARCH")
        if targets and not process.find_program("ocloc", self.tools.env):
            raise Failure(f"Compiling ahead of time for {targets} needs ocloc.", "Install it, or remove sycl.aot.")
        if targets:
            raise CheckWarning("Ahead-of-time builds have crashed on Battlemage.", "If this one does, remove sycl.aot.")
        if os.environ.get("SYCL_CACHE_PERSISTENT") == "1":
            raise CheckWarning("SYCL_CACHE_PERSISTENT=1 has crashed servers on Battlemage.", "Unset it.")
        return "compiled at the first request"

    def devices(self) -> str:
        if not self.use_cards:
            return "not looked at"
        wanted = sycl_backend_wanted(self.tools.project)
        if usable := [card for backend, card in self._cards if backend == wanted]:
            return f"{wanted}: {'; '.join(usable)}"
        if not self._cards:
            raise CheckWarning(
                "sycl-ls lists no card, so the smoke test may run on the CPU only.", f"If there is one: {_DRIVER}"
            )
        backend, card = self._cards[0]
        raise CheckWarning(
            f"sycl-ls lists {card} under {backend} only, and not under {wanted}.",
            "An empty umf.dll in oneAPI's folders causes this, and the stage will not have that file. "
            f"The smoke test decides. If it fails: {_DRIVER}",
        )

    @cached_property
    def _cards(self) -> list[tuple[str, str]]:
        path = joined(self.tools.cxx.parent, self.tools.env.get("PATH", ""))
        program = process.find_program("sycl-ls", {"PATH": path})
        if not (program and self.use_cards):
            return []
        return CARD.findall(process.run([program], env=self.tools.env, check=False, timeout=120).stdout)

    def _library(self, title: str, package_file: str, library: str, fix: str) -> str:
        package = next(self._files("", "lib*/cmake", package_file), None)
        if not package:
            raise Failure(f"{title} was not found (no {package_file}).", fix)
        folders = [*self.tools.runtime_folders, package.parents[2]]
        try:
            # One from another release of oneAPI imports a SYCL run-time that this compiler does not have.
            closure = libraries.Closure([], folders, _MACHINE, Platform(loaded_by_name=[library]))
        except Failure as failure:
            raise Failure(f"{title} is incomplete, or of another version than icx: {failure.cause}", fix) from None
        return str(next(iter(closure.files.values())))

    def _files(self, variable: str, subfolder: str, name: str) -> Iterator[Path]:
        """Where CMake would find `name`."""
        env = self.tools.env
        system = [] if _WINDOWS else [Path("/usr/local"), Path("/usr")]
        for prefix in (*folders(env["CMAKE_PREFIX_PATH"]), *system):
            yield from prefix.glob(f"{subfolder}/{name}")
            yield from prefix.glob(f"{subfolder}/*-linux-gnu/{name}")
        for folder in folders(env.get(variable, "")):
            yield from folder.glob(name)
