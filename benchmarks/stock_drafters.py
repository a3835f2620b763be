"""Times suffix beside stock's own drafters on a real server, greedy and sampled.

    python benchmarks/stock_drafters.py SERVER MODEL [--stock SERVER] [--arm ngram-simple] [--arm "NAME=FLAGS"]

Each launch starts a new process for every arm. They take each request in turn, in an order that rotates, so that the
machine's noise falls on all alike. Stock's arms run on --stock, or else on SERVER without suffix. The table
gives suffix's speed over each other arm, and then the speed of the later arms over the first of them.

The files in workloads/ are model-written. edits.jsonl is set aside for reporting: never tune the drafter on it.
"""

import argparse
import math
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from llama_suffix.core.files import scratch_folder
from llama_suffix.core.project import Project
from llama_suffix.llama.client import Client, Completion
from llama_suffix.llama.server import serve
from llama_suffix.measure.intervals import TAIL_95, critical
from llama_suffix.measure.workloads import Workload, load_workloads, prompts_of

STOCK = ("none", "ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v", "ngram-cache")
OWN_WORKLOADS = sorted(Path(__file__).with_name("workloads").glob("*.jsonl"))

Arms = dict[str, list[str]]


def launch(options: argparse.Namespace, arms: Arms, workload: Workload, temperature: float, seed: int) -> list[float]:
    """The decode speed of each arm."""
    tokens, ms = dict.fromkeys(arms, 0), dict.fromkeys(arms, 0.0)
    with scratch_folder() as folder, ExitStack() as running:
        binaries = dict.fromkeys(arms, options.stock or options.server) | {"suffix": options.server}
        servers = {
            name: running.enter_context(serve(binaries[name], options.model, flags, folder / f"{number}.log"))
            for number, (name, flags) in enumerate(arms.items())
        }
        order = list(arms)
        clients = [Client(server, 600) for server in servers.values()]  # each refuses faked acceptance
        for turn, prompt in prompts_of(workload, clients[0]).items():
            request = {"prompt": prompt, "n_predict": workload.max_tokens, "return_tokens": True}
            request |= {"temperature": temperature, "seed": 100 * seed + turn}
            first = (seed + turn) % len(order)
            for name in order[first:] + order[:first]:
                reply = servers[name].ask("/completion", request, 600, Completion.model_validate)
                tokens[name] += len(reply.tokens)
                ms[name] += reply.timings.predicted_ms
    return [1000 * tokens[name] / ms[name] for name in arms]


def paired_ratio(ours: tuple[float, ...], theirs: tuple[float, ...]) -> str:
    logs = [math.log(own / other) for own, other in zip(ours, theirs, strict=True)]
    ratio = f"{math.exp(fmean(logs)):.2f}"
    if len(logs) < 2:
        return ratio
    margin = critical(TAIL_95, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return f"{ratio} [{math.exp(fmean(logs) - margin):.2f}, {math.exp(fmean(logs) + margin):.2f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--stock", type=Path, help="an unpatched llama-server, for every arm but suffix's")
    parser.add_argument("--ours", default="--spec-type suffix", help="the flags of suffix's arm")
    parser.add_argument("--arm", action="append", help=f"a --spec-type, or NAME=FLAGS; by default {', '.join(STOCK)}")
    parser.add_argument("--flags", default="-c 2048 -np 1", help="for every arm")
    parser.add_argument("--workloads", default="edits,annotate,refactor,agent,prose")
    parser.add_argument("--temperatures", default="0,0.7")
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=256)
    options = parser.parse_args()

    named = (each.partition("=") for each in options.arm or STOCK)
    own_flags = {"suffix": options.ours} | {name: flags or f"--spec-type {name}" for name, _, flags in named}
    arms = {name: shlex.split(f"{options.flags} {flags}") for name, flags in own_flags.items()}
    known = load_workloads(Project.find(), ["refactor", "agent"], OWN_WORKLOADS, turns=sys.maxsize)
    workloads = {each.name: replace(each, max_tokens=min(each.max_tokens, options.max_tokens)) for each in known}

    _, first, *later = arms
    pairs = {f"over {arm}": ("suffix", arm) for arm in (first, *later)}
    pairs |= {f"{arm} over {first}": (arm, first) for arm in later}
    print(f"| Workload | Temperature | suffix, t/s | {' | '.join(pairs)} |")
    print("|---" * (len(pairs) + 3) + "|")
    for name in options.workloads.split(","):
        for temperature in map(float, options.temperatures.split(",")):
            launches = [launch(options, arms, workloads[name], temperature, seed) for seed in range(options.launches)]
            speeds = dict(zip(arms, zip(*launches, strict=True), strict=True))
            ratios = " | ".join(paired_ratio(speeds[arm], speeds[other]) for arm, other in pairs.values())
            print(f"| {name} | {temperature:g} | {fmean(speeds['suffix']):.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
