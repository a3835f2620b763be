"""What a machine lacks for a profile. `doctor` prints every finding; `build` stops at those that failed."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from llama_suffix.build import graft
from llama_suffix.core import console, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import OLDEST_GIT
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin
from llama_suffix.host import oneapi
from llama_suffix.toolchain import build_tools, sycl_checks
from llama_suffix.toolchain.cmake import unsafe_path
from llama_suffix.toolchain.profile import Profile
from llama_suffix.toolchain.sycl_checks import CheckWarning

Status = Literal["ok", "warning", "failed", "skipped"]

_INSTALL = {
    "git": "winget install --exact --id Git.Git" if sys.platform == "win32" else "apt install git",
    "ccache": "winget install --exact --id Ccache.Ccache" if sys.platform == "win32" else "Install the latest ccache.",
}
_OLDEST = {"git": OLDEST_GIT, "cmake": (3, 28), "ninja": (1, 11)}


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    fix: str = ""


class MachineChecks:
    def __init__(self, project: Project, profile: Profile, pin: Pin, *, use_cards: bool = True) -> None:
        if sys.platform not in ("win32", "linux"):
            raise Failure(f"Stages are made for Windows and Linux, not for {sys.platform}.", "Build on one of those.")
        self._project, self._profile, self._pin = project, profile, pin
        self._compilers: build_tools.Compilers | None = None
        self.findings: list[Finding] = []
        for name in (*_OLDEST, *profile.here.programs):
            self._check(name, partial(self._program, name))
        self._check("work folder", self._work_folder)
        self._check("disk", self._disk)
        has_studio = sys.platform != "win32" or self._check("Visual Studio", self._studio)
        has_oneapi = profile.toolchain != "oneapi" or self._check("oneAPI", self._oneapi)
        if has_studio and has_oneapi:
            self._check("compiler", self._compiler)
        else:
            self.findings.append(Finding("compiler", "skipped", "not checked, because a check above failed"))
        self._check("compiler cache", self._cache)
        sycl = self._compilers and sycl_checks.SyclChecks(project, profile, self._compilers, use_cards)
        for name, check in sycl_checks.CHECKS.items() if profile.toolchain == "oneapi" else ():
            if sycl:
                self._check(name, partial(check, sycl))
            else:
                self.findings.append(Finding(name, "skipped", "not checked, because there is no working compiler"))
        if profile.graft:
            self._check("stock", partial(graft.describe_stock, project, pin))

    def having(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]

    def toolchain(self) -> build_tools.Toolchain:
        """What was found, ready to build with, unless a check failed."""
        if failed := self.having("failed"):
            causes, fixes = (dict.fromkeys(getattr(each, part) for each in failed) for part in ("detail", "fix"))
            raise Failure("\n".join(causes), "\n".join(fixes))
        for finding in self.having("warning"):
            console.warn(f"{finding.detail} {finding.fix}")
        return build_tools.resolve(self._project, self._profile, self._compilers)

    def _check(self, name: str, look: Callable[[], str]) -> bool:
        """Record what `look` saw, or the failure that it raised. True unless it failed."""
        try:
            self.findings.append(Finding(name, "ok", look()))
        except Failure as failure:
            status: Status = "warning" if isinstance(failure, CheckWarning) else "failed"
            self.findings.append(Finding(name, status, failure.cause, failure.next_step))
        return self.findings[-1].status != "failed"

    def _program(self, name: str) -> str:
        install = _INSTALL.get(name, f"pip install --upgrade {name}")
        if name in _INSTALL and not process.find_program(name):
            raise Failure(f"{name} was not found.", install)
        program = build_tools.require(name, self._profile)
        version = build_tools.version_of(program, os.environ)
        if name in _OLDEST and build_tools.is_older(version, _OLDEST[name]):
            raise Failure("{} ({}) is older than {}.{}.".format(program, version, *_OLDEST[name]), install)
        return version

    def _work_folder(self) -> str:
        if unsafe := unsafe_path(self._project.workspace.root):
            raise CheckWarning(unsafe.cause, unsafe.next_step)
        return str(self._project.workspace.root)

    def _disk(self) -> str:
        workspace = self._project.workspace
        existing = next((folder for folder in (workspace.root, *workspace.root.parents) if folder.exists()), None)
        elsewhere = "set build.work_dir in fork.local.toml to another disk."
        if existing is None:
            raise Failure(f"The drive of {workspace.root} does not exist.", f"Connect it, or {elsewhere}")
        free = shutil.disk_usage(existing).free / 1e9
        if free < self._profile.disk_gb:
            kind = CheckWarning if workspace.build_dir(self._profile.name).exists() else Failure  # a rebuild needs less
            raise kind(
                f"The disk of {workspace.root} has {free:.1f} GB free; a first build needs {self._profile.disk_gb:g}.",
                f"Free some space, or {elsewhere}",
            )
        return f"{free:.0f} GB free for {workspace.root}"

    def _studio(self) -> str:
        return str(build_tools.find_studio(self._project, self._profile) or "not needed, since CXX names MinGW")

    def _oneapi(self) -> str:
        chosen = build_tools.find_oneapi(self._project)
        others = [each.version for each in build_tools.installed_oneapi(self._project) if each != chosen]
        return f"{chosen or 'the compiler on PATH'}" + (f" (also there: {', '.join(others)})" if others else "")

    def _compiler(self) -> str:
        found = build_tools.locate(self._project, self._profile)
        version = build_tools.version_of(found.cxx, found.env)
        chosen, actual = self._project.config.sycl.oneapi_version, re.search(r"\d{4}\.\d+", version)
        if self._profile.toolchain == "oneapi" and chosen and not (actual and oneapi.same_version(actual[0], chosen)):
            raise Failure(f"sycl.oneapi_version is {chosen}, but the compiler is {version}.", "Correct the setting.")
        self._compilers = found
        return version

    def _cache(self) -> str:
        ccache, detail = build_tools.compiler_cache(self._project, self._profile)
        if not (ccache or build_tools.why_uncached(self._project, self._profile)):
            raise CheckWarning(f"{detail}, so builds go without a cache.", _INSTALL["ccache"])
        return detail
