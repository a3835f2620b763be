"""What a machine lacks for a profile. `doctor` prints every finding; `build` stops at those that failed."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from llama_suffix.core import console, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import OLDEST_GIT
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin
from llama_suffix.toolchain import build_tools, compilers, graft_stock, sycl_checks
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


@dataclass
class Findings:
    checks: list[Finding] = field(default_factory=list)

    def having(self, status: Status) -> list[Finding]:
        return [finding for finding in self.checks if finding.status == status]

    def check(self, name: str, look: Callable[[], str]) -> bool:
        """Record what `look` saw, or the failure that it raised. True unless it failed."""
        try:
            self.checks.append(Finding(name, "ok", look()))
        except Failure as failure:
            status: Status = "warning" if isinstance(failure, CheckWarning) else "failed"
            self.checks.append(Finding(name, status, failure.cause, failure.next_step))
        return self.checks[-1].status != "failed"

    def skip(self, name: str, reason: str) -> None:
        self.checks.append(Finding(name, "skipped", reason))


class MachineChecks:
    def __init__(self, project: Project, profile: Profile, pin: Pin, *, use_cards: bool = True) -> None:
        if sys.platform not in ("win32", "linux"):
            raise Failure(f"Stages are made for Windows and Linux, not for {sys.platform}.", "Build on one of those.")
        self._project, self._profile, self._pin = project, profile, pin
        self._compilers: compilers.Compilers | None = None
        self.findings = findings = Findings()
        for name in (*_OLDEST, *profile.here.programs):
            findings.check(name, partial(self._program, name))
        findings.check("work folder", self._work_folder)
        findings.check("disk", self._disk)
        has_studio = sys.platform != "win32" or findings.check("Visual Studio", self._studio)
        has_oneapi = profile.toolchain != "oneapi" or findings.check("oneAPI", self._oneapi)
        if has_studio and has_oneapi:
            findings.check("compiler", self._compiler)
        else:
            findings.skip("compiler", "not checked, because a check above failed")
        findings.check("compiler cache", self._cache)
        if profile.toolchain == "oneapi":
            subject = self._compilers and sycl_checks.SyclChecks(project, profile, self._compilers, use_cards)
            for name, check in sycl_checks.CHECKS.items():
                if subject:
                    findings.check(name, partial(check, subject))
                else:
                    findings.skip(name, "not checked, because there is no working compiler")
        if profile.graft:
            findings.check("stock", self._stock)

    def toolchain(self) -> build_tools.Toolchain:
        """What was found, ready to build with, unless a check failed."""
        if failed := self.findings.having("failed"):
            causes, fixes = (dict.fromkeys(getattr(each, part) for each in failed) for part in ("detail", "fix"))
            raise Failure("\n".join(causes), "\n".join(fixes))
        for finding in self.findings.having("warning"):
            console.warn(f"{finding.detail} {finding.fix}")
        return build_tools.resolve(self._project, self._profile, self._compilers)

    def _program(self, name: str) -> str:
        install = _INSTALL.get(name, f"pip install --upgrade {name}")
        if name in _INSTALL and not process.find_program(name):
            raise Failure(f"{name} was not found.", install)
        program = build_tools.require(name, self._profile)
        version = compilers.version_of(program, os.environ)
        if name in _OLDEST and tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST[name]:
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
        return str(compilers.find_studio(self._project, self._profile) or "not needed, since CXX names MinGW")

    def _oneapi(self) -> str:
        chosen = compilers.find_oneapi(self._project)
        others = [each.version for each in compilers.installed_oneapi(self._project) if each != chosen]
        return f"{chosen or 'the compiler on PATH'}" + (f" (also there: {', '.join(others)})" if others else "")

    def _compiler(self) -> str:
        found = compilers.locate(self._project, self._profile)
        version = compilers.version_of(found.cxx, found.env)
        if self._profile.toolchain == "oneapi":
            sycl_checks.require_chosen_version(self._project, version)
        self._compilers = found
        return version

    def _cache(self) -> str:
        ccache, detail = build_tools.compiler_cache(self._project, self._profile)
        if not (ccache or build_tools.why_uncached(self._project, self._profile)):
            raise CheckWarning(f"{detail}, so builds go without a cache.", _INSTALL["ccache"])
        return detail

    def _stock(self) -> str:
        if not self._project.config.graft.stock:
            return f"{graft_stock.asset_for(self._pin)}, which the build downloads once"
        if graft_stock.is_archive(named := self._project.path(self._project.config.graft.stock)):
            return f"{named}, which the build unpacks and checks"
        stock = graft_stock.open_stock(self._project, self._pin)
        return f"{stock.build} in {stock.folder}"
