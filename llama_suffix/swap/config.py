"""The user's llama-swap config, read as llama-swap reads it, and which of its models run together."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from llama_suffix.core import command_line
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import read_text
from llama_suffix.swap.command import ServerCommand, Unsupported, parse_command
from llama_suffix.swap.edits import MACRO

MAX_CONFIG_BYTES = 1 << 20

ENV_MACRO = re.compile(r"\$\{env\.([A-Za-z_]\w*)\}")
# llama-swap fills in ${env.X} before it parses, so one may stand bare in a list such as [${env.KEY}].
# We parse first, with a plain word of the same length in its place, and so need only the variables that we use.
_MASKED_ENV_MACRO = re.compile("\u00abenv\u00bb\\.([A-Za-z_]\\w*)\u00bb")
_GROUP_SECTIONS = (("groups",), ("routing", "router", "settings", "groups"))
_YAML_FALSE = ("false", "no", "off", "n")  # llama-swap's parser takes the old spellings too


def masked(text: str) -> str:
    """A tab after a word becomes a space, since only llama-swap's parser takes one there."""
    text = re.sub(r"(?<=\S)[ \t]+", lambda gap: " " * len(gap[0]), text)
    return ENV_MACRO.sub("\u00abenv\u00bb.\\1\u00bb", text)


def _unmasked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unmasked(str(key)): _unmasked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_unmasked(each) for each in value]
    return _MASKED_ENV_MACRO.sub(r"${env.\1}", value) if isinstance(value, str) else value


