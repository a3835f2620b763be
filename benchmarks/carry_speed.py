"""Times a rebase's merge, and a build with nothing to do, in a fresh project that carries 30 patches to ggml/.

    python benchmarks/carry_speed.py [--onto TAG]

The ccache should be warm from an `invoke build --profile cpu`. The patches only change comments.
"""

import argparse
import statistics
import sys
from pathlib import Path

from build_speed import BUILD, REPEATS, checkout, seconds

from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import Repo
from llama_suffix.core.project import LOCAL_CONFIG, Project
from llama_suffix.series.apply import apply
from llama_suffix.stack import carry
from llama_suffix.stack.origins import Origin
from llama_suffix.stack.rebase import dry_run

ITEMS, PATCHES_IN_EACH = 3, 10
IDLE_TARGET, MERGE_TARGET = 2, 15


def write_patches(project: Project, folder: Path) -> list[Path]:
    """A file for each item, of commits that each add a line to another of the SYCL back end's sources."""
    apply(project)
    repo = Repo(project.workspace.tree)
    sources = iter(sorted(repo.path.glob("ggml/src/ggml-sycl/*.cpp")))
    files = [folder / f"item-{number}.patch" for number in range(ITEMS)]
    for file in files:
        for source in (next(sources) for _ in range(PATCHES_IN_EACH)):
            source.write_bytes(source.read_bytes().replace(b"\n}\n", b"\n    // a private note\n}\n", 1))
            repo.run("commit", "--all", "-m", f"sycl : change {source.name}")
        file.write_bytes(repo.run("format-patch", "--stdout", f"-{PATCHES_IN_EACH}"))
    repo.run("reset", "--hard", f"HEAD~{ITEMS * PATCHES_IN_EACH}")
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onto", default="b10825")
    parser.add_argument("--jobs", type=int, help="how many compilers run at once")
    args = parser.parse_args()
    with scratch_folder() as folder:
        root = checkout(folder / "fork")
        (root / LOCAL_CONFIG).write_text("[build]\nweb_ui = false\n" + f"jobs = {args.jobs}\n" * bool(args.jobs))
        project = Project.at(root)
        for file in write_patches(project, folder):
            carry.add(project, Origin(file=file), check=False)
        merge = dry_run(project, args.onto, "archive", check=False).merge_seconds
        seconds(root, *BUILD)
        idle = statistics.median(seconds(root, *BUILD) for _ in range(REPEATS))
    rows = {
        f"merge onto {args.onto}: {merge:.1f} s": merge < MERGE_TARGET,
        f"nothing to do: {idle:.2f} s": idle < IDLE_TARGET,
    }
    for row, met in rows.items():
        print(f"{'met   ' if met else 'MISSED'} {row}")
    sys.exit(not all(rows.values()))


if __name__ == "__main__":
    main()
