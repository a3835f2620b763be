"""Finds every library that a set of programs needs, by following the import tables of their PE or ELF files."""

import os
import posixpath
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pefile
from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import given, typed
from llama_suffix.toolchain.profile import Platform

_OWN_FOLDER = "$ORIGIN"
_ANY_MACHINE = "SPIR-V"

# These belong to the machine that runs the server; a copy would be the wrong one there.
_OF_THE_SYSTEM = re.compile(
    r"(api|ext)-ms-.*|ucrtbase\.dll|ld-.*\.so.*|lib(c|m|mvec|dl|rt|pthread|util|resolv)\.so.*", re.IGNORECASE
)
_OF_THE_DRIVER = re.compile(
    r"(ze_loader|opencl|nvcuda|vulkan-1)\.dll|lib(ze_loader|cuda|vulkan)\.so(\.\d+)?", re.IGNORECASE
)
# Code that was built against a newer one crashes on an older one, and the copy beside a program wins.
_VC_RUNTIME = re.compile(r"(msvcp|vcruntime|vcomp|concrt)\d+.*\.dll", re.IGNORECASE)
_BY_NAME = "the run-time, which loads it by name"
_REPAIR = "Repair or reinstall the package that it comes from."


@dataclass(frozen=True)
class Executable:
    path: Path
    machine: str
    imports: tuple[str, ...] = ()
    delayed_imports: tuple[str, ...] = ()


def read(path: Path) -> Executable:
    """A failure says why the file cannot be loaded."""
    try:
        _require_size(path, 1, "is empty")
        if path.suffix == ".spv":
            return Executable(path, _ANY_MACHINE)
        with path.open("rb") as stream:
            return _read_pe(path) if stream.read(2) == b"MZ" else _read_elf(path, ELFFile(stream))
    except OSError as error:
        raise Failure(f"{path} cannot be read ({error.strerror})", _REPAIR) from error
    except (pefile.PEFormatError, ELFError) as error:
        raise Failure(f"{path} is not a whole program or library", _REPAIR) from error


def _read_pe(path: Path) -> Executable:
    with pefile.PE(str(path), fast_load=True) as pe:
        _require_size(path, max((each.PointerToRawData + each.SizeOfRawData for each in pe.sections), default=0))
        tables = ("IMPORT", "DELAY_IMPORT")
        wanted = [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{table}"] for table in tables]
        pe.parse_data_directories(wanted, import_dllnames_only=True)
        imports, delayed = (
            tuple(entry.dll.decode() for entry in getattr(pe, f"DIRECTORY_ENTRY_{table}", [])) for table in tables
        )
        machine = pefile.MACHINE_TYPE.get(pe.FILE_HEADER.Machine, "unknown").removeprefix("IMAGE_FILE_MACHINE_")
        return Executable(path, f"PE {machine}", imports, delayed)


def _read_elf(path: Path, elf: ELFFile) -> Executable:
    _require_size(path, max((each["p_offset"] + each["p_filesz"] for each in elf.iter_segments()), default=0))
    names = tuple(vars(tag)["needed"] for table in _dynamic(elf) for tag in table.iter_tags("DT_NEEDED"))
    return Executable(path, f"ELF {elf.get_machine_arch()}", names)


def _require_size(path: Path, size: int, fault: str = "is cut short") -> None:
    if path.stat().st_size < size:
        raise Failure(f"{path} {fault}", _REPAIR)


def _dynamic(elf: ELFFile) -> list[DynamicSegment]:
    return [segment for segment in elf.iter_segments() if isinstance(segment, DynamicSegment)]


def file_version(path: Path) -> tuple[int, int]:
    """A PE file's version, for comparing; zeros where it has none."""
    with suppress(pefile.PEFormatError, OSError, ValueError), pefile.PE(str(path), fast_load=True) as pe:
        pe.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]])
        for info in getattr(pe, "VS_FIXEDFILEINFO", []):
            return info.FileVersionMS, info.FileVersionLS
    return 0, 0


def _search_only_beside(path: Path) -> None:
    """Cut an ELF file's search path down to its own folder: one into the toolchain would hide a missing library."""
    with path.open("r+b") as stream:
        if stream.read(4) != b"\x7fELF":
            return
        for table in _dynamic(ELFFile(stream)):
            for tag in list(table.iter_tags()):
                old = getattr(tag, "rpath", None) or getattr(tag, "runpath", "")
                if old and not {posixpath.normpath(entry) for entry in old.split(":") if entry} <= {_OWN_FOLDER}:
                    stream.seek(table.get_table_offset("DT_STRTAB")[1] + tag["d_val"])
                    stream.write(_OWN_FOLDER.encode() + b"\0" if len(old) >= len(_OWN_FOLDER) else b"\0")


