"""The environment that vendors' set-up scripts make, captured so that a plain shell is enough."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llama_suffix.core import process
from llama_suffix.core.files import scratch_folder

_TIMEOUT = 300

# A developer prompt leaves these behind, and the scripts then skip their work or keep another version's paths.
_UNWANTED = re.compile(
    r"(__)?VSCMD_.*|VCTOOLS.*|V[CS]INSTALLDIR|DEVENVDIR|VISUALSTUDIOVERSION|(EXTERNAL_)?INCLUDE|LIB|LIBPATH"
    r"|SETVARS_.*|ONEAPI_ROOT|CMPLR_ROOT|(MKL|TBB|DNNL)ROOT|(DPL|UMF|TCM)_ROOT"
    r"|NODEFAULTCURRENTDIRECTORYINEXEPATH",  # Intel's dispatchers enter a folder and call `vars.bat`, which it forbids
    re.IGNORECASE,
)
_SCRIPT = "LLAMA_SUFFIX_SCRIPT_"

# The user's PATH stays out: its quotes and parentheses break batch files, and its length overflows their lines.
_BATCH_START = r"""@echo off
set "PATH=%SystemRoot%\System32;%SystemRoot%;%SystemRoot%\System32\Wbem;%SystemRoot%\System32\WindowsPowerShell\v1.0"
"""
# Only this last shell writes UTF-16: /u would also change what the scripts write to their own files.
_BATCH_END = r""""%ComSpec%" /d /u /c set > "%~dp0environment"
"""
# A sourced script reads the caller's arguments, so there are none.
_BASH_END = 'env -0 > "$LLAMA_SUFFIX_SCRIPT_FOLDER/environment"\n'


class Captured(NamedTuple):
    env: dict[str, str]
    output: str


def without_prompt_variables(env: process.Env) -> dict[str, str]:
    return {name: value for name, value in env.items() if not _UNWANTED.fullmatch(name)}


def capture(scripts: Sequence[Path], env: process.Env) -> Captured:
    """Run scripts in one shell. Their exit codes mean little, so callers look at the variables instead."""
    if sys.platform == "win32":
        captured = capture_batch(scripts, env, [os.environ.get("COMSPEC", "cmd.exe")])
        captured.env["PATH"] = joined(captured.env.get("PATH", ""), env.get("PATH", "").replace('"', ""))
        return captured
    program = "".join(f'source "${_SCRIPT}{index}"\n' for index in range(len(scripts))) + _BASH_END
    with scratch_folder() as folder:
        dump, output = _run(["bash", "-c", program], folder, scripts, {**env, f"{_SCRIPT}FOLDER": str(folder)})
    variables = _variables(os.fsdecode(dump).split("\0"))
    return Captured({name: value for name, value in variables.items() if name not in ("PWD", "OLDPWD")}, output)


def capture_batch(scripts: Sequence[Path | str], env: process.Env, cmd: Sequence[str]) -> Captured:
    calls = "".join(f'call "%{_SCRIPT}{index}%"\n@echo off\n' for index in range(len(scripts)))
    with scratch_folder() as folder:
        (folder / "capture.bat").write_text(_BATCH_START + calls + _BATCH_END, encoding="ascii", newline="\r\n")
        dump, output = _run([*cmd, "/d", "/c", r".\capture.bat"], folder, scripts, env)
    variables = _variables(dump.decode("utf-16-le", "replace").split("\r\n"))
    return Captured({name.upper(): value for name, value in variables.items()}, output)


def _run(argv: process.Argv, folder: Path, scripts: Sequence[Path | str], env: process.Env) -> tuple[bytes, str]:
    """The shell's dump of its variables, which is empty if a script ended it, and what it printed."""
    # Paths travel in variables, where no shell takes them for syntax and no code page garbles them.
    env = without_prompt_variables(env) | {f"{_SCRIPT}{index}": str(script) for index, script in enumerate(scripts)}
    encoding = "oem" if sys.platform == "win32" else "utf-8"
    done = process.run(argv, cwd=folder, env=env, timeout=_TIMEOUT, check=False, encoding=encoding)
    dump = folder / "environment"
    return dump.read_bytes() if dump.exists() else b"", done.stdout + done.stderr


def _variables(lines: Sequence[str]) -> dict[str, str]:
    pairs = (line.partition("=") for line in lines)
    return {name: value for name, equals, value in pairs if name and equals and not name.startswith(_SCRIPT)}


def folders(path_list: str) -> list[Path]:
    return [Path(entry) for entry in dict.fromkeys(path_list.split(os.pathsep)) if entry]


def joined(*path_lists: str | Path) -> str:
    return os.pathsep.join(dict.fromkeys(str(entry) for each in path_lists for entry in folders(str(each))))
