"""The set-up of a run: the model, flags and environment that all its servers share."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from llama_suffix.chats.forms import sampling_in
from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import load_toml, read_text
from llama_suffix.core.settings import SetupSettings
from llama_suffix.llama.downloads import REMOTE, downloaded
from llama_suffix.llama.environment import (
    DRAFTER_VARIABLES,
    Wrapper,
    inherited_environment,
    is_for_measuring,
    with_variables,
)
from llama_suffix.llama.flags import DRAFT_MODEL, MTP, SAMPLER, SPEC_TYPE, SUFFIX, Flags, KnownFlags, is_speculative
from llama_suffix.llama.known_flags import notices
from llama_suffix.llama.model_facts import ModelFacts, model_facts
from llama_suffix.llama.server import LEVEL_ZERO, OPENCL, Server, serve
from llama_suffix.swap.command import ServerCommand
from llama_suffix.swap.config import SwapConfig, section
from llama_suffix.swap.processes import working_folder

DEFAULT_CONTEXT = 36864  # room for the longest workload

ROUTER_ADVICE = "In llama-swap, give the model an entry of its own, which names it with -m."

_AS_FLAGS = DRAFTER_VARIABLES | {f"LLAMA_ARG_{flag[2:].upper().replace('-', '_')}": flag for flag in REMOTE}
_SAYS_WHERE_A_KIT_IS = re.compile(r"(?!GGML_).*_(ROOT|HOME|PATH\w*|VERSION|SDK)")
_FOR_THE_CARDS = re.compile(r"(ONEAPI|UR|ZES?|SYCL|GGML|CUDA|HIP|VK)_")


class SetupFile(SetupSettings):
    version: Literal[1] = 1


@dataclass(frozen=True)
class SetupChoice:
    """What the command line said."""

    setup: str | None = None
    from_swap: str | None = None
    model: str | None = None
    flags: str | None = None
    candidate: str | None = None
    yes: bool = False


@dataclass(frozen=True)
class Production:
    """The llama-swap entry that a set-up comes from."""

    name: str
    command: ServerCommand = field(repr=False)
    flags: Flags = field(repr=False)
    start: Path  # where its wrapper starts
    stripped: list[str]  # what its filters take out of each request
    sampling: dict[str, float]  # what they set
    defaults: dict[str, float]  # and what they set where the request does not


@dataclass(frozen=True)
class Setup:
    model: Path
    facts: ModelFacts
    has_mtp: bool
    flags: Flags
    env: dict[str, str] = field(repr=False)
    folder: Path  # relative paths in the flags start here
    production: Production | None
    is_tiny: bool
    added: Flags = field(default_factory=Flags)  # by --flags, to those of the llama-swap entry

    @property
    def model_drafters(self) -> list[str]:
        """Those of the flags, or else what could draft: the draft model that they name, or the model's MTP head."""
        return self.flags.model_drafters or _type_of_draft(self.flags, self.folder.joinpath) or [MTP] * self.has_mtp

    @property
    def our_flags(self) -> Flags:
        """What the fork is measured with. `promote` and `alias` give it the same drafter."""
        return self.runnable(self._with_suffix)

    @property
    def _with_suffix(self) -> Flags:
        return self.flags.with_suffix(self.model_drafters).overridden_by(self.added.only(is_speculative))

    def flags_with(self, arm: Flags) -> Flags:
        """An arm that has the suffix drafter goes without stock's limits, unless it names them itself."""
        return (self._with_suffix if SUFFIX in arm.drafters else self.flags).overridden_by(arm)

    def identities(self) -> list[str]:
        """Fingerprints of the flags and variables that a gate holds for. The first release read no --help."""
        env = sorted(item for item in self.env.items() if not item[0].startswith("LLAMA_ARG_SPEC_"))
        wrapped = [(self.wrapper.words, self.wrapper.script)] if self.wrapper.words else []
        spellings = (self.flags, Flags(self.flags.groups))
        return [fingerprints.of_values(each.without(is_speculative).identity(), env, *wrapped) for each in spellings]

    def production_flags(self, production: Production) -> Flags:
        """Its own, but sampling as the other servers do."""
        own = production.flags.for_measuring().without(REMOTE.__contains__).without(SAMPLER.match)
        return with_inferred_drafter(own, self.folder.joinpath).overridden_by(self.flags.only(SAMPLER.match))

    def sampling(self, asked: Mapping[str, float]) -> dict[str, float]:
        """What is left of a request's settings after the filters of the llama-swap entry."""
        if not (entry := self.production):
            return dict(asked)
        return entry.defaults | {name: asked[name] for name in asked if name not in entry.stripped} | entry.sampling

    @property
    def wrapper(self) -> Wrapper:
        return self.production.command.wrapper if self.production else Wrapper()

    def serve(self, binary: Path, flags: Flags, log: Path, timeout: float) -> AbstractContextManager[Server]:
        env, start = inherited_environment() | self.env, self.production.start if self.production else self.folder
        if sys.platform != "win32" and env.get("LD_LIBRARY_PATH"):
            # Else a path to stock's folder would make the candidate run on stock's libraries.
            env["LD_LIBRARY_PATH"] = f"{binary.parent}{os.pathsep}{env['LD_LIBRARY_PATH']}"
        words = flags.words
        return serve(binary, self.model, words, log, env=env, cwd=start, wrapper=self.wrapper, startup_timeout=timeout)

    def runnable(self, flags: Flags) -> Flags:
        """`flags` without MTP if the model has none, and without a draft model unless a drafter is to use it."""
        flags = flags.for_measuring().with_drafters(name for name in flags.drafters if self.has_mtp or name != MTP)
        return flags.without_idle_draft_model()