def copy_into(folder: Path, files: Iterable[Path]) -> None:
    """Copies that run, and that load their libraries from `folder` alone."""
    folder.mkdir(exist_ok=True)
    for origin in files:
        copy = shutil.copyfile(origin, folder / origin.name)
        copy.chmod(0o755)  # the original may be read-only, or from a zip, which keeps no modes
        _search_only_beside(copy)


def system_libraries() -> list[Path]:
    if sys.platform == "win32":
        return list(Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32").glob("*.d[lr][lv]"))
    ldconfig = shutil.which("ldconfig") or shutil.which("ldconfig", path="/sbin:/usr/sbin")
    cached = re.findall(r" => (.+)", process.run([ldconfig, "-p"], check=False).stdout) if ldconfig else []
    return [*map(Path, cached), *Path("/").glob("lib*/*.so*"), *Path("/usr").glob("lib*/*.so*")]


class Closure:
    """`own`, the files that `rules` names as loaded by name, and all that they import apart from the system's."""

    def __init__(
        self,
        own: Iterable[Path],
        folders: Sequence[Path],
        machine: str,
        rules: Platform | None = None,
        system: Iterable[Path] | None = None,
    ) -> None:
        self.from_system: set[str] = set()
        self.absent_drivers: set[str] = set()
        self.passed_over: list[str] = []
        self._folders, self._machine = folders, machine
        self._key = str.lower if machine.startswith("PE ") else str
        self._system = {self._key(path.name): path for path in (system_libraries() if system is None else system)}
        self._copies: dict[str, list[Path]] = {}
        for path in (path for folder in folders for path in sorted(folder.glob("*")) if not path.is_dir()):
            self._copies.setdefault(self._key(path.name), []).append(path)
        self._taken: dict[str, Executable] = {}

        for path in own:
            self._add(self._key(path.name), [path], "the server")
        for pattern in (*rules.loaded_by_name, *rules.if_present) if rules else ():
            keys = [key for key in self._copies for each in self._key(pattern).split("|") if fnmatchcase(key, each)]
            if rules and pattern in rules.loaded_by_name and not keys:
                raise self._missing(pattern.replace("|", " or "), _BY_NAME)
            for key in sorted(set(keys) - self._taken.keys()):
                self._add(key, self._copies[key], _BY_NAME)
        for binary in list(self._taken.values()):
            self._follow_imports(binary)
        self.files = {binary.path.name: binary.path for binary in self._taken.values()}

    def _follow_imports(self, importer: Executable) -> None:
        for name in (*importer.imports, *importer.delayed_imports):
            if (key := self._key(name)) in self._taken:
                continue
            if _OF_THE_DRIVER.fullmatch(name):
                (self.from_system if key in self._system else self.absent_drivers).add(key)
            elif key in self._copies and not _OF_THE_SYSTEM.fullmatch(name):
                self._follow_imports(self._add(key, self._copies[key], importer.path.name))
            elif key in self._system or _OF_THE_SYSTEM.fullmatch(name):
                self.from_system.add(key)
            elif name in importer.imports:
                raise self._missing(name, importer.path.name)

    def _add(self, key: str, copies: Sequence[Path], needed_by: str) -> Executable:
        """Take the first usable copy."""
        if _VC_RUNTIME.fullmatch(key) and key in self._system:
            copies = sorted([*copies, self._system[key]], key=file_version, reverse=True)
        faults: list[str] = []
        for index, path in enumerate(copies):
            try:
                if (binary := read(path)).machine not in (self._machine, _ANY_MACHINE):
                    raise Failure(f"{path} is for {binary.machine}, not {self._machine}")
            except Failure as fault:
                faults.append(fault.cause)
                continue
            # An empty copy further on is not used here, but a program of the toolchain may load it.
            faults += [f"{each} is empty" for each in copies[index + 1 :] if each.exists() and not each.stat().st_size]
            self.passed_over += [f"{fault}; {path} is used instead" for fault in faults]
            return self._taken.setdefault(key, binary)
        raise Failure(f"There is no usable {copies[0].name} for {needed_by}: {'; '.join(faults)}.", _REPAIR)

    def _missing(self, name: str, needed_by: str) -> Failure:
        places = "".join(f"\n  {folder}" for folder in self._folders)
        return Failure(
            f"{name} is missing; it is needed by {needed_by}. It is not on the system, or in:{places}",
            "Install or repair the package that it comes from. "
            f"`{typed('doctor', profile=given().get('profile'))}` checks the toolchain.",
        )
