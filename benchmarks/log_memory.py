"""The CPU time and the peak memory of reading a chat log in each form, at a usual size and at ten times that.

python benchmarks/log_memory.py [--mib 10]
"""

import argparse
import json
import random
import runpy
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from llama_suffix.core.files import scratch_folder

TARGET_MB = 300
TARGET_GROWTH = 12  # of the time, for ten times the size
LARGE_MIB = 250
USUAL_TURNS = 2000
LOGS = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "support" / "chat_logs.py"))
CLI = "from llama_suffix.cli import main; main()"
AS_BENCH = """
import sys
from pathlib import Path
from llama_suffix.core.project import Project
from llama_suffix.measure import bench, workloads
workloads.load_workloads(Project.find(), [], [Path(sys.argv[1])], 24, None)
"""


def records(form: str) -> Iterator[Any]:
    """Of chats of six turns in random words."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(5000)]
    for number in count():
        chat = [
            {"role": role, "content": " ".join(chance.choices(words, k=chance.randint(5, 200)))}
            for role in ["user", "assistant"] * 6
        ]
        yield from LOGS["WRITERS"][form](chat, str(number))


def write_log(path: Path, form: str, mib: int) -> Path:
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as log:
        for number, record in enumerate(records(form)):
            log.write((between if number else start) + json.dumps(record))
            if log.tell() > mib << 20:
                break
        log.write(end)
    return path


def peak(*arguments: object) -> tuple[float, float]:
    """The MB of the command and its children together, and its own seconds on the CPU."""
    most, seconds = 0, 0.0
    process = psutil.Popen([sys.executable, "-c", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            # Until a new child has started its program, it shows the memory of its parent, which it shares.
            children = [each for each in process.children(recursive=True) if each.cmdline() != process.cmdline()]
            most = max(most, sum(each.memory_info().rss for each in [process, *children]))
            seconds = sum(process.cpu_times()[:2])
        time.sleep(0.02)
    if process.returncode:
        sys.exit("The command failed.")
    return most / 1e6, seconds


def row(name: str, *figures: tuple[float, float]) -> list[tuple[float, float]]:
    print(f"| {name} | {' | '.join(f'{mb:.0f} MB, {seconds:.1f} s' for mb, seconds in figures)} |", flush=True)
    return list(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=10, help="the usual size")
    mib = parser.parse_args().mib
    peak(CLI, "replay")  # the first one compiles the simulator and reads the vocabulary
    with scratch_folder() as folder:
        print(f"| Form, as bench reads it | {mib} MiB | {10 * mib} MiB |\n|---|---|---|")
        grown = [
            row(form, *(peak(AS_BENCH, write_log(folder / "log.jsonl", form, size)) for size in (mib, 10 * mib)))
            for form in LOGS["WRITERS"]
        ]
        for turns in (USUAL_TURNS, 10 * USUAL_TURNS):
            (folder / f"{turns}.json").write_text(json.dumps([LOGS["regenerated"](turns)]))
        chats = (peak(AS_BENCH, folder / f"{turns}.json") for turns in (USUAL_TURNS, 10 * USUAL_TURNS))
        grown.append(row(f"{USUAL_TURNS:,} and {10 * USUAL_TURNS:,} regenerated turns", *chats))

        print(f"\n| {LARGE_MIB} MiB | replay | bench and tune | corpus |\n|---|---|---|---|")
        log = write_log(folder / "log.json", "chat messages", LARGE_MIB)
        large = row(
            "One list of chats",
            peak(CLI, "replay", "--trace", log, "--cost-profile", "b70-b10488"),
            peak(AS_BENCH, log),
            peak(CLI, "corpus", "--from", log, "--out", folder / "corpus.jsonl"),
        )
    worst = max(mb for figures in [*grown, large] for mb, _ in figures)
    growth = max(long / short for (_, short), (_, long) in grown)
    print(f"The target of {TARGET_MB} MB is {'met' if worst < TARGET_MB else 'missed'}, with {worst:.0f} MB.")
    print(f"The target of {TARGET_GROWTH} times is {'met' if growth < TARGET_GROWTH else 'missed'}, with {growth:.1f}.")


if __name__ == "__main__":
    main()