@dataclass
class _Layers:
    """An entry, a file, the settings and the command line, each laid over those before it."""

    flags: Flags
    model: Path | None = None
    env: dict[str, str] = field(default_factory=dict)

    def add(self, layer: SetupSettings, folder: Path, origin: str) -> None:
        flags, env = Flags.parse(layer.flags, origin, self.flags.known), _variables(layer)
        named = [layer.model, *reversed(flags.values("--model")), env.pop("LLAMA_ARG_MODEL", None)]
        if model := next(filter(None, named), None):
            # Links stay as they are: the parts of a split model are found by their names.
            self.model = (folder / Path(model).expanduser()).absolute()
        flags = with_variables(flags, env, _AS_FLAGS)
        self.env |= {name: value for name, value in env.items() if is_for_measuring(name) and name not in _AS_FLAGS}
        if fetched := downloaded(flags, os.environ | self.env).groups:
            flags = flags.plus(*fetched)
            self.model = self.model if model else next(map(Path, flags.values("--model")), None)
        self.flags = self.flags.overridden_by(flags.without("--model".__eq__))

    def add_entry(self, project: Project, name: str) -> Production:
        config = SwapConfig.of(project)
        entry = config.entry(name)
        command, start = entry.command(filled=True), working_folder(project, entry.file)
        layer = SetupSettings.model_construct(flags=command.arguments, env=dict(command.variables))
        self.add(layer, start / command.folder, f"The llama-swap entry {entry.id!r}")
        filters = section(entry.fields, "filters")
        stripped = str(filters.get("stripParams") or filters.get("strip_params") or "").replace(",", " ").split()
        parameters = config.parameters_for(name)
        defaults = sampling_in({key[:-1]: value for key, value in parameters.items() if key.endswith("?")})
        own, self.flags = self.flags, self.flags.in_upstream_spelling()
        return Production(name, command, own, start, stripped, sampling_in(parameters), defaults)


def resolve_setup(project: Project, choice: SetupChoice, known: KnownFlags | None = None) -> Setup:
    """Spellings of one flag count as the same by what is `known` of the server under test."""
    (settings, entry), layers = _settings(project, choice), _Layers(Flags((), known or {}))
    production = layers.add_entry(project, entry) if entry else None
    for each in settings:
        layers.add(each, project.root, "The set-up's flags")
    layers.add(SetupSettings.model_construct(model=choice.model, flags=choice.flags or ""), Path.cwd(), "--flags")
    if layers.model is None and entry and entry == project.config.measure.from_swap:
        layers.add(SetupSettings(model=project.config.measure.model), project.root, "measure.model")
    if layers.model is None and (remote := layers.flags.only(REMOTE.__contains__).names):
        cause = f"The model comes from {remote[0]}, and no local model file was found for it."
        raise Failure(cause, "Name the file that llama-server downloaded with --model, or as measure.model.")
    if layers.model is None and entry:
        cause = f"The llama-swap entry {entry!r} names no model, so it runs llama-server's router or a preset."
        raise Failure(cause, f"{ROUTER_ADVICE} To measure only, you can name the file with --model.")
    if layers.model is None and (choice.setup or project.config.measure.setup):
        raise Failure("That set-up names no model.", "Name the file with --model, or as measure.model.")
    if not (model := layers.model):
        from llama_suffix.llama.tiny_model import tiny_model  # slow to load

        model = tiny_model()
    facts, flags = model_facts(model), layers.flags.for_measuring().without(REMOTE.__contains__)
    if production:
        folder = production.start / production.command.folder
    else:
        folder = Path.cwd() if choice.flags else project.root
        flags = _default_flags(facts, layers.env).overridden_by(flags)
    flags = with_inferred_drafter(flags, folder.joinpath)
    drafts = [model_facts(folder / name).has_mtp for name in flags.values(DRAFT_MODEL)]
    has_mtp = any(drafts) or (MTP in flags.drafters if facts.has_mtp is None else facts.has_mtp)
    # The servers inherit these from the shell, so they are a part of what is measured.
    shell = {name: value for name, value in sorted(os.environ.items()) if _FOR_THE_CARDS.match(name)}
    env = {name: value for name, value in shell.items() if not _SAYS_WHERE_A_KIT_IS.fullmatch(name)} | layers.env
    added = Flags.parse((production and choice.flags) or "", known=known)
    return Setup(model, facts, has_mtp, flags, env, folder, production, layers.model is None, added)


