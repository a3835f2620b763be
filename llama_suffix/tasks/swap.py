"""The commands that concern llama-swap itself."""

from dataclasses import asdict

from invoke.context import Context

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.tasks.arguments import JSON, find_project, flag
from llama_suffix.tasks.command import command


@command(dry_hint="Without --dry, --add and --remove, it only prints the entry.")
def alias(
    _: Context,
    from_swap: str | None = flag("The entry that is in production. By default measure.from_swap."),
    id: str | None = flag("The new entry's name. By default the production entry's, followed by -suffix."),
    candidate: str | None = flag("The server to run, or its folder. By default the latest stage."),
    flags: str | None = flag("Server flags to add to production's, such as those that `tune` printed."),
    add: bool = flag("Write it into the config, after a backup.", False),
    remove: bool = flag("Take it out of the config again.", False),
    yes: bool = flag("Let llama-swap reload, which stops every model, without asking.", False),
    json: bool = JSON,
) -> None:
    """Copy your llama-swap entry so that the copy runs the new build. It is printed, or written with --add."""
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
    from llama_suffix.swap.reservation import restore_after_kill

    restored = restore_after_kill(find_project(read_only=True))
    console.out.print("The models are loaded again." if restored else "There is nothing to restore.")
