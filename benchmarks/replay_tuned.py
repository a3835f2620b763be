"""Holds suffix against the best-tuned stock server, under every cost profile whose MTP has a confidence.

    python benchmarks/replay_tuned.py TRACES [--costs FILE] [--profile NAME] [--case CASE] [--hidden-costs]
        [--step-ratio RATIO]

All figures are simulated. The exit code is 1 where a target is missed.
"""

import argparse
import random
import statistics
import sys
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from llama_suffix.core.project import Project
from llama_suffix.replay.cost_profiles import CostProfile, load_profiles, shipped_costs
from llama_suffix.replay.simulator import Conditions, Drafter, Simulator
from llama_suffix.replay.trace import TokenizedConversation, Trace

TRACES = ("edit", "swe", "tools", "prose")
# By cost profile and the name of a case below; elsewhere the target is 1.
TARGETS = {
    ("b70-b10488", "one slot"): (1.12, 1.12, 1.19, 1.10),
    ("b70-fork", "one slot"): (1.13, 1.15, 1.27, 1.15),
    ("b70-fork-sampled", "one slot"): (1.13, 1.11, 1.25, 1.14),
    ("b70-xmx", "one slot"): (1.20, 1.26, 1.33, 1.15),
    ("b70-xmx", "window 7"): (1.07, 1.09, 1.26, 1.15),
}
CASES = {
    "one slot": Conditions(),
    "two slots": Conditions(slots=2),
    "four slots": Conditions(slots=4),
    "no short head": Conditions(head_percent=100),
    "window 7": Conditions(suffix_window=7),
    "stalls": Conditions(noise=0.25, stall_ms=2000),
}
# Assumed: a graph takes about 2 ms to build, and a trip to the card a tenth of a whole MTP call.
HIDDEN_COSTS = {"switch_ms": 2.0, "head_trip_ms": 0.3}
REPLAY_NODES = 1.25  # a graph that replays the recurrence has so many times the nodes, and takes longer to build
SEEDS = {"prose": (1, 2, 3)}  # it is short
REGENERATE_TARGET = OTHER_SCRIPT_TARGET = 0.99
MEAN_SHARED_TOKENS = 12


def on_a_fast_card(profile: CostProfile) -> CostProfile:
    """An invented machine, on which a change of batch size costs a quarter of a step."""
    times = {"verify_ms": {1: 14, 8: 16, 32: 20, 257: 60}, "mtp_draft_ms": 2.4, "checkpoint_ms": 30, "restore_ms": 30}
    return profile.model_copy(update=times | {"switch_ms": 4.0, "head_trip_ms": 0.15})


def charged_for_replay(profile: CostProfile, step_ratio: float) -> CostProfile:
    verify_ms = {size: ms * step_ratio for size, ms in profile.verify_ms.items()}
    return profile.model_copy(update={"verify_ms": verify_ms, "switch_ms": profile.switch_ms * REPLAY_NODES})


def regenerated(trace: Trace) -> Trace:
    """Each first request twice, sampled. The second reply begins like the first, and then goes on as another does."""
    chance = random.Random(1)
    firsts = [(each.tokens, each.replies[0]) for each in trace.conversations if each.replies]
    conversations = []
    for (tokens, reply), (other, others_reply) in zip(firsts[::2], firsts[1::2], strict=False):
        shared = min(reply.start + int(chance.expovariate(1 / MEAN_SHARED_TOKENS)), reply.stop - 1)
        for text in (tokens[: reply.stop], [*tokens[:shared], *other[others_reply.start : others_reply.stop]]):
            conversations.append(TokenizedConversation(text, [range(reply.start, len(text))], is_sampled=True))
    return Trace(conversations, trace.vocabulary_size, trace.end_token)


def in_another_script(trace: Trace) -> Trace:
    """The vocabulary in reverse, so that the commonest tokens lie furthest from the short head's core."""
    last = trace.vocabulary_size - 1
    mirrored = [replace(each, tokens=[last - token for token in each.tokens]) for each in trace.conversations]
    return Trace(mirrored, trace.vocabulary_size, last - trace.end_token)


def gain_of_the_head(simulator: Simulator, trace: Trace, profile: CostProfile) -> float:
    whole, short = (
        simulator.run(trace, "suffix", profile, Conditions(head_percent=each)).total_ms for each in (100, None)
    )
    return whole / short


def gain_on_second_replies(simulator: Simulator, trace: Trace, profile: CostProfile) -> float:
    theirs, ours = (
        simulator.run(trace, each, profile, Conditions()).request_ms[1::2] for each in ("baseline", "suffix")
    )
    return sum(theirs) / sum(ours)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help=f"a folder with {'.jsonl, '.join(TRACES)}.jsonl")
    parser.add_argument("--costs", type=Path)
    parser.add_argument("--profile", action="append", help="only this cost profile, or fast-card")
    parser.add_argument("--case", action="append", choices=CASES, help="only this case")
    parser.add_argument("--hidden-costs", action="store_true", help=f"add {HIDDEN_COSTS} to each profile")
    parser.add_argument("--step-ratio", type=float, default=1.0, help="what rollback_step.py measured for a replay")
    options = parser.parse_args()

    project = Project.find()
    simulator = Simulator(project)
    traces = {name: simulator.read(options.traces / f"{name}.jsonl") for name in TRACES}
    profiles = {
        name: each.model_copy(update=HIDDEN_COSTS if options.hidden_costs else {})
        for name, each in load_profiles(options.costs or shipped_costs(project)).items()
        if each.has_confidence
    }
    if "b70-xmx" in profiles:
        profiles["fast-card"] = on_a_fast_card(profiles["b70-xmx"])

    can_replay = (project.workspace.tree / "src" / "llama-memory-replay.h").exists()

    @cache
    def total_ms(drafter: Drafter, log: str, name: str, conditions: Conditions) -> float:
        is_charged = can_replay and drafter == "suffix"
        profile = charged_for_replay(profiles[name], options.step_ratio) if is_charged else profiles[name]
        return simulator.run(traces[log], drafter, profile, conditions).total_ms

    def gain(log: str, name: str, case: Conditions) -> float:
        """Stock never stalls."""
        return statistics.mean(
            total_ms("tuned-stock", log, name, Conditions(seed=seed, slots=case.slots))
            / total_ms("suffix", log, name, replace(case, seed=seed))
            for seed in SEEDS.get(log, (1,))
        )

    print(f"| Cost profile | Case | {' | '.join(TRACES)} | Regenerated | Another script |\n{'|---' * 8}|")
    missed = False
    for name, case in product(options.profile or profiles, options.case or CASES):
        results = [gain(log, name, CASES[case]) for log in TRACES]
        held_as = "window 7" if (name, case) == ("b70-xmx", "one slot") and not can_replay else case
        targets = [*TARGETS.get(("" if options.hidden_costs else name, held_as), [int(case != "stalls")] * len(TRACES))]
        if case == "one slot":
            results.append(gain_on_second_replies(simulator, regenerated(traces["prose"]), profiles[name]))
            results.append(gain_of_the_head(simulator, in_another_script(traces["prose"]), profiles[name]))
            targets += [REGENERATE_TARGET, OTHER_SCRIPT_TARGET]
        pairs = list(zip(results, targets, strict=True))
        missed |= any(round(result, 2) < target for result, target in pairs)
        cells = " | ".join(f"{result:.3f} ({target:.2f})" for result, target in pairs)
        print(f"| {name} | {case} | {cells} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
