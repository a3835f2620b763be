"""Reduces each launch's requests to one value of a metric, and those values to means and ratios."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from pydantic import BaseModel

from llama_suffix.core.errors import Failure
from llama_suffix.measure.intervals import Contrast, Mean, Ratio, geometric_mean, mean_share
from llama_suffix.measure.runs import OVERALL, Launch, Phase, Sample

Launches = Sequence[Launch]
Samples = Sequence[Sample]
Metric = Callable[[Sequence[Samples]], float]  # of one launch's samples, grouped by workload


class Cell(BaseModel):
    """One arm on one workload, or overall."""

    arm: str
    phase: Phase
    workload: str
    decode_tps: Mean
    prompt_tps: Mean
    prompt_ms: Mean
    wall_ms: Mean
    acceptance: Mean | None
    speedup: Ratio | None = None
    decode_tps_by_launch: list[float]


class SpeedRatios(BaseModel):
    decode: Ratio
    prompt: Ratio


def decode_speed(groups: Sequence[Samples]) -> float:
    """A geometric mean, so that each workload counts the same however long it is."""
    return statistics.geometric_mean(1000 * sum(s.decode_n for s in g) / sum(s.decode_ms for s in g) for g in groups)


def prompt_speed(groups: Sequence[Samples]) -> float:
    return statistics.geometric_mean(1000 * sum(s.prompt_n for s in g) / sum(s.prompt_ms for s in g) for g in groups)


def total(field: str) -> Metric:
    return lambda groups: sum(getattr(sample, field) for group in groups for sample in group)


def acceptance(groups: Sequence[Samples]) -> float:
    return total("accepted")(groups) / drafted if (drafted := total("drafted")(groups)) else math.nan


class TimedWorkloads:
    """The workloads of one phase that all the launches timed, so that "overall" means the same for each."""

    def __init__(self, launches: Launches, phase: Phase = "cold") -> None:
        self.phase = phase
        seen = dict.fromkeys(sample.workload for launch in launches for sample in launch.samples)
        self.workloads = [name for name in seen if all(_is_timed(self._samples(each, name)) for each in launches)]
        self.untimed = [name for name in seen if name not in self.workloads]

    @property
    def rows(self) -> list[str]:
        return [*self.workloads, OVERALL] if self.workloads else []

    def values(self, metric: Metric, launches: Launches, workload: str = OVERALL) -> list[float]:
        names = self.workloads if workload == OVERALL else [workload]
        return [metric([self._samples(launch, name) for name in names]) for launch in launches]

    def required(self) -> "TimedWorkloads":
        if not self.workloads:
            raise Failure("Every reply ended at once, so there is nothing to time.", "Check the chat template.")
        return self

    def ratios(self, reference: Launches, other: Launches, workload: str = OVERALL) -> SpeedRatios:
        decode, prompt = (self.contrast(reference, other, workload, metric) for metric in (decode_speed, prompt_speed))
        return SpeedRatios(decode=decode.interval(), prompt=prompt.interval())

    def contrast(
        self, reference: Launches, other: Launches, workload: str = OVERALL, metric: Metric = decode_speed
    ) -> Contrast:
        """Sampled text differs from round to round, but is drawn alike for the launches of one round."""
        is_sampled = any(sample.temperature for launch in [*reference, *other] for sample in launch.samples)
        is_paired = is_sampled and [each.round for each in reference] == [each.round for each in other]
        values = self.values(metric, reference, workload), self.values(metric, other, workload)
        return Contrast.of_pairs(*values) if is_paired else Contrast.of(*values)

    def notes(self) -> list[str]:
        return [
            f"Left out {name} ({self.phase}): in some launch the reply was too short to time." for name in self.untimed
        ]

    def cells(self, launches: Launches, reference: Launches | None = None) -> Iterator[Cell]:
        for workload in self.rows:
            speeds = self.values(decode_speed, launches, workload)
            shares = [share for share in self.values(acceptance, launches, workload) if not math.isnan(share)]
            yield Cell(
                arm=launches[0].arm,
                phase=self.phase,
                workload=workload,
                decode_tps=geometric_mean(speeds),
                prompt_tps=geometric_mean(self.values(prompt_speed, launches, workload)),
                prompt_ms=geometric_mean(self.values(total("prompt_ms"), launches, workload)),
                wall_ms=geometric_mean(self.values(total("wall_ms"), launches, workload)),
                acceptance=mean_share(shares) if shares else None,
                speedup=self.contrast(reference, launches, workload).interval() if reference else None,
                decode_tps_by_launch=speeds,
            )

    def _samples(self, launch: Launch, workload: str) -> list[Sample]:
        return [each for each in launch.samples if each.workload == workload and each.phase == self.phase]


def _is_timed(samples: Samples) -> bool:
    return any(s.decode_n and s.decode_ms for s in samples) and any(s.prompt_n and s.prompt_ms for s in samples)
