"""Results go to stdout, progress to stderr."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import is_dataclass

from rich.console import Console

# Markup is off so that paths, logs and users' text print as they are.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def note(message: str) -> None:
    err.print(message)


def warn(message: str) -> None:
    err.print(f"notice: {message}", style="yellow")


def confirmed(question: str) -> bool:
    """False also where nobody is there to ask."""
    from rich.prompt import Confirm

    with suppress(EOFError):
        return bool(sys.stdin and sys.stdin.isatty() and Confirm.ask(question, default=False, console=err))
    return False


def without_credentials(text: str) -> str:
    """A URL can hold a key before its host, and in its query."""
    return re.sub(r"""(://[^\s?'"]+)\?[^\s'"]*""", r"\1", URL_LOGIN.sub("", text))


def result(text: str, data: object) -> None:
    """A command's result: the text, or with --json, which silences `out`, the data. That may hold dataclasses."""
    if out.quiet:
        print(json.dumps(data, indent=2, default=lambda each: vars(each) if is_dataclass(each) else str(each)))
    elif text:
        out.print(text)
