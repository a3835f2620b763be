"""Every setting of fork.toml, which fork.local.toml overrides key by key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from llama_suffix.core.reading import Strict, StrictWithPaths, read_toml, validate

TAG_PATTERN = r"b[0-9]{1,9}"
SHORT_COMMIT = 9
_DESCRIBED = rf"^({TAG_PATTERN})-([0-9]{{1,9}})-g([0-9a-f]{{4,40}})$"

SourceKind = Literal["git", "archive"]
CMakeValue = bool | int | str
CMakeOptions = dict[str, CMakeValue]
Names = Annotated[
    list[Annotated[str, Field(pattern=r"^[\w.-]+$")]],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]
Jobs = Annotated[int, Field(ge=1, le=1 << 16)]

# An empty string means unknown, which lets the key keep its place in the file.
_Blank = BeforeValidator(lambda value: value.strip().lower() or None if isinstance(value, str) else value)


class Pin(Strict):
    """One upstream commit, with or without a tag, and what proves a copy of it."""

    url: str
    tag: Annotated[Annotated[str, Field(pattern=f"^{TAG_PATTERN}$")] | None, _Blank] = None
    commit: Annotated[Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None, _Blank] = None
    described: Annotated[Annotated[str, Field(pattern=_DESCRIBED)] | None, _Blank] = None  # as by `git describe`
    archive_sha256: Annotated[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None, _Blank] = None
    mirror: str | None = None
    archive_index: str | None = None

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.tag or self.commit):
            raise ValueError("give a tag, a commit or both")
        return self

    @property
    def _description(self) -> re.Match[str] | None:
        """None also where the commit was changed by hand, and left its description behind."""
        found = re.match(_DESCRIBED, self.described or "")
        return found if found and not self.tag and (self.commit or "").startswith(found[3]) else None

    @property
    def name(self) -> str:
        """How people see it, and what `--onto` takes for it."""
        return self.tag or (self._description[0] if self._description else (self.commit or "")[:SHORT_COMMIT])

    @property
    def release(self) -> str | None:
        """The last tag at or before it, if that is known."""
        return self._description[1] if self._description else self.tag

    @property
    def number(self) -> int:
        """Upstream's build number, which counts commits; 0 if it is unknown."""
        return int((self.release or "b0")[1:]) + (int(self._description[2]) if self._description else 0)

    @property
    def revisions(self) -> list[str]:
        """What it may be called in a clone."""
        return [name for name in (self.commit, self.tag and f"refs/tags/{self.tag}") if name]


class BuildSettings(Strict):
    profile: str | None = None
    jobs: Jobs | None = None
    work_dir: str | None = None
    ccache: bool = True
    targets: Names = Field(default_factory=list)
    web_ui: bool | str = True  # or the path of a built UI
    https: bool = True
    cmake: CMakeOptions = Field(default_factory=dict)


_Version = Annotated[str, BeforeValidator(str), Field(pattern=r"^\d{4}(\.\d+)*$")]  # 2026.0 may be typed bare


class SyclSettings(Strict):
    oneapi_root: str | None = None
    oneapi_version: _Version | None = None
    level_zero_sdk: str | None = None
    fp16: bool = True
    onednn: bool = True
    level_zero: bool = True
    aot: Names = Field(default_factory=list)
    cmake: CMakeOptions = Field(default_factory=dict)

    def over(self, profile: CMakeOptions) -> CMakeOptions:
        """A profile's CMake options with these settings: what the user set wins, and a default only fills a gap."""
        switches: dict[str, CMakeOptions] = {
            "fp16": {"GGML_SYCL_F16": self.fp16},
            "onednn": {"GGML_SYCL_DNN": self.onednn},
            "level_zero": {"GGML_SYCL_SUPPORT_LEVEL_ZERO_API": self.level_zero},
            "aot": {"GGML_SYCL_DEVICE_ARCH": ",".join(self.aot)},
        }
        options = profile
        for setting, option in switches.items():
            options = options | option if setting in self.model_fields_set else option | options
        return options | self.cmake


class GraftSettings(Strict):
    stock: str | None = None


class WindowsSettings(Strict):
    visual_studio: str | None = None


MAX_LAUNCHES = 128
Launches = Annotated[int, Field(ge=2, le=MAX_LAUNCHES)]
MaxTokens = Annotated[int, Field(ge=2, le=1 << 16)]
Turns = Annotated[int, Field(ge=1, le=10_000)]
_OneOrMore = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Margin = Annotated[float, Field(gt=0, lt=0.5)]


class SetupSettings(StrictWithPaths):
    """What to run: a llama-swap entry, a model with flags, or the first changed by the second."""

    from_swap: str | None = None
    model: str | None = None
    flags: str | list[str] = ""
    env: dict[str, str | int] = Field(default_factory=dict)


class MeasureSettings(SetupSettings):
    setup: str | None = None
    conversations: _OneOrMore = Field(default_factory=list)
    yes: bool = False
    startup_timeout: float = Field(default=600, gt=0, le=86400)
    request_timeout: float = Field(default=900, gt=0, le=86400)


class GateSettings(Strict):
    baseline: str | None = None
    # Stock's own pin. It does not follow [upstream]: production stays where it is when the fork moves on.
    baseline_tag: str = Field(default="b10488", pattern=f"^{TAG_PATTERN}$")
    baseline_commit: str | None = None
    baseline_archive_sha256: str | None = None
    download: bool = True
    launches: Launches | None = None
    margin: Margin | None = None


class SwapSettings(Strict):
    url: str | None = None
    config: str | None = None
    config_dir: str | None = None
    working_dir: str | None = None
    keep_loaded: list[str] = Field(default_factory=list)
    allow_stopped: bool = False
    idle_seconds: float = Field(default=10, gt=0, le=3600)
    wait_seconds: float = Field(default=900, gt=0, le=86400)
    reload_seconds: float = Field(default=15, gt=0, le=3600)
    max_interruptions: int = Field(default=3, ge=0)

    @field_validator("url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://127.0.0.1:8080")
        if parts.username or parts.password or parts.query:
            raise ValueError("must not hold a key; put that in the variable LLAMA_SWAP_API_KEY")
        # People paste the address that their clients or their browser use.
        return parts._replace(fragment="").geturl().rstrip("/").removesuffix("/v1").removesuffix("/ui")

    @property
    def configured(self) -> bool:
        return bool(self.url or self.config or self.config_dir)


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
    settings = read_toml(shared, holds_paths=True)
    config = validate(Config, settings, shared)
    if local.exists():
        config = validate(Config, _overlay(settings, read_toml(local, holds_paths=True)), local)
    return config


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = below | above
    for key in below.keys() & above.keys():
        if isinstance(below[key], dict) and isinstance(above[key], dict):
            merged[key] = _overlay(below[key], above[key])
    return merged
