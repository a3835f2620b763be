"""The compilers, other programs and environment that a profile is built with."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llama_suffix.core import fingerprints, process
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.settings import CMakeOptions
from llama_suffix.host import oneapi, visual_studio
from llama_suffix.host.vendor_scripts import folders, joined
from llama_suffix.toolchain.profile import Profile, load_profile

_WINDOWS = sys.platform == "win32"
_PREFIX_VARIABLES = ("MKLROOT", "DNNLROOT", "TBBROOT", "LEVEL_ZERO_V1_SDK_PATH")
_SYSTEM_FOLDER = re.compile(r"(/usr)?/(s?bin|lib(64)?(/\w+-linux-\w+)?)")


class CheckWarning(Failure):
    """A problem that is worth fixing, but does not stop a build."""


@dataclass(frozen=True)
class Toolchain:
    """Each part is looked for when it is first used, and a failure then says how to get it."""

    project: Project
    profile: Profile

    @classmethod
    def for_cpu(cls, project: Project) -> "Toolchain":
        return cls(project, load_profile(project, "cpu"))

    @cached_property
    def studio(self) -> visual_studio.VisualStudio | None:
        is_mingw = not self.profile.is_intel and re.search(r"\bg\+\+", os.environ.get("CXX", ""))
        chosen = self.project.config.windows.visual_studio
        return visual_studio.find(self.project.path(chosen) if chosen else None) if _WINDOWS and not is_mingw else None

    @cached_property
    def intel(self) -> oneapi.OneApi | None:
        root, version = self.project.config.sycl.oneapi_root, self.project.config.sycl.oneapi_version
        return oneapi.find(self.project.path(root) if root else None, version) if self.profile.is_intel else None

    @cached_property
    def cxx(self) -> Path:
        if self.profile.is_intel:
            return self.intel.compiler if self.intel else self.program(oneapi.CXX)
        return self._usual_compiler("CXX", "c++", "g++", "clang++")

    @cached_property
    def cc(self) -> Path:
        if not self.profile.is_intel:
            return self._usual_compiler("CC", "cc", "gcc", "clang")
        # As upstream's release has them.
        found = process.find_program("cl", self.scripted) if _WINDOWS else self.cxx.with_name("icx")
        if not (found and found.exists()):
            raise Failure(f"There is no C compiler to go with {self.cxx}.", "Repair the installation.")
        return found

    @cached_property
    def programs(self) -> dict[str, Path]:
        """Those that the profile needs beside the compilers."""
        return {name: self.program(name) for name in self.profile.here.programs}

    def program(self, name: str) -> Path:
        path = joined(os.environ.get("PATH", ""), *map(os.path.expandvars, self.profile.here.path))
        if found := process.find_program(name, {"PATH": path}):
            return found
        raise Failure(
            f"{name} was not found.",
            self.profile.here.programs.get(name, for_shell([sys.executable, "-m", "pip", "install", name])),
        )

    def compiler_cache(self) -> Path | None:
        """None where none is wanted. A warning says why one that is wanted cannot be used."""
        # ccache does not know icx's -QMF, so after a hit Ninja would not rebuild the object when a header changes.
        if not self.project.config.build.ccache or (_WINDOWS and self.profile.is_intel):
            return None
        install = "winget install --exact --id Ccache.Ccache" if _WINDOWS else "Install the latest ccache."
        if not (ccache := process.find_program("ccache")):
            raise CheckWarning("ccache is not installed, so builds go without a cache.", install)
        if is_older(version := version_of(ccache), (4, 11) if self.profile.is_intel else (4, 8) if _WINDOWS else ()):
            raise CheckWarning(f"{version} is too old for this compiler, so builds go without a cache.", install)
        return ccache

    @cached_property
    def env(self) -> dict[str, str]:
        homes = (program.parent for program in self.programs.values())
        env = self.scripted | {"PATH": joined(self.scripted.get("PATH", ""), *homes)}
        if self.profile.is_intel:
            env["CMAKE_PREFIX_PATH"] = joined(*self.prefixes, env.get("CMAKE_PREFIX_PATH", ""))
        if self._level_zero_sdk and not _WINDOWS:  # where ggml does not add the headers itself
            env["CPATH"] = joined(env.get("CPATH", ""), self._level_zero_sdk / "include")
        if self.profile.is_intel and not (self.intel or _WINDOWS) and "MKLROOT" in env:
            # As Intel's scripts would: the linker looks there for what ggml's libraries import, such as OpenMP.
            env["LD_LIBRARY_PATH"] = joined(env.get("LD_LIBRARY_PATH", ""), Path(env["MKLROOT"], "lib"))
        return env

    @cached_property
    def prefixes(self) -> list[Path]:
        """The toolchain's folders that have a bin, a lib or an include."""
        home = self.cxx.resolve().parent.parent  # a compiler from conda, a module or MinGW brings its own C++ library
        if not self.profile.is_intel:
            return [] if self.studio else [home]
        own = self.intel.prefixes if self.intel else [home, *folders(os.environ.get("CMAKE_PREFIX_PATH", ""))]
        return folders(joined(*own, *(self.scripted.get(name, "") for name in _PREFIX_VARIABLES)))

    @cached_property
    def runtime_folders(self) -> list[Path]:
        """Where a stage's libraries may come from. PATH is left out, since any program may have put a copy there."""
        found = [prefix / name for prefix in self.prefixes for name in ("bin", "lib", "lib64")]
        relatives = [os.path.expandvars(relative) for relative in self.profile.here.runtime]
        found += [program.resolve().parent / relative for program in self.programs.values() for relative in relatives]
        if redistributable := self.env.get("VCTOOLSREDISTDIR"):  # Microsoft's C++ and OpenMP libraries
            found += sorted(Path(redistributable).glob("x64/Microsoft.VC*"))
        found += folders(self.env.get("LD_LIBRARY_PATH", ""))
        distinct = dict.fromkeys(folder.resolve() for folder in found if folder.is_dir())
        return [folder for folder in distinct if not _SYSTEM_FOLDER.fullmatch(str(folder))]

    @cached_property
    def options(self) -> CMakeOptions:
        paths = {"CXX_COMPILER": self.cxx, "C_COMPILER": self.cc, "MAKE_PROGRAM": self.program("ninja")}
        with suppress(CheckWarning):
            if ccache := self.compiler_cache():
                paths |= {"C_COMPILER_LAUNCHER": ccache, "CXX_COMPILER_LAUNCHER": ccache}
        options: CMakeOptions = {f"CMAKE_{name}": path.as_posix() for name, path in paths.items()}
        # Given any pkg-config, newer llama.cpp asks only that for Level Zero, and so misses an unpacked SDK.
        return options | ({"CMAKE_DISABLE_FIND_PACKAGE_PkgConfig": True} if self.profile.is_intel else {})

    @cached_property
    def versions(self) -> dict[str, str]:
        programs = {"cxx": self.cxx} | {name: self.program(name) for name in ("cmake", "ninja")} | self.programs
        studio = self.studio and f"{self.studio.title}, toolset {self.env.get('VCTOOLSVERSION')}"
        versions = {name: version_of(program, self.env) for name, program in programs.items()}
        return versions | ({"visual_studio": studio} if studio else {})

    @property
    def fingerprint(self) -> list[object]:
        """Changes when the toolchain does. It starts no compiler and no script, since every build asks."""
        try:
            compilers = [self.cxx] if self.profile.is_intel else [] if self.studio else [self.cxx, self.cc]
            stamps = [*map(fingerprints.stamp, (*compilers, *self.programs.values()))]
            components = [str(prefix.resolve()) for prefix in self.intel.prefixes] if self.intel else []
            marks = [self.studio, self._level_zero_sdk, stamps, components]
        except Failure as failure:
            return [failure.cause]
        choosing = () if self.intel else _PREFIX_VARIABLES if self.profile.is_intel else ("CC", "CXX")
        return [*marks, *map(os.environ.get, (*choosing, "CFLAGS", "CXXFLAGS", "LDFLAGS"))]

    @cached_property
    def scripted(self) -> dict[str, str]:
        """The environment after the vendors' set-up scripts."""
        if self.intel:
            env = self.intel.environment(lambda route: visual_studio.capture(self.studio, route))
        else:
            env = visual_studio.capture(self.studio, []).env if self.studio else dict(os.environ)
            env = os.environ | env if self.profile.is_intel else env  # the user has then set oneAPI up
        return env | ({"LEVEL_ZERO_V1_SDK_PATH": self._level_zero_sdk.as_posix()} if self._level_zero_sdk else {})

    @property
    def _level_zero_sdk(self) -> Path | None:
        named = self.project.config.sycl.level_zero_sdk or os.environ.get("LEVEL_ZERO_V1_SDK_PATH")
        return self.project.path(named) if named and self.profile.is_intel else None

    def _usual_compiler(self, variable: str, *on_linux: str) -> Path:
        named = os.environ.get(variable)
        names = [named] if named else ["cl"] if _WINDOWS else on_linux
        if found := next(filter(None, (process.find_program(name, self.scripted) for name in names)), None):
            return found
        install = "Unset CC and CXX to use Visual Studio's" if _WINDOWS else "Install one (`apt install g++`)"
        raise Failure(f"No compiler was found ({', '.join(names)}).", f"{install}, or set {variable} to its path.")


def version_of(program: Path, env: process.Env | None = None) -> str:
    done = process.run([program, "--version"], env=env, check=False, timeout=120)
    # cl takes the flag for an error, but prints its banner first.
    line = re.search(r"^.*\d+\.\d+.*$", done.stdout + done.stderr, re.MULTILINE)
    if not line or (done.returncode and program.stem.lower() != "cl"):
        output = process.tail(done.stdout + done.stderr)
        raise Failure(f"{program} does not run (exit code {done.returncode}).\n{output}".strip(), "Reinstall it.")
    return line[0].strip()


def is_older(version: str, oldest: tuple[int, ...]) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest
