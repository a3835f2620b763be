"""The programs and the environment that a profile is built with."""

import os
from dataclasses import dataclass
from pathlib import Path

from llama_suffix import process
from llama_suffix.build.profile import Profile
from llama_suffix.config import CMakeValue
from llama_suffix.errors import Failure
from llama_suffix.project import Project

_COMPILERS = {"CC": ("cc", "gcc", "clang", "cl"), "CXX": ("c++", "g++", "clang++", "cl")}
_FLAG_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")


@dataclass(frozen=True)
class Toolchain:
    env: dict[str, str]
    cmake: Path
    ninja: Path
    options: dict[str, CMakeValue]
    versions: dict[str, str]
    fingerprint: list[object]


def fingerprint(project: Project, profile: Profile) -> list[object]:
    """Changes when the toolchain does. It starts no program, since every build asks."""
    compilers = [_find_compiler(variable) for variable in _COMPILERS]
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in compilers if path]
    return [*files, *(os.environ.get(name) for name in _FLAG_VARIABLES)]


def resolve(project: Project, profile: Profile) -> Toolchain:
    cxx, cc = _require_compiler("CXX"), _require_compiler("CC")
    cmake, ninja = _require("cmake"), _require("ninja")
    options: dict[str, CMakeValue] = {
        "CMAKE_C_COMPILER": cc.as_posix(),
        "CMAKE_CXX_COMPILER": cxx.as_posix(),
        "CMAKE_MAKE_PROGRAM": ninja.as_posix(),
    }
    if project.config.build.ccache and (ccache := process.find_program("ccache")):
        options |= {f"CMAKE_{language}_COMPILER_LAUNCHER": ccache.as_posix() for language in ("C", "CXX")}
    versions = {"cxx": _version(cxx), "cmake": _version(cmake), "ninja": _version(ninja)}
    return Toolchain(dict(os.environ), cmake, ninja, options, versions, fingerprint(project, profile))


def _find_compiler(variable: str) -> Path | None:
    names = [os.environ[variable]] if os.environ.get(variable) else _COMPILERS[variable]
    return next(filter(None, map(process.find_program, names)), None)


def _require_compiler(variable: str) -> Path:
    if found := _find_compiler(variable):
        return found
    wanted = f"{variable}={os.environ[variable]}" if os.environ.get(variable) else ", ".join(_COMPILERS[variable])
    raise Failure(
        f"No {'C++' if variable == 'CXX' else 'C'} compiler was found ({wanted}).",
        f"Install one (`apt install g++`), or set {variable} to its path.",
    )


def _require(name: str) -> Path:
    if found := process.find_program(name):
        return found
    raise Failure(f"{name} was not found.", f"Run `pip install {name}`.")


def _version(program: Path) -> str:
    done = process.run([program, "--version"], check=False, timeout=60)
    return (done.stdout or done.stderr).strip().partition("\n")[0]
