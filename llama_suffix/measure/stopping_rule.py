"""The gate's stopping rule: whether the launches so far are enough for a verdict."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from llama_suffix.core.reading import Strict
from llama_suffix.core.settings import Launches, Margin
from llama_suffix.measure.intervals import Contrast, Ratio, critical

LaunchMetrics = Mapping[str, float]  # of one launch; more is better

DECODE = "overall decode speed"
ACCEPTANCE = "draft acceptance"

# The chance of a wrong verdict that is allowed after so many launches of each server. They add up to 5%, so stopping
# early or going on cannot raise it. The largest share is at four launches, where a quiet machine should be done.
LOOKS = {2: 0.002, 4: 0.024, 6: 0.005, 8: 0.009, 12: 0.002, 16: 0.002} | dict.fromkeys((24, 32, 48, 64, 96, 128), 0.001)

_POWER_80 = 0.84
_DOUBTS_SHOWN = 2
_TOO_WIDE = 3  # bounds that are this many times apart tell the user nothing


class Decision(BaseModel):
    verdict: Literal["pass", "fail", "inconclusive"]
    reasons: list[str]
    bounds: Ratio | None
    more_launches: int | None = None


class StoppingRule(Strict):
    launches: Launches = 8
    margin: Margin = 0.03
    detail_margin: Margin = 0.05
    acceptance_margin: Margin = 0.10

    def looks_at(self, launches: int) -> bool:
        return launches in LOOKS or launches == self.launches

    def decide(self, baseline: Sequence[LaunchMetrics], candidate: Sequence[LaunchMetrics]) -> Decision:
        count = len(baseline)
        tail = next(tail for look, tail in LOOKS.items() if look >= count)
        names = [name for name in baseline[0] if all(name in launch for launch in (*baseline, *candidate))]
        contrasts = {
            name: Contrast.of([each[name] for each in baseline], [each[name] for each in candidate]) for name in names
        }
        decode = contrasts[DECODE]
        bounds = decode.interval(tail)
        # The prompt and workload metrics share one allowance, so that having many cannot fail a good build by chance.
        detail_tail = tail / (2 * len(contrasts))
        if clearly_worse := [
            f"The {name} is {contrast.ratio:.1%} of the baseline's, clearly below {self._floor(name):.1%}."
            for name, contrast in contrasts.items()
            if contrast.bounds(tail if name == DECODE else detail_tail)[1] < self._floor(name)
        ]:
            return Decision(verdict="fail", bounds=bounds, reasons=clearly_worse)
        doubtful = {name: each.ratio for name, each in contrasts.items() if each.ratio < self._floor(name)}
        worst = sorted(doubtful.keys() - {DECODE}, key=lambda name: (doubtful[name], name))[:_DOUBTS_SHOWN]
        doubts = [f"The {name} is {doubtful[name]:.1%} of the baseline's, which may be noise." for name in worst]
        low, high = decode.bounds(tail)
        floor = self._floor(DECODE)
        # An early pass would hide a detail that the remaining launches might show to be worse.
        if low > floor and (count >= self.launches or not doubts):
            passed = f"The candidate decodes at {low:.1%} of the baseline's speed or more, and {floor:.1%} is required."
            return Decision(verdict="pass", bounds=bounds, reasons=[passed, *doubts])
        span = f"The verdict's wider bounds are {low:.1%} to {high:.1%}, and a pass needs both above {floor:.1%}."
        unsure = f"{count} launches of each server are too few to tell." if high > _TOO_WIDE * low else span
        if more := self._more_launches(decode, count):
            return Decision(verdict="inconclusive", bounds=bounds, reasons=[unsure, *doubts], more_launches=more)
        noise = f"Launches of one server differ by about {decode.spread:.0%}"
        noisy = f"{noise}, so even the limit of {max(LOOKS)} launches would probably give no verdict."
        return Decision(verdict="inconclusive", bounds=bounds, reasons=[unsure, *doubts, noisy])

    def _floor(self, name: str) -> float:
        return 1 - {DECODE: self.margin, ACCEPTANCE: self.acceptance_margin}.get(name, self.detail_margin)

    def _more_launches(self, decode: Contrast, done: int) -> int | None:
        """The fewest with an 80% chance of a verdict at this noise and ratio. None if no run may have so many."""
        # The measured ratio is partly noise, so it is moved towards 1. A ratio right at the margin would need no end
        # of launches, so the distance has a minimum.
        likely = math.copysign(max(abs(decode.log_ratio) - 2 * decode.error, 0), decode.log_ratio)
        distance = max(abs(likely - math.log(self._floor(DECODE))), self.margin / 2)

        def needed(look: int) -> int:
            return math.ceil(2 * ((critical(LOOKS[look], 2 * look - 2) + _POWER_80) * decode.spread / distance) ** 2)

        return next((look - done for look in LOOKS if look > done and needed(look) <= look), None)
