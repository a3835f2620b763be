"""What CMake really enabled. It turns a feature off without failing when a library is missing."""

import re
from collections.abc import Mapping
from pathlib import Path

from llama_suffix.build.cmake import options_in_effect
from llama_suffix.build.profile import Profile, is_on
from llama_suffix.config import CMakeValue
from llama_suffix.errors import Failure
from llama_suffix.files import remove_tree

_UNUSED = re.compile(r"Manually-specified variables were not used by the project:\s+((?:\w+\s*?\n\s+)+)")
_SWITCH_VALUES = ("ON", "OFF", "TRUE", "FALSE", "YES", "NO", "1", "0")


def require_enabled(folder: Path, profile: Profile, requested: Mapping[str, CMakeValue], log: Path) -> None:
    output = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    if faults := [*_dropped(folder, profile, requested), *_overruled(folder, requested), *_unused(output, requested)]:
        remove_tree(folder)  # so that CMake looks again next time
        raise Failure(
            "\n  ".join(["CMake did not do what was asked:", *faults]),
            f"`invoke doctor --profile {profile.name}` says what is missing. Install it, or correct the option or "
            f"turn it off in fork.local.toml. CMake's output is in {log}.",
        )


def _dropped(folder: Path, profile: Profile, requested: Mapping[str, CMakeValue]) -> list[str]:
    rules = (folder / "build.ninja").read_text(encoding="utf-8", errors="replace")
    macros = {word[2:] for line in re.findall(r"^ *DEFINES = (.*)", rules, re.MULTILINE) for word in line.split()}
    return [
        f"{option} is on, but nothing is compiled with {macro}"
        for option, macro in profile.defines.items()
        if is_on(requested.get(option, False)) and macro not in macros
    ]


def _overruled(folder: Path, requested: Mapping[str, CMakeValue]) -> list[str]:
    return [
        f"{option} became {value}"
        for option, value in options_in_effect(folder).items()
        if option in requested and value.upper() in _SWITCH_VALUES and is_on(value) != is_on(requested[option])
    ]


def _unused(output: str, requested: Mapping[str, CMakeValue]) -> list[str]:
    names = {name for listed in _UNUSED.findall(output) for name in listed.split()}
    return [f"{name} is no option of this build" for name in requested if name in names]
