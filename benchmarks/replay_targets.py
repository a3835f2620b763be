"""Replays every trace in a folder under every cost profile, and holds suffix against the baseline and ngram-mod.

    python benchmarks/replay_targets.py TRACES [--costs FILE] [--hard] [--noise 0.08] [--stall-ms 0] [--misled]

All figures are simulated. The exit code is 1 where a bound or a target is missed.
"""

import argparse
import sys
from pathlib import Path

from llama_suffix.core.project import Project
from llama_suffix.replay.cost_profiles import CostProfile, load_profiles, shipped_costs
from llama_suffix.replay.prediction import predict
from llama_suffix.replay.simulator import Conditions, Simulator

LEAST_OF_BASELINE = 0.99
MOST_BEHIND_NGRAM_MOD = 0.01

# Speed over the baseline, for traces of these names.
TRACES = ("edit", "swe", "tools", "prose")
TARGETS = {
    (profile, trace): target
    for profile, targets in {
        "b70-dense": (1.20, 1.15, 1.10, 0.99),
        "b70-moe": (1.60, 1.55, 1.40, 1.08),
        "cpu": (1.60, 1.60, 1.35, 1.04),
        "flat-gpu": (2.85, 3.25, 2.35, 1.38),
    }.items()
    for trace, target in zip(TRACES, targets, strict=True)
}

# Invented machines on which a drafter is easily slower than none.
HARD_PROFILES = {
    "linear": CostProfile(verify_ms={1: 20, 257: 5140}),
    "never-pays": CostProfile(verify_ms={1: 20, 2: 80, 257: 5200}),
    "jump-at-2": CostProfile(verify_ms={1: 20, 2: 200, 257: 300}),
    "jump-at-7": CostProfile(verify_ms={1: 50, 6: 70, 7: 400, 257: 650}),
    "jump-at-17": CostProfile(verify_ms={1: 10, 16: 14, 17: 150, 257: 200}),
    "jump-after-mtp": CostProfile(
        verify_ms={1: 30, 4: 36, 5: 300, 257: 500}, mtp_tokens=3, mtp_draft_ms=4, rollback_window=3
    ),
    "dear-checkpoint": CostProfile(verify_ms={1: 20, 257: 80}, rollback_window=0, checkpoint_ms=300, restore_ms=300),
    "long-mtp": CostProfile(verify_ms={1: 30, 16: 40, 257: 200}, mtp_tokens=8, mtp_draft_ms=10, rollback_window=8),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of *.jsonl chat logs")
    parser.add_argument("--costs", type=Path)
    parser.add_argument("--hard", action="store_true", help="use invented profiles that punish drafting")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--noise", type=float, default=Conditions.noise)
    parser.add_argument("--stall-ms", type=float, default=0, help="added to the first batch of each size")
    parser.add_argument("--misled", action="store_true", help="MTP errs the way that copying does")
    options = parser.parse_args()
    logs = sorted(options.traces.glob("*.jsonl"))
    if not logs:
        parser.error(f"{options.traces} has no *.jsonl files")

    project = Project.find()
    profiles = HARD_PROFILES if options.hard else load_profiles(options.costs or shipped_costs(project))
    profiles = {name: each for name, each in profiles.items() if not each.has_confidence}  # replay_tuned.py has those
    conditions = Conditions(seed=options.seed, noise=options.noise, stall_ms=options.stall_ms, misled=options.misled)
    simulator = Simulator(project)
    traces = {log.stem: simulator.read(log) for log in logs}

    print("| Profile | Trace | ngram-mod | suffix | Needed | First 10 requests: new | experienced | Lost, s |")
    print("|---|---|---|---|---|---|---|---|")
    missed = 0
    for profile_name, profile in profiles.items():
        for trace_name, trace in traces.items():
            result = predict(simulator, trace, profile, conditions)
            suffix, ngram_mod, first = result.speedup["suffix"], result.speedup["ngram-mod"], result.learning
            target = TARGETS.get((profile_name, trace_name), 0)
            needed = max(LEAST_OF_BASELINE, ngram_mod - MOST_BEHIND_NGRAM_MOD, target)
            missed += suffix < needed
            cells = [profile_name, trace_name, f"{ngram_mod:.2f}", f"{suffix:.3f}" + " (missed)" * (suffix < needed)]
            cells += [f"{x:.2f}" for x in (needed, first.new_server, first.experienced_server, first.lost_ms / 1000)]
            print(f"| {' | '.join(cells)} |", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
