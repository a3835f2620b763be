"""The records of promotions. Which one is in effect is read from llama-swap's config, so a kill cannot mislead."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from llama_suffix.core import fingerprints
from llama_suffix.core.command_line import blanked
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Stored, StoredFile
from llama_suffix.swap.config import SwapConfig
from llama_suffix.swap.config_editor import ConfigFile

RECORD = "promotion.json"
_FOLDERS = "[0-9]" * 4 + "-*"

Basis = Literal["gate", "bench"]


class Evidence(Stored):
    rests_on: Basis | None = None  # earlier releases took only the gate, and did not say so
    gate: str
    gate_skipped: bool  # there was no evidence of either kind
    bench: str | None = None
    soak: dict[str, Any] | None = None
    reply: str | None = None


class Promotion(StoredFile):
    version: Literal[1] = 1
    id: str
    started: datetime
    finished: datetime | None = None
    failure: str | None = None
    rollback_started: datetime | None = None
    rolled_back: datetime | None = None
    binary: str
    binary_fingerprint: str
    server: Path
    server_sha256: str
    flags: str
    config: Path
    config_sha256_before: str
    config_sha256_after: str
    fields: list[str]  # of the entry, that were changed
    fields_sha256: str
    evidence: Evidence
    way_back: str
    backups: list[Path] = Field(default_factory=list)

    @property
    def config_before(self) -> Path:
        return self.folder / "config-before"

    @property
    def may_serve(self) -> bool:
        return bool(self.finished) and not self.rolled_back

    def is_in_effect(self, config: SwapConfig) -> bool:
        return is_named_in(self.folder, blanked(config.expanded(config.merged("models", self.id).get("cmd"), self.id)))

    def old_config(self) -> ConfigFile:
        """Half a file would give half a command."""
        for path in (self.config_before, *self.backups):
            if path.is_file() and fingerprints.of_file(path) == self.config_sha256_before:
                return ConfigFile.read(path)
        raise Failure(
            f"{self.config_before} is missing or damaged, and so is its backup.",
            f"Write the old cmd of {self.id!r} into llama-swap's config yourself.",
        )


def is_named_in(folder: Path, text: str) -> bool:
    """By the end of its server's path, which no quoting changes. A library path names only the folder."""
    return bool(re.search(rf"{re.escape(folder.name)}[\\/]+server[\\/]", text))


def new_folder(project: Project, binary: str) -> Path:
    root = project.workspace.promotions
    taken = [int(path.name[:4]) for path in root.glob(_FOLDERS)]
    return root / f"{max(taken, default=0) + 1:04}-{fingerprints.of_values(binary, str(root))[:10]}"


def all_promotions(project: Project, needed_by: SwapConfig | None = None) -> list[Promotion]:
    """Newest first. A record that cannot be read is an error; with a config, only if that runs its server."""
    promotions = []
    for folder in sorted(project.workspace.promotions.glob(_FOLDERS), reverse=True):
        try:
            promotions.append(Promotion.at(folder / RECORD))
        except Failure as failure:
            is_needed = not needed_by or is_named_in(folder, str(needed_by.documents))
            if is_needed and any(folder.glob("[!.]*")):  # a kill can leave an empty folder
                back = "If llama-swap's config names that folder, first copy the entry back from config-before in it."
                raise Failure(failure.cause, f"Move the folder {folder} away. {back}") from None
    return promotions


def in_effect(project: Project) -> list[Promotion]:
    with suppress(Failure):
        config = SwapConfig.of(project)
        return [each for each in all_promotions(project, config) if each.is_in_effect(config)]
    return []
