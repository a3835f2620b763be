"""conda-forge's Python for Windows, with PyPI's Windows wheels of all that the project depends on."""

import os
import shutil
import sys
import tomllib

from support.tools import tool
from support.wine.parts import CHECKOUT, STAND_INS, part, run, windows_path

VERSION = "3.11"
_CONDA_PACKAGES = (f"python={VERSION}", "ucrt", "vc14_runtime", "vcomp14")
_FOR_WINDOWS = ("--platform", "win_amd64", "--python-version", VERSION, "--only-binary", ":all:")
# pip judges markers by the system that it runs on, and so misses colorama. An editable install asks for editables.
_UNLISTED = ("colorama", "editables")


def wheels(checkout):
    """A folder from which pip can install the project without a network."""
    settings = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["dev"], *settings["build-system"]["requires"]]

    def download(folder):
        _pip("download", *_FOR_WINDOWS, "--dest", folder, *wanted, *_UNLISTED)

    return part("wheels", (VERSION, wanted, _UNLISTED), download)


def interpreter():
    """The folder of a bare python.exe, which also holds Microsoft's C and C++ run-times."""

    def install(folder):
        conda = folder / "conda"
        create = (tool("micromamba"), "create", "--yes", "--quiet", "--prefix", conda, "--platform", "win-64")
        run(*create, "--channel", "conda-forge", *_CONDA_PACKAGES, env=os.environ | {"CONDA_OVERRIDE_WIN": "10"})
        # Linux's layout for pure packages, which Windows would confuse with the standard library in Lib.
        shutil.rmtree(conda / "lib", ignore_errors=True)

    return part("python", _CONDA_PACKAGES, install) / "conda"


def environment(checkout):
    """A virtual environment with the wheels. It is filled from this side, in seconds where Wine would take minutes."""
    base, source = interpreter(), wheels(checkout)
    mend = (STAND_INS / "psutil_exe.py").read_text()

    def install(folder):
        packages, scripts = folder / "Lib" / "site-packages", folder / "Scripts"
        _pip("install", *_FOR_WINDOWS, "--no-deps", "--no-compile", "--target", packages, *source.glob("*.whl"))
        scripts.mkdir()
        for program in (*(packages / "bin").glob("*.exe"), base / "Lib/venv/scripts/nt/python.exe"):
            shutil.copy(program, scripts)
        (folder / "pyvenv.cfg").write_text(f"home = {windows_path(base)}\n")
        with (packages / "psutil" / "_pswindows.py").open("a") as module:
            module.write(mend)
        # What an editable install leaves.
        (packages / "checkout.pth").write_text(CHECKOUT)
        (packages / "llama_suffix.egg-info").write_text("Name: llama-suffix\nVersion: 0\n")

    return part("venv", (str(base), str(source), CHECKOUT, mend), install)


def _pip(*words):
    run(sys.executable, "-m", "pip", "--quiet", *words)
