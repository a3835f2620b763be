"""Reading users' files and writing ours."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError

from llama_suffix import console
from llama_suffix.errors import Failure

Model = TypeVar("Model", bound=BaseModel)

_RENAME_TRIES = 20

# A pasted "C:\temp\new" is meant literally, while TOML would read a tab and a newline.
# The first alternative steps over literal strings, which need no help.
_PASTED_WINDOWS_PATH = re.compile(
    r"""(?<=[=\[,\s])(?:'[^'\n]*'|(?P<path>"(?:[A-Za-z]:|\.\.?|~|\\\\[\w.-]+)\\(?!\\)[^"\n]*"))"""
)


class Strict(BaseModel):
    """Base of everything that users type: a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Failure(f"{path} is not UTF-8 text (byte {error.start}).", "Save it as UTF-8.") from error
    except OSError as error:
        raise Failure(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def toml_text(path: Path) -> str:
    return _PASTED_WINDOWS_PATH.sub(
        lambda found: found[0].replace("\\", "\\\\") if found["path"] else found[0], read_text(path)
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(toml_text(path))
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"{path} is not valid TOML: {error}.", "Correct that line.") from error


def validate(model: type[Model], data: object, origin: object) -> Model:
    """Check `data`, naming each wrong key but never its value, which may be a secret."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        if any(each["loc"] == ("version",) and each["type"] == "literal_error" for each in error.errors()):
            raise Failure(f"{origin} has a version from a newer release.", "Update llama-suffix.") from None
        problems = [
            f"  {'.'.join(map(str, each['loc'])) or 'top level'}: "
            + ("unknown key" if each["type"] == "extra_forbidden" else each["msg"].removeprefix("Value error, "))
            for each in error.errors()
        ]
        raise Failure("\n".join([f"{origin} is not valid:", *problems]), "Correct or remove those keys.") from None


def load_toml(model: type[Model], path: Path) -> Model:
    return validate(model, read_toml(path), path)


def load_json(model: type[Model], path: Path) -> Model:
    try:
        return model.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise Failure(
            f"{path} is damaged or from a newer release: {'.'.join(map(str, first['loc']))} {first['msg']}.",
            "Update llama-suffix, or move the file away.",
        ) from None


def write_atomic(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """A fingerprint of plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def rename_folder(folder: Path, new: Path) -> Path:
    """On Windows a virus scanner holds new programs open for a moment, which makes their folder unmovable."""
    for _ in range(_RENAME_TRIES - 1):
        with suppress(PermissionError):
            return folder.rename(new)
        time.sleep(0.5)
    return folder.rename(new)


def remove_tree(folder: Path) -> None:
    """Delete a folder if it exists, with the read-only files that git leaves on Windows."""
    if not folder.exists():
        return
    try:
        shutil.rmtree(folder)
    except PermissionError:
        for path in folder.rglob("*"):
            if not path.is_symlink():
                path.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="suffix-") as folder:
        yield Path(folder).resolve()


@contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Hold a lock that the system releases when its owner dies. The same thread may take it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.note(f"Waiting for another command that is using {what} ...")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
