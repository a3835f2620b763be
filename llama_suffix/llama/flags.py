"""Server flags as data: compare them, replace some, and show them without secrets or paths."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from llama_suffix.core import command_line, fingerprints
from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure

KnownFlags = Mapping[str, str]  # each flag in a server's --help, with the name that stands for all its spellings

MTP, SUFFIX = "draft-mtp", "suffix"
SPEC_TYPE = "--spec-type"
DRAFT_MODEL = "--spec-draft-model"
DRAFT_SAMPLING = "--spec-draft-sampling"
SUFFIX_KEYS = "--spec-suffix-keys"

# The flags that this package acts on. A server's --help adds the others.
_SYNONYMS = {
    "--model": "-m",
    "--agent": "-ag",
    "--alias": "-a",
    "--batch-size": "-b",
    "--cache-type-k": "-ctk",
    "--cache-type-v": "-ctv",
    "--ctx-size": "-c",
    "--device": "-dev",
    "--flash-attn": "-fa",
    "--mmproj": "-mm",
    "--n-gpu-layers": "-ngl --gpu-layers",
    "--parallel": "-np",
    "--split-mode": "-sm",
    "--tensor-split": "-ts",
    "--threads": "-t",
    "--threads-batch": "-tb",
    "--ubatch-size": "-ub",
    "--ui-config": "--webui-config",
    "--ui-config-file": "--webui-config-file",
    "--ui-mcp-proxy": "--webui-mcp-proxy",
    "--hf-repo": "-hf -hfr",
    "--hf-file": "-hff",
    "--hf-token": "-hft",
    "--docker-repo": "-dr",
    "--model-url": "-mu",
    "--lookup-cache-dynamic": "-lcd",
    "--verbose": "-v --log-verbose",
    "--log-verbosity": "-lv --verbosity",
    DRAFT_MODEL: "-md --model-draft",
    "--spec-draft-p-min": "--draft-p-min",
    "--spec-draft-ngl": "-ngld --gpu-layers-draft --n-gpu-layers-draft",
    "--spec-draft-type-k": "-ctkd --cache-type-k-draft",
    "--spec-draft-type-v": "-ctvd --cache-type-v-draft",
}
_LONG_NAME = {short: name for name, shorts in _SYNONYMS.items() for short in shorts.split()}

# The last two take JSON, which holds the keys of MCP servers.
SECRET = frozenset({"--api-key", "--hf-token", "--connect-code", "--mcp-servers-json", "--ui-config"})
TUNNEL = frozenset({"--connect", "--connect-code"})
# A measured server has no key, so it must offer neither programs, nor files, nor a way into the network.
_OPENS_THE_MACHINE = TUNNEL | {
    "--agent", "--tools", "--tools-runtime", "--allow-unauthenticated-tools", "--mcp-servers-config",
    "--ui-mcp-proxy", "--ui-mcp-proxy-allow-private-urls", "--ui-config-file",
    "--media-path", "--media-allow-private-urls", "--path", "--props",
}  # fmt: skip
# Files that production writes, which no experiment may share. A drafter's saved history would also warm a cold launch.
PRODUCTION_FILES = frozenset(
    {"--log-file", "--log-prompts-dir", "--slot-save-path", "--lookup-cache-dynamic", "--spec-suffix-cache-file"}
)
ADDRESS = frozenset({"--host", "--port", "--reuse-port"})
NOT_FOR_MEASURING = SECRET | PRODUCTION_FILES | ADDRESS | _OPENS_THE_MACHINE | {
    "--alias", "--api-key-file", "--api-prefix", "--ssl-key-file", "--ssl-cert-file", "--sleep-idle-seconds",
    "--log-disable", "--log-colors", "--log-jsonl", "--log-verbosity", "--verbose",
    "--spec-suffix-compare", "--spec-suffix-compare-n-max", "--spec-suffix-compare-p-min", SUFFIX_KEYS,
}  # fmt: skip
# What `tune` finds for stock. The suffix drafter decides at each step, so for it these are only limits.
LIMITS = ("--spec-draft-n-max", "--spec-draft-n-min", "--spec-draft-p-min")
_STEERED = {MTP, "draft-simple"}
# As ik_llama.cpp and older releases spell them.
_OTHER_TYPES = {"mtp": MTP, "draft": "draft-simple", "eagle3": "draft-eagle3", "dflash": "draft-dflash"}
_OLD_LIMITS = {"--draft-max": LIMITS[0], "--draft-n": LIMITS[0], "--draft": LIMITS[0], "--draft-min": LIMITS[1]}
_DFLASH_HEADS = ("draft-dflash2", "draft-dspark", "draft-lilicorr")

SAMPLER = re.compile(
    r"--(temp|top-|min-p|typical|xtc-|dry-|dynatemp-|mirostat|adaptive-|sampl|repeat-|(presence|frequency)-penalty)"
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
_VARIABLE = re.compile(r"\$[\w@]+|\$\{[\w.]+\}|%\w+%")


def chief_name(synonyms: Sequence[str]) -> str:
    """The one that this package acts on, if there is one."""
    own = [_LONG_NAME.get(name, name) for name in synonyms if name in _LONG_NAME or name in _SYNONYMS]
    ranked = sorted(
        synonyms, key=lambda name: (name not in NOT_FOR_MEASURING, not is_speculative(name), name[1] != "-")
    )
    return [*own, *ranked][0]


@dataclass(frozen=True)
class Flags:
    """Each group is a flag with its values, spelt as the user did. Whatever is made from them keeps `known`."""

    groups: tuple[tuple[str, ...], ...] = ()
    known: KnownFlags = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, flags: str | Sequence[str], origin: str = "The flags", known: KnownFlags | None = None) -> "Flags":
        try:
            # Flags copied from a web page come with no-break spaces.
            words = command_line.split(flags.replace("\xa0", " ")) if isinstance(flags, str) else flags
        except ValueError:
            raise Failure(f"{origin}: a quote is never closed.", "Close it.") from None
        groups: list[list[str]] = []
        empty = cls((), known or {})
        for word in words:
            awaits_key = bool(groups) and len(groups[-1]) == 1 and empty.long_name(groups[-1][0]) in SECRET
            if _FLAG.fullmatch(word) and not awaits_key:
                groups.append(word.split("=", 1))
            elif _VARIABLE.fullmatch(word) and (not groups or groups[-1][1:]):
                groups.append([word])  # it may hold flags, which must not go with the one before
            elif re.match(r"--?[A-Za-z][\w-]* ", word) and not awaits_key:
                raise Failure(
                    f"{origin}: {word.split()[0]} and its value are in one list item.", "Make each a separate item."
                )
            elif groups:
                groups[-1].append(word)
            else:
                raise Failure(f"{origin}: the first word is not a flag.", 'Write them as for llama-server: "-c 8192".')
        return empty.plus(*map(tuple, groups))

    def long_name(self, flag: str) -> str:
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        return _LONG_NAME.get(flag) or self.known.get(flag, flag)

    @property
    def words(self) -> list[str]:
        return [word for group in self.groups for word in group]

    @property
    def names(self) -> list[str]:
        return [self.long_name(group[0]) for group in self.groups]

    def values(self, name: str) -> list[str]:
        return [value for group in self.only(name.__eq__).groups for value in group[1:]]

    def only(self, wanted: Callable[[str], object]) -> "Flags":
        return replace(self, groups=tuple(group for group in self.groups if wanted(self.long_name(group[0]))))

    def without(self, unwanted: Callable[[str], object]) -> "Flags":
        return self.only(lambda name: not unwanted(name))

    def plus(self, *groups: tuple[str, ...]) -> "Flags":
        return replace(self, groups=self.groups + groups)

    def overridden_by(self, newer: "Flags") -> "Flags":
        """A newer flag replaces an older one. That includes --spec-type, whose values the server would combine."""
        older = replace(self, known=self.known or newer.known)
        names = [older.long_name(group[0]) for group in newer.groups]
        older = older.with_drafters([]) if SPEC_TYPE in names else older
        return older.without(names.__contains__).plus(*newer.groups)

    def ordered_as(self, older: "Flags") -> "Flags":
        """Each flag keeps the place and the spelling that it has in `older`, and the others come last."""
        rest, placed = list(self.groups), []
        for old, name in zip(older.groups, older.names, strict=True):
            changed = (each for each in rest if self.long_name(each[0]) == name and each not in older.groups)
            if group := old if old in rest else next(changed, None):
                rest.remove(group)
                placed.append((old[0], *group[1:]))
        return replace(self, groups=(*placed, *rest))

    @property
    def drafters(self) -> list[str]:
        written = [name.strip() for value in self.values(SPEC_TYPE) for name in value.partition(":")[0].split(",")]
        named = [_OTHER_TYPES.get(name, name if "$" in name else name.replace("_", "-")) for name in written]
        implied = ["ngram-mod"] if "--spec-default" in self.names else []
        return [name for name in dict.fromkeys(named + implied) if name not in ("none", "")]

    def with_drafters(self, drafters: Iterable[str]) -> "Flags":
        rest = self.without(lambda name: name in (SPEC_TYPE, "--spec-default"))
        names = ",".join(dict.fromkeys(drafters))
        return rest.plus((SPEC_TYPE, names)) if names else rest

    @property
    def model_drafters(self) -> list[str]:
        return [name for name in self.drafters if name.startswith("draft-")]

    def with_suffix(self, available: Sequence[str] = ()) -> "Flags":
        """The suffix drafter takes the place of the n-gram drafters, and of the limits of a model that it steers.

        With no other drafter it gets those that are `available`, since one that slows stock can pay when it is steered.
        """
        others = [name for name in self.drafters if not name.startswith("ngram-")]
        ours = self.with_drafters([SUFFIX, *(others or available)])
        limits = LIMITS if set(ours.model_drafters) <= _STEERED else ()
        return ours.without(lambda name: name in limits or name.startswith("--spec-ngram-"))

    def with_stock_drafting(self, settings: "Flags") -> "Flags":
        """For the official server: `settings` take the place of all that was tuned."""
        tuned = self.as_stock().with_drafters([])
        rest = tuned.without(lambda name: name in (*LIMITS, DRAFT_SAMPLING) or name.startswith("--spec-ngram-"))
        return rest.overridden_by(settings)

    def without_idle_draft_model(self) -> "Flags":
        """The server would load it all the same, and with no --spec-type draft from it."""
        return self if self.model_drafters else self.without(lambda name: name in (DRAFT_MODEL, "--spec-draft-hf"))

    def in_upstream_spelling(self) -> "Flags":
        """Another fork's `--spec-type mtp:n_max=3` is `--spec-type draft-mtp --spec-draft-n-max 3`."""
        flags = replace(self, groups=tuple((_OLD_LIMITS.get(name, name), *rest) for name, *rest in self.groups))
        for value in self.values(SPEC_TYPE):
            if Flags(((SPEC_TYPE, value),)).model_drafters:
                options = re.findall(r"[:,]([np])_(max|min)=([^,]*)", value)
                flags = flags.plus(*((f"--spec-draft-{kind}-{end}", number) for kind, end, number in options))
        is_foreign = set(",".join(self.values(SPEC_TYPE)).split(",")) - {"", "none", *self.drafters}
        return flags.with_drafters(self.drafters) if is_foreign else flags

    def as_stock(self) -> "Flags":
        stock = self.without(
            lambda name: name.startswith(("--spec-suffix-", "--no-spec-suffix-", "--spec-draft-head-"))
        )
        return stock.with_drafters(name for name in self.drafters if name != SUFFIX)

    def for_measuring(self) -> "Flags":
        if faking := [name for name in self.names if name.startswith("--spec-synth-")]:
            raise Failure(
                f"With {faking[0]}, the server accepts drafts by chance, so neither its speed nor its text is real.",
                "Take it out of the flags.",
            )
        return self.without(NOT_FOR_MEASURING.__contains__)

    def fingerprint(self) -> str:
        return fingerprints.of_values(self.identity())

    def identity(self) -> list[tuple[str, ...]]:
        """The same for any order or spelling of the same flags."""
        return sorted(((self.long_name(group[0]), *group[1:]) for group in self.groups), key=lambda group: group[0])

    def public(self) -> str:
        """For reports, which get shared: no keys, and files by their names alone."""
        return without_credentials(" ".join(map(without_folder, self.without(SECRET.__contains__).words)))

    def __str__(self) -> str:
        return command_line.join(self.without(SECRET.__contains__).words)


def dropped_limits(before: Flags, ours: Flags) -> list[str]:
    """The sentence that says so, if there are any."""
    dropped = before.only(lambda name: name in LIMITS and name not in ours.names)
    sentence = f"The suffix drafter runs without `{dropped}`, which was chosen for stock and would only limit it."
    return [sentence] if dropped.groups and SUFFIX in ours.drafters else []


def is_speculative(name: str) -> bool:
    return name.startswith(("--spec-", "--no-spec-"))


def drafter_family(name: str) -> str:
    """A server that is asked for draft-dflash may report the head that it found in the draft model."""
    return "draft-dflash" if name in _DFLASH_HEADS else name


def without_folder(value: str) -> str:
    is_path = re.match(r"[A-Za-z]:[\\/]|~|/|\\\\|[\w. -]+[\\/].*\.\w+$", value)
    return PureWindowsPath(value).name if is_path else value
