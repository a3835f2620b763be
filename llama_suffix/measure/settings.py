"""The [measure] and [gate] sections of the settings."""

from typing import Annotated

from pydantic import Field

from llama_suffix.files import Strict

MAX_LAUNCHES = 128
Launches = Annotated[int, Field(ge=2, le=MAX_LAUNCHES)]
Margin = Annotated[float, Field(gt=0, lt=0.5)]


class SetupSettings(Strict):
    """What to run: a llama-swap entry, a model with flags, or the first changed by the second."""

    from_swap: str | None = None
    model: str | None = None
    flags: str | list[str] = ""
    env: dict[str, str | int] = Field(default_factory=dict)


class MeasureSettings(SetupSettings):
    setup: str | None = None
    startup_timeout: float = Field(default=600, gt=0, le=86400)
    request_timeout: float = Field(default=900, gt=0, le=86400)


class GateSettings(Strict):
    baseline: str | None = None
    # Stock's own pin. It does not follow [upstream]: production stays where it is when the fork moves on.
    baseline_tag: str = Field(default="b10488", pattern=r"^b\d+$")
    baseline_commit: str | None = None
    baseline_archive_sha256: str | None = None
    download: bool = True
    launches: Launches | None = None
    margin: Margin | None = None
