"""A reply that is asked for twice, and short varied JSON, on a simulated server that has served the sample first.

    python benchmarks/replay_repeat.py [--cost-profile b70-dense] [--warm-up LOG]

The exit code is 1 where a target is missed with any seed.
"""

import argparse
import json
import random
import statistics
import sys
from pathlib import Path

from llama_suffix.chats.conversations import read_conversations
from llama_suffix.chats.messages import Conversation, Message
from llama_suffix.core.project import Project
from llama_suffix.replay.cost_profiles import choose_profile, shipped_costs
from llama_suffix.replay.simulator import Conditions, Drafter, Simulator
from llama_suffix.replay.trace import Trace

REPLY_TOKENS = 135
JSON_REQUESTS = 20
SEEDS = range(1, 11)
TARGETS = {"code, first time": 0.0, "the same code again": 2.3, "short varied JSON": 0.98}

CODE = '''```python
def merge_intervals(intervals):
    """Join all ranges that touch or overlap, and return them in order."""
    merged = []
    for begin, end in sorted(intervals):
        if begin > end:
            raise ValueError(f"range {begin}..{end} runs backwards")
        if merged and begin <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([begin, end])
    return [tuple(pair) for pair in merged]
```

Sorting dominates, so this takes O(n log n) time, and the result needs at most as much memory as the input does.
Empty input gives an empty list, and ranges that only share an end point are joined too.'''

WORDS = ["amber", "basalt", "cedar", "delta", "ember", "fjord", "garnet", "harbour", "indigo", "juniper", "kelp"]
KEYS = ["id", "label", "colour", "owner", "weight", "score", "region", "status", "size", "rank", "code", "group"]


def varied_json(rng: random.Random) -> Conversation:
    record = {key: rng.choice([rng.choice(WORDS), rng.randrange(1000), True]) for key in rng.sample(KEYS, 4)}
    prompt = f"Invent JSON record {rng.randrange(10**6)}."
    return Conversation([Message("user", prompt), Message("assistant", json.dumps(record))])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost-profile", default="b70-dense")
    parser.add_argument("--warm-up", type=Path, help="a chat log to serve first; by default the shipped sample")
    options = parser.parse_args()

    project = Project.find()
    _, profile = choose_profile(shipped_costs(project), options.cost_profile)
    simulator = Simulator(project)
    tokenizer = simulator.tokenizer
    warm_up = list(read_conversations(options.warm_up or shipped_costs(project).with_name("sample.jsonl")))
    reply = tokenizer.decode(tokenizer.encode(CODE)[: REPLY_TOKENS - 1])
    code = Conversation(
        [Message("user", "Write a Python function that merges intervals."), Message("assistant", reply)]
    )

    first = -JSON_REQUESTS - 2
    parts = dict(
        zip(TARGETS, (slice(first, first + 1), slice(first + 1, first + 2), slice(first + 2, None)), strict=True)
    )
    drafters: tuple[Drafter, ...] = ("baseline", "ngram-mod", "suffix")
    speeds: dict[tuple[str, Drafter], list[float]] = {(part, drafter): [] for part in parts for drafter in drafters}
    for seed in SEEDS:
        rng = random.Random(seed)
        trace = Trace.of([*warm_up, code, code, *(varied_json(rng) for _ in range(JSON_REQUESTS))], tokenizer, "case")
        for drafter in drafters:
            times = simulator.run(trace, drafter, profile, Conditions(seed=seed)).request_ms
            for part, requests in parts.items():
                speeds[part, drafter].append(1000 * sum(trace.generated[requests]) / sum(times[requests]))

    print("| Requests | Baseline, t/s | ngram-mod | suffix | suffix over baseline | Worst seed | Target |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for part, target in TARGETS.items():
        ratios = [ours / plain for ours, plain in zip(speeds[part, "suffix"], speeds[part, "baseline"], strict=True)]
        cells = [f"{statistics.median(speeds[part, drafter]):.1f}" for drafter in drafters]
        print(
            f"| {part} | {' | '.join(cells)} | {statistics.median(ratios):.2f} | {min(ratios):.2f} | {target or '-'} |"
        )
        missed |= min(ratios) < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
