"""A llama-swap entry for the staged binary, beside production's."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_suffix.core import console, templates
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import with_same_setup
from llama_suffix.core.project import Project
from llama_suffix.deploy.entry_command import EntryCommand, Outcome, production_entry
from llama_suffix.deploy.entry_text import HIDDEN, without_keys
from llama_suffix.llama.flags import ADDRESS, PRODUCTION_FILES, TUNNEL, Flags
from llama_suffix.llama.server import LOOPBACK
from llama_suffix.measure import tested_servers
from llama_suffix.measure.standing import Standing, gate_standing
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.swap.config import Entry, SwapConfig, group_of, places_naming, router_of, section, strings
from llama_suffix.swap.config_editor import ConfigFile, quoted, seal
from llama_suffix.swap.control import Control
from llama_suffix.swap.edits import applied
from llama_suffix.swap.reservation import reserved, restore_after_kill

_ENDING = "-suffix"
_IDLE_TTL = 600
# Never names or aliases, which would take production's traffic.
_COPIED = (
    "useModelName", "checkEndpoint", "concurrencyLimit", "filters", "timeouts", "capabilities", "capacities",
    "disableKeepAlives", "unloadTimeout", "sendLoadingState", "compat", "macros",
)  # fmt: skip
_ALONE = ("SPEC_SUFFIX_CACHE_FILE", "SLOT_SAVE_PATH", "HOST", "PORT", "CONNECT", "CONNECT_CODE", "LOG_FILE")
_PRODUCTIONS_VARIABLES = ("LLAMA_LOG_FILE", *(f"LLAMA_ARG_{name}" for name in _ALONE))


def alias(project: Project, request: SetupChoice, id: str | None = None, *, add: bool) -> Outcome:
    if add:
        restore_after_kill(project)
    config = SwapConfig.of(project)
    production = production_entry(project, config, request.from_swap)
    binary = tested_servers.candidate(project, request.candidate)
    id = id or production.id + _ENDING
    if config.real_id(id) not in (None, id) or id == production.id:
        raise Failure(f"{id!r} is already a name of {config.real_id(id)!r}.", "Choose another with --id.")
    if id in config.merged("selectors"):
        raise Failure(f"{id!r} is the name of a selector.", "Choose another with --id.")
    extra = Flags.parse(request.flags or "", "--flags", binary.known_flags)
    try:
        setup = resolve_setup(project, replace(request, from_swap=production.id), binary.known_flags)
        gate, models = gate_standing(project, binary.fingerprint, setup), setup.model_drafters
    except Failure as failure:  # an entry can be copied although its model cannot be read here
        gate, models = Standing("none", failure.cause.rstrip(".")), []
    command = sibling_of(project, production, id, binary.path, extra, models)
    command.check(project, binary.path)
    fields = fields_of(command)
    group = group_of(config, production.id).keys
    shown = "models:\n" + textwrap.indent(without_keys(entry_text(project, id, fields), command), "  ")
    shown += f"# Add {quoted(id)} to the members of the group {quoted(group[-1])}.\n" if group else ""
    result = Outcome(id, "printed", group[-1] if group else None, shown)
    if not gate.passed:
        advice = f"Run `{with_same_setup('gate', from_swap=production.id)}`."
        console.warn(f"This build has not passed the gate for this entry. Gate: {gate.reason}. {advice}")
    if danger := _danger(config, production.id):
        if add:
            raise Failure(danger, "Nothing was changed. Print the entry without --add, and place it to run alone.")
        console.warn(danger)
    if not add:
        if HIDDEN in shown:
            console.warn(f"Keys are shown as {HIDDEN}; --add writes the real ones.")
        return result

    files = {path: ConfigFile.read(path) for path in dict.fromkeys([production.file, *config.documents])}
    existed = _take_out(config, files, id)
    files[production.file].add_entry(id, fields, entry_text(project, id, fields))
    if group and (group_file := config.file_with(*group)):
        files[group_file].add_member(group, id, after=production.id)
    result.action = "updated" if existed else "added"
    project.workspace.drafter_caches.mkdir(parents=True, exist_ok=True)
    # The entry's file goes first, so that no group ever names a model that is not there.
    return _save(project, list(files.values()), result, {}, yes=request.yes)


def remove_alias(project: Project, request: SetupChoice, id: str | None = None) -> Outcome:
    restore_after_kill(project)
    config = SwapConfig.of(project)
    id = id or production_entry(project, config, request.from_swap).id + _ENDING
    files = {path: ConfigFile.read(path) for path in config.documents}
    if not _take_out(config, files, id):
        raise Failure(f"The llama-swap config has no entry {id!r}.", "Name the entry with --id.")
    if places := places_naming(config, id):
        raise Failure(
            f"llama-swap could not start without {id!r}, since {' and '.join(places)} names it.",
            "Take it out there first.",
        )
    production = config.real_id(request.from_swap or project.config.measure.from_swap or id.removesuffix(_ENDING))
    if production in (None, id) and any(each.id == id for each in Control(project, []).running()):
        raise Failure(f"{id!r} is loaded, and the entry to load in its place is unknown.", "Name it with --from-swap.")
    in_order = sorted(files.values(), key=lambda file: file.path == config.file_with("models", id))
    return _save(project, in_order, Outcome(id, "removed"), {id: production or id}, yes=request.yes)


def _danger(config: SwapConfig, id: str) -> str | None:
    """Why the new entry might be loaded beside production. Under a matrix, a model in no set runs alone."""
    router, group = router_of(config), group_of(config, id)
    if router not in ("group", "matrix"):
        return f"With the router {router!r} both models might be loaded at once."
    if router == "group" and not group.swap:
        return f"The group {group.keys[-1]!r} has swap: false, so both models would be loaded at once."
    return None


def _take_out(config: SwapConfig, files: dict[Path, ConfigFile], id: str) -> bool:
    if not (holder := config.file_with("models", id)):
        return False
    files[holder].remove_entry(id)
    if (group := group_of(config, id).keys) and (group_file := config.file_with(*group)):
        files[group_file].remove_member(group, id)
    return True


def _save(
    project: Project, files: Sequence[ConfigFile], result: Outcome, successors: Mapping[str, str], *, yes: bool
) -> Outcome:
    changed = [file for file in files if file.is_changed]
    if not changed:
        result.action = "unchanged"
        return result
    for file in changed:
        file.require_writable()
    plan = "Changing its config can make it reload, which stops every model. They are then loaded again."
    with project.workspace.lock(), reserved(project, plan, yes=yes, stops_all=True) as reservation:
        result.backups, result.reloaded = reservation.change_config(changed)
        reservation.keep(successors if result.reloaded else {})
    return result


def entry_text(project: Project, id: str, fields: dict[str, Any]) -> str:
    values = {"id": id, "fields": fields, "seal": seal(id, fields)}
    return templates.render(project.resource("templates") / "llama-swap.yaml.j2", values, {"quoted": quoted})


def sibling_of(
    project: Project, production: Entry, id: str, server: Path, extra: Flags, models: Sequence[str] = ()
) -> EntryCommand:
    """Production's command on our server, without what is production's alone."""
    if not re.fullmatch(r"\w[\w.:/+@ -]*", id) or id != id.strip():
        raise Failure(f"{id!r} cannot be an id.", "Give --id a name of letters, digits and . : / + @ _ -")
    command = EntryCommand.of(project, _with_own_id(production), server, extra)
    alias = Flags.parse(production.command(filled=False).arguments).only("--alias".__eq__)
    flags = command.flags.without((PRODUCTION_FILES | TUNNEL | ADDRESS).__contains__).overridden_by(alias)
    flags = flags.plus(("--host", LOOPBACK), ("--port", "${PORT}"))
    command = replace(command, flags=flags, dropped=[*command.dropped, *_PRODUCTIONS_VARIABLES])
    return command.for_suffix(project, id, extra.without(ADDRESS.__contains__), models)


def _with_own_id(entry: Entry) -> Entry:
    """In a path, ${MODEL_ID} must go on naming production's file. Only --alias follows the new entry."""

    def own(text: str) -> str:
        return text.replace("${MODEL_ID}", entry.id)

    pairs = zip(strings(entry.fields.get("env")), entry.env, strict=True)
    fields = entry.fields | {"env": [written if own(plain) == plain else own(plain) for written, plain in pairs]}
    return replace(entry, fields=fields, cmd=own(entry.cmd), env=list(map(own, entry.env)))


def fields_of(command: EntryCommand) -> dict[str, Any]:
    production, env = command.entry, list(filter(None, command.env()))
    cmd = applied(production.fields["cmd"], command.edits(redirected=False))  # not into production's log
    fields: dict[str, Any] = {"cmd": cmd.strip() + "\n"} | ({"env": env} if env else {})
    rest = {"proxy": f"http://{LOOPBACK}:${{PORT}}", "ttl": production.ttl or _IDLE_TTL}
    return fields | rest | _copied_fields(production)


def _copied_fields(production: Entry) -> dict[str, Any]:
    copied = {name: production.fields[name] for name in _COPIED if production.fields.get(name) is not None}
    if by_id := section(copied, "filters", "setParamsByID"):
        # Each key there becomes an alias, so only those that follow the entry's own id can be shared.
        own = {key: value for key, value in by_id.items() if "${MODEL_ID}" in key}
        copied["filters"] = copied["filters"] | {"setParamsByID": own}
    return copied