def as_served(project: Project, choice: SetupChoice, entry: str) -> SetupChoice:
    """What of it `promote` can act on: no set-up, and --model only if the entry's own model is not found."""
    bare = replace(choice, from_swap=entry, setup=None, model=None)
    try:
        resolve_setup(project, bare)
    except Failure:
        return replace(bare, model=choice.model)
    return bare


def flags_removed_at_pin(project: Project) -> list[str]:
    """What the configured set-up and the llama-swap entries use that the work tree's server no longer takes."""
    found: list[str] = []
    # This is only advice, so whatever cannot be read is left to the command that needs it.
    with suppress(Failure):
        known = re.findall(r'"(-[\w-]+)"', read_text(project.workspace.tree / "common" / "arg.cpp"))
        with suppress(Failure):
            for each in _settings(project, SetupChoice())[0]:
                found += [f"For your set-up: {n}" for n in notices(Flags.parse(each.flags), _variables(each), known)]
        config = SwapConfig.of(project)
        for id in config.merged("models"):
            with suppress(Failure):
                command = config.entry(id).command(filled=False)
                gone = notices(Flags.parse(command.arguments), command.variables, known)
                found += [f"For the llama-swap entry {id!r}: {notice}" for notice in gone]
    return found


def named_file(project: Project, kind: str, name: str) -> Path:
    """A file of the user's, or one of ci/<kind>/ by its name."""
    folder = project.resource("ci") / kind
    if name.lower().endswith(".toml"):
        return Path(name).resolve() if Path(name).exists() else project.path(name)
    known = sorted(path.stem for path in folder.glob("*.toml"))
    if name not in known:
        raise Failure(f"ci/{kind} has no {name!r}.", f"Name a .toml file, or one of: {', '.join(known)}.")
    return folder / f"{name}.toml"


def _settings(project: Project, choice: SetupChoice) -> tuple[list[SetupSettings], str | None]:
    """The layers, and the entry beneath them. A set-up or an entry on the command line replaces the configured one."""
    measure = project.config.measure
    name = choice.setup or (None if choice.from_swap else measure.setup)
    if not name:
        return ([], choice.from_swap) if choice.from_swap else ([measure], measure.from_swap)
    path = named_file(project, "setups", name)
    file = load_toml(SetupFile, path)
    if not file.model_fields_set - {"version"}:
        raise Failure(f"The set-up {path} is empty.", "Give it a model, flags or env, as in ci/setups.")
    file = file.model_copy(update={"model": file.model and str(path.parent / Path(file.model).expanduser())})
    if choice.setup:
        return [SetupSettings(model=measure.model), file], choice.from_swap or file.from_swap
    return [file, measure], measure.from_swap or file.from_swap


def _variables(settings: SetupSettings) -> dict[str, str]:
    return {name: str(value) for name, value in settings.env.items()}


def _default_flags(facts: ModelFacts, env: dict[str, str]) -> Flags:
    """One slot, and not the model's whole context, which can be more than the cards hold."""
    context = str(min(facts.context or DEFAULT_CONTEXT, DEFAULT_CONTEXT))
    defaults = {"LLAMA_ARG_CTX_SIZE": ("-c", context), "LLAMA_ARG_N_PARALLEL": ("-np", "1")}
    return Flags(tuple(group for variable, group in defaults.items() if variable not in env))


def with_inferred_drafter(flags: Flags, find: Callable[[str], Path]) -> Flags:
    """With no --spec-type, the server takes the type from the draft model. It would stop doing so beside suffix."""
    if flags.drafters:
        return flags
    if "--spec-draft-hf" in flags.names:
        raise Failure(
            "The flags name a draft repository and no --spec-type, so the drafter that they run is unknown.",
            f"Add the {SPEC_TYPE} that the server's log shows.",
        )
    return flags.with_drafters(inferred) if (inferred := _type_of_draft(flags, find)) else flags


def _type_of_draft(flags: Flags, find: Callable[[str], Path]) -> list[str]:
    return [kind for name in flags.values(DRAFT_MODEL)[-1:] if (kind := model_facts(find(name)).as_draft)]


def card_environment(project: Project) -> dict[str, str]:
    """The variables that the user's servers run with, such as a device selector."""
    settings, entry = _settings(project, SetupChoice())
    env = SwapConfig.of(project).entry(entry).command(filled=True).variables if entry else {}
    for each in settings:
        env |= _variables(each)
    return {name: env[name] for name in env if _FOR_THE_CARDS.match(name)} | _variables(project.config.measure)


def sycl_backend_wanted(project: Project) -> str:
    """Level Zero, unless the user's own selector asks for OpenCL alone."""
    selector = (os.environ | card_environment(project)).get("ONEAPI_DEVICE_SELECTOR", "").lower()
    asked = {term.strip().partition(":")[0] for term in selector.split(";") if "!" not in term}
    return OPENCL if asked == {OPENCL} else LEVEL_ZERO
