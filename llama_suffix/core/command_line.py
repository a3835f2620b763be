"""Command lines: as llama-swap reads them, which is also how users give us flags, and as a shell takes them."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

WINDOWS = sys.platform == "win32"

_WINDOWS_WORD = re.compile(r'(?:\\[\\"]|"(?:\\[\\"]|[^"])*+"|[^\s"])+', re.ASCII)
_POSIX_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.ASCII | re.DOTALL)


class Word(NamedTuple):
    value: str
    written: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.written)


def split(text: str, *, windows: bool = WINDOWS) -> list[str]:
    """Drop comment lines and line continuations, then split. Raises ValueError on an open quote."""
    if windows and '"' in _WINDOWS_WORD.sub("", _joined(text)):
        raise ValueError("No closing quotation")
    return [word.value for word in words(_joined(text), windows=True)] if windows else shlex.split(_joined(text))


def words(text: str, *, windows: bool = WINDOWS) -> list[Word]:
    """Of a text that has no comments or continuations."""
    found = (_WINDOWS_WORD if windows else _POSIX_WORD).finditer(text)
    return [Word("".join((_windows_parts if windows else shlex.split)(raw[0])), raw[0], raw.start()) for raw in found]


def blanked(text: str) -> str:
    """With spaces for its comment lines and line continuations, so that each word keeps its place."""
    return re.sub(r"(?m)^[ \t]*#.*|\\(?=[ \t\r]*\n)", lambda found: " " * len(found[0]), text)


def _joined(text: str) -> str:
    lines = (line.removesuffix("\r") for line in text.split("\n") if not line.strip().startswith("#"))
    return "\n".join(line.strip()[:-1] + " " if line.strip().endswith("\\") else line for line in lines)


def join(words: Sequence[str], *, windows: bool = WINDOWS) -> str:
    if windows:
        line = subprocess.list2cmdline(words)
        return _with_quoted_end(words) if line.endswith("\\") else line
    return " ".join(word if re.fullmatch(r"[\w@%+=:,./${}-]+", word) else shlex.quote(word) for word in words)


def _with_quoted_end(words: Sequence[str]) -> str:
    """A backslash at the end of a line would be read as a continuation."""
    head, last = subprocess.list2cmdline(words[:-1]), subprocess.list2cmdline([f" {words[-1]}"])
    return f'{head} "{last[2:]}'.lstrip()


def _windows_parts(word: str) -> Iterator[str]:
    """Only double quotes group, and backslashes are literal except before a quote."""
    for number, part in enumerate(re.findall(r'(?:\\[\\"]|[^"])*+"|.+', word, re.DOTALL)):  # each up to its quote
        is_doubled = part == '"' and number > 0 and number % 2 == 0  # it opens again what has just been closed
        yield part if is_doubled else re.sub(r'(?<!\\)(?=\\*+")(\\*)\1(?:\\(")|")', r"\1\2", part)


def for_shell(argv: Iterable[str | Path], *, windows: bool = WINDOWS) -> str:
    """A command as the user would type it: for PowerShell on Windows, else for a POSIX shell."""
    words = [str(word) for word in argv]
    if not windows:
        return shlex.join(words)
    line = " ".join(map(_for_powershell, words))
    return f"& {line}" if line.startswith('"') else line


def _for_powershell(word: str) -> str:
    is_split = re.match(r"-[^-].*[.:]", word)  # PowerShell takes it for a parameter and a value
    if re.fullmatch(r"[\w%+=:,./\\~-]+", word) and not is_split:
        return word
    # A last backslash is doubled, or cmd and Windows PowerShell would hand over the closing quote and all that follows.
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", re.sub('[$`"\u201c-\u201e]', r"`\g<0>", word)) + '"'
