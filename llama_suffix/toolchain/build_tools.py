"""The compilers, other programs and environment that a profile is built with."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import fingerprints, process
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.project import Project
from llama_suffix.core.settings import CMakeOptions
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

_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS")
_SYSTEM_FOLDER = re.compile(r"(/usr)?/(s?bin|lib(64)?(/\w+-linux-\w+)?)")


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
    env = visual_studio.capture(studio, []).env if studio else dict(os.environ)
    cxx, cc = _require_usual("CXX", env), _require_usual("CC", env)
    # A compiler from conda, a module or MinGW brings its own C++ library.
    return Compilers(cc, cxx, env, [] if studio else [cxx.resolve().parent.parent], studio)


def _marks(project: Project, profile: Profile) -> list[object]:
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


def is_older(version: str, oldest: tuple[int, int]) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest


def _intel(project: Project, studio: visual_studio.VisualStudio | None) -> Compilers:
    install = find_oneapi(project)
    if install:
        env = install.environment(lambda route: visual_studio.capture(studio, route))
    else:
        env = dict(os.environ) | (visual_studio.capture(studio, []).env if studio else {})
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
    listed = vendor_scripts.folders(env.get(_CMAKE_PREFIXES, ""))
    own = install.prefixes if install else [cxx.resolve().parent.parent, *listed]
    prefixes = list(dict.fromkeys([*own, *(Path(env[name]) for name in _PREFIX_VARIABLES if env.get(name))]))
    env[_CMAKE_PREFIXES] = vendor_scripts.joined(*prefixes, *listed)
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


@dataclass(frozen=True)
class Toolchain:
    env: dict[str, str]
    cmake: Path
    ninja: Path
    options: CMakeOptions
    versions: dict[str, str]
    fingerprint: list[object]
    runtime_folders: list[Path]


def fingerprint(project: Project, profile: Profile) -> list[object]:
    """Changes when the toolchain does. It starts no compiler and no script, since every build asks."""
    marks = [*_marks(project, profile), *(_find(name, profile) for name in profile.here.programs)]
    return [
        *(fingerprints.stamp(mark) if isinstance(mark, Path) else mark for mark in marks),
        *map(os.environ.get, _FLAG_VARIABLES),
    ]


def resolve(project: Project, profile: Profile, located: Compilers | None = None) -> Toolchain:
    found = located or locate(project, profile)
    programs = {name: require(name, profile) for name in ("cmake", "ninja", *profile.here.programs)}
    options: CMakeOptions = {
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
    if _WINDOWS and profile.toolchain == "oneapi":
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
    oldest = (4, 11) if profile.toolchain == "oneapi" else (4, 8) if _WINDOWS else (0, 0)
    if is_older(version, oldest):
        return None, f"{version} is too old for this compiler, which needs ccache {oldest[0]}.{oldest[1]}"
    return ccache, version


def runtime_folders(profile: Profile, found: Compilers) -> list[Path]:
    """Where a stage's libraries may come from. PATH is left out, since any program may have put a copy there."""
    folders = [prefix / name for prefix in found.prefixes for name in ("bin", "lib", "lib64")]
    programs = filter(None, (_find(name, profile) for name in profile.here.programs))
    relatives = [os.path.expandvars(relative) for relative in profile.here.runtime]
    folders += [program.resolve().parent / relative for program in programs for relative in relatives]
    if redistributable := found.env.get("VCTOOLSREDISTDIR"):  # Microsoft's C++ and OpenMP libraries
        folders += sorted(Path(redistributable).glob("x64/Microsoft.VC*"))
    folders += vendor_scripts.folders(found.env.get("LD_LIBRARY_PATH", ""))
    distinct = dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir())
    return [folder for folder in distinct if not _SYSTEM_FOLDER.fullmatch(str(folder))]


def _find(name: str, profile: Profile) -> Path | None:
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(os.path.expandvars, profile.here.path)])
    return process.find_program(name, {"PATH": path})
