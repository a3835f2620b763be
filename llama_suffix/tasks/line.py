"""A command line that ends in `bench`, such as `rebase --onto latest build gate bench`, as one job."""

import time
from functools import cache
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.files import remove, write_atomic
from llama_suffix.core.hints import typed
from llama_suffix.tasks.arguments import find_project
from llama_suffix.tasks.command import line, line_with_consent

_STEPS = ("rebase", "build", "gate")
_PIN_NOTE = "unfinished-line.txt"
_PLAN = "This unloads its models for each step that needs the cards, once it is idle, and then restores them."


def leads_to_bench() -> bool:
    names = [name for name, _ in line()]
    return "bench" in names and any(name in _STEPS for name in names[: names.index("bench")])


@cache
def begin_line() -> bool:
    """Say how long it takes and ask once, so that the user can walk away. Returns whether the cards may be taken."""
    if not leads_to_bench():
        return False
    from llama_suffix.measure.bench import line_duration
    from llama_suffix.measure.definitions import MeasureRequest
    from llama_suffix.swap.control import Control
    from llama_suffix.swap.reservation import ask

    project, commands = find_project(), dict(line())
    given = {name: value for name, value in commands["bench"].items() if name in MeasureRequest.__dataclass_fields__}
    given["conversations"] = list(map(Path, given["conversations"] or []))
    arms = len(commands["bench"]["arm"] or [])
    console.note(line_duration(project, MeasureRequest(**given), with_gate="gate" in commands, arms=arms))
    if project.config.swap.configured:
        yes = project.config.measure.yes or any(flags.get("yes") for flags in commands.values())
        ask(Control(project, []), _PLAN, yes=yes, command=line_with_consent())
    return True


def keeps_its_pin() -> bool:
    """Whether the line is one that was interrupted. Upstream releases so often that it would else never go on."""
    from llama_suffix.measure.runs import WORTH_WAITING

    project = find_project()
    note = project.workspace.root / _PIN_NOTE
    if not leads_to_bench() or dict(line())["bench"]["fresh"] or not note.exists():
        return False
    is_recent = time.time() - note.stat().st_mtime < WORTH_WAITING.total_seconds()
    if goes_on := is_recent and note.read_bytes() == project.pin.name.encode():
        console.note(f"Going on with the unfinished line. To move on, first run `{typed('rebase', onto='latest')}`.")
    return goes_on


def note_pin_of_line() -> None:
    if leads_to_bench():
        project = find_project()
        write_atomic(project.workspace.root / _PIN_NOTE, project.pin.name)


def end_line() -> None:
    remove(find_project().workspace.root / _PIN_NOTE)
