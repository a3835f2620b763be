"""A llama-swap entry for the staged binary, beside production's."""

import os
import textwrap
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.deploy.sibling import HIDDEN, sibling_of
from llama_suffix.llama.flags import Flags
from llama_suffix.measure.launches import tested_servers
from llama_suffix.measure.records.gates import finished_gates
from llama_suffix.measure.records.runs import state_of
from llama_suffix.swap.api import READY
from llama_suffix.swap.config import Entry, SwapConfig, section
from llama_suffix.swap.config_editor import ConfigFile, quoted
from llama_suffix.swap.reservation import Reservation, reserved, restore_after_kill

_GROUP_SECTIONS = (("groups",), ("routing", "router", "settings", "groups"))
_YAML_FALSE = ("false", "no", "off", "n")  # llama-swap's parser takes the old spellings too

Group = tuple[str, ...]  # the keys that lead to it


@dataclass(frozen=True)
class AliasRequest:
    from_swap: str | None = None
    id: str | None = None
    candidate: str | None = None
    flags: str | None = None
    yes: bool = False


@dataclass
class AliasResult:
    id: str
    action: str  # printed, added, updated, unchanged or removed
    group: str | None = None
    entry: str | None = None
    backups: list[str] = field(default_factory=list)
    reloaded: bool | None = None


def alias(project: Project, request: AliasRequest, *, add: bool) -> AliasResult:
    if add:
        restore_after_kill(project)
    config = SwapConfig.of(project)
    production = _production(project, config, request)
    binary = tested_servers.candidate(project, request.candidate)
    id = request.id or f"{production.id}-suffix"
    if config.real_id(id) not in (None, id) or id == production.id:
        raise Failure(f"{id!r} is already a name of {config.real_id(id)!r}.", "Choose another with --id.")
    sibling = sibling_of(production, id, binary.path, Flags.parse(request.flags or "", "--flags"))
    group = _group_of(config, production.id)
    shown = "models:\n" + textwrap.indent(sibling.text(project, shown=True), "  ")
    shown += f"# Add {quoted(id)} to the members of the group {quoted(group[-1])}.\n" if group else ""
    result = AliasResult(id, "printed", group[-1] if group else None, shown)
    gates = finished_gates(project, binary.fingerprint)
    if not gates or state_of(gates[0]) != "pass":
        console.warn(f"This build has not passed the gate. Run `{PROGRAM} gate --from-swap {production.id}`.")
    if danger := _danger(config, group):
        if add:
            raise Failure(
                danger, "Nothing was changed. Print the entry without --add, and place it so that it runs alone."
            )
        console.warn(danger)
    if not add:
        if HIDDEN in shown:
            console.warn(f"Keys are shown as {HIDDEN}; --add writes the real ones.")
        return result

    files = {path: ConfigFile.read(path) for path in dict.fromkeys([production.file, *config.documents])}
    existed = _take_out(config, files, id)
    files[production.file].add_entry(id, sibling.fields, sibling.text(project))
    if group and (group_file := config.file_with(*group)):
        files[group_file].add_member(group, id, after=production.id)
    result.action = "updated" if existed else "added"
    # The entry's file goes first, so that no group ever names a model that is not there.
    return _save(project, list(files.values()), result, yes=request.yes)


def remove_alias(project: Project, request: AliasRequest) -> AliasResult:
    restore_after_kill(project)
    config = SwapConfig.of(project)
    id = request.id or f"{_production(project, config, request).id}-suffix"
    files = {path: ConfigFile.read(path) for path in config.documents}
    if not _take_out(config, files, id):
        raise Failure(f"The llama-swap config has no entry {id!r}.", "Name the entry with --id.")
    in_order = sorted(files.values(), key=lambda file: file.path == config.file_with("models", id))
    return _save(project, in_order, AliasResult(id, "removed"), yes=request.yes)


def _production(project: Project, config: SwapConfig, request: AliasRequest) -> Entry:
    if name := request.from_swap or project.config.measure.from_swap:
        return config.entry(name)
    known = ", ".join(config.merged("models")) or "none"
    raise Failure("You have not said which llama-swap entry to copy.", f"Give --from-swap one of: {known}.")


def _group_of(config: SwapConfig, id: str) -> Group | None:
    for keys in _GROUP_SECTIONS:
        for name, group in config.merged(*keys).items():
            members = section({name: group}, name).get("members")
            if isinstance(members, list) and id in map(str, members):
                return (*keys, name)
    return None  # llama-swap's default group, which runs one model at a time


def _danger(config: SwapConfig, group: Group | None) -> str | None:
    """Why the new entry might be loaded beside production. Under a matrix, a model in no set runs alone."""
    router = config.merged("routing", "router").get("use") or "group"
    if router not in ("group", "matrix"):
        return f"With the router {router!r} both models might be loaded at once."
    if router == "group" and group and str(config.merged(*group).get("swap")).lower() in _YAML_FALSE:
        return f"The group {group[-1]!r} has swap: false, so both models would be loaded at once."
    return None


def _take_out(config: SwapConfig, files: dict[Path, ConfigFile], id: str) -> bool:
    if not (holder := config.file_with("models", id)):
        return False
    files[holder].remove_entry(id)
    if (group := _group_of(config, id)) and (group_file := config.file_with(*group)):
        files[group_file].remove_member(group, id)
    return True


def _save(project: Project, files: Sequence[ConfigFile], result: AliasResult, *, yes: bool) -> AliasResult:
    changed = [file for file in files if file.is_changed]
    if not changed:
        result.action = "unchanged"
        return result
    for file in changed:
        if not os.access(file.path, os.W_OK):
            raise Failure(f"{file.path} is read-only.", "Make it writable, or make the change yourself.")
    plan = "Changing its config can make it reload, which stops every model. They are then loaded again."
    with project.workspace.lock(), reserved(project, plan, yes=yes, stops_all=True) as reservation:
        loaded = reservation.wait_until_idle(reservation.deadline())
        for file in changed:
            file.require_untouched()
        result.backups = [str(file.save()) for file in changed]
        result.reloaded = _saw_reload(reservation, result, loaded)
    return result


def _saw_reload(reservation: Reservation, result: AliasResult, loaded: list[str]) -> bool:
    """Only a llama-swap that watches its config reloads, and the restore must come after that."""
    deadline = time.monotonic() + reservation.settings.reload_seconds
    while time.monotonic() < deadline:
        with suppress(Failure):  # it may not answer while it reloads
            if result.action == "updated":
                if loaded and any(reservation.loaded().get(model) != READY for model in loaded):
                    return True
            elif (result.id in reservation.swap.models()) == (result.action == "added"):
                return True
        time.sleep(0.2)
    return False
