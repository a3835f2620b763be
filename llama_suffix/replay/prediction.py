"""What a replay says: each drafter's speed over the baseline, and what a new server loses to learning."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.replay.cost_profiles import CostProfile
from llama_suffix.replay.simulator import Conditions, Drafter, Simulation, Simulator
from llama_suffix.replay.trace import Trace

FIRST_REQUESTS = 10
ENOUGH_TOKENS = 1000  # of replies. A few short ones say little of the traffic, and the drafter is still learning
NO_SHORT_HEAD = 100  # as a size of that head, in percent
_AT_ONCE = 2  # each simulation holds an index of the whole trace
_BUSY_ENOUGH = 0.75  # of the slots, on average


@dataclass(frozen=True)
class Learning:
    """The first requests in one slot, as speed over the baseline."""

    requests: int
    new_server: float
    experienced_server: float  # one that knows its costs and this kind of text, but none of this text
    lost_ms: float


@dataclass(frozen=True)
class Prediction:
    baseline: str
    requests: int
    tokens: int
    slots: int
    short_head: bool
    speedup: dict[str, float]
    tokens_per_second: dict[str, float]
    passes_per_step: dict[str, float]
    tuned_stock_flags: str
    learning: Learning
    statistics: dict[str, Any] | None

    @property
    def over_tuned_stock(self) -> float:
        return self.speedup["suffix"] / self.speedup["tuned-stock"]


def predict(simulator: Simulator, trace: Trace, profile: CostProfile, conditions: Conditions) -> Prediction:
    _check_busy(trace, conditions.slots)
    if not profile.has_short_head:
        conditions = replace(conditions, head_percent=NO_SHORT_HEAD)
    drafters: tuple[Drafter, ...] = ("baseline", "ngram-mod", "tuned-stock", "suffix")
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        run = cache(lambda drafter, under: simulator.run(trace, drafter, profile, under))
        alone = replace(conditions, slots=1)  # in several slots, each drafter comes to other requests first
        rehearsed = pool.submit(run, "suffix", replace(alone, rehearsed=True))
        runs = dict(zip(drafters, pool.map(lambda name: run(name, conditions), drafters), strict=True))
        learning = _learning(run("baseline", alone), run("suffix", alone), rehearsed.result())

    tokens, baseline = sum(trace.generated), runs["baseline"]
    return Prediction(
        baseline="MTP alone" if profile.mtp_tokens else "no drafter",
        requests=len(trace.generated),
        tokens=tokens,
        slots=conditions.slots,
        short_head=conditions.head_percent != NO_SHORT_HEAD and conditions.policy == "cost",
        speedup={
            name: round(baseline.total_ms / runs[name].total_ms, 4) for name in ("suffix", "ngram-mod", "tuned-stock")
        },
        tokens_per_second={name: round(1000 * tokens / each.total_ms, 2) for name, each in runs.items()},
        passes_per_step={name: round(each.passes / each.steps, 4) for name, each in runs.items()},
        tuned_stock_flags=runs["tuned-stock"].flags,
        learning=learning,
        statistics=runs["suffix"].statistics,
    )


def _check_busy(trace: Trace, slots: int) -> None:
    """The replies of one conversation come one after another, so it keeps only one slot busy."""
    lengths = [length for each in trace.conversations if (length := sum(len(reply) - 1 for reply in each.replies))]
    if len(lengths) < slots:
        raise Failure(
            f"It takes {slots} conversations to keep {slots} slots busy, and the replay has {len(lengths)}.",
            f"Use --slots {len(lengths)}, or {'raise --max-tokens' if trace.is_cut else 'a longer log'}.",
        )
    if (most := sum(lengths) / max(lengths)) < _BUSY_ENOUGH * slots:
        console.warn(
            f"One conversation has {1 / most:.0%} of the replies' tokens, so on average only about {most:.1f} "
            f"of the {slots} slots can be busy."
        )


def _learning(baseline: Simulation, new: Simulation, experienced: Simulation) -> Learning:
    first = [index for index, ms in enumerate(baseline.request_ms) if ms][:FIRST_REQUESTS]
    plain_ms, new_ms, experienced_ms = (sum(run.request_ms[i] for i in first) for run in (baseline, new, experienced))
    return Learning(
        len(first), round(plain_ms / new_ms, 4), round(plain_ms / experienced_ms, 4), round(new_ms - experienced_ms, 1)
    )
