"""The C and C++ compilers of a profile, with the environment that they need."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.host import oneapi, vendor_scripts, visual_studio
from llama_suffix.toolchain.profile import Profile

_WINDOWS = sys.platform == "win32"
_USUAL = (
    {"CC": ("cl",), "CXX": ("cl",)} if _WINDOWS else {"CC": ("cc", "gcc", "clang"), "CXX": ("c++", "g++", "clang++")}
)
_CMAKE_PREFIXES = "CMAKE_PREFIX_PATH"
_PREFIX_VARIABLES = ("MKLROOT", "DNNLROOT", "TBBROOT", "LEVEL_ZERO_V1_SDK_PATH")
_GNU_CXX = re.compile(r"\bg\+\+")
GRAFT_OFFER = (
    f"\nOr build without oneAPI: `{PROGRAM} build --profile graft` runs the patched server on a stock back end."
)


@dataclass(frozen=True)
class Compilers:
    cc: Path
    cxx: Path
    env: dict[str, str]
    prefixes: list[Path]  # the toolchain's folders that have a bin, a lib or an include
    studio: visual_studio.VisualStudio | None = None


def locate(project: Project, profile: Profile) -> Compilers:
    studio = find_studio(project, profile)
    if profile.toolchain == "oneapi":
        return _intel(project, studio)
    env = visual_studio.environment(studio) if studio else dict(os.environ)
    cxx, cc = _require_usual("CXX", env), _require_usual("CC", env)
    # A compiler from conda, a module or MinGW brings its own C++ library.
    return Compilers(cc, cxx, env, [] if studio else [cxx.resolve().parent.parent], studio)


def marks(project: Project, profile: Profile) -> list[object]:
    """Values and files that change when `locate` would find other compilers, gathered without running a script."""
    try:
        studio = find_studio(project, profile)
        if profile.toolchain != "oneapi":
            found = [] if studio else [_find_usual(variable, os.environ) for variable in _USUAL]
            return [studio, *found, *map(os.environ.get, _USUAL)]
        install = find_oneapi(project)
    except Failure as failure:
        return [failure.cause]
    sdk = _level_zero_sdk(project)
    if install:
        return [studio, sdk, install.compiler, *(str(prefix.resolve()) for prefix in install.prefixes)]
    return [studio, sdk, process.find_program(oneapi.CXX), *map(os.environ.get, _PREFIX_VARIABLES)]


def find_studio(project: Project, profile: Profile) -> visual_studio.VisualStudio | None:
    is_mingw = profile.toolchain == "system" and _GNU_CXX.search(os.environ.get("CXX", ""))
    if not _WINDOWS or is_mingw:
        return None
    chosen = project.config.windows.visual_studio
    return visual_studio.find(project.path(chosen) if chosen else None)


def installed_oneapi(project: Project) -> list[oneapi.OneApi]:
    root = project.config.sycl.oneapi_root
    return oneapi.installed([project.path(root)] if root else oneapi.roots())


def find_oneapi(project: Project) -> oneapi.OneApi | None:
    """The chosen installation; None where the compiler is on PATH without one, as with conda or modules."""
    settings = project.config.sycl
    root = project.path(settings.oneapi_root) if settings.oneapi_root else None
    if found := installed_oneapi(project):
        version_folder = next((each.version for each in found if root == each.root / each.version), None)
        return oneapi.choose(found, settings.oneapi_version or version_folder)
    if root:
        raise Failure(
            f"sycl.oneapi_root is {root}, which has no {oneapi.CXX}.",
            f"Name the folder that holds oneAPI's `compiler` folder, or remove the setting.{GRAFT_OFFER}",
        )
    if not process.find_program(oneapi.CXX):
        places = ", ".join(map(str, oneapi.roots()))
        raise Failure(f"oneAPI's compiler {oneapi.CXX} is not in {places} or on PATH.", oneapi.INSTALL + GRAFT_OFFER)
    return None


def version_of(program: Path, env: process.Env) -> str:
    done = process.run([program, "--version"], env=env, check=False, timeout=120)
    # cl takes the flag for an error, but prints its banner first.
    line = re.search(r"^.*\d+\.\d+.*$", done.stdout + done.stderr, re.MULTILINE)
    if not line or (done.returncode and program.stem.lower() != "cl"):
        output = process.tail(done.stdout + done.stderr)
        raise Failure(f"{program} does not run (exit code {done.returncode}).\n{output}".strip(), "Reinstall it.")
    return line[0].strip()


def _intel(project: Project, studio: visual_studio.VisualStudio | None) -> Compilers:
    install = find_oneapi(project)
    if install:
        env = install.environment(lambda route: visual_studio.capture(studio, route))
    else:
        env = dict(os.environ) | (visual_studio.environment(studio) if studio else {})
    cxx = install.compiler if install else process.find_program(oneapi.CXX, env)
    cc = process.find_program("cl", env) if studio else cxx and cxx.with_name("icx")  # as upstream's release has them
    if not (cxx and cc and cc.exists()):
        raise Failure(f"There is no C compiler to go with {cxx}.", "Repair the installation.")
    if sdk := _level_zero_sdk(project):
        env["LEVEL_ZERO_V1_SDK_PATH"] = sdk.as_posix()
        if not _WINDOWS:  # where ggml does not add the headers itself
            env["CPATH"] = vendor_scripts.joined(env.get("CPATH", ""), sdk / "include")
    if not (install or _WINDOWS) and "MKLROOT" in env:
        # As Intel's scripts would: the linker looks there for what ggml's libraries import, such as OpenMP.
        env["LD_LIBRARY_PATH"] = vendor_scripts.joined(env.get("LD_LIBRARY_PATH", ""), Path(env["MKLROOT"], "lib"))
    own = (
        install.prefixes
        if install
        else [cxx.resolve().parent.parent, *vendor_scripts.folders(env.get(_CMAKE_PREFIXES, ""))]
    )
    prefixes = list(dict.fromkeys([*own, *(Path(env[name]) for name in _PREFIX_VARIABLES if env.get(name))]))
    env[_CMAKE_PREFIXES] = vendor_scripts.joined(*prefixes, env.get(_CMAKE_PREFIXES, ""))
    return Compilers(cc, cxx, env, prefixes, studio)


def _level_zero_sdk(project: Project) -> Path | None:
    named = project.config.sycl.level_zero_sdk or os.environ.get("LEVEL_ZERO_V1_SDK_PATH")
    return project.path(named) if named else None


def _find_usual(variable: str, env: process.Env) -> Path | None:
    names = [env[variable]] if env.get(variable) else _USUAL[variable]
    return next(filter(None, (process.find_program(name, env) for name in names)), None)


def _require_usual(variable: str, env: process.Env) -> Path:
    if found := _find_usual(variable, env):
        return found
    wanted = f"{variable}={env[variable]}" if env.get(variable) else ", ".join(_USUAL[variable])
    install = "Unset CC and CXX to use Visual Studio's" if _WINDOWS else "Install one (`apt install g++`)"
    raise Failure(
        f"No {'C++' if variable == 'CXX' else 'C'} compiler was found ({wanted}).",
        f"{install}, or set {variable} to its path.",
    )
