"""Stages: self-contained folders with a manifest. One appears whole or not at all, and is never written to again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from llama_suffix.core import fingerprints
from llama_suffix.core.files import rename, write_atomic
from llama_suffix.core.project import Workspace
from llama_suffix.core.reading import Stored, load_json
from llama_suffix.core.settings import SourceKind
from llama_suffix.llama.server_files import SERVER

MANIFEST = "manifest.json"


class Graft(Stored):
    stock: str
    files: list[str]  # those that are stock's


class Extra(Stored):
    """Something that the official build has, and that a stage has only if its sources could be had."""

    present: bool
    detail: str  # where it came from, or why it is missing
    fix: str = ""  # how to get it; empty if it is there or was not wanted


class Manifest(Stored):
    version: Literal[1] = 1
    tag: str | None
    commit: str | None
    described: str | None = None  # the name of a pin with no tag
    source: SourceKind
    archive_sha256: str | None  # set when the source was the archive
    archive: str | None = None  # that archive, as pip would name it
    series_hash: str  # empty for stock
    unexported: bool  # built with commits or edits that patches/ lacks
    carried: list[str] = Field(default_factory=list)
    without: list[str] = Field(default_factory=list)  # carried items that were switched off
    ggml_changes: str | None = None  # a fingerprint; empty if ggml/ is upstream's, and None if it was not recorded
    profile: str
    toolchain: dict[str, str]
    cmake: dict[str, str]
    files: dict[str, str]
    from_system: list[str] = Field(default_factory=list)  # libraries of the system or the card's driver
    graft: Graft | None = None
    programs: list[str] = Field(default_factory=lambda: ["llama-server"])
    checker_failed: bool = False  # batch-check did not compile
    web_ui: Extra | None = None
    https: Extra | None = None
    smoke: dict[str, Any]
    built: str

    @property
    def pin_name(self) -> str:
        return self.tag or self.described or ""

    @property
    def unproven(self) -> str | None:
        """What the smoke test could not show."""
        return self.smoke.get("unproven")


class _Choice(Stored):
    stage: str
    inputs: str  # a fingerprint of all that went into it
    on_disk: str  # a fingerprint of its files' sizes and times
    stock: str | None = None  # what --stock named


class _Current(Stored):
    version: Literal[1] = 1
    latest: str | None = None
    previous: str | None = None  # the stage that was the latest before
    profiles: dict[str, _Choice] = Field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    path: Path
    manifest: Manifest

    @classmethod
    def at(cls, path: Path) -> "Stage":
        return cls(path, load_json(Manifest, path / MANIFEST))

    @classmethod
    def holding(cls, folder: Path) -> "Stage | None":
        """None for a folder that this tool did not make."""
        is_ours = (folder / MANIFEST).is_file() and b'"series_hash"' in (folder / MANIFEST).read_bytes()
        return cls.at(folder) if is_ours else None

    @property
    def server(self) -> Path:
        return self.path / SERVER

    @property
    def stamps(self) -> str:
        """Changes when one of its own files does. What the user puts beside them does not count."""
        own = sorted(self.path / name for name in (*self.manifest.files, MANIFEST))
        return fingerprints.of_values(*map(fingerprints.stamp, own))


def current(workspace: Workspace, profile: str | None = None) -> Stage | None:
    """The last good stage of a profile; by default, of the profile that was built last."""
    pointer = _read_pointer(workspace)
    choice = pointer.profiles.get(profile or pointer.latest or "")
    present = choice and (workspace.stages / choice.stage / MANIFEST).exists()
    return Stage.at(workspace.stages / choice.stage) if choice and present else None


def previous(workspace: Workspace) -> Stage | None:
    """The stage that was the latest before the present one."""
    name = _read_pointer(workspace).previous
    return Stage.holding(workspace.stages / name) if name else None


def named_stock(workspace: Workspace, profile: str | None) -> str | None:
    """The --stock that the profile's stage was built with."""
    choice = _read_pointer(workspace).profiles.get(profile or "")
    return choice.stock if choice else None


def flags_to_rebuild(workspace: Workspace, pin: str, profile: str | None = None) -> dict[str, str | None]:
    """Those that the profile's stage, or the latest, was built with. Its --stock fits only the pin of that time."""
    if not (staged := current(workspace, profile)):
        return {"profile": profile}
    built = staged.manifest
    return {"profile": built.profile, "stock": named_stock(workspace, built.profile) if built.pin_name == pin else None}


def still_needed(workspace: Workspace) -> set[Path]:
    """The stage of each profile, and the stages that grafts among them are built on."""
    choices = _read_pointer(workspace).profiles.values()
    names = (name for choice in choices for name in (choice.stage, *Path(choice.stock or "").parts))
    return {workspace.stages / name for name in names}


def built_from(workspace: Workspace, profile: str, inputs: str) -> Stage | None:
    """The profile's stage, if these inputs made it and nobody has touched it since."""
    choice, stage = _read_pointer(workspace).profiles.get(profile), current(workspace, profile)
    return stage if choice and stage and (choice.inputs, choice.on_disk) == (inputs, stage.stamps) else None


def publish(workspace: Workspace, draft: Path, manifest: Manifest) -> Stage:
    """Give a draft its final name. An equal stage that is already there, perhaps in use, is left alone."""
    identity = manifest.model_dump(exclude={"built", "smoke"}), manifest.unproven
    name = f"{manifest.pin_name}-{manifest.profile}-{fingerprints.of_values(identity)[:8]}"
    while (workspace.stages / name).exists():
        if (workspace.stages / name / MANIFEST).exists() and not changed_files(workspace.stages / name, manifest):
            return Stage.at(workspace.stages / name)
        name += "x"
    write_atomic(draft / MANIFEST, manifest.model_dump_json(indent=2) + "\n")
    return Stage.at(rename(draft, workspace.stages / name))


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    hashes = {name: fingerprints.of_file(folder / name) for name in manifest.files if (folder / name).is_file()}
    return [name for name, expected in manifest.files.items() if hashes.get(name) != expected]


def select(workspace: Workspace, stage: Stage, inputs: str, stock: str | None = None) -> None:
    pointer = _read_pointer(workspace)
    choice = _Choice(stage=stage.path.name, inputs=inputs, on_disk=stage.stamps, stock=stock)
    latest = pointer.profiles.get(pointer.latest or "", choice)
    updated = _Current(
        latest=stage.manifest.profile,
        previous=pointer.previous if latest.stage == choice.stage else latest.stage,
        profiles=pointer.profiles | {stage.manifest.profile: choice},
    )
    if updated != pointer:
        write_atomic(workspace.stages / "current.json", updated.model_dump_json(indent=2))


def _read_pointer(workspace: Workspace) -> _Current:
    path = workspace.stages / "current.json"
    return load_json(_Current, path) if path.exists() else _Current()
