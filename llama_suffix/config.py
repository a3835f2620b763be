"""fork.toml, and fork.local.toml on top of it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from llama_suffix.build.settings import GraftSettings, SyclSettings, WindowsSettings
from llama_suffix.files import Strict, read_toml, validate
from llama_suffix.measure.settings import GateSettings, MeasureSettings
from llama_suffix.swap.settings import SwapSettings

SourceKind = Literal["git", "archive"]
CMakeValue = bool | int | str

# An empty string means unknown, which lets the key keep its place in the file.
_Hex = BeforeValidator(lambda value: value.strip().lower() or None if isinstance(value, str) else value)


class Pin(Strict):
    """One upstream tag, and what proves a copy of it."""

    url: str
    tag: str = Field(pattern=r"^b\d+$")
    commit: Annotated[Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None, _Hex] = None
    archive_sha256: Annotated[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None, _Hex] = None
    mirror: str | None = None
    archive_index: str | None = None

    @property
    def number(self) -> int:
        return int(self.tag[1:])


class BuildSettings(Strict):
    profile: str | None = None
    jobs: int | None = Field(default=None, ge=1)
    work_dir: str | None = None
    ccache: bool = True
    cmake: dict[str, CMakeValue] = Field(default_factory=dict)


class Config(Strict):
    version: Literal[1] = 1
    upstream: Pin
    build: BuildSettings = Field(default_factory=BuildSettings)
    sycl: SyclSettings = Field(default_factory=SyclSettings)
    graft: GraftSettings = Field(default_factory=GraftSettings)
    windows: WindowsSettings = Field(default_factory=WindowsSettings)
    measure: MeasureSettings = Field(default_factory=MeasureSettings)
    gate: GateSettings = Field(default_factory=GateSettings)
    swap: SwapSettings = Field(default_factory=SwapSettings)


def load_config(shared: Path, local: Path) -> Config:
    settings = read_toml(shared)
    config = validate(Config, settings, shared)
    if local.exists():
        config = validate(Config, _overlay(settings, read_toml(local)), local)
    return config


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = below | above
    for key in below.keys() & above.keys():
        if isinstance(below[key], dict) and isinstance(above[key], dict):
            merged[key] = _overlay(below[key], above[key])
    return merged