def parse(text: str, origin: Path) -> dict[str, Any]:
    try:
        document = _unmasked(YAML(typ="safe", pure=True).load(masked(text)))
    except (YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = error.problem_mark if isinstance(error, MarkedYAMLError) else None
        what = "repeats a key" if isinstance(error, DuplicateKeyError) else "is not valid YAML"
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise Failure(f"{origin} {what}{where}.", "Correct that place in the file.") from None
    if not isinstance(document, dict | None):
        raise Failure(f"{origin} is not a llama-swap config.", "Point swap.config at the file that llama-swap reads.")
    return document or {}


def with_environment(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise Failure(
                f"The llama-swap config uses the variable {found[1]}, which is not set here.",
                "Set it as it is set for llama-swap.",
            )
        return os.environ[found[1]]

    return ENV_MACRO.sub(value, text)


def section(document: Any, *keys: str) -> dict[str, Any]:
    """The mapping under `keys`, empty where there is none."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


@dataclass(frozen=True)
class Entry:
    """One model. In `cmd` and `env`, ${PORT}, ${MODEL_ID} and ${env.X} are not yet filled in."""

    id: str
    file: Path
    fields: dict[str, Any]
    cmd: str
    env: list[str]
    ttl: int  # with globalTTL applied; 0 for none
    has_several_keys: bool  # in llama-swap's apiKeys
    macros: dict[str, str]  # the global ones and its own
    windows: bool = command_line.WINDOWS  # whose rules of quoting hold

    def filled(self, text: str) -> str:
        return with_environment(text.replace("${MODEL_ID}", self.id))

    def command(self, *, filled: bool) -> ServerCommand:
        where = f"The llama-swap entry {self.id!r} in {self.file}"
        try:
            command = parse_command(self.filled(self.cmd) if filled else self.cmd, windows=self.windows)
            env = list(map(self.filled, self.env)) if filled else self.env
            return replace(command.expanded() if filled else command, env=env)
        except ValueError:
            raise Failure(f"{where} has a quote that is never closed.", "Correct its cmd.") from None
        except Unsupported as reason:
            raise Failure(
                f"{where} {reason}.",
                "docs/llama-swap.md lists the commands that work. For a measurement, you can give --model and --flags.",
            ) from None


@dataclass(frozen=True)
class SwapConfig:
    documents: dict[Path, dict[str, Any]]

    @classmethod
    def of(cls, project: Project) -> "SwapConfig":
        """Its files, in the order that llama-swap merges them."""
        settings = project.config.swap
        found = sorted(project.path(settings.config_dir).iterdir()) if settings.config_dir else []
        files = [project.path(settings.config)] if settings.config else []
        files += [path for path in found if path.suffix in (".yml", ".yaml") and path.is_file()]
        if not files:
            raise Failure(
                "No llama-swap config is known.",
                'Put its path in fork.local.toml, under [swap], as config = "..." or config_dir = "...".',
            )
        return cls({path: parse(read_text(path, MAX_CONFIG_BYTES), path) for path in files})

    def merged(self, *keys: str) -> dict[str, Any]:
        return {name: each for document in self.documents.values() for name, each in section(document, *keys).items()}

    def file_with(self, *keys: str) -> Path | None:
        return next((path for path, each in self.documents.items() if keys[-1] in section(each, *keys[:-1])), None)

    def expanded(self, text: object, id: str | None = None) -> str:
        """With the global macros filled in, and with those of the model `id`."""
        macros = self.merged("macros")
        return expand(str(text), {"MODEL_ID": id} | macros | self.merged("models", id, "macros") if id else macros)

    def _api_keys(self) -> list[str]:
        return [self.expanded(key) for each in self.documents.values() for key in strings(each.get("apiKeys"))]

    def api_key(self) -> str | None:
        return next(map(with_environment, self._api_keys()), None)

    def names_of(self, id: str) -> list[str]:
        """Each key of setParamsByID is an alias too."""
        fields = section(self.merged("models"), id)
        aliases = [*strings(fields.get("aliases")), *section(fields, "filters", "setParamsByID")]
        return [id, *(self.expanded(alias, id) for alias in aliases)]

    def parameters_for(self, name: str) -> dict[str, Any]:
        """What the filters set in each request that asks for this name."""
        id = self.real_id(name) or name
        filters = section(self.merged("models"), id, "filters")
        by_name = {self.expanded(key, id): each for key, each in section(filters, "setParamsByID").items()}
        return section(filters, "setParams") | section(by_name, name)

    def real_id(self, name: str) -> str | None:
        models = self.merged("models")
        return name if name in models else next((id for id in models if name in self.names_of(id)), None)

    def entry(self, name: str) -> Entry:
        id = self.real_id(name)
        file = self.file_with("models", id) if id else None
        if id is None or file is None:
            known = ", ".join(self.merged("models")) or "none"
            raise Failure(f"The llama-swap config has no model {name!r}.", f"Use one of its models: {known}.")
        fields = section(self.documents[file], "models", id)
        macros = {name: _spelt(each) for name, each in (self.merged("macros") | section(fields, "macros")).items()}
        where = f"The llama-swap entry {id!r} in {file}"
        lines = cmd.split("\n") if isinstance(cmd := fields.get("cmd"), str) else []
        cmd = expand("\n".join(line for line in lines if not line.strip().startswith("#")), macros)
        if not cmd.strip():
            raise Failure(f"{where} has no cmd.", "Choose an entry that starts llama-server.")
        if unknown := sorted(set(MACRO.findall(cmd)) - {"PORT", "MODEL_ID"}):
            raise Failure(f"{where} uses the unknown macro ${{{unknown[0]}}}.", "Define it above its first use.")
        env = [expand(each, macros) for each in strings(fields.get("env"))]
        if not isinstance(fields.get("env"), list | None) or any("=" not in each for each in env):
            raise Failure(f"{where} has an env that is not a list of NAME=value.", "Correct the entry.")
        ttls = [expand(str(each), macros) for each in (fields.get("ttl"), self.merged().get("globalTTL"), 0)]
        ttl = int(next(filter(str.isdecimal, ttls)))
        return Entry(id, file, fields, cmd, env, ttl, len(set(self._api_keys())) > 1, macros)


def strings(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []


def expand(text: str, macros: dict[str, Any]) -> str:
    # Last first, so that a macro can use those above it.
    for name, value in reversed(macros.items()):
        text = text.replace(f"${{{name}}}", _spelt(value))
    return text


def _spelt(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Group:
    keys: tuple[str, ...] = ()  # that lead to it; none for the default group
    swap: bool = True
    exclusive: bool = True
    persistent: bool = False


def router_of(config: SwapConfig) -> str:
    return str(config.merged("routing", "router").get("use") or ("matrix" if config.merged("matrix") else "group"))


def group_of(config: SwapConfig, id: str) -> Group:
    for keys in _GROUP_SECTIONS:
        for name in (groups := config.merged(*keys)):
            fields = section(groups, name)
            if id in strings(fields.get("members")):
                given = (key for key in ("swap", "exclusive", "persistent") if fields.get(key) is not None)
                return Group((*keys, name), **{key: str(fields[key]).lower() not in _YAML_FALSE for key in given})
    return Group()


def may_evict(config: SwapConfig, model: str, loaded: str) -> bool:
    """Whether loading `model` may unload another. Only a matrix's own solver knows that for certain."""
    own, other = group_of(config, model), group_of(config, loaded)
    if router_of(config) != "group":
        return True
    return own.swap if own.keys == other.keys else own.exclusive and not other.persistent


def places_naming(config: SwapConfig, id: str) -> list[str]:
    """Where the config would be invalid without that model, apart from its group."""
    settings = ("routing", "router", "settings")
    parts = {f"the profile {name!r}": each for name, each in config.merged("profiles").items()}
    parts = {place: list(section(each, "pins").values()) for place, each in parts.items()}
    parts |= {
        f"the selector {name!r}": section({name: each}, name).get("targets")
        for name, each in config.merged("selectors").items()
    }
    parts["the matrix"] = [config.merged("matrix"), config.merged(*settings, "matrix")]
    parts["the scheduler"] = config.merged("routing", "scheduler")
    names = set(config.names_of(id))
    return [place for place, part in parts.items() if names & {config.expanded(word) for word in _words(part)}]


def _words(part: Any) -> Iterator[str]:
    if isinstance(part, dict | list):
        for each in [*part, *part.values()] if isinstance(part, dict) else part:
            yield from _words(each)
    elif part is not None:
        yield str(part)
        yield from str(part).translate(str.maketrans("()&|", "    ")).split()  # the terms of a matrix set
