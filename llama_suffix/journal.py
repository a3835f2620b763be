"""Changes several files together: after a kill or a full disk, the next command completes the change."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from llama_suffix.files import Strict, load_json, write_atomic

_NAME = ".llama-suffix-journal.json"


class _Journal(Strict):
    version: Literal[1] = 1
    files: dict[str, str | None]


def write_together(root: Path, files: Mapping[Path, bytes | None]) -> list[Path]:
    """Write each file under `root`, or delete it for None. Returns those that changed; the rest are untouched."""
    changed = {path: new for path, new in files.items() if new != (path.read_bytes() if path.exists() else None)}
    if changed:
        encoded = {
            path.relative_to(root).as_posix(): None if new is None else base64.b64encode(new).decode()
            for path, new in changed.items()
        }
        write_atomic(root / _NAME, _Journal(files=encoded).model_dump_json())
        complete(root)
    return list(changed)


def complete(root: Path) -> None:
    if not (root / _NAME).exists():
        return
    for name, content in load_json(_Journal, root / _NAME).files.items():
        if content is None:
            (root / name).unlink(missing_ok=True)
        else:
            write_atomic(root / name, base64.b64decode(content))
    (root / _NAME).unlink(missing_ok=True)
