"""The index beside Arctic Inference's, compiled into one program: time to index, time to draft, and memory.

    python benchmarks/index_speed.py TRACES

TRACES is a folder of *.jsonl chat logs. Arctic's source is fetched from the package index by its hash.
The exit code is 1 where a target is missed.
"""

import argparse
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pypi_simple import PYPI_SIMPLE_ENDPOINT, PyPISimple

from llama_suffix.chats.conversations import read_conversations
from llama_suffix.core import fingerprints, process
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project, cache_dir
from llama_suffix.replay.simulator import compile_against_tree
from llama_suffix.replay.trace import Trace, load_tokenizer

ARCTIC = "arctic_inference-0.3.0"
ARCTIC_SHA256 = "7f22e3e1b1071c6061c0d6951be17c0fb50b08d06d6e543144c8f52faba60a36"
ARCTIC_FILES = ("suffix_tree.cc", "suffix_tree.h", "int32_map.h")

SMALL, LARGE, DRAFTED = 131_072, 1_310_720, 20_000
# From the small size to the large one; 1 is linear.
MOST_GROWTH_PER_TOKEN = {"index_ms": 1.5, "bytes": 1.5}


def fetch_arctic(project: Project) -> Path:
    folder = cache_dir() / "sources" / ARCTIC
    if all((folder / name).exists() for name in ARCTIC_FILES):
        return folder
    with PyPISimple(project.pin.archive_index or PYPI_SIMPLE_ENDPOINT) as index, tempfile.TemporaryDirectory() as spare:
        packages = index.get_project_page("arctic-inference").packages
        archive = Path(spare, "arctic.tar.gz")
        index.download_package(next(each for each in packages if each.filename == f"{ARCTIC}.tar.gz"), archive)
        if fingerprints.of_file(archive) != ARCTIC_SHA256:
            sys.exit(f"{ARCTIC} does not have the pinned hash.")
        with tarfile.open(archive) as members:
            for name in ARCTIC_FILES:
                content = members.extractfile(f"{ARCTIC}/csrc/suffix_decoding/{name}")
                assert content
                write_atomic(folder / name, content.read())
    return folder


def read_tokens(project: Project, logs: list[Path]) -> NDArray[np.int32]:
    """The logs, and then copies in other vocabularies, since the same tokens again would be too easy."""
    tokenizer = load_tokenizer(project.workspace.tree)
    traces = [Trace.of(read_conversations(log), tokenizer, log) for log in logs]
    once = np.array(
        [token for trace in traces for each in trace.conversations for token in each.tokens], dtype=np.int32
    )
    copies = (LARGE + DRAFTED) // len(once) + 1
    return np.concatenate([once + copy * tokenizer.n_vocab for copy in range(copies)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    logs = sorted(parser.parse_args().traces.glob("*.jsonl"))
    if not logs:
        parser.error("that folder has no *.jsonl files")

    project = Project.find()
    sources = Path(__file__).resolve().parent / "index"
    programs = compile_against_tree(project, "index", sources, {"ARCTIC": fetch_arctic(project).as_posix()})
    texts = {"traces": read_tokens(project, logs), "one token": np.full(LARGE + DRAFTED, 7, dtype=np.int32)}

    print(
        "| Text | Tokens | Index | Indexing, ms | Bytes a token | 1,000 more, ms | Draft, us | Right tokens a draft |"
    )
    print("|---|---|---|---|---|---|---|---|")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for text, tokens in texts.items():
            for size in (SMALL, LARGE):
                tokens[: size + DRAFTED].tofile(Path(folder, "tokens"))
                argv: process.Argv = [programs.path("index"), "tokens", str(size)]
                results[text, size] = json.loads(process.run(argv, cwd=Path(folder), env=programs.env).stdout)
                for index, figures in results[text, size].items():
                    print(f"| {text} | {size:,} | {index} | {' | '.join(f'{x:.2f}' for x in figures.values())} |")

    ours, theirs = results["traces", SMALL]["suffix"], results["traces", SMALL]["Arctic"]
    checks = {
        "twice as fast to index": 2 * ours["index_ms"] <= theirs["index_ms"],
        "no slower to draft": ours["draft_us"] <= theirs["draft_us"],
        "a quarter of the memory": 4 * ours["bytes"] <= theirs["bytes"],
        "a longer prompt costs under a twentieth of indexing anew": 20 * ours["extend_ms"] <= ours["index_ms"],
    }
    for text in texts:
        small, large = (results[text, size]["suffix"] for size in (SMALL, LARGE))
        for figure, tokens_factor in (("index_ms", LARGE / SMALL), ("bytes", 1)):
            growth = large[figure] / small[figure] / tokens_factor
            checks[f"{text}: {figure} a token grows {growth:.2f} times"] = growth <= MOST_GROWTH_PER_TOKEN[figure]
    print("\n" + "\n".join(f"{'met   ' if is_met else 'MISSED'} {check}" for check, is_met in checks.items()))
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
