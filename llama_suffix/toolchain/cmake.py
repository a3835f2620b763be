"""Configures with CMake and compiles with Ninja."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llama_suffix.core import console, fingerprints, process
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import HALF_REMOVED, remove, write_atomic
from llama_suffix.core.listings import all_but
from llama_suffix.core.project import Workspace
from llama_suffix.core.settings import CMakeOptions, CMakeValue, Pin
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.profile import is_on

STAMP = "configured"  # marks a build folder that is ready for Ninja

_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_ERROR = re.compile(r"\berror\b[: ]|undefined reference|^CMake Error", re.I)
_ERROR_CONTEXT_LINES = 8
# What gcc, clang, icx, MSVC, the shell and Ninja print when a compiler is killed or gets no more memory.
_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated|terminated with signal 9|unable to execute command: Killed|^Killed\s*$"
    r"|^FAILED: \[code=137\]|^virtual memory exhausted|LLVM ERROR: out of memory|: out of memory allocating"
    r"|fatal error (C1002|C1060|C1076|LNK1102)|paging file is too small",
    re.MULTILINE,
)
_BROKEN_COMPILER = "is not able to compile a simple test program"
# CMake, its generated scripts or the shell may take these for syntax. Whether they do depends on the system.
_SYNTAX_CHARACTERS = "$[]';"
_ERROR_IN_A_SOURCE = re.compile(r"[:(]\d+(:\d+|(,\d+)?\)) ?: (fatal )?error")

_LLAMA_OPTIONS: dict[str, CMakeValue] = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": True,
    "GGML_BACKEND_DL": True,
    "GGML_NATIVE": False,  # some virtual machines advertise AMX and then kill the server
    "LLAMA_OPENSSL": False,  # a stage turns it on; the checks of a rebase have no use for it
    # Upstream's build would run npm or ask the network every time. A stage is given a finished UI instead.
    "LLAMA_BUILD_UI": False,
    "LLAMA_USE_PREBUILT_UI": False,
    # ggml would put HEAD's hash into most objects, and every commit would recompile them.
    "GIT_EXE": False,
    "GGML_CCACHE": False,  # the toolchain chooses the launcher
    # Libraries are looked for beside the server, never in the build folder or the toolchain.
    "CMAKE_BUILD_WITH_INSTALL_RPATH": True,
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
}

_UNUSED = re.compile(r"Manually-specified variables were not used by the project:\s+((?:\w+\s*?\n\s+)+)")
_WORTH_RECORDING = re.compile(r"(GGML|LLAMA)_\w+|BUILD_SHARED_LIBS|CMAKE_BUILD_TYPE|CMAKE_(C|CXX)_FLAGS")
_SWITCH_VALUES = ("ON", "OFF", "TRUE", "FALSE", "YES", "NO", "1", "0")
# What CMake and the linkers leave beside the files that Ninja records.
_BYPRODUCTS = re.compile(
    rf"{STAMP}|CMake(Files|Cache\.txt)|Testing|build\.ninja|\.ninja_\w+|compile_commands\.json|DartConfiguration\.tcl"
    rf"|(cmake_install|CTestTestfile|.*-(config|version))\.cmake|license\.cpp|.*\.(pc|pdb|ilk|exp|lib|manifest)"
    rf"|.*{HALF_REMOVED}"
)


class CompileFailure(Failure):
    """The code is at fault, as opposed to the machine."""


def unsafe_path(*paths: Path) -> Failure | None:
    for path in paths:
        if found := [character for character in _SYNTAX_CHARACTERS if character in str(path)]:
            return Failure(
                f"The character {found[0]} in the path {path} can break CMake.",
                f"Use a folder whose path has none of {' '.join(_SYNTAX_CHARACTERS)} in it. build.work_dir moves the "
                "work folder, and TEMP or TMPDIR moves the temporary one.",
            )
    return None


class CMakeBuild:
    """One build folder of a workspace, with its log."""

    def __init__(self, workspace: Workspace, name: str, tools: Toolchain) -> None:
        self.workspace, self.name, self.tools = workspace, name, tools
        self.folder, self.log = workspace.build_dir(name), workspace.logs / f"build-{name}.log"

    def configure(self, sources: Path, options: Mapping[str, CMakeValue], *, again: bool = False) -> None:
        """Start a new log. A folder with these very tools and options is kept, and only configured `again` if asked."""
        remove(self.log)
        definitions = [f"-D{name}={_as_text(value)}" for name, value in (self.tools.options | dict(options)).items()]
        stamp = self.folder / STAMP
        wanted = fingerprints.of_values(
            str(sources), str(self.folder), sorted(definitions), self.tools.versions, self.tools.fingerprint
        )
        is_current = stamp.exists() and stamp.read_text() == wanted
        if is_current and not again:
            return
        console.note(f"Configuring {self.name} ...")
        remove(stamp) if is_current else self.discard()
        self._run("Configuring", "cmake", "-S", sources, "-B", self.folder, "-G", "Ninja", *definitions)
        write_atomic(stamp, wanted)

    def discard(self) -> None:
        """Remove the folder, but for the user's files in it."""
        for path in (self.folder / STAMP, *all_but(self.folder, foreign_files(self.folder))):
            remove(path)

    def compile(self, targets: Sequence[str]) -> None:
        jobs = self.tools.project.config.build.jobs
        self._run("Compiling", "ninja", "-C", self.folder, *([f"-j{jobs}"] if jobs else []), *targets)

    def cache(self) -> dict[str, str]:
        """The options that CMake settled on."""
        return dict(re.findall(r"^(\w+):(?!INTERNAL)\w+=(.*)$", _text_of(self.folder / "CMakeCache.txt"), re.MULTILINE))

    def options_in_effect(self) -> dict[str, str]:
        return {name: value for name, value in self.cache().items() if _WORTH_RECORDING.fullmatch(name)}

    def compiled_macros(self) -> set[str]:
        lines = re.findall(r"^ *DEFINES = (.*)", _text_of(self.folder / "build.ninja"), re.MULTILINE)
        return {word.removeprefix("-D") for line in lines for word in line.split()}

    def require_enabled(self, requested: CMakeOptions) -> None:
        """CMake turns a feature off without failing when a library is missing."""
        profile, macros = self.tools.profile, self.compiled_macros()
        unused = " ".join(_UNUSED.findall(_text_of(self.log))).split()
        faults = [
            f"{option} is on, but nothing is compiled with {macro}"
            for option, macro in profile.defines.items()
            if is_on(requested.get(option, False)) and macro not in macros
        ]
        for option, value in self.options_in_effect().items():
            if option in requested and value.upper() in _SWITCH_VALUES and is_on(value) != is_on(requested[option]):
                faults.append(f"{option} became {value}")
        faults += [f"{name} is not an option of this build" for name in requested if name in unused]
        if faults:
            self.discard()  # so that CMake looks again next time
            raise Failure(
                "\n  ".join(["CMake did not do what was asked:", *faults]),
                f"`{PROGRAM} doctor --profile {profile.name}` says what is missing. Install it, or correct the option "
                f"or turn it off in fork.local.toml. CMake's output is in {self.log}.",
            )

    def _run(self, activity: str, program: str, *arguments: str | Path) -> None:
        argv = [self.tools.program(program), *arguments]
        # With paths made relative to the workspace, every checkout hits the same ccache entries.
        ccache = {"CCACHE_BASEDIR": str(self.workspace.root), "CCACHE_NOHASHDIR": "1"}
        env = self.tools.env | ccache | {"NINJA_STATUS": "[%f/%t] "}
        succeeded, output = _run_with_progress(argv, env, self.log, activity)
        if succeeded:
            return
        process.raise_if_disk_full(output, self.workspace.root)
        if _OUT_OF_MEMORY.search(output):
            raise Failure(
                "The compiler ran out of memory, or was killed for using too much. The code is not at fault.",
                "Run fewer compilers at once, with --jobs 2 for a build or with build.jobs in fork.local.toml. "
                f"The full log is {self.log}.",
            )
        unsafe = unsafe_path(self.folder, *(word for word in argv if isinstance(word, Path)))
        if unsafe and not _ERROR_IN_A_SOURCE.search(output):
            raise Failure(f"{activity} failed. {unsafe.cause}", f"{unsafe.next_step} The full log is {self.log}.")
        raise (Failure if _BROKEN_COMPILER in output else CompileFailure)(
            f"{activity} failed:\n{_first_error(output)}",
            f"Correct that and run the command again. The full log is {self.log}.",
        )


