"""Reading files that users write, and checking what they hold."""

import codecs
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from llama_suffix.core.errors import Failure
from llama_suffix.core.migrations import migrated

Model = TypeVar("Model", bound=BaseModel)
Typed = TypeVar("Typed", bound="Strict")

MIB = 1 << 20
MAX_FILE_BYTES = 64 * MIB
_MAX_RECORD_BYTES = 512 * MIB  # a journal holds whole patches

# TOML's comments and strings. The last form is no TOML: it is a pasted path that ends in a backslash.
_STRING = re.compile(
    r"#.*|'{3}(?s:.*?)'{3}|'.*?'"
    r'|"{3}(?s:\\.|[^\\])*?"{3}|(?<!\\)"(?:\\.|[^"\n])*+"(?=[ \t]*(?:[,\]}#\n]|\Z))|".*?"'
)
_WINDOWS_PATH = re.compile(r'(?<![\w.\\])(?:[A-Za-z]:|\.\.?|~|%\w+%|\\\\[\w.-]+)\\(?![\\"])')
_PATH_OR_ESCAPE = re.compile(r'\\[bft]|\\r(?!\\n)|(?:^"|\w)\\n[\w.]')
# Beside a path, \\, \" and a line's continuation stay escapes. The \\ before a server's name does not.
_BACKSLASH = re.compile(r'(?<=[\s"=])\\\\(?=[\w.-]+\\[^\\])|(?P<escape>\\\\|\\"(?!\Z)|\\\n)|\\')
_DEEP_DOTTED_KEY = re.compile(r"(?:^|[\[{,]) *+(?:[\w\"'-]++ *+\. *+){200}", re.MULTILINE)  # tomllib is quadratic there


class Stored(BaseModel):
    """Base of what the tool writes for itself: a key from a later release is ignored."""

    model_config = ConfigDict(defer_build=True)


class Strict(BaseModel):
    """Base of everything that users type: a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    holds_paths: ClassVar[bool] = False


class StrictWithPaths(Strict):
    """A file of settings, in which a pasted "C:\\temp\\new" is a path and not a tab and a newline."""

    holds_paths: ClassVar[bool] = True


@contextmanager
def reading(path: Path, limit: int = MAX_FILE_BYTES) -> Iterator[None]:
    """Refuse a file above the limit, and name the file in whatever goes wrong while it is read."""
    try:
        if path.stat().st_size > limit:
            raise Failure(f"{path} is larger than the limit of {limit // MIB} MiB.", "Check that it is the right file.")
        yield
    except UnicodeDecodeError:
        raise Failure(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except OSError as error:
        raise Failure(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    with reading(path, limit):
        return path.read_text(encoding="utf-8-sig")


def read_diff(path: Path) -> bytes:
    """A diff stays bytes, since it may change files of any encoding. Only what saving did to all of it is undone."""
    with reading(path):
        saved = path.read_bytes()
        if saved.startswith(codecs.BOM_UTF16_LE):  # what `>` writes in Windows PowerShell
            saved = saved.decode("utf-16").encode()
    diff = saved.removeprefix(codecs.BOM_UTF8)
    # One whose first line has a plain newline keeps the CRs in its hunks.
    return diff.replace(b"\r\n", b"\n") if re.match(rb"[\r\n]*+.*\r\n", diff) else diff


def saved_like(path: Path, text: str) -> bytes:
    """New text for a user's file, with the BOM and the line ends that it has now."""
    before = path.read_bytes() if path.exists() else b""
    text = text.replace("\n", "\r\n" if b"\r\n" in before else "\n")
    return text.encode("utf-8-sig" if before.startswith(codecs.BOM_UTF8) else "utf-8", "surrogateescape")


def parse_json(text: str, origin: object, next_step: str) -> Any:
    return _parse(json.loads, text, f"{origin} is not JSON", next_step)


def read_toml(path: Path, *, holds_paths: bool) -> dict[str, Any]:
    text = toml_text(path, holds_paths=holds_paths)
    return dict(_parse(_load_toml, text, f"{path} is not valid TOML", "Correct that line."))


def toml_text(path: Path, *, holds_paths: bool) -> str:
    """The file with pasted Windows paths escaped. In text, such as a workload or a reason, valid TOML is kept."""
    text = read_text(path)

    def escaped(found: re.Match[str]) -> str:
        string = found[0]
        if not (string.startswith('"') and "\\" in string):
            return string
        is_setting = holds_paths and not text.endswith("reason = ", 0, found.start())
        is_toml, has_path = _is_toml(f"key = {string}"), _WINDOWS_PATH.search(string)
        if (has_path or not is_toml) if is_setting else (has_path and not is_toml):
            return _BACKSLASH.sub(lambda each: each["escape"] or each[0] * 2, string)
        if is_setting and _PATH_OR_ESCAPE.search(string.replace("\\\\", "/")):
            above = text[: found.start()]
            key = ["", *re.findall(r"([\w.-]+) *=", _STRING.sub("", above))][-1]
            raise Failure(
                f"{path}, line {above.count(chr(10)) + 1}: a backslash in {key} may be part of a path, or an escape.",
                r"Put a path between single quotes. Write a new line as \u000A, and a tab as \u0009.",
            )
        return string

    return text if not holds_paths and _is_toml(text) else _STRING.sub(escaped, text)


def _load_toml(text: str) -> dict[str, Any]:
    if _DEEP_DOTTED_KEY.search(text):
        raise RecursionError
    document = tomllib.loads(text)
    repr(document)  # fails on a huge hexadecimal number, which the parser lets through
    return document


def _is_toml(text: str) -> bool:
    try:
        _load_toml(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(parser: Callable[[str], Any], text: str, refusal: str, next_step: str) -> Any:
    try:
        return parser(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        reason = f"{error.msg} at {line}column {error.colno}"
    except tomllib.TOMLDecodeError as error:
        reason = str(error)
    except ValueError:
        reason = "a number has too many digits"
    except RecursionError:
        reason = "it is nested too deeply"
    raise Failure(f"{refusal}: {reason}.", next_step)


def validate(model: type[Model], data: object, origin: object) -> Model:
    """Check `data`, naming each wrong key but never its value, which may be a secret."""
    try:
        return model.model_validate(migrated(model, data, origin))
    except ValidationError as error:
        problems = [
            f"  {'.'.join(map(str, each['loc'])) or 'top level'}: "
            + ("unknown key" if each["type"] == "extra_forbidden" else each["msg"].removeprefix("Value error, "))
            for each in error.errors()
        ]
        raise Failure("\n".join([f"{origin} is not valid:", *problems]), "Correct or remove those keys.") from None


def load_toml(model: type[Typed], path: Path) -> Typed:
    return validate(model, read_toml(path, holds_paths=model.holds_paths), path)


def load_json(model: type[Model], path: Path) -> Model:
    """Read what the tool wrote for itself."""
    next_step = "Move the file away."
    document = _parse(json.loads, read_text(path, _MAX_RECORD_BYTES), f"{path} is damaged", next_step)
    try:
        return model.model_validate(migrated(model, document, path))
    except ValidationError as error:
        first = error.errors()[0]
        raise Failure(f"{path} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}.", next_step) from None
