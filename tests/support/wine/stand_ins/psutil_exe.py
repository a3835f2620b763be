"""Appended to psutil's Windows module, whose own way to ask for a process's program Wine 8 refuses."""

import _winapi
import ctypes

import psutil._psutil_windows

_QUERY_LIMITED_INFORMATION = 0x1000


def _program_of(pid):
    handle = _winapi.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)
    name, size = ctypes.create_unicode_buffer(32768), ctypes.c_ulong(32768)
    ctypes.windll.kernel32.QueryFullProcessImageNameW(handle, 0, name, ctypes.byref(size))
    _winapi.CloseHandle(handle)
    return name.value


psutil._psutil_windows.proc_exe = _program_of
