"""Results go to stdout, progress to stderr."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

# Markup is off so that paths, logs and users' text print as they are.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def note(message: str) -> None:
    err.print(message)


def warn(message: str) -> None:
    err.print(f"notice: {message}", style="yellow")


def emit_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def command_line(argv: Iterable[str | Path]) -> str:
    """A command as the user would type it: for PowerShell on Windows, else for a POSIX shell."""
    words = [str(word) for word in argv]
    if sys.platform != "win32":
        return shlex.join(words)
    line = subprocess.list2cmdline(words)
    return f"& {line}" if line.startswith('"') else line
