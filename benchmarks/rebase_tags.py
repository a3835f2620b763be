"""Tries the series on real upstream tags, and prints a Markdown table.

    python benchmarks/rebase_tags.py [--spread N] [--mirror CLONE] [--timed] [TAG ...]

Each tag is a dry run. --timed turns ccache off and adds the times, which leave out fetching the source.
"""

import argparse
import os
import sys

from llama_suffix.core.project import Project
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.rebase import dry_run
from llama_suffix.upstream.targets import TagList, tag_number


def spread(tags: list[str], count: int) -> list[str]:
    return [tags[(2 * index + 1) * len(tags) // (2 * count)] for index in range(count)] if tags else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tags", nargs="*")
    parser.add_argument("--spread", type=int, default=0, help="add N tags, evenly spaced after the pin")
    parser.add_argument("--mirror", help="use this git clone in place of the source archives")
    parser.add_argument("--timed", action="store_true")
    args = parser.parse_args()
    if args.timed:
        os.environ["CCACHE_DISABLE"] = "1"
    project = Project.find().with_mirror(args.mirror)
    tag_list = TagList.fetch(project, "git" if args.mirror else "archive")
    others = [tag for tag in tag_list.tags if tag_number(tag) > project.pin.number and tag not in args.tags]
    print("| Tag | Result |\n|---|---|")
    failed = False
    for tag in sorted({*args.tags, *spread(others, args.spread)}, key=tag_number):
        try:
            report = dry_run(project, tag, tag_list.kind)
            times = f"; merge {report.merge_seconds:.1f} s, check {report.check_seconds:.0f} s" if args.timed else ""
            print(f"| {tag} | merges, compiles, {len(report.tests)} test programs pass{times} |", flush=True)
        except SeriesDoesNotFit as stop:
            failed = True
            print(stop.cause, file=sys.stderr)
            print(f"| {tag} | {stop.kind} in {stop.files[0]} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
