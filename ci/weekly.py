"""Runs `rebase --onto latest build gate bench` with nobody watching, from Task Scheduler or cron.

Start it with the Python that llama-suffix is installed in. Its arguments go to `bench`. The answer is printed and
written to weekly-answer.txt in the project's folder. It never promotes, and it takes back a rebase that stops.
"""

import json
import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project

ROOT = Path(__file__).resolve().parent.parent
ANSWER = ROOT / "weekly-answer.txt"
LINE = "rebase --onto latest --json build --json gate --json bench --json --yes"
TOOL = [sys.executable, "-X", "utf8", "-c", "from llama_suffix.cli import main; main()"]


def run(log: TextIO, *words: str) -> tuple[bool, list[dict[str, Any]]]:
    """Whether it worked, and the JSON of each command that ran."""
    done = subprocess.run([*TOOL, *words], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
    return not done.returncode, [json.loads("{" + each) for each in f"\n{done.stdout.decode()}".split("\n{")[1:]]


def answer(project: Project, log: TextIO) -> tuple[bool, list[str]]:
    project.workspace.require_no_rebase()  # that one is the owner's, and must not be aborted
    if (project.workspace.root / "captures").is_dir():
        run(log, "captures", "--json")  # if there are no new ones, the saved ones will do
    worked, results = run(log, *LINE.split(), *sys.argv[1:])
    first, result = (results[0], results[-1]) if results else ({}, {})
    if "new_tag" not in first:
        if project.workspace.stopped_command() == "rebase":
            is_undone, refusals = run(log, "rebase", "--abort", "--json")
            if not is_undone:
                return False, ["The rebase failed, and could not be aborted.", *trouble([{}, *refusals][-1])]
            result["next"] = "Run `llama-suffix rebase --onto latest`, and resolve what it stops at."
        return False, ["There was no rebase, so the project is as it was and nothing was measured.", *trouble(result)]
    moved = [f"The pin moved from {first['old_tag']} to {first['new_tag']}."] * (first["old_tag"] != first["new_tag"])
    if not worked:
        return False, [*moved, "There is no answer.", *trouble(result)]
    told = ["Production was not compared with the fork."]
    if verdict := result["verdict"]:
        told = [*verdict["sentences"], f"next: {verdict['next']}"]
    return True, [*moved, *told, f"Report: {result['files']['html']}"]


def trouble(result: dict[str, Any]) -> list[str]:
    if result.get("kind") == "gate" and result["verdict"] == "fail":
        return ["The build failed the gate.", *result["reasons"], f"Report: {result['files']['html']}"]
    return [result["error"], f"next: {result['next']}"] if "error" in result else ["The log says why."]


def main() -> int:
    os.chdir(ROOT)  # a scheduler starts it anywhere
    # The command hears Ctrl-C too. Python would kill it at once, while it is loading production again.
    signal.signal(signal.SIGINT, lambda *_: None)
    began = f"{datetime.now():%Y-%m-%d %H:%M}"
    write_atomic(ANSWER, f"The run of {began} has not ended. If it was stopped, start it again.\n")
    try:
        project = Project.at(ROOT)
        project.workspace.logs.mkdir(parents=True, exist_ok=True)
        with (project.workspace.logs / "weekly.log").open("w", encoding="utf-8") as log:
            worked, lines = answer(project, log)
        lines.append(f"Log: {log.name}")
    except Failure as failure:
        worked, lines = False, ["Nothing was run.", failure.cause, f"next: {failure.next_step}"]
    write_atomic(ANSWER, text := "\n".join([f"The run of {began}:", *lines, ""]))
    sys.stdout.buffer.write(text.encode())  # cron mails it
    return 0 if worked else 1


if __name__ == "__main__":
    sys.exit(main())
