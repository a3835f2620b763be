"""The JSON values of a log, one at a time: its lines, or the items of the list that it holds."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import MIB, complaint, reading

MAX_LOG_BYTES = 1 << 30
MAX_RECORD_BYTES = 16 * MIB
FORMS = 'Give a log with lines like {"messages": [{"role": "user", "content": "..."}, ...]}; docs/logs.md has others.'

_PART = 1 << 16  # what is read at a time, and more for a long record
_BETWEEN_LINES = re.compile(r"[\s\0\ufeff]*")  # joined files have more BOMs, and a crash can leave zeros
_BETWEEN_ITEMS = re.compile(r"\s*(?:,|\]\s*\[?)?\s*")
_A_LAST_WORD = re.compile(r"\S{0,12}[\s\0]*")  # such as half of `false`, or of an escape

Skip = Callable[[str, str], None]  # where, and why


def read_records(path: Path, skip: Skip) -> Iterator[tuple[str, Any]]:
    """Where each is, and its value. A list of messages is one chat, and not a list of records."""
    _, first = next(_values(path, skip, opens_a_list=True), ("", None))
    return _values(path, skip, opens_a_list=not (isinstance(first, dict) and first.keys() & {"role", "from"}))


def _values(path: Path, skip: Skip, *, opens_a_list: bool) -> Iterator[tuple[str, Any]]:
    """Holds only a part of the file, and reads on when that ends inside a value."""
    with reading(path, MAX_LOG_BYTES), path.open("rb") as file:
        stream, decoder = codecs.getreader("utf-8-sig")(file), json.JSONDecoder()
        text = stream.read(_PART)
        in_list = re.match(r"\s*\[", text) if opens_a_list else None
        done, line, number = in_list.end() if in_list else 0, 1, 1
        while gap := (_BETWEEN_ITEMS if in_list else _BETWEEN_LINES).match(text, done):
            where = f"record {number}" if in_list else f"line {line + gap[0].count(chr(10))}"
            try:
                value, end = decoder.raw_decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                is_cut = _is_cut_short(error)
                if is_cut and len(text) - done > MAX_RECORD_BYTES:
                    cause = f"{path}, {where}, is larger than the limit of {MAX_RECORD_BYTES // MIB} MiB."
                    raise Failure(cause, "Remove that chat, or its images.") from None
                if is_cut and (more := stream.read(min(_PART + len(text) - done, MIB))):
                    text, done = text[done:] + more, 0
                    continue
                if gap.end() == len(text) and (not in_list or "]" in gap[0]):
                    return
                if number > 1 and (is_cut or not (in_list or "\n" in (text[gap.end() :] + stream.read(MIB)).strip())):
                    return skip(where, "the log ends in the middle of it")
                reason = complaint(error).partition(": line ")[0].removesuffix(" at")  # that place is not the file's
                raise Failure(f"{path}, {where}, is not JSON: {reason}.", FORMS) from None
            done, line, number = end, line + text.count("\n", done, end), number + 1
            yield where, value


def _is_cut_short(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or bool(_A_LAST_WORD.fullmatch(error.doc, error.pos))
    )
