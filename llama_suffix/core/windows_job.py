"""Holds a process tree together on Windows, where a program that has ended leaves no way to its children."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SET_QUOTA_AND_TERMINATE = 0x0101


@contextmanager
def ended_on_error(pid: int) -> Iterator[None]:
    """If the block raises, end whatever the process has started. Ctrl-C may already have ended the process itself."""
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
