"""Production's cmd and env, changed to run another server with other drafters, and what came of that."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.downloads import REMOTE
from llama_suffix.llama.environment import DRAFTER_VARIABLES, own_libraries_first, with_variables
from llama_suffix.llama.flag_check import refused
from llama_suffix.llama.flags import DRAFT_MODEL, SUFFIX_KEYS, Flags, dropped_limits
from llama_suffix.llama.known_flags import notices, with_replacements
from llama_suffix.setups import ROUTER_ADVICE, with_inferred_drafter
from llama_suffix.swap.command import ServerCommand, is_server
from llama_suffix.swap.config import Entry, SwapConfig, strings
from llama_suffix.swap.edits import Edit
from llama_suffix.swap.processes import working_folder
from llama_suffix.swap.rewording import edits_for

CACHE_FILE = "--spec-suffix-cache-file"

_CACHE_VARIABLE = "LLAMA_ARG_SPEC_SUFFIX_CACHE_FILE"
_ONE_MEMORY = f"This llama-server is from before {SUFFIX_KEYS}, so all API keys would draft from each other's replies."
_KEY_FLAGS = {"--api-key", "--api-key-file", SUFFIX_KEYS}
_KEY_VARIABLE = re.compile(r"(?i)LLAMA_(API_KEY|ARG_API_KEY_FILE|ARG_SPEC_SUFFIX_KEYS)")
_PRESET = r"--(?!spec-).*-(default|spec)$"  # such as --gpt-oss-20b-default
_NAMES_A_MODEL = re.compile("|".join(["--model$", *REMOTE, _PRESET, "LLAMA_ARG_(MODEL$|MODEL_|HF_|DOCKER)"]))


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
    entry: Entry
    server: Path
    flags: Flags
    flags_now: Flags  # the entry's own, with the variables that count as flags
    dropped: Collection[str] = frozenset(DRAFTER_VARIABLES)  # of its variables

    @classmethod
    def of(cls, project: Project, entry: Entry, server: Path, extra: Flags) -> "EntryCommand":
        """The entry as it is, on a server that knows the flags that `extra` does."""
        command, known = entry.command(filled=False), extra.known
        now = Flags.parse(command.arguments, f"The llama-swap entry {entry.id!r}", known)
        now = with_variables(now, command.variables)

        def find(name: str) -> Path:
            filled = entry.command(filled=True)
            value = Flags.parse(filled.arguments, known=known).values(DRAFT_MODEL)[-1:] or [name]
            return working_folder(project, entry.file) / filled.folder / value[0]

        return cls(entry, server, with_inferred_drafter(now.in_upstream_spelling(), find), now)

    def for_stock(self, drafting: Flags, extra: Flags) -> "EntryCommand":
        return self._with(self.flags.overridden_by(extra).with_stock_drafting(drafting).without_idle_draft_model())

    def for_suffix(self, project: Project, id: str, extra: Flags, models: Sequence[str] = ()) -> "EntryCommand":
        """With the user's flags, and what the drafter needs in the entry `id`. `models` are those that could draft."""
        flags, known, variables = self.flags.with_suffix(models).overridden_by(extra), self.flags.known, self.variables
        for sentence in dropped_limits(self.flags, flags):
            console.warn(sentence)
        # A server that checks no keys would give all of llama-swap's keys one memory.
        is_settled = _KEY_FLAGS.intersection(flags.names) or any(map(_KEY_VARIABLE.fullmatch, variables))
        is_too_old = CACHE_FILE in known and SUFFIX_KEYS not in known
        if is_too_old and SUFFIX_KEYS in flags.names:
            raise Failure(_ONE_MEMORY, "Use a newer build, or take that flag out of the entry and of --flags.")
        if self.entry.has_several_keys and not is_settled:
            if is_too_old:
                console.warn(f"{_ONE_MEMORY} A newer build keeps them apart.")
            flags = flags if is_too_old else flags.plus((SUFFIX_KEYS, "proxy"))
        # Without a file, the drafter would forget everything at each swap.
        if CACHE_FILE not in flags.names and _CACHE_VARIABLE not in variables:
            name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', id)[:60]}-{fingerprints.of_values(id)[:8]}.bin"
            flags = flags.plus((CACHE_FILE, str(project.workspace.drafter_caches / name)))
        return self._with(flags)

    def _with(self, flags: Flags) -> "EntryCommand":
        """Today's flags take the place of those that the server has lost."""
        for notice in notices(flags, self.variables, flags.known):
            console.warn(f"In this llama-server, {notice}")
        return replace(self, flags=with_replacements(flags, flags.known))

    @property
    def production(self) -> ServerCommand:
        return self.entry.command(filled=False)

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self.production.variables.items() if value and name not in self.dropped}

    def check(self, project: Project, program: Path) -> None:
        """`program` is the server, or what it will be copied from. The wrapper is not run, since production is up."""
        command, id, variables = self.production, self.entry.id, self.variables
        if not any(map(_NAMES_A_MODEL.match, [*self.flags.names, *variables])):
            cause = f"The llama-swap entry {id!r} runs llama-server's router, whose models each need their own drafter."
            raise Failure(cause, ROUTER_ADVICE)
        start = working_folder(project, self.entry.file)
        folder = start / command.folder if (start / command.folder).is_dir() else start
        env = dict(each.split("=", 1) for each in own_libraries_first(program, map("=".join, variables.items())))
        if found := refused(program, self.flags, env, folder, sees_devices=not command.wrapper.words):
            raise Failure(
                console.without_credentials(f"{program} refuses these settings of {id!r}: {'; '.join(found)}."),
                "Nothing was changed. Take them out of the entry, or give other values with --flags.",
            )

    def edits(self, *, redirected: bool = True) -> list[Edit]:
        """To the entry's cmd, as it is written."""
        command = self.production if redirected else replace(self.production, after=())
        if not is_server(self.server.name):
            raise Failure(f"An entry that runs {self.server.name} could not be read again.", "Name it llama-server.")
        for path in (str(self.server), *self.flags.values(CACHE_FILE)):
            if "${" in path and path not in command.arguments:
                raise Failure(f"llama-swap would take a part of {path} for a macro.", "Use a folder without ${.")
        command = replace(command, leading=tuple(filter(None, self._assignments(command.leading, command.leading))))
        flags = self.flags.ordered_as(Flags.parse(command.arguments, known=self.flags.known))
        return edits_for(self.entry, command.text(self.server, flags))

    def env(self) -> list[str | None]:
        """Each item of the entry's env as it is to be written, or None if it goes."""
        return self._assignments(strings(self.entry.fields.get("env")), self.entry.env)

    def _assignments(self, written: Iterable[str], expanded: Iterable[str]) -> list[str | None]:
        items: list[str | None] = []
        for own, plain in zip(written, expanded, strict=True):
            name = plain.partition("=")[0]
            changed = own_libraries_first(self.server, [own if own.startswith(name) else plain])[0]
            items.append(None if name in self.dropped else own if changed == plain else changed)
        return items
