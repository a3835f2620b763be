"""An entry like production's that runs our binary with the suffix drafter."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llama_suffix.core import command_line, templates
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import ADDRESS, PRODUCTION_FILES, SECRET, SPEC_TYPE, Flags, long_name
from llama_suffix.llama.server import LOOPBACK
from llama_suffix.swap.config import ENV_MACRO, Entry, section
from llama_suffix.swap.config_editor import quoted, seal

HIDDEN = "SAME-AS-PRODUCTION"

_IDLE_TTL = 600
# Never names or aliases, which would take production's traffic.
_COPIED = ("useModelName", "checkEndpoint", "concurrencyLimit", "filters", "timeouts", "capabilities", "capacities")
_DROPPED_ENV = re.compile(r"LLAMA_ARG_(SPEC_TYPE|SPEC_SUFFIX_CACHE_FILE|HOST|PORT|LOG_FILE)=|LLAMA_LOG_FILE=")
_SECRET_ENV = re.compile(r"[^=]*(KEY|TOKEN|SECRET|PASSW)[^=]*=(?!\$\{env\.\w+\}$)", re.IGNORECASE)
# The value of ${env.X} may hold spaces. With one put after it, a word keeps its quotes exactly if it had them.
_SPACE = " __space_after_env_macro__"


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
    production: Entry, id: str, server: Path, extra: Flags, *, windows: bool = command_line.WINDOWS
) -> Sibling:
    if not re.fullmatch(r"\w[\w.:/+@ -]*", id) or id != id.strip():
        raise Failure(f"{id!r} cannot be an id.", "Give --id a name of letters, digits and . : / + @ _ -")
    if "${" in str(server):
        raise Failure(
            f"llama-swap would take a part of the path {server} for a macro.", "Keep the build in a folder without ${."
        )
    spaced = replace(production, cmd=ENV_MACRO.sub(rf"\g<0>{_SPACE}", production.cmd))
    words = spaced.words(filled=False, windows=windows)
    while words[1:] and words[1].startswith(_SPACE.strip()):
        words[:2] = [words[0] + words[1].removeprefix(_SPACE.strip())]
    flags = _flags(production, production.server_arguments(words), extra)
    env = _environment(production, server)
    ttl = str(production.fields.get("ttl"))
    rest = {"proxy": f"http://{LOOPBACK}:${{PORT}}", "ttl": (int(ttl) if ttl.isdecimal() else 0) or _IDLE_TTL}
    rest |= _copied_fields(production)

    def fields(flags: Flags, env: list[str]) -> dict[str, Any]:
        lines = [command_line.join(group, windows=windows) for group in [(str(server),), *flags.groups]]
        return {"cmd": "\n".join(lines).replace(_SPACE, "") + "\n", **({"env": env} if env else {}), **rest}

    hidden_env = [found[0] + HIDDEN if (found := _SECRET_ENV.match(each)) else each for each in env]
    return Sibling(id, fields(flags, env), fields(Flags(tuple(map(_without_key, flags.groups))), hidden_env))


def _flags(production: Entry, arguments: list[str], extra: Flags) -> Flags:
    flags = Flags.parse(arguments, f"The llama-swap entry {production.id!r}")
    from_env = [
        (SPEC_TYPE, each.split("=", 1)[1]) for each in production.env if each.startswith("LLAMA_ARG_SPEC_TYPE=")
    ]
    # The suffix drafter takes the place of the n-gram drafters.
    kept = [name for name in Flags((*flags.groups, *from_env)).drafters if not name.startswith("ngram-")]
    flags = flags.without(PRODUCTION_FILES.__contains__).with_drafters(["suffix", *kept]).overridden_by(extra)
    return Flags((("--host", LOOPBACK), ("--port", "${PORT}"), *flags.without(ADDRESS.__contains__).groups))


def _environment(production: Entry, server: Path) -> list[str]:
    # A library path to stock's folder would make our server run on stock's libraries.
    own_first = f"LD_LIBRARY_PATH={server.parent}{os.pathsep}"
    return [each.replace("LD_LIBRARY_PATH=", own_first, 1) for each in production.env if not _DROPPED_ENV.match(each)]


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


def _without_key(group: tuple[str, ...]) -> tuple[str, ...]:
    is_literal_key = long_name(group[0]) in SECRET and not ENV_MACRO.fullmatch(" ".join(group[1:]).replace(_SPACE, ""))
    return (group[0], HIDDEN) if is_literal_key else group
