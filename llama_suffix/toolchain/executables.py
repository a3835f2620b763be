"""What a PE or ELF file is, and which libraries it imports."""

import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pefile
from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

_OWN_FOLDER = "$ORIGIN"


class Unusable(Exception):
    """Why a file cannot be loaded, as words that follow its name."""


@dataclass(frozen=True)
class Executable:
    path: Path
    machine: str
    imports: tuple[str, ...] = ()
    delayed_imports: tuple[str, ...] = ()


def read(path: Path) -> Executable:
    try:
        with path.open("rb") as stream:
            magic = stream.read(4)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from error
    if not magic:
        raise Unusable("is empty")
    try:
        return _read_pe(path) if magic.startswith(b"MZ") else _read_elf(path)
    except (pefile.PEFormatError, ELFError) as error:
        raise Unusable("is not a whole program or library") from error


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


def _read_elf(path: Path) -> Executable:
    with path.open("rb") as stream:
        elf = ELFFile(stream)
        _require_size(path, max((each["p_offset"] + each["p_filesz"] for each in elf.iter_segments()), default=0))
        names = tuple(vars(tag)["needed"] for table in _dynamic(elf) for tag in table.iter_tags("DT_NEEDED"))
        return Executable(path, f"ELF {elf.get_machine_arch()}", names)


def _require_size(path: Path, size: int) -> None:
    if path.stat().st_size < size:
        raise Unusable("is cut short")


def _dynamic(elf: ELFFile) -> list[DynamicSegment]:
    return [segment for segment in elf.iter_segments() if isinstance(segment, DynamicSegment)]


def file_version(path: Path) -> tuple[int, int]:
    """A PE file's version, for comparing; zeros where it has none."""
    with suppress(pefile.PEFormatError, OSError, ValueError), pefile.PE(str(path), fast_load=True) as pe:
        pe.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]])
        for info in getattr(pe, "VS_FIXEDFILEINFO", []):
            return info.FileVersionMS, info.FileVersionLS
    return 0, 0


def search_only_beside(path: Path) -> None:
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
