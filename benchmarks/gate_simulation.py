"""The gate's error rates, by seeded simulation of launches. It runs the gate's own order and stopping rule.

python benchmarks/gate_simulation.py [--gates 4000]
"""

import argparse
import math
import random
from collections import Counter
from dataclasses import dataclass

from llama_suffix.measure.runner import balanced_order
from llama_suffix.measure.stopping_rule import DECODE, Decision, LaunchMetrics, StoppingRule

WORKLOADS = 7


@dataclass(frozen=True)
class Machine:
    """Standard deviations of log speed."""

    name: str
    launch_bias: float
    request_noise: float
    drift: float = 0  # lost with every launch, as a machine heats up
    candidate_noise: float = 1  # how many times noisier the candidate is
    stalls: float = 0  # the chance that something else slows a whole launch by a fifth


QUIET = Machine("quiet: 1% bias, 1% noise", 0.01, 0.01)
# Two launches of one binary were seen to differ by 6%, with a spread of 8% between pairs of requests.
NOISY = Machine("noisy: 6% bias, 8% noise", 0.06, 0.08)
MACHINES = [
    QUIET,
    NOISY,
    Machine("quiet, losing 0.5% a launch", 0.01, 0.01, drift=0.005),
    Machine("quiet, candidate twice as noisy", 0.01, 0.01, candidate_noise=2),
    Machine("quiet, one launch in 20 stalls", 0.01, 0.01, stalls=0.05),
]


def simulate_launch(chance: random.Random, machine: Machine, speed: float, noisiness: float) -> LaunchMetrics:
    bias = chance.gauss(math.log(speed), machine.launch_bias * noisiness)
    bias += math.log(0.8) * (chance.random() < machine.stalls)
    figures = {}
    for kind, overall in (("decode", DECODE), ("prompt", "overall prompt speed")):
        logs = [chance.gauss(bias, machine.request_noise * noisiness) for _ in range(WORKLOADS)]
        figures[overall] = math.exp(sum(logs) / WORKLOADS)
        figures |= {f"{kind} speed on workload {number}": math.exp(each) for number, each in enumerate(logs)}
    return figures


def simulate_gate(chance: random.Random, machine: Machine, ratio: float, rule: StoppingRule) -> tuple[Decision, int]:
    done: dict[str, list[LaunchMetrics]] = {"baseline": [], "candidate": []}
    for round_number in range(1, rule.launches + 1):
        for side in balanced_order(list(done), round_number):
            speed, noisiness = (ratio, machine.candidate_noise) if side == "candidate" else (1, 1)
            speed *= (1 - machine.drift) ** sum(map(len, done.values()))
            done[side].append(simulate_launch(chance, machine, speed, noisiness))
        if rule.looks_at(round_number) and (decision := rule.decide(*done.values())).verdict != "inconclusive":
            break
    return decision, round_number


def rates(machine: Machine, ratio: float, gates: int, launches: int = 8) -> dict[str, float]:
    chance = random.Random(f"{machine.name} {ratio} {launches}")
    counts: Counter[str] = Counter()
    for _ in range(gates):
        decision, used = simulate_gate(chance, machine, ratio, StoppingRule(launches=launches))
        counts[decision.verdict] += 1
        counts["pass by 4"] += decision.verdict == "pass" and used <= 4
        counts["launches"] += used
    return {name: counts[name] / gates for name in ("pass", "pass by 4", "fail", "inconclusive", "launches")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gates", type=int, default=4000, help="simulated gates a row")
    gates = parser.parse_args().gates
    rows = [(machine, ratio, 8) for machine in MACHINES for ratio in (1, 0.97)]
    rows += [(QUIET, 0.93, 8), (NOISY, 0.8, 8), (NOISY, 0.33, 8), (NOISY, 0.97, 32)]
    print("| Machine | True speed | Limit | Pass | Pass by 4 | Fail | Inconclusive | Mean launches of each |")
    print("|---|---|---|---|---|---|---|---|")
    for machine, ratio, limit in rows:
        *shares, launches = rates(machine, ratio, gates, limit).values()
        cells = [machine.name, f"{ratio:.2f}", str(limit), *(f"{share:.1%}" for share in shares), f"{launches:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
