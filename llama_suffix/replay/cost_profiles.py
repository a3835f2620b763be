"""Cost profiles: what a decoding step takes on some machine, in milliseconds."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.hints import typed
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Stored, Strict, parse_json, read_text, validate

_Duration = Annotated[float, Field(ge=0, le=1e6)]


class CostProfile(Strict):
    what: str = ""
    verify_ms: dict[Annotated[int, Field(ge=1, le=65536)], Annotated[float, Field(ge=0.01, le=1e6)]]  # by batch size
    mtp_tokens: int = Field(default=0, ge=0, le=64)
    mtp_draft_ms: _Duration = 0
    rollback_window: Annotated[int, Field(ge=0, le=1024)] | None = None  # None: any rollback is free
    checkpoint_ms: _Duration = 0
    restore_ms: _Duration = 0
    switch_ms: _Duration = 0  # for a pass of another shape than the one before
    # These two give MTP a confidence.
    mtp_right_new: Annotated[float, Field(gt=0, le=1)] | None = None
    mtp_decay: Annotated[float, Field(ge=0, le=100)] | None = None
    mtp_head_share: Annotated[float, Field(ge=0, le=1)] | None = None  # None: there is no short head
    head_trip_ms: _Duration = 0  # for an MTP call with the short head

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 1 not in self.verify_ms or len(self.verify_ms) < 2:
            raise ValueError("verify_ms needs the batch size 1 and at least one more")
        given = [self.mtp_right_new is not None, self.mtp_decay is not None]
        if any(given) and not (all(given) and self.mtp_tokens):
            raise ValueError("mtp_right_new and mtp_decay go together, and need mtp_tokens")
        if self.has_short_head and not self.has_confidence:
            raise ValueError("mtp_head_share needs mtp_right_new and mtp_decay")
        if self.head_trip_ms and not self.has_short_head:
            raise ValueError("head_trip_ms needs mtp_head_share")
        return self

    @property
    def has_confidence(self) -> bool:
        return self.mtp_right_new is not None

    @property
    def has_short_head(self) -> bool:
        return self.mtp_head_share is not None

    def as_stored(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"rollback_window": self.rollback_window}


class _File(Stored, extra="allow"):
    """Its other keys are the names of profiles."""

    version: Literal[1] = 1


def shipped_costs(project: Project) -> Path:
    return project.resource("ci") / "replay" / "costs.json"


def costs_with(project: Project, name: str | None) -> Path:
    """The file that holds a profile: one that `costs` wrote here or in the project, or else the shipped one."""
    own = (folder / "costs.json" for folder in (Path.cwd(), project.root) if name)
    return next((path for path in own if path.is_file() and name in _read(path)), shipped_costs(project))


def load_profiles(path: Path) -> dict[str, CostProfile]:
    return {name: validate(CostProfile, each, f"The profile {name!r} in {path}") for name, each in _read(path).items()}


def profile_for_pin(project: Project) -> tuple[str | None, str]:
    """The shipped profile that fits the work tree's SYCL back end, and why."""
    source = project.workspace.tree / "ggml" / "src" / "ggml-sycl" / "ggml-sycl.cpp"
    if source.is_file() and b"GGML_SYCL_XMX_MAX_COLS" in source.read_bytes():
        name, fact = "b70-xmx", "has XMX kernels, which make long drafts cheap on an Arc Pro B70"
    else:
        name, fact = "b70-b10488", "has no XMX kernels, so a batch of more than 8 tokens is slow on an Arc Pro B70"
    if name not in _read(shipped_costs(project)):
        return None, f"it is the first in {shipped_costs(project)}, which has no {name}"
    return name, f"the SYCL back end of {project.pin.name} {fact}"


def choose_profile(path: Path, name: str | None) -> tuple[str, CostProfile]:
    """The named profile, or else the file's first."""
    profiles = load_profiles(path)
    if not profiles:
        raise Failure(f"{path} holds no cost profile.", f"Measure one with `{typed('costs', url='URL', out=path)}`.")
    if (name := name or next(iter(profiles))) not in profiles:
        raise Failure(f"{path} has no cost profile {name!r}.", f"Give --cost-profile one of: {', '.join(profiles)}.")
    return name, profiles[name]


def store_profile(path: Path, name: str, profile: CostProfile) -> None:
    """Add or replace one profile, and keep the others in the file."""
    profiles = _read(path) if path.exists() else {}
    write_atomic(path, json.dumps(_File().model_dump() | profiles | {name: profile.as_stored()}, indent=2) + "\n")


def _read(path: Path) -> dict[str, Any]:
    form = 'It must be {"NAME": {"verify_ms": {"1": 20, "8": 25}}, ...}.'
    entries = parse_json(read_text(path), path, form)
    if not isinstance(entries, dict) or "verify_ms" in entries:
        raise Failure(f"{path} does not hold cost profiles by name.", form)
    return validate(_File, entries, path).model_extra or {}
