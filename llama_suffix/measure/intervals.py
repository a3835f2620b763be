"""Intervals over launches, and the answer that they give. Speeds are compared on the log scale."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Literal

from pydantic import BaseModel

TAIL_95 = 0.025

Values = Sequence[float]
SAME_WITHIN = 0.03
_MOST_TIMES = 100_000


class Mean(BaseModel):
    """With a 95% interval, which a single launch does not have."""

    mean: float
    low: float | None = None
    high: float | None = None


class Ratio(BaseModel):
    ratio: float
    low: float | None = None
    high: float | None = None


@cache
def critical(tail: float, freedom: int) -> float:
    from scipy.special import stdtrit  # slow to load, and `status` needs only the models

    return float(stdtrit(freedom, 1 - tail))


def log_mean(values: Values) -> float:
    return fmean(map(math.log, values))


def pooled_spread(groups: Iterable[Values]) -> tuple[float, int]:
    """The deviation of one launch from the mean of its group, with its degrees of freedom."""
    squares, freedom = 0.0, 0
    for group in groups:
        centre = log_mean(group)
        squares += math.fsum((math.log(value) - centre) ** 2 for value in group)
        freedom += len(group) - 1
    return math.sqrt(squares / freedom) if freedom else math.inf, freedom


@dataclass(frozen=True)
class Contrast:
    """Student's two-sample comparison of `other` with `reference`."""

    log_ratio: float
    spread: float
    error: float
    freedom: int

    @classmethod
    def of(cls, reference: Values, other: Values, *, noise_from: Iterable[Values] | None = None) -> "Contrast":
        spread, freedom = pooled_spread([reference, other] if noise_from is None else noise_from)
        error = spread * math.sqrt(1 / len(reference) + 1 / len(other))
        return cls(log_mean(other) - log_mean(reference), spread, error, freedom)

    @classmethod
    def of_pairs(cls, reference: Values, other: Values) -> "Contrast":
        ratios = [ours / theirs for theirs, ours in zip(reference, other, strict=True)]
        spread, freedom = pooled_spread([ratios])
        return cls(log_mean(ratios), spread, spread / math.sqrt(len(ratios)), freedom)

    @property
    def ratio(self) -> float:
        return math.exp(self.log_ratio)

    def bounds(self, tail: float) -> tuple[float, float]:
        """The true ratio lies beyond each bound with chance `tail`."""
        if not self.freedom:
            return 0, math.inf
        reach = min(critical(tail, self.freedom) * self.error, 100)
        return math.exp(self.log_ratio - reach), math.exp(self.log_ratio + reach)

    def interval(self, tail: float = TAIL_95) -> Ratio:
        low, high = self.bounds(tail) if self.freedom else (None, None)
        return Ratio(ratio=self.ratio, low=low, high=high)


def geometric_mean(values: Values) -> Mean:
    found = Contrast.of_pairs([1] * len(values), values).interval()
    return Mean(mean=found.ratio, low=found.low, high=found.high)


def mean_share(shares: Values) -> Mean:
    centre = fmean(shares)
    if len(shares) < 2:
        return Mean(mean=centre)
    reach = critical(TAIL_95, len(shares) - 1) * stdev(shares) / math.sqrt(len(shares))
    return Mean(mean=centre, low=max(centre - reach, 0), high=min(centre + reach, 1))


class Answer(BaseModel):
    of: str
    over: str
    verdict: Literal["faster", "slower", "same", "unknown"]
    speedup: Ratio
    more: int | None = None  # launches or requests that would probably give a verdict

    @classmethod
    def from_contrast(cls, of: str, over: str, contrast: Contrast, count: int) -> "Answer":
        (low, high), speedup = contrast.bounds(TAIL_95), contrast.interval()
        if low > 1 or high < 1:
            return cls(of=of, over=over, speedup=speedup, verdict="faster" if low > 1 else "slower")
        if low > 1 - SAME_WITHIN and high < 1 + SAME_WITHIN:
            return cls(of=of, over=over, speedup=speedup, verdict="same")
        return cls(of=of, over=over, speedup=speedup, verdict="unknown", more=_needed(contrast, count) - count)

    @property
    def comparison(self) -> str:
        """To stand between "A is" and "B"."""
        ratio, low, high = self.speedup.ratio, self.speedup.low or 0, self.speedup.high or math.inf
        if self.verdict == "unknown":
            return f"{f'between {low:.2f} and {high:.2f}' if high < 10 else f'about {ratio:.2f}'} times as fast as"
        if self.verdict == "same":
            return f"as fast ({low - 1:+.1%} to {high - 1:+.1%}) as"
        near, far = sorted([abs(low - 1), abs(high - 1)])
        form = ".1%" if near < 0.02 else ".0%"
        return f"{abs(ratio - 1):{form}} {self.verdict} ({near:{form}} to {far:{form}}) than"

    def sentence(self, opening: str, more_of: str) -> str:
        found = f"{self.of} is {self.comparison} {self.over}"
        if self.verdict != "unknown":
            return f"{opening}, {found}."
        more = f"about {self.more:,} more" if self.more else "more"
        return f"There is no answer yet: so far {found}, and {more} {more_of} should give one."


def _needed(contrast: Contrast, count: int) -> int:
    """If the estimate and the noise stay as they are."""
    gap = abs(contrast.log_ratio)
    room, total = max(gap, math.log(1 + SAME_WITHIN) - gap), count + 1
    while contrast.freedom and total < _MOST_TIMES * count:
        freedom = round(contrast.freedom * (total - 1) / max(count - 1, 1))
        if critical(TAIL_95, freedom) * contrast.error * math.sqrt(count / total) < room:
            break
        total += 1 + total // 50
    return total
