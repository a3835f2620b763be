"""The programs and the environment that a profile is built with."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from llama_suffix.core import fingerprints, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.settings import CMakeValue
from llama_suffix.host import vendor_scripts, visual_studio
from llama_suffix.toolchain import compilers
from llama_suffix.toolchain.compilers import Compilers, version_of
from llama_suffix.toolchain.profile import Profile

_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS")
_SYSTEM_FOLDER = re.compile(r"(/usr)?/(s?bin|lib(64)?(/\w+-linux-\w+)?)")


@dataclass(frozen=True)
class Toolchain:
    env: dict[str, str]
    cmake: Path
    ninja: Path
    options: dict[str, CMakeValue]
    versions: dict[str, str]
    fingerprint: list[object]
    runtime_folders: list[Path] = field(default_factory=list)


def fingerprint(project: Project, profile: Profile) -> list[object]:
    """Changes when the toolchain does. It starts no compiler and no script, since every build asks."""
    marks = [*compilers.marks(project, profile), *(_find(name, profile) for name in profile.here.programs)]
    return [
        *(fingerprints.stamp(mark) if isinstance(mark, Path) else mark for mark in marks),
        *map(os.environ.get, _FLAG_VARIABLES),
    ]


def resolve(project: Project, profile: Profile, located: Compilers | None = None) -> Toolchain:
    found = located or compilers.locate(project, profile)
    programs = {name: require(name, profile) for name in ("cmake", "ninja", *profile.here.programs)}
    options: dict[str, CMakeValue] = {
        "CMAKE_C_COMPILER": found.cc.as_posix(),
        "CMAKE_CXX_COMPILER": found.cxx.as_posix(),
        "CMAKE_MAKE_PROGRAM": programs["ninja"].as_posix(),
    }
    if profile.toolchain == "oneapi":
        # Given any pkg-config, newer llama.cpp asks only that for Level Zero, and so misses an unpacked SDK.
        options["CMAKE_DISABLE_FIND_PACKAGE_PkgConfig"] = True
    if ccache := compiler_cache(project, profile)[0]:
        options |= {f"CMAKE_{language}_COMPILER_LAUNCHER": ccache.as_posix() for language in ("C", "CXX")}
    path = vendor_scripts.joined(found.env.get("PATH", ""), *(programs[name].parent for name in profile.here.programs))
    env = found.env | {"PATH": path}
    versions = {name: version_of(program, env) for name, program in ({"cxx": found.cxx} | programs).items()}
    if found.studio:
        versions["visual_studio"] = f"{found.studio.title}, toolset {env.get('VCTOOLSVERSION')}"
    marks, folders = fingerprint(project, profile), runtime_folders(profile, found)
    return Toolchain(env, programs["cmake"], programs["ninja"], options, versions, marks, folders)


def require(name: str, profile: Profile) -> Path:
    if found := _find(name, profile):
        return found
    raise Failure(f"{name} was not found.", profile.here.programs.get(name, f"Run `pip install {name}`."))


def why_uncached(project: Project, profile: Profile) -> str | None:
    """Why no compiler cache is wanted at all."""
    if sys.platform == "win32" and profile.toolchain == "oneapi":
        # ccache does not know icx's -QMF, so after a hit Ninja would not rebuild the object when a header changes.
        return "not used with icx on Windows, where it could leave stale objects"
    return None if project.config.build.ccache else "turned off by build.ccache"


def compiler_cache(project: Project, profile: Profile) -> tuple[Path | None, str]:
    """ccache if it is fit for the profile's compilers, with its version or the reason why it is not used."""
    if reason := why_uncached(project, profile):
        return None, reason
    if not (ccache := process.find_program("ccache")):
        return None, "ccache is not installed"
    version = version_of(ccache, os.environ)
    oldest = (4, 11) if profile.toolchain == "oneapi" else (4, 8) if sys.platform == "win32" else (0, 0)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        return None, f"{version} is too old for this compiler, which needs ccache {oldest[0]}.{oldest[1]}"
    return ccache, version


def runtime_folders(profile: Profile, found: Compilers) -> list[Path]:
    """Where a stage's libraries may come from. PATH is left out, since any program may have put a copy there."""
    folders = [prefix / name for prefix in found.prefixes for name in ("bin", "lib", "lib64")]
    programs = filter(None, (_find(name, profile) for name in profile.here.programs))
    relatives = [os.path.expandvars(relative) for relative in profile.here.runtime]
    folders += [program.resolve().parent / relative for program in programs for relative in relatives]
    folders += [
        *visual_studio.runtime_folders(found.env),
        *vendor_scripts.folders(found.env.get("LD_LIBRARY_PATH", "")),
    ]
    distinct = dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir())
    return [folder for folder in distinct if not _SYSTEM_FOLDER.fullmatch(str(folder))]


def _find(name: str, profile: Profile) -> Path | None:
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(os.path.expandvars, profile.here.path)])
    return process.find_program(name, {"PATH": path})
