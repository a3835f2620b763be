"""What CMake really enabled. It turns a feature off without failing when a library is missing."""

import re
from collections.abc import Mapping

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.settings import CMakeValue
from llama_suffix.toolchain.cmake import CMakeBuild
from llama_suffix.toolchain.profile import Profile, is_on

_UNUSED = re.compile(r"Manually-specified variables were not used by the project:\s+((?:\w+\s*?\n\s+)+)")
_WORTH_RECORDING = re.compile(r"(GGML|LLAMA)_\w+|BUILD_SHARED_LIBS|CMAKE_BUILD_TYPE|CMAKE_(C|CXX)_FLAGS")
_SWITCH_VALUES = ("ON", "OFF", "TRUE", "FALSE", "YES", "NO", "1", "0")


def require_enabled(build: CMakeBuild, profile: Profile, requested: Mapping[str, CMakeValue]) -> None:
    output = build.log.read_text(encoding="utf-8", errors="replace") if build.log.exists() else ""
    if faults := [*_dropped(build, profile, requested), *_overruled(build, requested), *_unused(output, requested)]:
        remove(build.folder)  # so that CMake looks again next time
        raise Failure(
            "\n  ".join(["CMake did not do what was asked:", *faults]),
            f"`{PROGRAM} doctor --profile {profile.name}` says what is missing. Install it, or correct the option or "
            f"turn it off in fork.local.toml. CMake's output is in {build.log}.",
        )


def options_in_effect(build: CMakeBuild) -> dict[str, str]:
    return {name: value for name, value in build.cache().items() if _WORTH_RECORDING.fullmatch(name)}


def compiled_macros(build: CMakeBuild) -> set[str]:
    lines = re.findall(r"^ *DEFINES = (.*)", build.ninja_rules(), re.MULTILINE)
    return {word.removeprefix("-D") for line in lines for word in line.split()}


def _dropped(build: CMakeBuild, profile: Profile, requested: Mapping[str, CMakeValue]) -> list[str]:
    macros = compiled_macros(build)
    return [
        f"{option} is on, but nothing is compiled with {macro}"
        for option, macro in profile.defines.items()
        if is_on(requested.get(option, False)) and macro not in macros
    ]


def _overruled(build: CMakeBuild, requested: Mapping[str, CMakeValue]) -> list[str]:
    return [
        f"{option} became {value}"
        for option, value in options_in_effect(build).items()
        if option in requested and value.upper() in _SWITCH_VALUES and is_on(value) != is_on(requested[option])
    ]


def _unused(output: str, requested: Mapping[str, CMakeValue]) -> list[str]:
    names = {name for listed in _UNUSED.findall(output) for name in listed.split()}
    return [f"{name} is not an option of this build" for name in requested if name in names]
