"""Making and running Windows programs: as they are on Windows, and with mingw-w64 and Wine elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

from llama_suffix.core.files import locked
from llama_suffix.core.project import cache_dir

from support.tools import tool
from support.wine import launcher
from support.wine.parts import windows_path

ON_WINDOWS = sys.platform == "win32"
_PREFIX = cache_dir() / "tests" / "wine"


class Windows:
    def __init__(self):
        self.launcher = [] if ON_WINDOWS else launcher.argv()
        self.env = dict(os.environ)
        self.system32 = Path(os.environ.get("SYSTEMROOT", ""), "System32")
        if not ON_WINDOWS:
            self.env |= launcher.environment(_PREFIX)
            self.system32 = _PREFIX / "drive_c" / "windows" / "system32"
            with locked(_PREFIX.with_suffix(".lock"), "Wine"):
                launcher.run_detached([*self.launcher, "cmd", "/c", "ver"], self.env)

    def path(self, path):
        return str(path) if ON_WINDOWS else windows_path(path)

    def run(self, *argv, cwd=None):
        argv = [*self.launcher, *argv]
        return subprocess.run(argv, cwd=cwd, env=self.env, input="", capture_output=True, text=True, errors="replace")


def mingw():
    return tool("x86_64-w64-mingw32-g++-posix", "x86_64-w64-mingw32-g++")


def compile_source(compiler, target, source, *flags):
    target.parent.mkdir(parents=True, exist_ok=True)
    argv = [compiler, "-o", target, "-x", "c++", "-", "-x", "none", *flags]
    subprocess.run(argv, input=source, text=True, check=True)
    return target
