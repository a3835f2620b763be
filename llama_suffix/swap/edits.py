"""Edits to a text, and the same edits to what it was written as: between quotes, or with macros."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llama_suffix.core.command_line import blanked

MACRO = re.compile(r"\$\{([\w-]+)\}")


class Edit(NamedTuple):
    """It starts and ends at no space. An insertion that opens with a space belongs to what comes before it."""

    start: int
    end: int
    text: str

    @property
    def is_appended(self) -> bool:
        return self.start == self.end and self.text[:1].isspace()


def smallest(old: str, new: str, at: int = 0) -> Edit:
    """An insertion in front of a value, as in `NAME=value`, leaves a macro in that value alone."""
    for place in (0, old.find("=") + 1):
        if place < len(old) < len(new) and new.startswith(old[:place]) and new.endswith(old[place:]):
            return Edit(at + place, at + place, new[place : place + len(new) - len(old)])
    return Edit(at, at + len(old), new)


def applied(text: str, edits: Iterable[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        first, last = (start, end) if new else _with_gap(text, start, end)
        text = text[:first] + new + text[last:]
    return text


def _with_gap(text: str, start: int, end: int) -> tuple[int, int]:
    """A deleted word takes the space beside it along, or its line if nothing else is on that."""
    before, after = len(text[:start].rstrip(" \t")), len(text) - len(text[end:].lstrip(" \t"))
    if text[before - 1 : before] != "\n":
        return (before if re.match(r"""[\s"'\\]|\Z""", text[end:]) else start), end
    if rest := re.match(r"\\?[ \t\r]*\n", text[after:]):
        return before, after + rest.end()
    return (start, after) if text[after:] else (len(text[:before].rstrip("\r\n")), after)


def through_quoting(
    value: str, edits: Iterable[Edit], places: Sequence[tuple[int, int]], escaped: Callable[[str], str]
) -> list[Edit]:
    """`places` say where each character of `value` was written, apart from spaces, which quoting may fold."""
    moved = []
    for edit in edits:
        first, last = (len(re.findall(r"\S", value[:place])) for place in (edit.start, edit.end))
        start = places[first - 1][1] if edit.is_appended else places[first][0]
        moved.append(Edit(start, places[last - 1][1] if last > first else start, escaped(edit.text)))
    return moved


def with_macros(text: str, macros: Mapping[str, str]) -> str:
    """Comments become spaces, as they do in `through_macros`."""
    return MACRO.sub(lambda use: with_macros(macros[use[1]], macros) if use[1] in macros else use[0], blanked(text))


def through_macros(text: str, edits: Sequence[Edit], macros: Mapping[str, str]) -> list[Edit]:
    """Other entries may use a macro, so one that an edit reaches is written out here, with the macros inside it."""
    moved, at = [], 0
    for start, end, name in _pieces(text, macros):
        piece = with_macros(macros[name], macros) if name else text[start:end]
        inner = []
        for edit in _within(edits, at, at + len(piece)):
            if not name:
                moved.append(Edit(start + edit.start, start + edit.end, edit.text))
            elif edit.is_appended and not piece[edit.end :].strip():
                moved.append(Edit(end, end, edit.text))
            elif edit.start == edit.end and not piece[: edit.start].strip():
                moved.append(Edit(start, start, edit.text))
            else:
                inner.append(edit)
        if inner:
            # The dot stands for whatever comes before the macro.
            shifted = [Edit(a + 1, b + 1, new) for a, b, new in through_macros(macros[name], inner, macros)]
            written = re.sub(r"\s*\n\s*", "\n", applied("." + blanked(macros[name]), shifted)[1:])
            written = written if text[start - 1 : start].strip() else written.lstrip()
            moved.append(Edit(start, end, written if text[end : end + 1].strip() else written.rstrip()))
        at += len(piece)
    return moved


def _pieces(text: str, macros: Mapping[str, str]) -> Iterator[tuple[int, int, str]]:
    """Each use of a macro with its name, and what lies between them with none."""
    at = 0
    for use in MACRO.finditer(blanked(text)):
        if use[1] in macros:
            yield from [(at, use.start(), ""), (*use.span(), use[1])]
            at = use.end()
    yield at, len(text), ""


def _within(edits: Iterable[Edit], start: int, end: int) -> Iterator[Edit]:
    """Of a word that lies in several pieces, the first gets the new text."""
    for edit in edits:
        if start <= edit.start - edit.is_appended < end:
            yield Edit(edit.start - start, min(edit.end, end) - start, edit.text)
        elif edit.start < start < min(edit.end, end):
            yield Edit(0, min(edit.end, end) - start, "")
