"""Reading files that users write, and checking what they hold."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.migrations import migrated

Model = TypeVar("Model", bound=BaseModel)
Typed = TypeVar("Typed", bound="Strict")

MIB = 1 << 20
MAX_FILE_BYTES = 64 * MIB
_MAX_RECORD_BYTES = 512 * MIB  # a journal holds whole patches

# TOML's comments and strings, and a `reason`, which is always text. The last form is a path that ends in a backslash.
_STRING = re.compile(
    r"#.*|'{3}(?s:.*?)'{3}|'.*?'"
    r'|(?:reason = )?(?:"{3}(?s:\\.|[^\\])*?"{3}|"(?:\\.|[^"\n])*+"(?=[ \t]*(?:[,\]}#\n]|\Z))|".*?")'
)
# What no path looks like: \\, \" and a line's continuation. Unless they follow C:, also \u00e9, and a lone \n or \t.
_CLEAR_ESCAPE = re.compile(
    r'\\"\\n|\\[\\"]|\\ *\n|(?<!\b[A-Za-z]:)\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|(?:r\\n|[nt])(?![\w.]|-\d))'
)
_ANY_ESCAPE = re.compile(r'\\(?:[\\"btnfr]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})')
_START_OF_A_PATH = re.compile(r'"(?:[A-Za-z]:|\.\.?|~|\\\\[\w.-]+)\\')
_DEEP_DOTTED_KEY = re.compile(r"(?:^|[\[{,]) *+(?:[\w\"'-]++ *+\. *+){200}", re.MULTILINE)  # tomllib is quadratic there


class Stored(BaseModel):
    """Base of what the tool writes for itself: a key from a later release is ignored."""

    model_config = ConfigDict(defer_build=True)


class StoredFile(Stored):
    """A record that knows its file, and is saved at each change."""

    file: Path = Field(default=Path(), exclude=True)

    @classmethod
    def at(cls, file: Path) -> Self:
        return load_json(cls, file).model_copy(update={"file": file})

    @property
    def folder(self) -> Path:
        return self.file.parent

    def update(self, **changes: object) -> None:
        vars(self).update(changes)
        write_atomic(self.file, self.model_dump_json(indent=2))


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


def complaint(error: ValueError | RecursionError) -> str:
    """What a parser of JSON or TOML found wrong."""
    if isinstance(error, json.JSONDecodeError | tomllib.TOMLDecodeError):
        return str(error)
    return "a number has too many digits" if isinstance(error, ValueError) else "it is nested too deeply"


def parse_json(text: str, origin: object, next_step: str, verdict: str = "not JSON") -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Failure(f"{origin} is {verdict}: {complaint(error)}.", next_step) from None


def read_toml(path: Path, *, holds_paths: bool) -> dict[str, Any]:
    text = toml_text(path, holds_paths=holds_paths)
    try:
        if _DEEP_DOTTED_KEY.search(text):
            raise RecursionError
        document = tomllib.loads(text)
        repr(document)  # fails on a huge hexadecimal number, which the parser lets through
    except (ValueError, RecursionError) as error:
        raise Failure(f"{path} is not valid TOML: {complaint(error)}.", "Correct that line.") from None
    return document


def toml_text(path: Path, *, holds_paths: bool) -> str:
    """The file with pasted Windows paths escaped.

    A setting reads as typed unless each of its backslashes is a clear escape. In other files, valid TOML is kept.
    """

    def escaped(found: re.Match[str]) -> str:
        string, escapes = found[0], _CLEAR_ESCAPE if holds_paths else _ANY_ESCAPE
        may_be_a_path = string.startswith('"') if holds_paths else _START_OF_A_PATH.match(string)
        if may_be_a_path and "\\" in escapes.sub("", string[:-1]):
            if holds_paths and re.search(r"[\w:]\\\\", string) and "\\" not in _ANY_ESCAPE.sub("", string):
                key = text[: found.start()].rpartition("\n")[2].partition("=")[0].strip() or "a list"
                cause = f"In {path}, {key} has both single and doubled backslashes, so it can be read in two ways."
                raise Failure(cause, "Put paths between single quotes, or double every backslash that is meant as one.")
            return re.sub(r'\\(?! *\n|"(?!\Z))', r"\\\\", string)  # an inner quote and a continuation still work
        return string

    return _STRING.sub(escaped, text := read_text(path))


def validate(
    model: type[Model], data: object, origin: object, verdict: str = "not valid", next_step: str = ""
) -> Model:
    """Check `data`, naming each wrong key but never its value, which may be a secret."""
    try:
        return model.model_validate(migrated(model, data, origin))
    except ValidationError as error:
        problems = [
            f"  {'.'.join(map(str, each['loc'])) or 'top level'}: "
            + ("unknown key" if each["type"] == "extra_forbidden" else each["msg"].removeprefix("Value error, "))
            for each in error.errors()
        ]
    raise Failure("\n".join([f"{origin} is {verdict}:", *problems[:20]]), next_step or "Correct or remove those keys.")


def load_toml(model: type[Typed], path: Path) -> Typed:
    return validate(model, read_toml(path, holds_paths=model.holds_paths), path)


def load_json(model: type[Model], path: Path) -> Model:
    """Read what the tool wrote for itself."""
    document = parse_json(read_text(path, _MAX_RECORD_BYTES), path, "Move the file away.", "damaged")
    return validate(model, document, path, "damaged", "Move the file away.")
