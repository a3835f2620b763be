"""A command line that ends in `bench`, such as `rebase --onto latest build gate bench`, as one job."""

from functools import cache
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.tasks.arguments import find_project
from llama_suffix.tasks.command import line, line_with_consent

_STEPS = ("rebase", "build", "gate")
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