def foreign_files(folder: Path) -> list[Path]:
    """What somebody else has put into a build folder, or beside the programs in its bin/. Ninja's log lists its own."""
    records = _text_of(folder / ".ninja_log").splitlines()
    outputs = [Path(fields[3]) for record in records if len(fields := record.split("\t")) > 3]
    built = {folder / "bin", *(folder / path for output in outputs for path in (output, *output.parents))}
    return [
        path
        for path in sorted([*folder.glob("*"), *folder.glob("bin/*")])
        if not (path in built or _BYPRODUCTS.fullmatch(path.name) or any(path.glob("**/CMakeFiles")))
    ]


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _as_text(value: CMakeValue) -> str:
    return ("ON" if value else "OFF") if isinstance(value, bool) else str(value)


def _first_error(output: str) -> str:
    lines = output.splitlines()
    # Indented, it is a trial build that CMake quotes, and says why the compiler does not work.
    failed = next((n for n, line in enumerate(lines) if line.lstrip().startswith("FAILED: ")), None)
    # After FAILED comes the command, whose flags may themselves say "error".
    start = next((n for n in range(0 if failed is None else failed + 2, len(lines)) if _ERROR.search(lines[n])), None)
    if start is None:
        return process.tail(output)
    shown = lines[start : start + _ERROR_CONTEXT_LINES]
    end = next((n for n, line in enumerate(shown) if n and (_STEP.match(line) or line[:6] == "ninja:")), len(shown))
    return "\n".join(f"  {line}" for line in shown[:end])


def _run_with_progress(argv: process.Argv, env: process.Env, log: Path, activity: str) -> tuple[bool, str]:
    log.parent.mkdir(parents=True, exist_ok=True)
    output = []
    columns = (TextColumn(activity), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console.err, transient=True, disable=not console.err.is_terminal)
    with log.open("ab", buffering=0) as stream, progress, process.spawn(argv, env=env) as child:
        stream.write(f"$ {for_shell(argv)}\n".encode())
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
        return child.wait() == 0, "".join(output)


def llama_options(pin: Pin) -> CMakeOptions:
    """What every build of llama.cpp starts from."""
    return _LLAMA_OPTIONS | {"LLAMA_BUILD_NUMBER": pin.number, "LLAMA_BUILD_COMMIT": (pin.commit or "unknown")[:7]}
