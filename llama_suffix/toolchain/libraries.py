"""Finds every library that a set of programs needs, by following their import tables."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.toolchain import executables
from llama_suffix.toolchain.executables import Executable, Unusable

# These belong to the machine that runs the server; a copy would be the wrong one there.
_OF_THE_SYSTEM = re.compile(
    r"(api|ext)-ms-.*|ucrtbase\.dll|ld-.*\.so.*|lib(c|m|mvec|dl|rt|pthread|util|resolv)\.so.*", re.IGNORECASE
)
_OF_THE_DRIVER = re.compile(
    r"(ze_loader|opencl|nvcuda|vulkan-1)\.dll|lib(ze_loader|cuda|vulkan)\.so(\.\d+)?", re.IGNORECASE
)
# Code that was built against a newer one crashes on an older one, and the copy beside a program wins.
_VC_RUNTIME = re.compile(r"(msvcp|vcruntime|vcomp|concrt)\d+.*\.dll", re.IGNORECASE)
_REPAIR = "Repair or reinstall the package that it comes from."


@dataclass(frozen=True)
class Search:
    folders: Sequence[Path] = ()
    required: Sequence[str] = ()  # patterns of files that are loaded by name, and so are in no import table
    optional: Sequence[str] = ()


@dataclass
class Closure:
    files: dict[str, Path] = field(default_factory=dict)
    from_system: set[str] = field(default_factory=set)
    absent_drivers: set[str] = field(default_factory=set)
    passed_over: list[str] = field(default_factory=list)


def gather(own: Mapping[str, Path], search: Search, machine: str, system: Iterable[Path] | None = None) -> Closure:
    """`own`, the files that `search` names, and all that they import apart from the system's libraries."""
    walk = _Walk(search.folders, machine, system_libraries() if system is None else system)
    walk.adopt(own)
    for pattern in (*search.required, *search.optional):
        walk.add_matching(pattern, required=pattern in search.required)
    walk.follow_imports()
    return walk.closure


def inspect(path: Path) -> Executable:
    try:
        return executables.read(path)
    except Unusable as fault:
        raise Failure(f"{path} {fault}.", _REPAIR) from None


def machine_of(program: Path) -> str:
    return inspect(program).machine


def system_libraries() -> list[Path]:
    if sys.platform == "win32":
        return list(Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32").glob("*.d[lr][lv]"))
    ldconfig = shutil.which("ldconfig") or shutil.which("ldconfig", path="/sbin:/usr/sbin")
    cached = re.findall(r" => (.+)", process.run([ldconfig, "-p"], check=False).stdout) if ldconfig else []
    return [*map(Path, cached), *Path("/").glob("lib*/*.so*"), *Path("/usr").glob("lib*/*.so*")]


def _is_empty(path: Path) -> bool:
    return path.exists() and not path.stat().st_size


class _Walk:
    def __init__(self, folders: Sequence[Path], machine: str, system: Iterable[Path]) -> None:
        self.closure = Closure()
        self._folders = folders
        self._machine = machine
        self._system = {self._key(path.name): path for path in system}
        self._copies: dict[str, list[Path]] = {}
        for path in (path for folder in folders for path in sorted(folder.glob("*")) if not path.is_dir()):
            self._copies.setdefault(self._key(path.name), []).append(path)
        self._seen: set[str] = set()
        self._unread: list[Executable] = []

    def adopt(self, own: Mapping[str, Path]) -> None:
        for name, path in own.items():
            self._add(self._key(name), [path], "the server", name)

    def add_matching(self, pattern: str, *, required: bool) -> None:
        alternatives = self._key(pattern).split("|")
        keys = [key for key in self._copies if any(fnmatchcase(key, each) for each in alternatives)]
        if required and not keys:
            raise self._missing(pattern.replace("|", " or "), "the run-time, which loads it by name")
        for key in keys:
            if key not in self._seen:
                self._add(key, self._copies[key], "the run-time, which loads it by name")

    def follow_imports(self) -> None:
        while self._unread:
            binary = self._unread.pop()
            for name in (*binary.imports, *binary.delayed_imports):
                if self._key(name) not in self._seen:
                    self._resolve(name, binary)

    def _resolve(self, name: str, importer: Executable) -> None:
        key = self._key(name)
        if _OF_THE_DRIVER.fullmatch(name):
            (self.closure.from_system if key in self._system else self.closure.absent_drivers).add(key)
        elif key in self._copies and not _OF_THE_SYSTEM.fullmatch(name):
            self._add(key, self._copies[key], importer.path.name)
        elif key in self._system or _OF_THE_SYSTEM.fullmatch(name):
            self.closure.from_system.add(key)
        elif name in importer.imports:
            raise self._missing(name, importer.path.name)

    def _add(self, key: str, copies: Sequence[Path], needed_by: str, name: str | None = None) -> None:
        if _VC_RUNTIME.fullmatch(key) and key in self._system:
            copies = sorted([*copies, self._system[key]], key=executables.file_version, reverse=True)
        faults: list[str] = []
        for path in copies:
            try:
                self._unread += self._inspect(path)
            except Unusable as fault:
                faults.append(f"{path} {fault}")
            else:
                self._seen.add(key)
                self.closure.files[name or path.name] = path
                # An empty copy further on is not used here, but a program of the toolchain may load it.
                faults += [f"{later} is empty" for later in copies[copies.index(path) + 1 :] if _is_empty(later)]
                self.closure.passed_over += [f"{fault}; {path} is used instead" for fault in faults]
                return
        raise Failure(
            f"There is no usable {copies[0].name} for {needed_by}: {'; '.join(faults)}.",
            _REPAIR,
        )

    def _inspect(self, path: Path) -> list[Executable]:
        if path.suffix == ".spv":
            if not path.exists() or not path.stat().st_size:
                raise Unusable("is empty")
            return []
        binary = executables.read(path)
        if binary.machine != self._machine:
            raise Unusable(f"is for {binary.machine}, not {self._machine}")
        return [binary]

    def _missing(self, name: str, needed_by: str) -> Failure:
        places = "".join(f"\n  {folder}" for folder in self._folders)
        return Failure(
            f"{name} is missing; it is needed by {needed_by}. It is not on the system, or in:{places}",
            f"Install or repair the package that it comes from; `{PROGRAM} doctor` checks the toolchain.",
        )

    def _key(self, name: str) -> str:
        return name.lower() if self._machine.startswith("PE ") else name
