"""ci/gate.toml, ci/bench.toml and ci/tune.toml, and what the command line changes in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import Field

from llama_suffix.core.project import Project
from llama_suffix.core.reading import Strict, StrictWithPaths, load_toml, validate
from llama_suffix.core.settings import Launches, MaxTokens, Turns
from llama_suffix.measure.runs import LogEnd
from llama_suffix.measure.stopping_rule import StoppingRule
from llama_suffix.measure.workloads import Workload, load_workloads
from llama_suffix.setups import SetupChoice
from llama_suffix.swap.captures import captures_folder


class Definition(StrictWithPaths):
    version: Literal[1] = 1
    workloads: list[str] = Field(default_factory=list)
    max_tokens: MaxTokens | None = None
    launches: Launches = 4

    def load_workloads(
        self, project: Project, logs: Sequence[Path] = (), ends: Sequence[LogEnd] = ()
    ) -> list[Workload]:
        return load_workloads(project, self.workloads, logs, getattr(self, "turns", 0), self.max_tokens, ends)


class GateDefinition(StoppingRule, Definition):
    holds_paths = True

    def in_a_line(self, project: Project) -> int:
        """The launches before a benchmark, for which production waits too. A quiet machine needs no more."""
        return project.config.gate.launches or min(self.launches, 4)


class StockSearch(Strict):
    n_max: list[int] = Field(default=[2, 3, 4, 5, 7, 10, 15], max_length=16)
    p_min: list[float] = Field(default=[0, 0.5, 0.7], max_length=8)
    ngram: list[str] = Field(
        default=[
            "--spec-type ngram-mod",
            "--spec-type ngram-mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7",
            "--spec-type ngram-mod --spec-ngram-mod-n-match 16 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7",
            "--spec-type ngram-simple",
            "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
            "--spec-type ngram-map-k",
            "--spec-type ngram-map-k4v",
            "--spec-type ngram-cache",
        ],
        max_length=64,
    )


class ShortSearch(StockSearch):
    """The one for an official release, which production waits for."""

    n_max: list[int] = Field(default=[2, 3, 4, 5, 7], max_length=16)
    p_min: list[float] = Field(default=[0, 0.6], max_length=8)
    turns: Turns = 8
    rounds: int = Field(default=2, ge=1, le=16)


class BenchDefinition(Definition):
    turns: Turns = 24
    reference: str | None = None
    beside_production: list[str] = Field(default_factory=list)
    arms: dict[str, str | list[str]] = Field(default_factory=dict)
    stock: ShortSearch = Field(default_factory=ShortSearch)


class TuneDefinition(Definition):
    turns: Turns = 24
    stock: StockSearch = Field(default_factory=StockSearch)
    rounds: int = Field(default=3, ge=1, le=16)
    min_gain: float = Field(default=0.01, ge=0, lt=1)
    sweeps: dict[str, dict[str, list[int | float | str]]] = Field(default_factory=dict)


Defined = TypeVar("Defined", bound=Definition)


@dataclass(frozen=True, kw_only=True)
class MeasureRequest(SetupChoice):
    """The options that gate, bench, tune and a soak share."""

    definition: str | None = None
    workloads: str | None = None
    conversations: Sequence[Path] = ()
    turns: int | None = None
    launches: int | None = None
    max_tokens: int | None = None
    fresh: bool = False

    def on_own_traffic(self, project: Project) -> Self:
        """Unless the command line says what to run: the logs in the settings, or else the entry's saved captures."""
        if self.conversations or self.workloads is not None or self.definition:
            return self
        settings = project.config.measure
        captured = [captures_folder(project, entry)] if (entry := self.from_swap or settings.from_swap) else []
        logs = list(map(project.path, settings.conversations)) or list(filter(Path.is_dir, captured))
        return replace(self, conversations=logs)

    def defined(self, project: Project, model: type[Defined], name: str, **changes: Any) -> Defined:
        path = Path(self.definition) if self.definition else project.resource("ci") / f"{name}.toml"
        given: dict[str, Any] = {"launches": self.launches, "max_tokens": self.max_tokens, "turns": self.turns}
        if self.workloads is not None or self.conversations:
            given["workloads"] = comma_list(self.workloads or "")
        layers = [load_toml(model, path).model_dump(), changes, given]
        merged = {key: value for layer in layers for key, value in layer.items() if value is not None}
        return validate(model, merged, "The command line")


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
