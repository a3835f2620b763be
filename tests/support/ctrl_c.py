"""Ctrl-C for a command under test, as a terminal delivers it."""

import ctypes
import signal
import subprocess
import sys

# Windows tells every process of a console, and only a member of that console may ask for it.
_PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def start(argv, **options):
    """Start a command that hears Ctrl-C, even if we were started to ignore it, as background jobs are."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        return subprocess.Popen(argv, creationflags=subprocess.CREATE_NO_WINDOW, **options)  # a console of its own
    return subprocess.Popen(argv, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)


def press(command):
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-c", _PRESS, str(command.pid)], check=True)
    else:
        command.send_signal(signal.SIGINT)
