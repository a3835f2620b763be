"""What a machine lacks for a profile. `doctor` prints every finding; `build` stops at those that failed."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from llama_suffix.build import graft
from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import Repo
from llama_suffix.host import oneapi
from llama_suffix.toolchain.build_tools import CheckWarning, Toolchain, version_of
from llama_suffix.toolchain.cmake import unsafe_path
from llama_suffix.toolchain.sycl_checks import SyclChecks

_FOR_A_COMPILER = ("Visual Studio", "oneAPI", "compiler")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


def examine(tools: Toolchain, *, use_cards: bool = True) -> Iterator[Finding]:
    if sys.platform not in ("win32", "linux"):
        raise Failure(f"Stages are made for Windows and Linux, not for {sys.platform}.", "Build on one of those.")
    sycl, has_compiler = SyclChecks(tools, use_cards).by_name() if tools.profile.is_intel else {}, True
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
        checks[name] = partial(lambda program: version_of(tools.program(program)), name)
    checks |= {"work folder": partial(_work_folder, tools), "disk": partial(_disk, tools)}
    if sys.platform == "win32":
        checks["Visual Studio"] = lambda: tools.studio or "not needed, since CXX names MinGW"
    if tools.profile.is_intel:
        checks["oneAPI"] = lambda: tools.intel.among_its_versions() if tools.intel else "the compiler on PATH"
    checks |= {"compiler": partial(_compiler, tools), "compiler cache": partial(_cache, tools)}
    return checks | ({"stock": partial(graft.describe_stock, tools.project)} if tools.profile.graft else {})


def _git() -> str:
    with scratch_folder() as folder:
        return Repo.create(folder).text("version")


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
    version = version_of(tools.cxx, tools.env)
    chosen, actual = tools.project.config.sycl.oneapi_version, re.search(r"\d{4}\.\d+", version)
    if tools.profile.is_intel and chosen and not (actual and oneapi.same_version(actual[0], chosen)):
        raise Failure(f"sycl.oneapi_version is {chosen}, but the compiler is {version}.", "Correct the setting.")
    return f"{version}, with {tools.cc.name} for C"


def _cache(tools: Toolchain) -> str:
    if ccache := tools.compiler_cache():
        return version_of(ccache)
    is_wanted = tools.project.config.build.ccache
    return "not used with icx on Windows, where it could leave stale objects" if is_wanted else "turned off"
