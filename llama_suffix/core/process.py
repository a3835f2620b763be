"""Runs programs from argument lists, never through a shell. None of them outlives the command."""

import math
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from llama_suffix.core import reaper
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import Failure, disk_full, says_disk_full

Argv = Sequence[str | Path]
Env = Mapping[str, str]

# A process outside our group does not get Ctrl-C. The guard must not get it. On POSIX a child does not either, so
# that its tree is still whole when we end it. On Windows a child must get it, to end our read of its output.
GUARD_GROUP: dict[str, Any] = {"start_new_session": True}
CHILD_GROUP = GUARD_GROUP
if sys.platform == "win32":
    GUARD_GROUP, CHILD_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}, {}


class TimedOut(Failure):
    """A program ran past its time limit, and was ended."""


def find_program(name: str, env: Env = os.environ) -> Path | None:
    """Look beside this Python first, where the cmake and ninja wheels put their programs."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")])
    if sys.platform == "win32" and Path(name).name == name:
        return _find_on_windows(name, path)
    found = shutil.which(name, path=path)
    return Path(found) if found else None


def _find_on_windows(name: str, path: str) -> Path | None:
    """There shutil.which would look in the current folder first, and miss a folder that PATH has in quotes."""
    extensions = tuple(filter(None, os.environ.get("PATHEXT", ".EXE;.BAT;.CMD").lower().split(";")))
    names = [name] if name.lower().endswith(extensions) else [name + extension for extension in extensions]
    folders = filter(None, path.replace('"', "").split(os.pathsep))
    return next(filter(os.path.isfile, (Path(folder, each) for folder in folders for each in names)), None)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def tail(text: str, lines: int = 20) -> str:
    return "\n".join(f"  {line}" for line in text.strip().splitlines()[-lines:])


def raise_if_disk_full(output: str, where: object) -> None:
    if says_disk_full(output):
        raise disk_full(where)


@contextmanager
def spawn(
    argv: Argv,
    *,
    cwd: Path | None = None,
    env: Env | None = None,
    stdout: int | IO[bytes] = subprocess.PIPE,
    stderr: int | IO[bytes] = subprocess.STDOUT,
    guarded: bool = True,
) -> Iterator["subprocess.Popen[bytes]"]:
    try:
        child = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, **CHILD_GROUP
        )
    except OSError as error:
        raise Failure(f"Cannot start {argv[0]}: {error.strerror}.", "Check that it is installed.") from error
    with supervised(child, guarded=guarded):
        yield child


@contextmanager
def supervised(child: "subprocess.Popen[bytes]", *, guarded: bool) -> Iterator[None]:
    """End the child's whole process tree on leaving the block; if `guarded`, even when we are killed."""
    guard = None
    with child, reaper.ended_on_error(child.pid):
        try:
            if guarded:
                guard = subprocess.Popen(
                    [sys.executable, "-P", reaper.__file__, *reaper.identify(child.pid)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    **GUARD_GROUP,
                )
            yield
        finally:
            if child.poll() is None:
                reaper.kill_tree(child.pid)
            if guard:
                guard.communicate()


def output_of(child: "subprocess.Popen[bytes]", name: str, timeout: float | None = None) -> tuple[bytes, bytes]:
    """Wait in short steps, since Ctrl-C does not interrupt a long wait on Windows."""
    deadline = time.monotonic() + (timeout or math.inf)
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=0.5)
    raise TimedOut(f"{name} did not finish within {timeout:g} s.", "Try again.")


def run(
    argv: Argv,
    *,
    cwd: Path | None = None,
    env: Env | None = None,
    timeout: float | None = None,
    check: bool = True,
    encoding: str = "utf-8",
    guarded: bool = False,
) -> "subprocess.CompletedProcess[str]":
    """Run a program quietly; its command and output show only on failure."""
    with spawn(argv, cwd=cwd, env=env, stderr=subprocess.PIPE, guarded=guarded) as child:
        stdout, stderr = (each.decode(encoding, "replace") for each in output_of(child, Path(argv[0]).name, timeout))
    if check and child.returncode:
        raise_if_disk_full(stdout + stderr, cwd or argv[0])
        raise Failure(f"{for_shell(argv)} exited with {child.returncode}:\n{tail(stdout + stderr)}")
    return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)
