"""Whether `invoke live` and `invoke bench` find the same gain, on the latest stage and a real model.

    python benchmarks/live_agreement.py MODEL.gguf LOG.jsonl [--turns 24] [--launches 4] [--flags="-t 2"]

Both get the same requests. A server sees each request once, so that none is a repeat, and the live counts
go on from one start to the next. Suffix runs alone, and is compared with no drafter.
"""

import argparse
from pathlib import Path

from llama_suffix.core.files import remove, scratch_folder
from llama_suffix.core.project import Project
from llama_suffix.llama.client import Client
from llama_suffix.llama.flags import Flags
from llama_suffix.measure import tested_servers
from llama_suffix.measure.bench import bench
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.live import live_at
from llama_suffix.measure.workloads import load_workloads, prompts_of
from llama_suffix.setups import SetupChoice, resolve_setup

MAX_TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("log", type=Path)
    parser.add_argument("--turns", type=int, default=24)
    parser.add_argument("--launches", type=int, default=4)
    parser.add_argument("--flags", default="")
    options = parser.parse_args()
    project, choice = Project.find(), SetupChoice(model=options.model, flags=options.flags)
    setup, binary = resolve_setup(project, choice), tested_servers.candidate(project, None)
    [workload] = load_workloads(project, [], [options.log], options.turns, MAX_TOKENS)

    with scratch_folder() as folder:
        cache = folder / "cache.bin"
        ours = ["--spec-type", "suffix", "--spec-suffix-compare", "0.5", "--spec-suffix-cache-file", str(cache)]
        flags = Flags.parse([*setup.flags.words, *ours])
        for launch in range(2 * options.launches):
            with setup.serve(binary.path, flags, folder / "log", 600) as server:
                client = Client(server, 600)
                for turn, prompt in prompts_of(workload, client).items():
                    sampling = setup.sampling(workload.turns[turn - 1].sampling) | {"seed": 1000 * launch + turn}
                    client.complete(prompt, MAX_TOKENS, cached=True, sampling=sampling)
                live = live_at(server.url)
            remove(cache)  # as in a benchmark, each start forgets the replies
    print(f"live, {live.suffix['requests'] + live.stock['requests']} requests: {live.summary}", flush=True)

    request = MeasureRequest(
        model=options.model,
        flags=options.flags,
        conversations=(options.log,),
        turns=options.turns,
        launches=options.launches,
        max_tokens=MAX_TOKENS,
        fresh=True,
    )
    answer = bench(project, request, ["none", "ours=--spec-type suffix"], skip_gate=True).answer
    print(f"bench, {options.launches} launches of each: {answer and answer.sentence('On new text', 'launches')}")


if __name__ == "__main__":
    main()
