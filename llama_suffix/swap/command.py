"""The cmd of a llama-swap entry, taken apart around llama-server and put together again around another one."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from llama_suffix.core import command_line
from llama_suffix.core.command_line import Word
from llama_suffix.llama.environment import Wrapper
from llama_suffix.llama.flags import Flags

_PREFIXES = ("env", "taskset", "numactl", "nice", "ionice", "chrt", "stdbuf", "nohup", "prlimit", "exec", "call")
_SHELLS = ("sh", "bash", "dash", "zsh")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SCRIPT_WORD = re.compile(r"""\\\n|#.*|\d?[<>]+&?|[;&|\n]+|(?:[^\s;&|<>'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\[\s\S])*")+""")
_SEPARATOR = re.compile(r"[;&|\n]+")
OPERATOR = re.compile(r"[;&|\n]+$|\d?[<>]|#")  # a comment ends a command too


class Unsupported(Exception):
    """Why a command cannot be run with another server."""


@dataclass(frozen=True)
class ServerCommand:
    program: str
    arguments: list[str]
    wrapper: Wrapper = field(default_factory=Wrapper)
    env: list[str] = field(default_factory=list)  # the entry's
    folder: str = ""  # where the wrapper changes to
    after: tuple[str, ...] = ()  # redirections, as they were written
    spelling: dict[str, str] = field(default_factory=dict)  # of words whose quotes decide how they are expanded
    windows: bool = command_line.WINDOWS
    leading: tuple[str, ...] = ()  # an `env` at the very start, with what it sets

    @property
    def variables(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in [*self.env, *self.leading[1:]])

    def expanded(self) -> "ServerCommand":
        """With the variables that a shell would fill in."""
        if self.wrapper.script is None:
            return self

        def value(word: str) -> str:
            raw = self.spelling.get(word, "'")
            word = word if "'" in raw else os.path.expandvars(word)
            if "'" not in raw and re.search(r"[$`]", word.replace("${PORT}", "")):
                raise Unsupported("passes the server a value that only its shell knows")
            return str(Path(word).expanduser()) if raw.startswith("~") else word

        arguments = list(map(value, self.arguments))
        return replace(self, program=value(self.program), arguments=arguments, folder=value(self.folder))

    def text(self, server: Path, flags: Flags) -> str:
        """A cmd that runs `server` in the same way."""
        if self.wrapper.script is None:
            self.wrapper.check([str(server), *(word for word in flags.words if word not in self.arguments)])
            groups = [self.leading, self.wrapper.words_for(server), (str(server),), *flags.groups, self.after]
            return "".join(" ".join(map(self._spelled, group)) + "\n" for group in groups if group)
        words = [self.spelling.get(word) or command_line.join([word], windows=False) for word in flags.words]
        script = " ".join([self.wrapper.script_for(server), *words, *self.after])
        return command_line.join([*self.leading, *self.wrapper.words_for(server), script], windows=self.windows) + "\n"

    def _spelled(self, word: str) -> str:
        return self.spelling.get(word) or command_line.join([word], windows=self.windows)


def parse_command(cmd: str, *, windows: bool = command_line.WINDOWS) -> ServerCommand:
    """Raises ValueError on an open quote."""
    words = command_line.split(cmd, windows=windows)
    env = list(takewhile(_ASSIGNMENT.match, words[1:])) if _name(words[0]) == "env" else []
    leading = tuple(words[: 1 + len(env)]) if env else ()
    words = words[len(leading) :]
    place = next((place for place, word in enumerate(words) if _name(word) in (*_SHELLS, "cmd")), len(words))
    if place + 2 < len(words) and _only_passes_on(words[:place]):
        if _name(words[place]) != "cmd":
            return replace(_in_shell(words, place), leading=leading, windows=windows)
        words = [*words[:-1], *command_line.split(words[-1], windows=True)] if len(words) - place <= 4 else words
        start = next((at + 1 for at, word in enumerate(words) if word.lower() == "/c"), len(words))
        command = _around_server(words, words, start)
    else:
        command = _around_server(words, [""] * len(words), 0)
    written = command_line.words(command_line.blanked(cmd), windows=windows)
    spelling = {word.value: word.written for word in written if "${env." in word.written}
    return replace(command, leading=leading, spelling=spelling, windows=windows)


def _in_shell(outer: list[str], place: int) -> ServerCommand:
    if not re.fullmatch(r"-\w*c", outer[-2]) or not all(word.startswith("-") for word in outer[place + 1 : -1]):
        raise Unsupported("runs a script, in which the server's flags cannot be seen")
    found = script_words(outer[-1].strip())
    inner = _around_server([word.value for word in found], [word.written for word in found], 0)
    script = outer[-1].strip()[: found[len(inner.wrapper.words)].start]
    after = (outer[-1].strip()[found[-len(inner.after)].start :],) if inner.after else ()
    spelling = {word.value: word.written for word in found if re.search(r"[$`~]", word.written)}
    wrapper = replace(inner.wrapper, words=tuple(outer[:-1]), script=script)
    return replace(inner, wrapper=wrapper, after=after, spelling=spelling)


def script_words(script: str) -> list[Word]:
    """Those of a POSIX shell, with its operators."""
    found = (each for each in _SCRIPT_WORD.finditer(script) if each[0] != "\\\n")
    return [Word(raw[0] if OPERATOR.match(raw[0]) else shlex.split(raw[0])[0], raw[0], raw.start()) for raw in found]


def _around_server(words: list[str], written: list[str], first: int) -> ServerCommand:
    """Find the server among the commands that start at `first`. Only a word that is `written` bare is an operator."""
    breaks = [at + 1 for at, word in enumerate(written) if _SEPARATOR.fullmatch(word)]
    folder = ""
    for start, end in zip([first, *breaks], [*breaks, len(words)], strict=True):
        own = words[start:end]
        if own[:1] == ["cd"]:
            folder = str(Path(folder, next((word for word in own[1:] if word.lower() != "/d"), "")))
        place = next((at for at, word in enumerate(own) if is_server(word)), None)
        if place is not None and _only_passes_on(own[:place]):
            before, rest = words[: start + place], words[start + place + 1 :]
            arguments = rest[: len(list(takewhile(lambda word: not OPERATOR.match(word), written[len(before) + 1 :])))]
            if any(re.match(r"LLAMA_ARG_\w+=", word) for word in before):
                raise Unsupported("sets a LLAMA_ARG_ variable in its cmd and not under env")
            wrapper = Wrapper(tuple(before), written_for=Path(own[place]))
            return ServerCommand(own[place], arguments, wrapper, [], folder, tuple(rest[len(arguments) :]))
    raise Unsupported("does not start a program named llama-server, directly or through a known wrapper")


def is_server(word: str) -> bool:
    return bool(re.search(r"llama[-_]server", _name(word)))


def _only_passes_on(words: list[str]) -> bool:
    words = [word for word in words if not _ASSIGNMENT.match(word)]
    return not words or (_name(words[0]) in _PREFIXES and not {"docker", "podman", "ssh"} & set(map(_name, words)))


def _name(word: str) -> str:
    """Of the program that a word would start. That is no model file, and no value of a variable."""
    name = PureWindowsPath(word).name.lower()
    return "" if _ASSIGNMENT.match(word) or name.endswith(".gguf") else re.sub(r"\.(exe|cmd|bat)$", "", name)
