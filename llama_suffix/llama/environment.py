"""What a server is started in: its variables, and a wrapper such as `taskset -c 0-7` or `bash -c "... && exec"`."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from llama_suffix.core.errors import Failure
from llama_suffix.host.vendor_scripts import without_prompt_variables
from llama_suffix.llama.flags import LIMITS, NOT_FOR_MEASURING, SPEC_TYPE, Flags, without_folder

# These count as flags, so that one server can go without them.
DRAFTER_VARIABLES = {f"LLAMA_ARG_{flag[2:].upper().replace('-', '_')}": flag for flag in (SPEC_TYPE, *LIMITS)}

_LIBRARY_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "OCL_ICD_FILENAMES", "GGML_BACKEND_PATH")
_SAFE_TO_SHOW = re.compile(r"(ONEAPI|UR|ZES?|SYCL|GGML|CUDA|HIP|OMP|KMP|LLAMA_ARG)_(?!.*(KEY|TOKEN$|SECRET|PASSW))")
_LIBRARIES = "LD_LIBRARY_PATH="
_SET_FOR_THE_SERVER = re.compile(rf"""(?<![^\s;&]){_LIBRARIES}(?P<empty>(?:""|'')?\s)?(?=(?:[^;&|\n]|(?<=\\)\n)*\Z)""")
_REST_IF_ANY = '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'  # llama-swap does not take this form for a macro


def inherited_environment() -> dict[str, str]:
    """Our environment without the variables that would act as hidden server flags."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


def bare_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """What a service would start the server with: no toolchain, whose libraries could hide a gap in the stage."""
    env = without_prompt_variables({**inherited_environment(), **(extra or {})})
    windows = env.get("SYSTEMROOT", r"C:\Windows")
    path = rf"{windows}\System32;{windows}" if sys.platform == "win32" else os.defpath
    kept = {name: value for name, value in env.items() if name not in _LIBRARY_VARIABLES}
    return kept | {"PATH": path, "GGML_NO_BACKTRACE": "1"}


def is_for_measuring(name: str) -> bool:
    """Most variables of llama-server are named after their flags."""
    name = name.upper()  # as Windows reads it
    flag = "--" + name.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
    others = r"LLAMA_API_KEY|HF_TOKEN|LLAMA_(ARG_)?LOG_\w+|LLAMA_ARG_(STATIC_PATH|ENDPOINT_PROPS)"
    return not (re.fullmatch(others, name) or (name.startswith("LLAMA_ARG_") and flag in NOT_FOR_MEASURING))


def with_variables(flags: Flags, env: Mapping[str, str], names: Mapping[str, str] = DRAFTER_VARIABLES) -> Flags:
    """A flag beats its variable, but the server combines the drafters of both."""
    given = set(flags.names) - {SPEC_TYPE}
    return flags.plus(*((flag, env[name]) for name, flag in names.items() if env.get(name) and flag not in given))


def public(env: Mapping[str, str]) -> str:
    return " ".join(f"{name}={without_folder(env[name]) if _SAFE_TO_SHOW.match(name) else '(set)'}" for name in env)


def own_libraries_first(server: Path, assignments: Iterable[str]) -> list[str]:
    """A library path to stock's folder would make another server run on stock's libraries."""
    return [re.sub(f"^{_LIBRARIES}(?=.)", lambda _: f"{_LIBRARIES}{server.parent}:", each) for each in assignments]


@dataclass(frozen=True)
class Wrapper:
    words: tuple[str, ...] = ()
    script: str | None = None  # if the words end in a POSIX shell's -c: its text, up to the server
    written_for: Path | None = None  # the server whose libraries it already finds

    def around(self, server: Path, arguments: Sequence[str]) -> list[str]:
        if self.script is not None:
            return [*self.words_for(server), f"{self.script_for(server)} {shlex.join(arguments)}"]
        self.check([str(server), *arguments])
        return [*self.words_for(server), str(server), *arguments]

    def words_for(self, server: Path) -> list[str]:
        words = list(self.words) if server == self.written_for else own_libraries_first(server, self.words)
        # cmd.exe drops the outer quotes of a command that starts with one.
        return [*words, "call"] if words[-1:] in (["/c"], ["/C"]) and " " in str(server) else words

    def script_for(self, server: Path) -> str:
        script, own = self.script or "", f"{_LIBRARIES}{shlex.quote(str(server.parent))}"
        if server != self.written_for:
            # An empty element would name the working folder.
            script, count = _SET_FOR_THE_SERVER.subn(lambda found: found[0] if found["empty"] else f"{own}:", script)
            if not count and "LD_LIBRARY_PATH" in script:
                script += f"env {own}{_REST_IF_ANY} "
        return script + shlex.quote(str(server))

    def check(self, words: Sequence[str]) -> None:
        """No quoting keeps cmd.exe from acting on some characters."""
        if any(PureWindowsPath(word).stem.lower() == "cmd" for word in self.words):
            for word in words:
                if found := re.search(r'[%"]' if " " in word else r'[%"&|<>^]', word):
                    raise Failure(
                        f"A path or flag holds {found[0]}, which cmd.exe in the llama-swap entry would act on.",
                        "Avoid that character, or start llama-server without cmd.exe.",
                    )
