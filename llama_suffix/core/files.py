"""Writing, renaming, removing and locking files. Whatever is written appears whole or not at all."""

import errno
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from llama_suffix.core import console

HALF_REMOVED = ".llama-suffix-removing"  # ends the name of a folder while it is being deleted

# On Windows a virus scanner holds a new program for a moment, and MSVC's vctip.exe holds its folder for 15 s.
_PATIENCE_SECONDS = 20.0
_WHILE_HELD = (errno.EACCES, errno.EBUSY, errno.ENOTEMPTY)


def write_atomic(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """A link is followed, and a file keeps its mode and owner unless it is to be `private`. No lock is needed."""
    is_file = path.is_file()
    path = path.resolve() if is_file or not path.exists() else path
    remove_drafts(path.parent)
    with appearing(path, draft_name=f".{path.name}.{os.getpid()}.partial") as draft:
        draft.touch(0o600 if is_file or private else 0o666, exist_ok=False)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if is_file and not private and sys.platform != "win32":
            for owner in (-1, path.stat().st_uid):  # only root may give a file away, but others may set its group
                with suppress(OSError):
                    os.chown(draft, owner, path.stat().st_gid)
            shutil.copymode(path, draft)


def remove_drafts(*folders: Path) -> None:
    """Delete what a killed `write_atomic` left. The next one does so by itself, but only in its own folder."""
    for draft in (each for folder in folders for each in folder.glob(".*.partial")):
        if (writer := re.fullmatch(r".+\.([0-9]{1,9})", draft.stem)) and not psutil.pid_exists(int(writer[1])):
            with suppress(OSError):
                draft.unlink()


@contextmanager
def appearing(path: Path, *, draft_name: str | None = None) -> Iterator[Path]:
    """Make a file or folder under a draft name, and rename it to `path` on success. Hold a lock on `path`."""
    with temporary(path.with_name(draft_name or f"{path.name}.partial")) as draft:
        yield draft
        rename(draft, path)


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """A path at which nothing exists before the block or after it."""
    remove(path)  # a killed command may have left it
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except BaseException:
        with suppress(OSError):  # the first error is the one to report
            remove(path)
        raise
    remove(path)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="suffix-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def rename(path: Path, new: Path) -> Path:
    _patiently(lambda: path.replace(new))
    return new


def remove(path: Path) -> None:
    """Delete a file or folder if it exists. A folder is renamed first, so that half of one never has its name."""
    if path.is_symlink() or not path.is_dir():
        _patiently(lambda: path.unlink(missing_ok=True))
        return
    if not path.name.endswith(HALF_REMOVED):
        aside = path.with_name(path.name + HALF_REMOVED)
        remove(aside)
        path = rename(path, aside)
    if re.fullmatch("[A-Za-z]:", path.drive):  # this form is free of Windows' limit of 260 characters
        path = Path(rf"\\?\{path.resolve()}")
    _patiently(lambda: _delete_folder(path))


def _delete_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except PermissionError:  # Windows does not delete read-only files, and git's objects are read-only
        for path in folder.rglob("*"):
            if not path.is_symlink():
                path.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)


def _patiently(change: Callable[[], object]) -> None:
    """Try again while another program holds the file. If that never ends, raise the first error."""
    deadline, first_error = time.monotonic() + _PATIENCE_SECONDS, None
    while True:
        try:
            change()
            return
        except OSError as error:
            first_error = first_error or error
            if error.errno not in _WHILE_HELD or time.monotonic() > deadline:
                raise first_error from None
        time.sleep(0.1)


@contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Hold a lock that the system releases when its owner dies. The same thread may take it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, is_singleton=True)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        console.note(f"Waiting for another command that is using {what} ...")
        held = lock.acquire()
    with held:
        yield
