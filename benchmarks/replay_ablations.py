"""Takes each part of the drafter out in turn, and prints what that costs.

    python benchmarks/replay_ablations.py TRACES [PART ...]

All figures are simulated. Each is the speed without the part divided by the speed with it, over several machines and
the first requests of each log. A part is taken out by replacing a line in a copy of the sources.
"""

import argparse
import random
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from replay_targets import HARD_PROFILES
from replay_tuned import on_a_fast_card

from llama_suffix.core.files import remove
from llama_suffix.core.project import Project
from llama_suffix.replay.cost_profiles import CostProfile, load_profiles, shipped_costs
from llama_suffix.replay.simulator import REPLAY_SOURCES, Conditions, Simulator, compile_against_tree
from llama_suffix.replay.trace import Trace

TOKENS_OF_A_LOG = 8000
HARSH = Conditions(noise=0.25, stall_ms=2000, misled=True, overconfident=True)
MACHINES = {
    "b70-b10488": Conditions(),
    "b70-xmx": Conditions(suffix_window=15, overconfident=True),
    "b70-fork": Conditions(slots=4),
    "b70-dense": Conditions(),
    "b70-moe": HARSH,
    "cpu": Conditions(noise=0.25),
    "flat-gpu": Conditions(),
    "sloped": Conditions(slots=4),
    "fast-card": Conditions(),
    "linear": Conditions(noise=0.25),
    "jump-at-7": Conditions(),
}
SEEDS = {"b70-moe": range(4), "cpu": range(2)}  # with a noisy clock, one run depends on luck
# The file under common/, a text in it, and what takes its place.
PARTS = {
    "learning chances": ("suffix-predictor.cpp", "LEARNING_RATE = 0.16f", "LEARNING_RATE = 0.0f"),
    "calibrating low chances": ("suffix-predictor.cpp", "CALIBRATION_PRIOR = 4.0f", "CALIBRATION_PRIOR = 1e9f"),
    "following a copy": ("suffix-predictor.cpp", "return o.source == anchor.source &&", "return false &&"),
    "hoping against noise": ("suffix-costs.cpp", "HOPE_OF_NOISE = 0.7f", "HOPE_OF_NOISE = 0.0f"),
    "trying sizes in turn": ("suffix-costs.cpp", "4 * SIZES[i] - 1", "INT32_MAX"),
    "doubting slow batches": ("suffix-costs.cpp", "measured(i) < STALL * larger", "true"),
    "doubting stalls": ("suffix-costs.cpp", "if (own > (is_calm", "if (false && own > (is_calm"),
    "extending the slope": ("suffix-costs.cpp", "MIN_SLOPE_SIZE = 4", "MIN_SLOPE_SIZE = 9999"),
    "narrowing a jump": ("suffix-costs.cpp", "PATIENCE = 400.0f", "PATIENCE = 1e9f"),
    "pricing a switch": ("suffix-costs.h", "std::max(0.0f, learned_switch_ms)", "0.0f"),
    "planning later steps": ("suffix-chain.cpp", "values[start] = best", "values[start] = 0.0f"),
    "pricing deep rejections": ("suffix-chain.cpp", "replay += replay_alive", "replay += 0.0f * replay_alive"),
    "lengths that differ": ("suffix-policy.cpp", "&& odds.size() > 1", "&& false"),
    "skipping the other drafter": ("suffix-drafter.cpp", "return n_ahead == 0 ||", "return true ||"),
    "weighing several calls": ("suffix-drafter.cpp", "N_CALLS_AHEAD = 8", "N_CALLS_AHEAD = 1"),
    "overruling MTP": ("suffix-arbiter.cpp", "if (history > model &&", "if (false &&"),
    "learning MTP's confidence": ("suffix-arbiter.cpp", "LEARNING_RATE = 0.1f", "LEARNING_RATE = 0.0f"),
    "the short head": ("draft-head-rows.cpp", "best_ms = costs.whole", "best_ms = 0.0f"),
    "the head's recent rows": ("draft-head-rows.cpp", "|| n_recent_max == 0", "|| true"),
    "the head's changing core": ("draft-head-rows.cpp", "return step_ms == 0.0f && best", "return best"),
}


def beginning(trace: Trace) -> Trace:
    conversations, n_generated = [], 0
    for each in trace.conversations:
        if n_generated < TOKENS_OF_A_LOG:
            conversations.append(each)
            n_generated += sum(map(len, each.replies))
    return replace(trace, conversations=conversations)


def shuffled(trace: Trace) -> Trace:
    """Text with no pattern, where the best draft is none."""
    chance = random.Random(1)
    mixed = [replace(each, tokens=chance.sample(each.tokens, len(each.tokens))) for each in trace.conversations]
    return replace(trace, conversations=mixed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of *.jsonl chat logs")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    options = parser.parse_args()

    project = Project.find()
    simulator = Simulator(project)
    profiles = load_profiles(shipped_costs(project)) | HARD_PROFILES
    profiles["sloped"] = CostProfile(verify_ms={1: 20, 257: 400})
    profiles["fast-card"] = on_a_fast_card(profiles["b70-xmx"])
    traces = {log.stem: beginning(simulator.read(log)) for log in sorted(options.traces.glob("*.jsonl"))}
    traces["shuffled"] = shuffled(traces[min(traces)])
    cells = [(machine, log) for machine in MACHINES for log in traces]

    copy = project.workspace.tree.with_name("ablated")
    remove(copy)
    for folder in ("common", "vendor", "include", "ggml/include"):
        shutil.copytree(project.workspace.tree / folder, copy / folder, copy_function=shutil.copyfile)

    def times() -> list[float]:
        simulator.programs = compile_against_tree(project, "ablated", REPLAY_SOURCES, {"TREE": copy.as_posix()})

        def total_ms(cell: tuple[str, str]) -> float:
            machine, log = cell
            runs = [replace(MACHINES[machine], seed=seed) for seed in SEEDS.get(machine, [1])]
            return sum(simulator.run(traces[log], "suffix", profiles[machine], each).total_ms for each in runs)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(total_ms, cells))

    whole = times()
    print("| Without | Mean | Worst | Where | With stalls |\n|---|---|---|---|---|")
    for part in options.parts:
        name, old, new = PARTS[part]
        source = copy / "common" / name
        text = source.read_bytes()
        if text.count(old.encode()) != 1:
            raise SystemExit(f"{name} no longer has {old!r} once.")
        source.write_bytes(text.replace(old.encode(), new.encode()))
        ratios = [with_it / without for with_it, without in zip(whole, times(), strict=True)]
        source.write_bytes(text)
        # One run with stalls depends too much on luck to be called the worst.
        harsh = [ratio for ratio, (machine, _) in zip(ratios, cells, strict=True) if MACHINES[machine] is HARSH]
        calm = {cell: ratio for ratio, cell in zip(ratios, cells, strict=True) if MACHINES[cell[0]] is not HARSH}
        where = min(calm, key=calm.__getitem__)
        mean, stalled = statistics.geometric_mean(calm.values()), statistics.geometric_mean(harsh)
        print(f"| {part} | {mean:.3f} | {calm[where]:.2f} | {', '.join(where)} | {stalled:.2f} |", flush=True)
    remove(copy)


if __name__ == "__main__":
    main()
