"""Installs llama-suffix into .venv when needed, then runs `invoke` there: `python bootstrap.py build`."""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def install(extras: str) -> None:
    stamp = VENV / f"installed{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {VENV} ...", file=sys.stderr)
    if Path(sys.prefix).resolve() != VENV:  # Windows does not let a running python.exe be replaced
        venv.create(VENV, with_pip=True, symlinks=sys.platform != "win32")
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--editable", f".{extras}"]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
        sys.exit("error: pip could not install the dependencies.\nnext: Correct what it reports, and run this again.")
    stamp.write_text(wanted)


def main() -> None:
    if sys.version_info < (3, 11, 4):  # the first release that can unpack a tar archive safely
        sys.exit("error: llama-suffix needs Python 3.11.4 or newer.")
    install("[dev]" if "test" in sys.argv[1:] else "")
    arguments = ["--list"] if sys.argv[1:] in ([], ["--help"], ["-h"]) else sys.argv[1:]
    invoke = [str(PYTHON), "-m", "invoke", *arguments]
    os.chdir(ROOT)
    os.environ["LLAMA_SUFFIX_PROGRAM"] = f"{Path(sys.orig_argv[0]).stem} bootstrap.py"  # for the hints in messages
    if sys.platform != "win32":
        os.execv(PYTHON, invoke)
    with subprocess.Popen(invoke) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child gets Ctrl-C too, and needs time to clean up
        sys.exit(child.wait())


if __name__ == "__main__":
    main()
