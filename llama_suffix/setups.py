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
from llama_suffix.llama import known_flags
from llama_suffix.llama.environment import Wrapper, inherited_environment
from llama_suffix.llama.flags import (
    DRAFT_MODEL,
    MTP,
    SPEC_TYPE,
    Flags,
    is_sampling,
    is_variable_for_measuring,
    without_folder,
)
from llama_suffix.llama.model_facts import ModelFacts, model_facts
from llama_suffix.llama.server import LEVEL_ZERO, OPENCL, Server, serve
from llama_suffix.swap.config import Entry, SwapConfig, section
from llama_suffix.swap.processes import working_folder

DEFAULT_CONTEXT = 36864  # room for the longest workload

_TAKEN_AS_FLAGS = ("LLAMA_ARG_MODEL", "LLAMA_ARG_SPEC_TYPE")
_REMOTE = ("--hf-repo", "--model-url", "--hf-file", "-hff")
_SAYS_WHERE_A_KIT_IS = re.compile(r"(?!GGML_).*_(ROOT|HOME|PATH\w*|VERSION|SDK)")
_FOR_THE_CARDS = re.compile(r"(ONEAPI|UR|ZES?|SYCL|GGML|CUDA|HIP|VK)_")
_SAFE_TO_SHOW = re.compile(r"(ONEAPI|UR|ZES?|SYCL|GGML|CUDA|HIP|OMP|KMP|LLAMA_ARG)_(?!.*(KEY|TOKEN$|SECRET|PASSW))")
SUFFIX = "suffix"


class SetupFile(SetupSettings):
    version: Literal[1] = 1


@dataclass(frozen=True)
class SetupChoice:
    """What the command line said."""

    setup: str | None = None
    from_swap: str | None = None
    model: str | None = None
    flags: str | None = None


@dataclass(frozen=True)
class Production:
    """The llama-swap entry that a set-up comes from."""

    entry: Entry = field(repr=False)
    program: str
    flags: Flags = field(repr=False)
    wrapper: Wrapper
    start: Path  # where the wrapper starts
    sampling: dict[str, float]  # what its filters set in each request


@dataclass(frozen=True)
class Setup:
    model: Path
    facts: ModelFacts
    has_mtp: bool
    flags: Flags
    env: dict[str, str] = field(repr=False)
    folder: Path  # relative paths in the flags start here
    production: Production | None = None
    is_tiny: bool = False

    def identities(self) -> list[str]:
        """Fingerprints of the flags and environment that a gate is valid for: today's, and the first release's."""
        env = sorted(item for item in self.env.items() if not item[0].startswith("LLAMA_ARG_SPEC_"))
        wrapped = [(self.wrapper.words, self.wrapper.script)] if self.wrapper else []
        return [
            fingerprints.of_values(self.flags.gated_identity(learned=each), env, *wrapped) for each in (True, False)
        ]

    def production_flags(self) -> Flags:
        """Its own, but sampling as the other servers do."""
        own = self.production.flags.for_measuring().without(_REMOTE.__contains__) if self.production else Flags()
        sampling = self.flags.without(lambda name: not is_sampling(name))
        return with_inferred_drafter(own.without(is_sampling), self.folder.joinpath).overridden_by(sampling)

    def sampling(self, asked: Mapping[str, float]) -> dict[str, float]:
        """What is left of a request's settings after the filters of the llama-swap entry."""
        filters = section(self.production.entry.fields, "filters") if self.production else {}
        stripped = str(filters.get("stripParams") or filters.get("strip_params") or "").replace(",", " ").split()
        kept = {name: value for name, value in asked.items() if name not in stripped}
        return kept | (self.production.sampling if self.production else {})

    @property
    def wrapper(self) -> Wrapper:
        return self.production.wrapper if self.production else Wrapper()

    def serve(self, binary: Path, flags: Flags, log: Path, timeout: float) -> AbstractContextManager[Server]:
        env, start = self.environment_for(binary), self.production.start if self.production else self.folder
        words = known_flags.with_replacements(binary, flags).words
        return serve(binary, self.model, words, log, env=env, cwd=start, wrapper=self.wrapper, startup_timeout=timeout)

    def public_env(self) -> str:
        shown = {
            name: without_folder(value) if _SAFE_TO_SHOW.match(name) else "(set)" for name, value in self.env.items()
        }
        return " ".join(f"{name}={value}" for name, value in shown.items())

    def environment_for(self, binary: Path) -> dict[str, str]:
        env = inherited_environment() | self.env
        if sys.platform != "win32" and env.get("LD_LIBRARY_PATH"):
            # Else a path to stock's folder would make the candidate run on stock's libraries.
            env["LD_LIBRARY_PATH"] = f"{binary.parent}{os.pathsep}{env['LD_LIBRARY_PATH']}"
        return env

    def runnable(self, flags: Flags) -> Flags:
        """`flags` without MTP if the model has none, and without a draft model unless a drafter is to use it."""
        drafters = [name for name in flags.drafters if self.has_mtp or name != MTP]
        if not any(name.startswith("draft-") for name in drafters):
            flags = flags.without(lambda name: name in (DRAFT_MODEL, "--spec-draft-hf"))
        return flags.for_measuring().with_drafters(drafters)


