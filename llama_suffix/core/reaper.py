"""Ends a process tree. As a script, it does so once its standard input closes: when its parent is gone."""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_EXIT_SECONDS = 60
_SET_QUOTA_AND_TERMINATE = 0x0101


def identify(pid: int) -> list[str]:
    """The id and start time, which together survive the reuse of ids."""
    with suppress(psutil.Error):
        return [str(pid), repr(psutil.Process(pid).create_time())]
    return [str(pid), "gone"]


def kill_tree(pid: int) -> None:
    members: list[psutil.Process] = []
    with suppress(psutil.Error):
        members.append(psutil.Process(pid))
    # Each member is frozen before its children are listed, so none can start another unseen.
    for member in members:
        with suppress(psutil.Error):
            member.suspend()
            members.extend(member.children())
    for member in members:
        with suppress(psutil.Error):
            member.kill()
    # A server behind a wrapper may still hold the cards' memory when the wrapper has ended.
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def ended_on_error(pid: int) -> Iterator[None]:
    """If the block raises, end all that the process started. On Windows only a job finds those once it has ended."""
    if sys.platform != "win32":
        yield
    else:
        kernel = ctypes.WinDLL("kernel32")
        job = kernel.CreateJobObjectW(None, None)
        member = kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        kernel.AssignProcessToJobObject(job, member)
        kernel.CloseHandle(member)
        try:
            yield
        except BaseException:
            kernel.TerminateJobObject(job, 1)
            raise
        finally:
            kernel.CloseHandle(job)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    if identify(int(sys.argv[1])) == sys.argv[1:]:
        kill_tree(int(sys.argv[1]))
