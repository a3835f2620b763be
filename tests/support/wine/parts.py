"""The parts of the Windows machine: each is made once, and kept in the per-user cache."""

import shutil
import subprocess
from pathlib import Path

from llama_suffix.core.files import locked
from llama_suffix.core.fingerprints import of_values
from llama_suffix.core.project import cache_dir

from support.tools import tool

CACHE = cache_dir() / "tests" / "windows"
STAND_INS = Path(__file__).with_name("stand_ins")

# Spaces test the quoting, and over 70 characters the work folder moves to the per-user cache.
CHECKOUT = r"C:\users\A Long Name\Documents\Projects (local)\speculative decoding\llama suffix"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def mingw(name):
    return tool(f"x86_64-w64-mingw32-{name}")


def run(*argv, **options):
    done = subprocess.run(argv, input="", capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, f"{argv[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def part(name, recipe, make):
    """The folder that `make` fills. It is made again when `recipe` changes, or if making it was interrupted."""
    folder = CACHE / f"{name}-{of_values(recipe)[:8]}"
    finished = folder / ".finished"
    with locked(CACHE / f"{name}.lock", f"the Windows machine's {name}"):
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            finished.touch()
    return folder


def stand_in(name, *flags):
    """The program or library `name`, compiled from the C file of that name in stand_ins/."""
    source = (STAND_INS / name).with_suffix(".c")

    def make(folder):
        run(mingw("gcc-posix"), "-Wall", "-Werror", "-o", folder / name, source, *flags)

    return part(source.stem, (source.read_text(), flags), make) / name
