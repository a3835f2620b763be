"""What the commands report: result.json and `--json`."""

from typing import Literal

from pydantic import BaseModel, Field

from llama_suffix.llama.client import Drafted
from llama_suffix.measure.intervals import Answer, Mean, Ratio
from llama_suffix.measure.metrics import Cell
from llama_suffix.measure.runs import Phase
from llama_suffix.measure.stopping_rule import Verdict

TUNED_STOCK = "tuned-stock"


class Result(BaseModel):
    version: Literal[1] = 1
    run: str
    facts: dict[str, str]
    notes: list[str]
    files: dict[str, str] = Field(default_factory=dict)


class Side(BaseModel):
    path: str
    source: str
    build: str
    devices: str


class SpeedRatios(BaseModel):
    decode: Ratio
    prompt: Ratio


class Difference(BaseModel):
    workload: str
    turn: int
    token: int  # how many tokens are the same before it
    baseline: str
    candidate: str


class GateResult(Result):
    kind: Literal["gate"] = "gate"
    verdict: Verdict
    reasons: list[str]
    mode: str  # plain, or the type of the model that drafted
    margin: float
    launches: int
    more_launches: int | None
    bounds: Ratio | None
    baseline: Side
    candidate: Side
    overall: SpeedRatios | None
    workloads: dict[str, SpeedRatios]
    differences: list[Difference]
    cells: list[Cell]


class ArmSummary(BaseModel):
    flags: str
    drafters: dict[str, Drafted]
    replies_unlike_reference: int


class BenchResult(Result):
    kind: Literal["bench"] = "bench"
    gate: str
    gate_overridden: bool
    reference: str
    launches: int
    arms: dict[str, ArmSummary]
    answer: Answer | None = None
    over_tuned_stock: Answer | None = None
    cells: list[Cell]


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
    answer: Answer | None = None
    stock_flags: list[str] | None = None  # the drafters' flags, if the sweep was for the best stock ones
    cells: list[Cell]


class Change(BaseModel):
    arm: str
    phase: Phase
    workload: str
    before: Mean
    after: Mean
    decode: Ratio
    prompt: Ratio


class Comparison(Result):
    kind: Literal["compare"] = "compare"
    before: str
    after: str
    changes: list[Change]


AnyResult = GateResult | BenchResult | TuneResult | Comparison
