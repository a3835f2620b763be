"""Which of llama.cpp's programs a stage holds."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from llama_suffix.core.errors import Failure
from llama_suffix.llama.server_files import executable_name, libraries_in
from llama_suffix.toolchain.cmake import CMakeBuild

_LINKED_PROGRAM = re.compile(r"^build bin[/\\]([\w.+-]+?)(?:\.exe)?[: ].*EXECUTABLE_LINKER", re.MULTILINE)


def ninja_targets(build: CMakeBuild, programs: Sequence[str]) -> list[str]:
    known = _LINKED_PROGRAM.findall(build.ninja_rules())
    for name in programs:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=3) or sorted(known)
            raise Failure(
                f"llama.cpp has no program {name!r} in this build.",
                f"Correct --targets or build.targets. It has: {', '.join(similar)}.",
            )
    return [f"bin/{executable_name(name)}" for name in programs]


def own_files(build: CMakeBuild, programs: Sequence[str]) -> dict[str, Path]:
    """The programs, and ggml with its back ends. Their other libraries are found by following the imports."""
    folder = build.folder / "bin"
    ggml = {name: path for name, path in libraries_in(folder).items() if name.removeprefix("lib").startswith("ggml")}
    return {name: folder / name for name in map(executable_name, programs)} | ggml
