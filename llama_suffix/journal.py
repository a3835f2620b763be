"""Changes several files together: after a kill or a full disk, the next command completes the change."""

import base64
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from llama_suffix import console
from llama_suffix.files import Strict, load_json, write_atomic

_NAME = ".llama-suffix-journal.json"


class _Journal(Strict):
    version: Literal[1] = 1
    files: dict[str, str | None]


def write_together(root: Path, files: Mapping[Path, bytes | None]) -> list[Path]:
    """Write each file, or delete it for None. Returns those that changed; the rest are untouched."""
    changed = {path: new for path, new in files.items() if new != (path.read_bytes() if path.exists() else None)}
    if changed:
        encoded = {
            str(path.relative_to(root) if path.is_relative_to(root) else path): _encode(new)
            for path, new in changed.items()
        }
        write_atomic(root / _NAME, _Journal(files=encoded).model_dump_json())
        complete(root)
    return list(changed)


def back_up(root: Path, files: Mapping[Path, bytes | None], backups: Path) -> None:
    """Keep a copy of whatever writing `files` would replace."""
    replaced = [path for path, new in files.items() if path.exists() and path.read_bytes() != new]
    if replaced:
        backups.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=backups))
        for path in replaced:
            write_atomic(folder / path.relative_to(root), path.read_bytes())
        console.warn(f"The files that this replaces are kept in {folder}.")


def complete(root: Path) -> None:
    if not (root / _NAME).exists():
        return
    for name, content in load_json(_Journal, root / _NAME).files.items():
        if content is None:
            (root / name).unlink(missing_ok=True)
        else:
            write_atomic(root / name, base64.b64decode(content))
    (root / _NAME).unlink(missing_ok=True)


def _encode(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()
