"""The commands that concern llama-swap itself."""

from dataclasses import asdict

from invoke.context import Context

from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.command import command
from llama_suffix.tasks.options import JSON_HELP, find_project


@command(
    help={
        "from-swap": "The entry that is in production. By default measure.from_swap.",
        "id": "The new entry's name. By default the production entry's, followed by -suffix.",
        "candidate": "The server to run, or its folder. By default the staged build.",
        "flags": f"Server flags on top of production's, such as those that `{PROGRAM} tune` printed.",
        "add": "Write it into the config, after a backup.",
        "remove": "Take it out of the config again.",
        "yes": "Let llama-swap reload, which stops every model, without asking.",
        **JSON_HELP,
    },
    dry_hint="Without --dry, --add and --remove, it only prints the entry.",
)
def alias(
    _: Context,
    from_swap: str | None = None,
    id: str | None = None,
    candidate: str | None = None,
    flags: str | None = None,
    add: bool = False,
    remove: bool = False,
    yes: bool = False,
    json: bool = False,
) -> None:
    """Print a llama-swap entry for the staged build beside production's, or add it."""
    from llama_suffix.core import console
    from llama_suffix.deploy import alias as step

    if add and remove:
        raise Failure("--add and --remove contradict each other.", "Give one of them.")
    project, request = find_project(read_only=True), step.AliasRequest(from_swap, id, candidate, flags, yes)
    result = step.remove_alias(project, request) if remove else step.alias(project, request, add=add)
    if json:
        console.emit_json(asdict(result))
    elif result.action == "printed":
        console.out.print(result.entry, end="")
        console.note("next: Run it again with --add to write this into the config.")
    else:
        console.out.print(f"The entry {result.id!r} is {result.action}.")
        for backup in result.backups:
            console.out.print(f"Backup: {backup}")
    if result.reloaded is False:
        console.note("next: llama-swap was not seen to reload. Unless it runs with -watch-config, restart it.")


@command()
def restore(_: Context) -> None:
    """Have llama-swap load again what a killed command left unloaded."""
    from llama_suffix.core import console
    from llama_suffix.swap.reservation import restore_after_kill

    console.out.print(
        "Restored." if restore_after_kill(find_project(read_only=True)) else "There is nothing to restore."
    )
