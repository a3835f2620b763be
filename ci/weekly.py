"""Runs `rebase --onto latest build gate bench` with nobody watching, from Task Scheduler or cron.

Start it with the Python that llama-suffix is installed in. Its arguments go to `bench`. The answer is printed and
written to weekly-answer.txt in the project's folder. It never promotes, and it takes back a rebase that stops.
"""

import json
import os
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
TOOL = [sys.executable, "-X", "utf8", "-c", "from llama_suffix.cli import main; main()"]


def run(log: TextIO, *words: str) -> tuple[bool, dict[str, Any]]:
    """Whether it worked, and the JSON of the last command that ran."""
    done = subprocess.run([*TOOL, *words], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
    _, is_there, last = f"\n{done.stdout.decode()}".rpartition("\n{")
    return not done.returncode, json.loads("{" + last) if is_there else {}


def answer(project: Project, log: TextIO) -> tuple[bool, list[str]]:
    project.workspace.require_no_rebase()  # that one is the owner's, and must not be aborted
    worked, result = run(log, "rebase", "--onto", "latest", "--json")
    if not worked:
        if project.workspace.stopped_command() == "rebase":
            is_undone, refusal = run(log, "rebase", "--abort", "--json")
            if not is_undone:
                return False, ["The rebase failed, and could not be aborted.", *trouble(refusal)]
            result["next"] = "Run `llama-suffix rebase --onto latest`, and resolve what it stops at."
        return False, ["The rebase failed, so the project is as it was and nothing was measured.", *trouble(result)]
    worked, result = run(log, "build", "--json", "gate", "--json", "bench", "--json", "--yes", *sys.argv[1:])
    if not worked:
        return False, ["There is no answer.", *trouble(result)]
    if verdict := result["verdict"]:
        return True, [*verdict["sentences"], f"next: {verdict['next']}", f"Report: {result['files']['html']}"]
    return True, ["Production was not compared with the fork.", f"Report: {result['files']['html']}"]


def trouble(result: dict[str, Any]) -> list[str]:
    if result.get("kind") == "gate" and result["verdict"] == "fail":
        return ["The build failed the gate.", *result["reasons"], f"Report: {result['files']['html']}"]
    return [result["error"], f"next: {result['next']}"] if "error" in result else ["The log says why."]


def main() -> int:
    os.chdir(ROOT)  # a scheduler starts it anywhere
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
