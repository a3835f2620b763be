"""Times `invoke build` in fresh projects: cold, with nothing to do, after an edit, and from a warm ccache.

    python benchmarks/build_speed.py [--cold-seconds S]

The cold build uses an empty ccache. With --cold-seconds it is skipped, and the usual ccache must be warm.
"""

import argparse
import os
import re
import shutil
import statistics
import sys
import time
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import Repo
from llama_suffix.core.project import BUNDLED, Project
from llama_suffix.stack.releases import init
from llama_suffix.upstream.source_cache import obtain

BUILD = ("build", "--profile", "cpu")
REPEATS = 9


def seconds(root: Path, *args: str) -> float:
    started = time.perf_counter()
    process.run([sys.executable, "-m", "invoke", *args], cwd=root)
    return time.perf_counter() - started


def checkout(root: Path) -> Path:
    init(root)
    shutil.copy(BUNDLED / "tasks.py", root)
    return root


def after_an_edit(root: Path, *, commit: bool) -> tuple[float, list[str]]:
    workspace = Project.at(root).workspace
    with (workspace.tree / "common/suffix-tree.cpp").open("a") as source:
        source.write(f"extern const long long edit_{time.time_ns()} = 0;\n")
    if commit:
        Repo(workspace.tree).run("commit", "--all", "-m", "common : edit")
    elapsed = seconds(root, *BUILD)
    log = (workspace.logs / "build-cpu.log").read_text(encoding="utf-8")
    return elapsed, re.findall(r"Building C\w* object \S*/(\S+)\.o\w*$", log, re.M)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cold-seconds", type=float)
    cold = parser.parse_args().cold_seconds
    obtain(Project.at(BUNDLED).pin)
    with scratch_folder() as folder:
        if cold is None:
            os.environ["CCACHE_DIR"] = str(folder / "ccache")
            cold = seconds(checkout(folder / "first"), *BUILD)
        root = checkout(folder / "second")
        warm = seconds(root, *BUILD)
        pairs = [(seconds(root, *BUILD), seconds(root, "--list")) for _ in range(REPEATS)]
        idle, listing = (statistics.median(times) for times in zip(*pairs, strict=True))
        rows = [
            (f"second checkout: {warm:.1f} s, {warm / cold:.3f} of a cold build of {cold:.0f} s", warm < cold / 10),
            (f"nothing to do: {idle:.2f} s, {idle / listing:.1f} times `invoke --list`", idle < min(1, 5 * listing)),
        ]
        for commit in (False, True):
            elapsed, compiled = after_an_edit(root, commit=commit)
            what = f"after {'a commit' if commit else 'an edit'}: {elapsed:.1f} s, compiled {', '.join(compiled)}"
            rows.append((what, compiled == ["suffix-tree.cpp"]))
    for row, met in rows:
        print(f"{'met   ' if met else 'MISSED'} {row}")
    sys.exit(not all(met for _, met in rows))


if __name__ == "__main__":
    main()
