"""The JSON values of a log's files, one at a time: their lines, or the items of the list that each holds."""

import codecs
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import MIB, complaint, reading

MAX_LOG_BYTES = 1 << 30
MAX_RECORD_BYTES = 16 * MIB
FORMS = 'Give a log with lines like {"messages": [{"role": "user", "content": "..."}, ...]}; docs/logs.md has others.'

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PART = 1 << 16  # what is read at a time, and more for a long record
_BETWEEN_LINES = re.compile(r"[\s\0\ufeff]*")  # joined files have more BOMs, and a crash can leave zeros
_BETWEEN_ITEMS = re.compile(r"\s*(?:,|\]\s*\[?)?\s*")
_TEXT = re.compile(r'(?!\{|\[\s*([\[{]|\Z)).+?(?=\{("|\r?$)|$)', re.MULTILINE)  # a banner, or the time before a record
_A_LAST_WORD = re.compile(r"\S{0,12}[\s\0]*")  # such as half of `false`, or of an escape

Skip = Callable[[str, str], None]  # where, and why


def read_records(path: Path, skip: Skip, files: Sequence[Path] = ()) -> Iterator[tuple[str, Any]]:
    """Where each is, and its value, which is a string for a line of text. A list of messages is one record."""
    try:
        with reading(path, MAX_LOG_BYTES):
            for file in (file for each in files or [path] for file in _files(each)):
                name = "" if file is path else f"{file.name}, "
                _, first = next(_values(file, path, name, lambda *_: None, opens_a_list=True), ("", None))
                for where, value in _values(file, path, name, skip, opens_a_list=not _is_message(first)):
                    is_list = isinstance(value, list) and not any(map(_is_message, value))  # as behind a banner
                    yield from ((where, each) for each in (value if is_list else [value]))
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise Failure(f"{path} cannot be unpacked: {error}.", "Export it again.") from None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def _is_json(name: str) -> bool:
    """macOS puts binary files whose names start with `._` into archives and onto shared drives."""
    return name.lower().endswith(_SUFFIXES) and not name.rpartition("/")[2].startswith("._")


def _files(path: Path) -> Iterator[Path | zipfile.Path]:
    if path.is_dir():
        yield from sorted(each for each in path.rglob("*") if _is_json(each.name) and each.is_file())
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_LOG_BYTES:
                raise Failure(f"{path} unpacks to more than {MAX_LOG_BYTES // MIB} MiB.", "Export fewer chats.")
            yield from (zipfile.Path(archive, name) for name in sorted(filter(_is_json, archive.namelist())))
    else:
        yield path


def _values(
    source: Path | zipfile.Path, path: Path, name: str, skip: Skip, *, opens_a_list: bool
) -> Iterator[tuple[str, Any]]:
    """Holds only a part of the file, and reads on when that ends inside a value."""
    with reading(source if isinstance(source, Path) else path, MAX_LOG_BYTES), source.open("rb") as file:
        stream, decoder = codecs.getreader("utf-8-sig")(file), json.JSONDecoder()
        text = stream.read(_PART)
        in_list = re.match(r"\s*\[(?=\s*([\[\]{]|\Z))", text) if opens_a_list else None
        done, line, number = in_list.end() if in_list else 0, 1, 1
        while gap := (_BETWEEN_ITEMS if in_list else _BETWEEN_LINES).match(text, done):
            where = name + (f"record {number}" if in_list else f"line {line + gap[0].count(chr(10))}")
            try:
                words = None if in_list else _TEXT.match(text, gap.end())
                value, end = (words[0], words.end()) if words else decoder.raw_decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                is_cut, held = _is_cut_short(error), len(text) - done
                if is_cut and held > MAX_RECORD_BYTES:
                    cause = f"{path}, {where}, is larger than the limit of {MAX_RECORD_BYTES // MIB} MiB."
                    raise Failure(cause, "Remove that chat, or its images.") from None
                if is_cut and (more := stream.read(min(_PART + held, MAX_RECORD_BYTES + 1 - held))):
                    text, done = text[done:] + more, 0
                    continue
                if gap.end() == len(text) and (not in_list or "]" in gap[0]):
                    return
                is_last = is_cut or not (in_list or "\n" in (text[gap.end() :] + stream.read(MIB)).strip())
                if is_last and (number > 1 or name):
                    return skip(where, "the log ends in the middle of it")
                reason = complaint(error).partition(": line ")[0].removesuffix(" at")  # that place is not the file's
                raise Failure(f"{path}, {where}, is not JSON: {reason}.", FORMS) from None
            done, line, number = end, line + text.count("\n", done, end), number + 1
            yield where, value


def _is_cut_short(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or bool(_A_LAST_WORD.fullmatch(error.doc, error.pos))
    )
