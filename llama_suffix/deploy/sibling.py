"""An entry like production's that runs our binary with the suffix drafter."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llama_suffix.core import command_line, templates
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.deploy.entry_command import EntryCommand
from llama_suffix.llama.flags import ADDRESS, PRODUCTION_FILES, TUNNEL, Flags
from llama_suffix.llama.server import LOOPBACK
from llama_suffix.swap.config import Entry, section
from llama_suffix.swap.config_editor import quoted, seal

_IDLE_TTL = 600
# Never names or aliases, which would take production's traffic.
_COPIED = ("useModelName", "checkEndpoint", "concurrencyLimit", "filters", "timeouts", "capabilities", "capacities")
_DROPPED_ENV = re.compile(
    r"LLAMA_ARG_(SPEC_SUFFIX_CACHE_FILE|SLOT_SAVE_PATH|HOST|PORT|CONNECT|CONNECT_CODE|LOG_FILE)=|LLAMA_LOG_FILE="
)


@dataclass(frozen=True)
class Sibling:
    id: str
    fields: dict[str, Any]
    shown_fields: dict[str, Any]  # without keys

    def text(self, project: Project, *, shown: bool = False) -> str:
        fields = self.shown_fields if shown else self.fields
        values = {"id": self.id, "fields": fields, "seal": seal(self.id, fields)}
        return templates.render(project.resource("templates") / "llama-swap.yaml.j2", values, {"quoted": quoted})


def sibling_of(
    project: Project, production: Entry, id: str, server: Path, extra: Flags, *, windows: bool = command_line.WINDOWS
) -> Sibling:
    if not re.fullmatch(r"\w[\w.:/+@ -]*", id) or id != id.strip():
        raise Failure(f"{id!r} cannot be an id.", "Give --id a name of letters, digits and . : / + @ _ -")
    # In a path, ${MODEL_ID} must go on naming production's file. The name that the server reports follows the entry.
    cmd, *env = (text.replace("${MODEL_ID}", production.id) for text in [production.cmd, *production.env])
    command = EntryCommand.of(project, replace(production, cmd=cmd, env=env), server, windows=windows)
    alias = EntryCommand.of(project, production, server, windows=windows).flags.without("--alias".__ne__)
    flags = command.flags.without((PRODUCTION_FILES | TUNNEL).__contains__).overridden_by(alias).overridden_by(extra)
    flags = Flags((("--host", LOOPBACK), ("--port", "${PORT}"), *flags.without(ADDRESS.__contains__).groups))
    env = [each for each in command.env if not _DROPPED_ENV.match(each)]
    command = replace(command, flags=flags, env=env).as_taken_by(server)
    command = command.with_keys_apart(production, server).with_cache_for(project, id)
    rest = {"proxy": f"http://{LOOPBACK}:${{PORT}}", "ttl": production.ttl or _IDLE_TTL, **_copied_fields(production)}
    return Sibling(id, command.fields() | rest, command.without_keys().fields() | rest)


def _copied_fields(production: Entry) -> dict[str, Any]:
    copied = {name: production.fields[name] for name in _COPIED if production.fields.get(name) is not None}
    if by_id := section(copied, "filters", "setParamsByID"):
        # Each key there becomes an alias, so only those that follow the entry's own id can be shared.
        own = {key: value for key, value in by_id.items() if "${MODEL_ID}" in key}
        copied["filters"] = copied["filters"] | {"setParamsByID": own}
    needed: dict[str, Any] = {}
    for name, value in reversed(section(production.fields, "macros").items()):
        if f"${{{name}}}" in quoted([copied, needed]):
            needed = {name: value} | needed
    return copied | ({"macros": needed} if needed else {})
