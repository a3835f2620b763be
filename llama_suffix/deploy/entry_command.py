"""Production's cmd and env, changed to run our binary with the suffix drafter."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llama_suffix.core import command_line, console, fingerprints
from llama_suffix.core.console import URL_LOGIN
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.environment import own_libraries_first
from llama_suffix.llama.flags import SECRET, SPEC_TYPE, SUFFIX_KEYS, Flags, long_name
from llama_suffix.llama.known_flags import flags_of, notices_for, with_replacements
from llama_suffix.setups import with_inferred_drafter, with_suffix
from llama_suffix.swap.command import ServerCommand
from llama_suffix.swap.config import ENV_MACRO, Entry
from llama_suffix.swap.processes import working_folder

HIDDEN = "SAME-AS-PRODUCTION"
CACHE_FILE = "--spec-suffix-cache-file"

_TYPES_VARIABLE = "LLAMA_ARG_SPEC_TYPE="
_KEY_FLAGS = {"--api-key", "--api-key-file", SUFFIX_KEYS}
_KEY_VARIABLE = re.compile(r"(?i)LLAMA_(API_KEY|ARG_API_KEY_FILE|ARG_SPEC_SUFFIX_KEYS)=.")
_SECRET_VARIABLE = re.compile(
    r"(?is)(\b\w*(?:KEY|TOKEN|SECRET|PASSW|AUTH|HEADERS|CONNECT_CODE|MCP_SERVERS_JSON|UI_CONFIG)\w*=)(?!\$\{env\.\w+\}$).*"
)


@dataclass(frozen=True)
class EntryCommand:
    production: ServerCommand
    server: Path
    flags: Flags
    env: list[str]

    @classmethod
    def of(
        cls, project: Project, entry: Entry, server: Path, *, windows: bool = command_line.WINDOWS
    ) -> "EntryCommand":
        command = entry.command(filled=False, windows=windows)
        flags = Flags.parse(command.arguments, f"The llama-swap entry {entry.id!r}")
        types = [
            (SPEC_TYPE, each.removeprefix(_TYPES_VARIABLE)) for each in command.env if each.startswith(_TYPES_VARIABLE)
        ]

        def find(name: str) -> Path:
            filled = entry.command(filled=True, windows=windows)
            value = Flags.parse(filled.arguments).values("--spec-draft-model")[-1:] or [name]
            return working_folder(project, entry.file) / filled.folder / value[0]

        flags = with_suffix(with_inferred_drafter(Flags((*flags.groups, *types)), find))
        env = own_libraries_first(server, command.env)
        return cls(command, server, flags, [each for each in env if not each.startswith(_TYPES_VARIABLE)])

    def as_taken_by(self, server: Path) -> "EntryCommand":
        """With today's flags in place of those that `server` no longer has."""
        for notice in notices_for(server, self.flags, self.production.variables):
            console.warn(notice)
        return replace(self, flags=with_replacements(server, self.flags))

    def with_keys_apart(self, entry: Entry, server: Path, *, warns: bool = True) -> "EntryCommand":
        """A server that checks no keys would give all of llama-swap's keys one memory."""
        is_settled = _KEY_FLAGS.intersection(self.flags.names) or any(map(_KEY_VARIABLE.match, self.env))
        is_needed = entry.has_several_keys and not is_settled
        if not is_needed and SUFFIX_KEYS not in self.flags.names:
            return self
        known = flags_of(server)
        if SUFFIX_KEYS in known or CACHE_FILE not in known:  # or its flags could not be read
            return replace(self, flags=Flags((*self.flags.groups, (SUFFIX_KEYS, "proxy")))) if is_needed else self
        cause = (
            f"This llama-server is from before {SUFFIX_KEYS}, so all API keys would draft from each other's replies."
        )
        if not is_needed:
            raise Failure(cause, "Use a newer build, or take that flag out of the entry and of --flags.")
        if warns:
            console.warn(f"{cause} A newer build keeps them apart.")
        return self

    def with_cache_for(self, project: Project, id: str) -> "EntryCommand":
        """Without a file, the drafter would forget everything at each swap."""
        if CACHE_FILE in self.flags.names or any(
            each.startswith("LLAMA_ARG_SPEC_SUFFIX_CACHE_FILE=") for each in self.env
        ):
            return self
        name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', id)[:60]}-{fingerprints.of_values(id)[:8]}.bin"
        return replace(
            self, flags=Flags((*self.flags.groups, (CACHE_FILE, str(project.workspace.drafter_caches / name))))
        )

    def fields(self, *, redirected: bool = False) -> dict[str, Any]:
        for path in (str(self.server), *self.flags.values(CACHE_FILE)):
            if "${" in path and path not in self.production.arguments:
                raise Failure(
                    f"llama-swap would take a part of the path {path} for a macro.", "Use a folder without ${."
                )
        cmd = self.production.text(self.server, self.flags, redirected=redirected)
        return {"cmd": cmd, **({"env": self.env} if self.env else {})}

    def without_keys(self) -> "EntryCommand":
        def hidden(group: tuple[str, ...]) -> tuple[str, ...]:
            is_literal_key = long_name(group[0]) in SECRET and not ENV_MACRO.fullmatch(" ".join(group[1:]))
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
