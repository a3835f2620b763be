"""Configures with CMake and compiles with Ninja."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llama_suffix import console, process
from llama_suffix.build.toolchain import Toolchain
from llama_suffix.config import CMakeValue, Pin
from llama_suffix.errors import Failure
from llama_suffix.files import digest, remove_tree, write_atomic
from llama_suffix.project import Workspace

_COMMON: dict[str, CMakeValue] = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": True,
    "GGML_BACKEND_DL": True,
    "GGML_NATIVE": False,  # some virtual machines advertise AMX and then kill the server
    "LLAMA_BUILD_EXAMPLES": False,
    # These would need the network or npm.
    "LLAMA_OPENSSL": False,
    "LLAMA_BUILD_UI": False,
    "LLAMA_USE_PREBUILT_UI": False,
    # ggml would put HEAD's hash into most objects, and every commit would recompile them.
    "GIT_EXE": False,
    "GGML_CCACHE": False,  # the toolchain chooses the launcher
    # Libraries are looked for beside the server, never in the build folder or the toolchain.
    "CMAKE_BUILD_WITH_INSTALL_RPATH": True,
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
}
_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_ERROR = re.compile(r"\berror\b[: ]|undefined reference|^CMake Error", re.I)
_ERROR_CONTEXT_LINES = 8


class CompileFailure(Failure):
    """The code is at fault, as opposed to the machine."""


def options_for(pin: Pin, *layers: Mapping[str, CMakeValue]) -> dict[str, str]:
    """Our options for every build, overridden by each layer in turn."""
    options = _COMMON | {"LLAMA_BUILD_NUMBER": pin.number, "LLAMA_BUILD_COMMIT": (pin.commit or "unknown")[:7]}
    for layer in layers:
        options |= layer
    return {
        name: ("ON" if value else "OFF") if isinstance(value, bool) else str(value) for name, value in options.items()
    }


def environment(workspace: Workspace, toolchain: Toolchain) -> dict[str, str]:
    """With paths made relative to the workspace, every checkout hits the same ccache entries."""
    ccache = {"CCACHE_BASEDIR": str(workspace.root), "CCACHE_NOHASHDIR": "1"}
    return toolchain.env | ccache | {"NINJA_STATUS": "[%f/%t] "}


def configure(workspace: Workspace, name: str, toolchain: Toolchain, options: Mapping[str, str], log: Path) -> Path:
    """The build folder `name`, made anew unless it was configured with this very toolchain and these options."""
    folder = workspace.build_dir(name)
    stamp = folder / "configured"
    wanted = digest(str(folder), sorted(options.items()), toolchain.versions, toolchain.fingerprint)
    if stamp.exists() and stamp.read_text() == wanted:
        return folder
    console.note("Configuring ...")
    remove_tree(folder)
    definitions = [f"-D{key}={value}" for key, value in options.items()]
    argv: process.Argv = [toolchain.cmake, "-S", workspace.tree, "-B", folder, "-G", "Ninja", *definitions]
    _run_logged(argv, environment(workspace, toolchain), log, "Configuring")
    write_atomic(stamp, wanted)
    return folder


def compile_targets(
    workspace: Workspace, name: str, toolchain: Toolchain, targets: Sequence[str], jobs: int | None, log: Path
) -> None:
    argv: process.Argv = [toolchain.ninja, "-C", workspace.build_dir(name), *([f"-j{jobs}"] if jobs else []), *targets]
    _run_logged(argv, environment(workspace, toolchain), log, "Compiling")


def options_in_effect(folder: Path) -> dict[str, str]:
    cache = (folder / "CMakeCache.txt").read_text(encoding="utf-8", errors="replace")
    entry = r"^((?:GGML|LLAMA)_\w+|BUILD_SHARED_LIBS|CMAKE_BUILD_TYPE|CMAKE_(?:C|CXX)_FLAGS):(?!INTERNAL)\w+=(.*)$"
    return dict(re.findall(entry, cache, re.M))


def first_error(output: str) -> str:
    lines = output.splitlines()
    failed = next((n for n, line in enumerate(lines) if line.startswith("FAILED: ")), None)
    # After FAILED comes the command, whose flags may themselves say "error".
    start = next((n for n in range(0 if failed is None else failed + 2, len(lines)) if _ERROR.search(lines[n])), None)
    if start is None:
        return process.tail(output)
    shown = lines[start : start + _ERROR_CONTEXT_LINES]
    end = next((n for n, line in enumerate(shown) if n and (_STEP.match(line) or line[:6] == "ninja:")), len(shown))
    return "\n".join(f"  {line}" for line in shown[:end])


def _run_logged(argv: process.Argv, env: process.Env, log: Path, activity: str) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    output = []
    columns = (TextColumn(activity), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console.err, transient=True, disable=not console.err.is_terminal)
    with log.open("ab", buffering=0) as stream, progress, process.spawn(argv, env=env) as child:
        stream.write(f"$ {console.command_line(argv)}\n".encode())
        bar = progress.add_task(activity, total=None)
        reported_tenths = -1
        for raw in child.stdout or ():
            stream.write(raw)
            output.append(raw.decode(errors="replace"))
            if step := _STEP.match(output[-1]):
                done, total = map(int, step.groups())
                progress.update(bar, completed=done, total=total)
                if progress.disable and total > 10 and 10 * done // total > reported_tenths:
                    reported_tenths = 10 * done // total
                    console.note(f"{activity} {done}/{total}")
        child.wait()
    if child.returncode:
        text = "".join(output)
        process.raise_if_disk_full(text, log.parent.parent)
        raise CompileFailure(
            f"{activity} failed:\n{first_error(text)}",
            f"Correct that and run the command again. The full log is {log}.",
        )
