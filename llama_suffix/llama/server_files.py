"""Which files make up a llama-server, in a release, a build folder or a stage."""

import re
import sys
from pathlib import Path

from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure

_EXE = ".exe" if sys.platform == "win32" else ""
SERVER = f"llama-server{_EXE}"
SERVER_NAMES = ("llama-server.exe", "llama-server")
_OWN_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[\w.-]*\.(dll|dylib|so[\d.]*)", re.IGNORECASE)
_LOADED_NAME = re.compile(r".*\.(dll|so(\.\d+)?)", re.IGNORECASE)


def executable_name(program: str) -> str:
    return program + _EXE


def libraries_in(folder: Path) -> dict[str, Path]:
    found = {path.name: path for path in sorted(folder.iterdir()) if _LOADED_NAME.fullmatch(path.name)}
    # libx.so beside libx.so.0 is only the linker's name for it.
    return {name: path for name, path in found.items() if not any(other.startswith(f"{name}.") for other in found)}


def server_folder(root: Path) -> Path:
    """Windows zips are flat, Linux archives have one top folder, and a build keeps its programs in bin/."""
    for depth in ("", "*/", "*/*/"):
        found = sorted({path.parent for name in SERVER_NAMES for path in root.glob(depth + name) if path.is_file()})
        if len(found) > 1:
            raise Failure(f"{root} holds several servers: {', '.join(map(str, found))}.", "Name one of those folders.")
        if found:
            return found[0]
    raise Failure(f"{root} holds no llama-server.", "Name a llama.cpp release: its folder or its archive.")


def binary_fingerprint(server: Path) -> str:
    """The server is a thin program, so its own libraries beside it count as much as it does."""
    libraries = sorted(path for path in server.parent.iterdir() if _OWN_LIBRARY.fullmatch(path.name) and path.is_file())
    return fingerprints.of_values(
        fingerprints.of_file(server),
        sorted({fingerprints.of_file(path) for path in {path.resolve() for path in libraries}}),
    )
