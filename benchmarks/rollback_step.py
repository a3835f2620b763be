"""Times a step with a short draft in a real server, with snapshots of the recurrent state and with a replay.

    python benchmarks/rollback_step.py SERVER MODEL [--launches N] [--tokens N] [--lengths 0,1,3,7] [-- FLAGS]

The model needs Gated DeltaNet layers and MTP; random weights will do. Each way has suffix's default window, and only
MTP drafts, at a fixed length. The exit code is 1 where a target is missed.
"""

import argparse
import re
import statistics
import sys
from pathlib import Path

from llama_suffix.core.files import scratch_folder
from llama_suffix.llama.environment import inherited_environment
from llama_suffix.llama.server import serve

TIME_TARGET, MIB_TARGET = 1.02, 600
FLAGS = ["-c", "4096", "-np", "1", "-lv", "4", "--fit", "off", "--cache-ram", "0"]
FLAGS += ["--spec-suffix-policy", "fixed", "--spec-suffix-n-min", "255"]  # so that suffix never drafts


def step_ms_and_mib(options: argparse.Namespace, length: int, log: Path, *, snapshots: bool) -> tuple[float, float]:
    env = inherited_environment() | {"LLAMA_RS_SNAPSHOTS": str(int(snapshots))}
    drafting = ["suffix,draft-mtp", "--spec-draft-n-max", str(length)] if length else ["suffix"]
    flags = [*FLAGS, "--spec-type", *drafting, *options.flags]
    with serve(options.server, options.model, flags, log, env=env) as server:
        for count in (24, options.tokens):  # the first reply warms up
            request = {"prompt": "One two three", "n_predict": count, "temperature": 0, "ignore_eos": True}
            timings = server.ask("/completion", request, timeout=3600)["timings"]
    text = server.log_text()
    if f"rolled back by {'snapshots' if snapshots else 'a replay'}" not in text:
        sys.exit("This server does not replay the recurrence of this model.")
    steps = timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0)
    if timings.get("draft_n", 0) > steps * length:
        sys.exit("The drafts were longer than asked for.")
    return timings["predicted_ms"] / steps, sum(map(float, re.findall(r"RS buffer size = +([\d.]+)", text)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--launches", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--lengths", default="0,1,3,7")
    options = parser.parse_intermixed_args()

    print(f"| Draft | Snapshots, ms | Replay, ms | Ratio (range) | Snapshots, MiB | Replay, MiB |\n{'|---' * 6}|")
    missed = False
    with scratch_folder() as folder:
        for length in map(int, options.lengths.split(",")):
            times, mib = {True: list[float](), False: list[float]()}, {}
            for launch in range(options.launches):
                for snapshots in (True, False) if launch % 2 else (False, True):
                    ms, mib[snapshots] = step_ms_and_mib(options, length, folder / "log", snapshots=snapshots)
                    times[snapshots].append(ms)
            ratios = [ours / theirs for ours, theirs in zip(times[False], times[True], strict=True)]
            missed |= statistics.median(ratios) > TIME_TARGET or mib[False] > MIB_TARGET
            cells = [f"{statistics.median(times[way]):.2f}" for way in (True, False)]
            cells.append(f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")
            print(f"| {length} | {' | '.join(cells)} | {mib[True]:.0f} | {mib[False]:.0f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
