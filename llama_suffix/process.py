"""The one runner: programs start from argument lists, and none outlives the command."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from llama_suffix import console, reaper
from llama_suffix.errors import Failure, disk_full

Argv = Sequence[str | Path]
Env = Mapping[str, str]

# Out of our group a process misses Ctrl-C. The guard must, and on POSIX a child's tree is then still whole when we
# come to end it. On Windows a child has to hear it, since nothing else would interrupt our wait for that child.
_GUARD_GROUP: dict[str, Any] = {"start_new_session": True}
_CHILD_GROUP = _GUARD_GROUP
if sys.platform == "win32":
    _GUARD_GROUP, _CHILD_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}, {}

_DISK_FULL_SIGNS = (
    "No space left on device",
    "not enough space on the disk",
    "Disk quota exceeded",
    "Out of diskspace",
)


def find_program(name: str, env: Env = os.environ) -> Path | None:
    """Look beside this Python first, where the cmake and ninja wheels put their programs."""
    found = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")]))
    return Path(found) if found else None


def tail(text: str, lines: int = 20) -> str:
    return "\n".join(f"  {line}" for line in text.strip().splitlines()[-lines:])


def raise_if_disk_full(output: str, where: object) -> None:
    if any(sign in output for sign in _DISK_FULL_SIGNS):
        raise disk_full(where)


@contextmanager
def spawn(
    argv: Argv,
    *,
    cwd: Path | None = None,
    env: Env | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int | IO[bytes] = subprocess.PIPE,
    stderr: int | IO[bytes] = subprocess.STDOUT,
    guarded: bool = True,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a program and end its whole tree on leaving; if `guarded`, even when we are killed."""
    try:
        child = subprocess.Popen(argv, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, **_CHILD_GROUP)
    except OSError as error:
        raise Failure(f"Cannot start {argv[0]}: {error.strerror}.", "Check that it is installed.") from error
    guard = None
    with child:
        try:
            if guarded:
                guard = subprocess.Popen(
                    [sys.executable, "-P", reaper.__file__, *reaper.identify(child.pid)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    **_GUARD_GROUP,
                )
            yield child
        finally:
            if child.poll() is None:
                reaper.kill_tree(child.pid)
            if guard:
                guard.communicate()


def run(
    argv: Argv,
    *,
    cwd: Path | None = None,
    env: Env | None = None,
    stdin: bytes = b"",
    timeout: float | None = None,
    check: bool = True,
    encoding: str = "utf-8",
    guarded: bool = False,
) -> "subprocess.CompletedProcess[str]":
    """Run a program quietly; its command and output show only on failure."""
    pipe = subprocess.PIPE
    with spawn(argv, cwd=cwd, env=env, stdin=pipe, stderr=pipe, guarded=guarded) as child:
        try:
            stdout, stderr = (each.decode(encoding, "replace") for each in child.communicate(stdin, timeout))
        except subprocess.TimeoutExpired:
            raise Failure(f"{Path(argv[0]).name} did not finish within {timeout:g} s.", "Try again.") from None
    if check and child.returncode:
        raise_if_disk_full(stdout + stderr, cwd or argv[0])
        raise Failure(f"{console.command_line(argv)} exited with {child.returncode}:\n{tail(stdout + stderr)}")
    return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)
