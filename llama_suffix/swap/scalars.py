"""Edits to the value of a YAML scalar, made in its text so that its style and its lines stay."""

import json
import re
from collections.abc import Sequence

from llama_suffix.swap.edits import Edit, applied, through_quoting

_OPENING = re.compile(r"""((?:[&!]\S*\s+)*)(?:([|>]).*|(["']))?""")  # an anchor or tag, and the style
_ESCAPE_OR_LETTER = re.compile(r"\\(?:[ntr\s]|(x..|u.{4}|U.{8}|.))|(\S)")
_NOT_PLAIN = re.compile(r"""\A["'!&*%@`{\[]|:\s|\s#""")


def edited_scalar(written: str, value: str, edits: Sequence[Edit], newline: str) -> str:
    opening = _OPENING.match(written)
    assert opening
    style, span = opening[2] or opening[3] or "", (opening.end(), len(written) - bool(opening[3]))
    if style == '"':
        places = [each.span() for each in _ESCAPE_OR_LETTER.finditer(written, *span) if any(each.groups())]
    else:
        places = [each.span() for each in re.compile(r"''|\S" if style == "'" else r"\S").finditer(written, *span)]

    def escaped(text: str) -> str:
        if style == '"':
            return json.dumps(text, ensure_ascii=False)[1:-1]
        text = text if style == "|" else re.sub(r"(?: \\)?\n", " ", text)
        return text.replace("'", "''") if style == "'" else text

    moved = []
    for start, end, text in through_quoting(value, edits, places, escaped):
        line = written[written.rfind("\n", 0, start) + 1 :]
        moved.append(Edit(start, end, text.replace("\n", newline + line[: len(line) - len(line.lstrip(" "))])))
    new = applied(written, moved)
    if not style and _NOT_PLAIN.search(body := new[opening.end() :]):
        return f"{opening[1]}'" + body.replace("'", "''") + "'"
    return new
