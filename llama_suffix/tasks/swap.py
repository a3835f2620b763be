"""The commands that concern llama-swap itself."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.hints import again
from llama_suffix.tasks.arguments import find_project, flag, number
from llama_suffix.tasks.command import command


@dataclass(frozen=True, kw_only=True)
class EntryFlags:
    from_swap: str | None = flag("The entry that is in production. By default measure.from_swap.")
    candidate: str | None = flag("The server to run, or its folder. By default the latest stage.")
    model: str | None = flag("The model's file, if the entry downloads it. This only finds the runs that measured it.")
    flags: str | None = flag("Server flags to add to production's, such as those that `tune` printed.")


@command(json=True, dry_hint="Without --dry, --add and --remove, it only prints the entry.")
def alias(
    shared: EntryFlags,
    id: str | None = flag("The new entry's name. By default the production entry's, followed by -suffix."),
    add: bool = flag("Write it into the config, after a backup.", False),
    remove: bool = flag("Take it out of the config again.", False),
    yes: bool = flag("Let llama-swap reload, which stops every model, without asking.", False),
) -> None:
    """Copy your llama-swap entry so that the copy runs the new build. It is printed, or written with --add."""
    from llama_suffix.deploy import alias as step
    from llama_suffix.setups import SetupChoice

    if add and remove:
        raise Failure("--add and --remove contradict each other.", "Give one of them.")
    project, request = find_project(), SetupChoice(**vars(shared), yes=yes)
    result = step.remove_alias(project, request, id) if remove else step.alias(project, request, id, add=add)
    said = result.entry if result.action == "printed" else f"The entry {result.id!r} is {result.action}."
    _show((said or "").rstrip("\n"), vars(result))
    if result.action == "printed":
        console.note(f"next: To write this into the config, run {again(add=True)}.")


@command(json=True)
def promote(
    dry: bool,
    shared: EntryFlags,
    official: bool = flag("Serve the official release of the latest benchmark, with its best flags.", False),
    soak: str = flag("First run the workloads on the candidate for this many minutes.", "0"),
    workloads: str | None = flag("The workloads of the soak, with commas between them. By default the gate's."),
    skip_gate: bool = flag("Go ahead without evidence from a gate or a benchmark. The record says so.", False),
    yes: bool = flag("Change the entry without asking.", False),
) -> None:
    """Make the new build, or the official one, production under the same id, so that no client changes."""
    from pydantic import Field

    from llama_suffix.deploy.promote import promote
    from llama_suffix.measure.definitions import MeasureRequest

    minutes = number("--soak", soak, Annotated[float, Field(ge=0, le=24 * 60)])
    found, request = find_project(), MeasureRequest(**vars(shared), workloads=workloads, yes=yes)
    with nullcontext(found) if dry else found.locked() as project:
        result = promote(project, request, official=official, skip_gate=skip_gate, soak_minutes=minutes, dry=dry)
    what = "the official build" if official else "the new build"
    said = {
        "shown": result.change,
        "unchanged": f"{result.id!r} already runs this build with these flags.",
        "promoted": f"{result.id!r} now runs {what}, and has answered. `{PROGRAM} rollback` undoes that.",
    }
    _show(said[result.action], vars(result))


@command(json=True)
def rollback(
    now: bool = flag("Do not wait until llama-swap is idle. Requests in flight are cut off.", False),
    yes: bool = flag("Also undo your own edits to the promoted command, without asking.", False),
) -> None:
    """Undo the last promotion."""
    from llama_suffix.deploy.promote import rollback

    result = rollback(find_project(), now=now, yes=yes)
    _show(f"{result.id!r} has its entry from before the promotion again.", vars(result))


def _show(text: str, result: dict[str, Any]) -> None:
    files = [f"Backup: {each}" for each in result["backups"]]
    files += [f"Record: {result['record']}"] if result.get("record") else []
    console.result("\n".join([text, *files]), result)
    if result["reloaded"] is False:
        console.note("next: llama-swap was not seen to reload. Unless it runs with -watch-config, restart it.")


@command()
def restore() -> None:
    """Have llama-swap load again what a killed command left unloaded."""
    from llama_suffix.swap.reservation import restore_after_kill

    restored = restore_after_kill(find_project())
    console.out.print("The models are loaded again." if restored else "There is nothing to restore.")
