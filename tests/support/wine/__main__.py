"""Runs the Windows Python by hand: `python tests/support/wine -m pytest tests/windows`."""

import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    sys.path[0] = str(TESTS)  # in place of this folder, whose git.py would hide GitPython
    from support.wine.machine import started

    with started(TESTS.parent, "tests") as machine:
        sys.exit(machine.run(machine.venv_python, *sys.argv[1:]).returncode)
