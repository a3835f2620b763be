"""Holds the first pull request with suffix in it against MTP alone: the fixed rule, with no cache and no wider window.

    python benchmarks/replay_fixed.py TRACES [--costs FILE]

All figures are simulated. The exit code is 1 where it is behind.
"""

import argparse
import sys
from pathlib import Path

from llama_suffix.core.project import Project
from llama_suffix.replay.cost_profiles import load_profiles, shipped_costs
from llama_suffix.replay.simulator import Conditions, Simulator

FIRST_BRANCH = Conditions(policy="fixed", cache=False, suffix_window=0)
LEAST = 0.999


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of *.jsonl chat logs")
    parser.add_argument("--costs", type=Path)
    options = parser.parse_args()

    project = Project.find()
    simulator = Simulator(project)
    profiles = load_profiles(options.costs or shipped_costs(project))
    print(f"| Log | {' | '.join(profiles)} |\n{'|---' * (len(profiles) + 1)}|")
    is_behind = False
    for log in sorted(options.traces.glob("*.jsonl")):
        trace = simulator.read(log)
        gains = {
            name: simulator.run(trace, "baseline", each, FIRST_BRANCH).total_ms
            / simulator.run(trace, "suffix", each, FIRST_BRANCH).total_ms
            for name, each in profiles.items()
        }
        is_behind |= any(gain < LEAST for name, gain in gains.items() if profiles[name].mtp_tokens)
        print(f"| {log.stem} | {' | '.join(f'{gain:.3f}' for gain in gains.values())} |", flush=True)
    return int(is_behind)


if __name__ == "__main__":
    sys.exit(main())
