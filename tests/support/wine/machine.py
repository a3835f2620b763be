"""Runs the Windows Python in a copy of the checkout."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core.files import locked

from support.tools import tool
from support.wine import git, launcher, python
from support.wine.parts import CACHE, CHECKOUT, run, stand_in, windows_path


@dataclass(frozen=True)
class Machine:
    prefix: Path
    env: dict[str, str]
    bare_python: Path
    venv_python: Path

    def path(self, windows_name):
        """Where a file of the drive C: is on this side."""
        return self.prefix / "drive_c" / str(windows_name)[3:].replace("\\", "/")

    @property
    def root(self):
        return self.path(CHECKOUT)

    @property
    def cache(self):
        """The tool's per-user cache over there, which is kept from run to run."""
        return self.path(self.env["LLAMA_SUFFIX_CACHE"])

    def run(self, program, *words, env=None, capture=False, timeout=3600):
        """Run a program in the checkout. What it prints goes to our stderr, unless `capture` takes its stdout."""
        # Python does not start under Wine if its output is a file of this side, so a pipe comes between.
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=2) as relay:
            try:
                return subprocess.run(
                    [*launcher.argv(), program, *words],
                    cwd=self.root,
                    env=self.env | (env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE if capture else relay.stdin,
                    stderr=relay.stdin,
                    encoding="cp1252",
                    timeout=timeout,
                )
            finally:
                with suppress(subprocess.TimeoutExpired):  # a program that lingers may still hold the pipe
                    relay.communicate(timeout=5)
                relay.kill()


@contextmanager
def started(checkout, name):
    """The machine called `name`, with the checkout's present files. All its processes end on leaving."""
    tool("wine")
    base, venv = python.interpreter(), python.environment(checkout)
    path = [*git.folders(), venv / "Lib/site-packages/cmake/data/bin", base, base / "Library" / "bin"]
    prefix = CACHE / "machines" / name
    env = {
        "HOME": str(prefix),
        "PATH": os.environ["PATH"],
        **launcher.environment(prefix),
        "WINEPATH": ";".join(map(windows_path, path)),
        "LLAMA_SUFFIX_CACHE": r"C:\users\A Long Name\AppData\Local\llama-suffix",
    }
    machine = Machine(prefix, env, base / "python.exe", venv / "Scripts" / "python.exe")
    with locked(prefix.with_suffix(".lock"), f"the Windows machine {name}"):
        try:
            _boot(machine)
            _copy_checkout(checkout, machine.root)
            yield machine
        finally:
            subprocess.run([tool("wineserver"), "--kill"], env=env, check=False)


def _boot(machine):
    machine.prefix.mkdir(parents=True, exist_ok=True)
    launcher.run_detached([tool("wineserver"), "--persistent"], machine.env, check=False)
    launcher.run_detached([*launcher.argv(), "winecfg", "-v", "win10"], machine.env)
    shutil.copy(stand_in("bcryptprimitives.dll", "-shared"), machine.path(r"C:\windows\system32"))


def _copy_checkout(checkout, root):
    """The files that git would commit. Only the virtual environment that bootstrap.py made is kept."""
    for stale in set(root.glob("*")) - {root / ".venv"}:
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=checkout)
    for name in listing.split("\0"):
        if (checkout / name).is_file():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(checkout / name, root / name)