@dataclass(frozen=True)
class _Layer:
    folder: Path
    model: Path | None = None
    flags: Flags = field(default_factory=Flags)
    env: dict[str, str] = field(default_factory=dict)
    production: Production | None = None

    def changed(self, folder: Path, model: str | None, flags: Flags, env: dict[str, str]) -> "_Layer":
        named = [env.get("LLAMA_ARG_MODEL"), *flags.values("--model"), model]
        model = next(filter(None, reversed(named)), None)
        if types := env.get("LLAMA_ARG_SPEC_TYPE"):
            flags = Flags((*flags.groups, (SPEC_TYPE, types)))
        kept = (name for name in env if is_variable_for_measuring(name) and name not in _TAKEN_AS_FLAGS)
        return replace(
            self,
            # Links stay as they are: the parts of a split model are found by their names.
            model=(folder / Path(model).expanduser()).absolute() if model else self.model,
            flags=self.flags.overridden_by(flags.without("--model".__eq__)),
            env=self.env | {name: env[name] for name in kept},
        )


def resolve_setup(project: Project, choice: SetupChoice) -> Setup:
    settings, folder = _settings(project, choice)
    entry = choice.from_swap or settings.from_swap
    layer = _from_swap(project, entry) if entry else _Layer(Path.cwd() if choice.flags else folder)
    env = {name: str(value) for name, value in settings.env.items()}
    layer = layer.changed(folder, settings.model, Flags.parse(settings.flags, "The set-up's flags"), env)
    layer = layer.changed(Path.cwd(), choice.model, Flags.parse(choice.flags or "", "--flags"), {})
    if layer.model is None and (entry or layer.flags.without(lambda name: name not in _REMOTE).groups):
        raise Failure("The set-up names no local model file with -m.", "Name the file with --model.")
    if layer.model is None and (choice.setup or project.config.measure.setup):
        raise Failure("That set-up names no model.", "Name the file with --model, or as measure.model.")
    model = layer.model or _tiny_model()
    facts = model_facts(model)
    flags = layer.flags.for_measuring().without(_REMOTE.__contains__)
    if not entry:
        flags = _default_flags(facts, layer.env).overridden_by(flags)
    flags = with_inferred_drafter(flags, layer.folder.joinpath)
    drafts = [model_facts(layer.folder / name).has_mtp for name in flags.values(DRAFT_MODEL)]
    has_mtp = any(drafts) or (MTP in flags.drafters if facts.has_mtp is None else facts.has_mtp)
    # The servers inherit these from the shell, so they are a part of what is measured.
    shell = {name: value for name, value in sorted(os.environ.items()) if _FOR_THE_CARDS.match(name)}
    env = {name: value for name, value in shell.items() if not _SAYS_WHERE_A_KIT_IS.fullmatch(name)} | layer.env
    return Setup(model, facts, has_mtp, flags, env, layer.folder, layer.production, layer.model is None)


def configured_card_variables(project: Project) -> dict[str, str]:
    """The variables for the cards' run-time in the configured llama-swap entry and set-up."""
    settings, _ = _settings(project, SetupChoice())
    env = (_from_swap(project, settings.from_swap).env if settings.from_swap else {}) | settings.env
    return {name: str(value) for name, value in env.items() if _FOR_THE_CARDS.match(name)}


def flags_removed_at_pin(project: Project) -> list[str]:
    """What the configured set-up and the llama-swap entries use that the work tree's server no longer takes."""
    users: dict[str, tuple[Flags, dict[str, str]]] = {}
    known: list[str] = []
    # This is only advice, so whatever cannot be read is left to the command that needs it.
    with suppress(Failure):
        known = re.findall(r'"(-[\w-]+)"', read_text(project.workspace.tree / "common" / "arg.cpp"))
    with suppress(Failure):
        settings, _ = _settings(project, SetupChoice())
        users["your set-up"] = Flags.parse(settings.flags), {name: str(each) for name, each in settings.env.items()}
    with suppress(Failure):
        config = SwapConfig.of(project)
        for id in config.merged("models"):
            with suppress(Failure):
                command = config.entry(id).command(filled=False)
                users[f"the llama-swap entry {id!r}"] = Flags.parse(command.arguments), command.variables
    return [f"For {user}: {each}" for user, used in users.items() for each in known_flags.notices(*used, known)]


