"""Finds the commands in messages, and says which of them could not be run as printed."""

import re
import shlex
from functools import cache

from invoke.exceptions import ParseError
from invoke.parser import Parser
from invoke.program import Program

from llama_suffix.core.command_line import WINDOWS
from llama_suffix.tasks import collection

OURS = ("invoke", "llama-suffix")
# What only the user knows.
PLACEHOLDERS = {"URL"}

_QUOTED = re.compile(r"`((?:invoke|llama-suffix|git) [^`]+)`")
_BARE = re.compile(r"^(?:next +| +)?((?:invoke|llama-suffix|git) [a-z-].*)", re.MULTILINE)


def commands_in(text):
    """Each as a list of words: those between backticks, and those that are a whole line, as the `next` of `status`."""
    lines = [*_QUOTED.findall(text), *(part for line in _BARE.findall(text) for part in line.split("; "))]
    return [shlex.split(line.replace("\\", "\\\\") if WINDOWS else line) for line in lines]


@cache
def contexts():
    return collection().to_contexts()


def fault_of(argv):
    try:
        Parser(contexts(), Program().initial_context).parse_argv(argv[1:])
    except ParseError as error:
        return str(error)
    unfilled = [word for word in argv if re.fullmatch(r"[A-Z]{1,8}(\.[a-z]+)?", word) and word not in PLACEHOLDERS]
    return f"{unfilled[0]} is a placeholder" if unfilled else None


def faults_in_hints(output):
    hints = "\n".join(re.findall(r"^(?:next|notice):.*", output, re.MULTILINE))
    return [(argv, fault) for argv in commands_in(hints) if argv[0] in OURS and (fault := fault_of(argv))]
