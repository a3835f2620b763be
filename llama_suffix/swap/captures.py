"""Copies the requests and responses that llama-swap holds in memory into a folder, which is then a chat log."""

import base64
import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from urllib.parse import quote

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project
from llama_suffix.swap.api import Swap
from llama_suffix.swap.config import SwapConfig

_CHAT_ROUTES = ("/chat/completions", "/responses", "/messages")
_KEPT = ("req_body", "resp_body")  # llama-swap blanks only the headers that it knows to hold keys


@dataclass(frozen=True)
class Saved:
    folder: Path
    new: int
    files: int


def captures_folder(project: Project, entry: str | None) -> Path:
    return project.workspace.root / "captures" / quote(_real_id(project, entry) or "all", safe="")


def _real_id(project: Project, entry: str | None) -> str | None:
    is_readable = project.config.swap.config or project.config.swap.config_dir
    return (entry and is_readable and SwapConfig.of(project).real_id(entry)) or entry


def save_captures(project: Project, entry: str | None, folder: Path | None = None) -> Saved:
    """Those of one entry, or of all. Each is a file that is named by its time, so that none is saved twice."""
    swap = Swap.of(project)
    entry = _real_id(project, entry)
    folder, new = folder or captures_folder(project, entry), 0
    for id, name in _listed(swap, entry):
        if not (folder / name).exists():
            with swap.reply("GET", f"/api/captures/{id}", allowed=404) as reply:  # newer ones may have pushed it out
                capture = {key: _packed(reply.json().get(key)) for key in _KEPT} if reply.ok else None
            if capture:
                write_atomic(folder / name, json.dumps(capture) + "\n", private=True)
                new += 1
    if not (files := len(list(folder.rglob("*.json")))):
        raise Failure(
            f"llama-swap holds no chat{f' with {entry!r}' if entry else ''}. It forgets them at each start and reload.",
            "Check that captureBuffer is not 0 in its config, use the model for a while, and try again.",
        )
    return Saved(folder, new, files)


def _packed(body: str | None) -> str:
    """The stream of a long reply would pass the limit of a record."""
    return base64.b64encode(gzip.compress(base64.b64decode(body or ""))).decode()


def _listed(swap: Swap, entry: str | None) -> Iterator[tuple[int, str]]:
    """The id and the file name of each. The list starts with the newest request, and goes on past the captures."""
    for page in count(1):
        with swap.reply("GET", f"/api/metrics/activity?limit=999&page={page}", allowed=404) as reply:
            if not reply.ok:
                raise Failure("This llama-swap has no list of its captures.", "Install v236 or a later release.")
            rows = [each for each in reply.json()["data"] or [] if each["has_capture"]]
            for row in rows:
                if entry in (None, row["model"]) and row["req_path"].endswith(_CHAT_ROUTES):
                    time = datetime.fromisoformat(row["timestamp"]).astimezone(UTC)
                    # Each write looks through its folder, so every day has its own.
                    yield row["id"], f"{time:%Y%m%d/%Y%m%d-%H%M%S}-{row['id']:09d}.json"
        if not rows:
            return