def named_file(project: Project, kind: str, name: str) -> Path:
    """A file of the user's, or one of ci/<kind>/ by its name."""
    folder = project.resource("ci") / kind
    if name.lower().endswith(".toml"):
        return Path(name).resolve() if Path(name).exists() else project.path(name)
    known = sorted(path.stem for path in folder.glob("*.toml"))
    if name not in known:
        raise Failure(f"ci/{kind} has no {name!r}.", f"Name a .toml file, or one of: {', '.join(known)}.")
    return folder / f"{name}.toml"


def _settings(project: Project, choice: SetupChoice) -> tuple[SetupSettings, Path]:
    """A set-up or an entry on the command line replaces the configured one. The two are never merged."""
    measure = project.config.measure
    name = choice.setup or (None if choice.from_swap else measure.setup)
    if not name:
        return SetupSettings() if choice.from_swap else measure, project.root
    path = named_file(project, "setups", name)
    settings = load_toml(SetupFile, path)
    if not settings.model_fields_set - {"version"}:
        raise Failure(f"The set-up {path} is empty.", "Give it a model, flags or env, as in ci/setups.")
    model = settings.model and str(path.parent / Path(settings.model).expanduser())
    if choice.setup:
        return settings.model_copy(update={"model": model or measure.model}), project.root
    flags = Flags.parse(settings.flags, str(path)).overridden_by(Flags.parse(measure.flags, "measure.flags"))
    merged = SetupSettings(
        from_swap=measure.from_swap or settings.from_swap,
        model=measure.model or model,
        flags=flags.words,
        env=settings.env | measure.env,
    )
    return merged, project.root


def _from_swap(project: Project, name: str) -> _Layer:
    config = SwapConfig.of(project)
    entry, sampling = config.entry(name), sampling_in(config.parameters_for(name))
    command = entry.command(filled=True)
    flags = Flags.parse(command.arguments, f"The llama-swap entry {entry.id!r}")
    start = working_folder(project, entry.file)
    layer = _Layer(start / command.folder).changed(start / command.folder, None, flags, command.variables)
    return replace(layer, production=Production(entry, command.program, layer.flags, command.wrapper, start, sampling))


def _default_flags(facts: ModelFacts, env: dict[str, str]) -> Flags:
    """One slot, and not the model's whole context, which can be more than the cards hold."""
    context = str(min(facts.context or DEFAULT_CONTEXT, DEFAULT_CONTEXT))
    defaults = {"LLAMA_ARG_CTX_SIZE": ("-c", context), "LLAMA_ARG_N_PARALLEL": ("-np", "1")}
    return Flags(tuple(group for variable, group in defaults.items() if variable not in env))


def _tiny_model() -> Path:
    from llama_suffix.llama.tiny_model import tiny_model

    return tiny_model()


def with_inferred_drafter(flags: Flags, find: Callable[[str], Path]) -> Flags:
    """With no --spec-type, the server takes the type from the draft model. It would stop doing so beside suffix."""
    if flags.drafters:
        return flags
    if "--spec-draft-hf" in flags.names:
        raise Failure(
            "The flags name a draft repository and no --spec-type, so the drafter that they run is unknown.",
            f"Add the {SPEC_TYPE} that the server's log shows.",
        )
    inferred = [model_facts(find(name)).as_draft for name in flags.values(DRAFT_MODEL)[-1:]]
    return flags.with_drafters(filter(None, inferred)) if any(inferred) else flags


def model_drafters(flags: Flags) -> list[str]:
    return [name for name in flags.drafters if name.startswith("draft-")]


def with_suffix(flags: Flags) -> Flags:
    """The suffix drafter takes the place of the n-gram drafters."""
    return flags.with_drafters([SUFFIX, *model_drafters(flags)])


def is_ours_alone(name: str) -> bool:
    """A flag that a stock server does not know."""
    return name.startswith(("--spec-suffix-", "--no-spec-suffix-", "--spec-draft-head-"))


def as_stock(flags: Flags) -> Flags:
    return flags.without(is_ours_alone).with_drafters(name for name in flags.drafters if name != SUFFIX)


def card_environment(project: Project) -> dict[str, str]:
    """The variables that the user's servers run with, such as a device selector."""
    return configured_card_variables(project) | {name: str(value) for name, value in project.config.measure.env.items()}


def sycl_backend_wanted(project: Project) -> str:
    """Level Zero, unless the user's own selector asks for OpenCL alone."""
    selector = (os.environ | card_environment(project)).get("ONEAPI_DEVICE_SELECTOR", "").lower()
    asked = {term.strip().partition(":")[0] for term in selector.split(";") if "!" not in term}
    return OPENCL if asked == {OPENCL} else LEVEL_ZERO
