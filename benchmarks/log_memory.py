"""The peak memory and the time of each command that reads a chat log, on a large one.

python benchmarks/log_memory.py [--mib 250]
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from llama_suffix.core.files import scratch_folder

TARGET_MB = 300
CLI = "from llama_suffix.cli import main; main()"
AS_BENCH = """
import sys
from pathlib import Path
from llama_suffix.core.project import Project
from llama_suffix.measure import bench, workloads
workloads.load_workloads(Project.find(), [], [Path(sys.argv[1])], 24, None)
"""


def records(*, with_history: bool) -> Iterator[str]:
    """Chats of six turns in random words. With history, there is a record for each request, as in a proxy's log."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(5000)]
    while True:
        messages = [
            {"role": role, "content": " ".join(chance.choices(words, k=chance.randint(5, 200)))}
            for role in ["user", "assistant"] * 6
        ]
        for end in range(2, 13, 2) if with_history else [12]:
            yield json.dumps({"messages": messages[:end]})


def write_log(path: Path, mib: int, *, with_history: bool) -> Path:
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as log:
        for number, record in enumerate(records(with_history=with_history)):
            log.write((between if number else start) + record)
            if log.tell() > mib << 20:
                break
        log.write(end)
    return path


def peak(*arguments: object) -> tuple[float, float]:
    """The MB of the command and its children together, and its seconds."""
    started, most = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-c", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            most = max(most, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.02)
    if process.returncode:
        sys.exit("The command failed.")
    return most / 1e6, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=250)
    mib = parser.parse_args().mib
    forms = {"A chat a line": ("a.jsonl", False), "A request a line": ("b.jsonl", True), "One list": ("c.json", False)}
    rows, worst = [], 0.0
    peak(CLI, "replay")  # the first one compiles the simulator and reads the vocabulary
    with scratch_folder() as folder:
        for name, (file, with_history) in forms.items():
            log = write_log(folder / file, mib, with_history=with_history)
            figures = [
                peak(CLI, "replay", "--trace", log, "--cost-profile", "b70-b10488"),
                peak(AS_BENCH, log),
                peak(CLI, "corpus", "--from", log, "--out", folder / f"corpus-{file}.jsonl"),
            ]
            rows.append([name, *(f"{mb:.0f} MB, {seconds:.0f} s" for mb, seconds in figures)])
            worst = max(worst, *(mb for mb, _ in figures))
            log.unlink()
    print("| Log | replay | bench and tune | corpus |\n|---|---|---|---|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    print(f"The target of {TARGET_MB} MB is {'met' if worst < TARGET_MB else 'missed'}.")


if __name__ == "__main__":
    main()
