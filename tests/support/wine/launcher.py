"""How every test starts a program under Wine."""

import subprocess

from support.tools import tool

# Microsoft's run-times come before Wine's: its C one lacks functions that NumPy calls, and with its C++ one a program
# built by a recent MSVC hangs on exit. A crash must not open a debugger.
_RUN_TIMES = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,vcomp140"
_LIBRARIES = f"{_RUN_TIMES}=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d"


def argv():
    """Without -R, Linux now and then puts the heap on an address that Wine needs, and a program fails to start."""
    return [tool("setarch"), "-R", tool("wine")]


def environment(prefix):
    return {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": _LIBRARIES, "LC_ALL": "C.UTF-8"}


def run_detached(command, env, check=True):
    """For a first command. Wine's services linger, and would keep open the pipes of the one that started them."""
    subprocess.run(command, env=env, check=check, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL))
