"""What the commands report: result.json and `--json`."""

from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field

from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import load_json
from llama_suffix.llama.client import Drafted
from llama_suffix.measure.intervals import Answer, Mean, Ratio
from llama_suffix.measure.metrics import Cell, SpeedRatios
from llama_suffix.measure.runs import RESULT, Phase, Run
from llama_suffix.measure.stopping_rule import Decision

Role = Literal["production", "official", "fork"]
TUNED_STOCK = "tuned-stock"
FILES = {"json": RESULT, "markdown": "report.md", "html": "report.html"}


class Result(BaseModel):
    format_name: ClassVar[str] = "result"
    version: Literal[2] = 2
    run: str
    facts: dict[str, str]
    notes: list[str]
    files: dict[str, str] = Field(default_factory=dict)


class Side(BaseModel):
    path: str
    source: str
    build: str
    devices: str


@dataclass
class Difference:
    workload: str
    turn: int
    token: int  # how many tokens are the same before it
    baseline: str
    candidate: str


class GateResult(Result, Decision):
    kind: Literal["gate"] = "gate"
    mode: str  # plain, or the type of the model that drafted
    margin: float
    launches: int
    baseline: Side
    candidate: Side
    same_binary: bool
    overall: SpeedRatios | None
    workloads: dict[str, SpeedRatios]
    differences: list[Difference]
    cells: list[Cell]


class ArmSummary(BaseModel):
    flags: str
    drafters: dict[str, Drafted]
    replies_unlike_reference: int
    # Runs of earlier releases have none of the rest.
    role: Role | None = None  # the fork is the candidate with the flags that `promote` gives it
    binary: str | None = None  # its fingerprint
    identity: str | None = None  # a fingerprint of all its flags
    server: str | None = None
    release: str | None = None  # the tag, if the server is an official download
    drafter_flags: list[str] = Field(default_factory=list)
    over_production: Answer | None = None
    sound: bool | None = None  # whether production found its greedy replies plausible, if it read them


class Verdict(BaseModel):
    """Which server to serve."""

    winner: Role | None
    fork_over_official: Answer | None
    newest_release: str | None  # where that could be learnt
    sentences: list[str]
    next: str


class BenchResult(Result):
    kind: Literal["bench"] = "bench"
    gate: str
    gate_overridden: bool
    other_devices: bool  # the arms did not all run on the same ones
    reference: str
    launches: int
    arms: dict[str, ArmSummary]
    answer: Answer | None
    over_tuned_stock: Answer | None
    verdict: Verdict | None = None
    cells: list[Cell]

    def arm_of(self, role: Role) -> ArmSummary | None:
        return next((arm for arm in self.arms.values() if arm.role == role), None)


class Trial(BaseModel):
    flags: str
    launches: int
    fate: str
    speedup: Ratio | None


class TuneResult(Result):
    kind: Literal["tune"] = "tune"
    improved: bool
    finalist: str | None
    flags: str
    confirmation: SpeedRatios | None
    trials: list[Trial]
    answer: Answer | None
    stock_flags: list[str] | None  # the drafters' flags, if the sweep was for the best stock ones
    cells: list[Cell]


class Change(SpeedRatios):
    arm: str
    phase: Phase
    workload: str
    before: Mean
    after: Mean


class Comparison(Result):
    kind: Literal["compare"] = "compare"
    before: str
    after: str
    changes: list[Change]


AnyResult = GateResult | BenchResult | TuneResult | Comparison
Saved = TypeVar("Saved", bound=AnyResult)
SAVED_AS: dict[str, type[AnyResult]] = {"gate": GateResult, "bench": BenchResult, "tune": TuneResult}


def saved_result(run: Run, model: type[Saved]) -> Saved:
    if not run.finished:
        raise Failure(f"The run {run.name} is not finished.", f"To go on, run `{run.command()}`.")
    try:
        result = load_json(model, run.folder / RESULT)
    except Failure as failure:
        raise Failure(failure.cause, f"To measure again, run `{run.command()}`.") from None
    result.files = {kind: str(run.folder / name) for kind, name in FILES.items()}
    return result
