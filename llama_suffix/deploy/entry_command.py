"""Production's cmd and env, changed to run our binary with the suffix drafter, and what came of that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_suffix.core import fingerprints
from llama_suffix.core.console import URL_LOGIN
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.environment import own_libraries_first
from llama_suffix.llama.flags import DRAFT_MODEL, SECRET, SPEC_TYPE, SUFFIX_KEYS, Flags, KnownFlags
from llama_suffix.llama.known_flags import notices, with_replacements
from llama_suffix.setups import with_inferred_drafter
from llama_suffix.swap.command import ServerCommand
from llama_suffix.swap.config import ENV_MACRO, Entry, SwapConfig
from llama_suffix.swap.processes import working_folder

HIDDEN = "SAME-AS-PRODUCTION"
CACHE_FILE = "--spec-suffix-cache-file"

_TYPES_VARIABLE, _CACHE_VARIABLE = "LLAMA_ARG_SPEC_TYPE=", "LLAMA_ARG_SPEC_SUFFIX_CACHE_FILE="
_ONE_MEMORY = f"This llama-server is from before {SUFFIX_KEYS}, so all API keys would draft from each other's replies."
_KEY_FLAGS = {"--api-key", "--api-key-file", SUFFIX_KEYS}
_KEY_VARIABLE = re.compile(r"(?i)LLAMA_(API_KEY|ARG_API_KEY_FILE|ARG_SPEC_SUFFIX_KEYS)=.")
_SECRET_VARIABLE = re.compile(
    r"(?is)(\b\w*(?:KEY|TOKEN|SECRET|PASSW|AUTH|HEADERS|CONNECT_CODE|MCP_SERVERS_JSON|UI_CONFIG)\w*=)(?!\$\{env\.\w+\}$).*"
)


@dataclass
class Outcome:
    """What alias, promote and rollback print with --json."""

    id: str
    action: str  # printed, added, updated or removed; shown, promoted or rolled back; or unchanged
    group: str | None = None
    entry: str | None = None
    change: str = ""
    record: Path | None = None
    backups: list[Path] = field(default_factory=list)
    reloaded: bool | None = None


def production_entry(project: Project, config: SwapConfig, named: str | None) -> Entry:
    if name := named or project.config.measure.from_swap:
        return config.entry(name)
    known = ", ".join(config.merged("models")) or "none"
    raise Failure("You have not said which llama-swap entry is production.", f"Give --from-swap one of: {known}.")


@dataclass(frozen=True)
class EntryCommand:
    production: ServerCommand
    server: Path
    flags: Flags
    env: list[str]
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, project: Project, entry: Entry, server: Path, known: KnownFlags) -> "EntryCommand":
        command = entry.command(filled=False)
        flags = Flags.parse(command.arguments, f"The llama-swap entry {entry.id!r}", known)
        types = [(SPEC_TYPE, each.partition("=")[2]) for each in command.env if each.startswith(_TYPES_VARIABLE)]

        def find(name: str) -> Path:
            filled = entry.command(filled=True)
            value = Flags.parse(filled.arguments, known=known).values(DRAFT_MODEL)[-1:] or [name]
            return working_folder(project, entry.file) / filled.folder / value[0]

        env = [each for each in own_libraries_first(server, command.env) if not each.startswith(_TYPES_VARIABLE)]
        return cls(command, server, with_inferred_drafter(flags.plus(*types), find).with_suffix(), env)

    def completed(self, project: Project, entry: Entry, id: str, extra: Flags) -> "EntryCommand":
        """With the user's flags, today's in place of those that the server has lost, and what the drafter needs."""
        flags, known = self.flags.overridden_by(extra), self.flags.known
        warnings = [f"In this llama-server, {each}" for each in notices(flags, self.production.variables, known)]
        flags = with_replacements(flags, known)
        # A server that checks no keys would give all of llama-swap's keys one memory.
        is_settled = _KEY_FLAGS.intersection(flags.names) or any(map(_KEY_VARIABLE.match, self.env))
        is_too_old = CACHE_FILE in known and SUFFIX_KEYS not in known
        if is_too_old and SUFFIX_KEYS in flags.names:
            raise Failure(_ONE_MEMORY, "Use a newer build, or take that flag out of the entry and of --flags.")
        if entry.has_several_keys and not is_settled:
            warnings += [f"{_ONE_MEMORY} A newer build keeps them apart."] * is_too_old
            flags = flags if is_too_old else flags.plus((SUFFIX_KEYS, "proxy"))
        # Without a file, the drafter would forget everything at each swap.
        if CACHE_FILE not in flags.names and not any(each.startswith(_CACHE_VARIABLE) for each in self.env):
            name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', id)[:60]}-{fingerprints.of_values(id)[:8]}.bin"
            flags = flags.plus((CACHE_FILE, str(project.workspace.drafter_caches / name)))
        return replace(self, flags=flags, warnings=warnings)

    def fields(self, *, redirected: bool = False) -> dict[str, Any]:
        for path in (str(self.server), *self.flags.values(CACHE_FILE)):
            if "${" in path and path not in self.production.arguments:
                raise Failure(f"llama-swap would take a part of {path} for a macro.", "Use a folder without ${.")
        cmd = self.production.text(self.server, self.flags, redirected=redirected)
        return {"cmd": cmd, **({"env": self.env} if self.env else {})}

    def without_keys(self) -> "EntryCommand":
        def hidden(group: tuple[str, ...]) -> tuple[str, ...]:
            is_literal_key = self.flags.long_name(group[0]) in SECRET and not ENV_MACRO.fullmatch(" ".join(group[1:]))
            return (group[0], HIDDEN) if is_literal_key else tuple(map(_without_login, group))

        wrapper = self.production.wrapper
        script = wrapper.script and re.sub(
            r"""(?:[^\s'"]|'[^']*'|"[^"]*")+""", lambda word: _hide(word[0]), wrapper.script
        )
        wrapper = replace(wrapper, words=tuple(map(_hide, wrapper.words)), script=script)
        flags = Flags(tuple(map(hidden, self.flags.groups)))
        return EntryCommand(replace(self.production, wrapper=wrapper), self.server, flags, list(map(_hide, self.env)))


def _hide(word: str) -> str:
    return _SECRET_VARIABLE.sub(rf"\1{HIDDEN}", _without_login(word))


def _without_login(word: str) -> str:
    return URL_LOGIN.sub(f"{HIDDEN}@", word)
