"""The `llama-suffix` script: the same commands as `invoke`, for use outside a checkout."""

import os
from collections.abc import Sequence
from importlib.metadata import version

from invoke.program import Program

NAME = "llama-suffix"
EVERYDAY = ("status", "captures", "rebase", "build", "gate", "bench", "promote", "rollback")


def list_commands(self: Program, pairs: Sequence[tuple[str, str | None]], extra: str = "") -> None:
    """Takes the place of Invoke's `display_with_columns`, since Invoke has no setting for the order of its list."""
    others = dict(pairs)
    print("Everyday commands, in the order of use:\n")
    self.print_columns([(name, others.pop(name)) for name in EVERYDAY if name in others])
    print("Other commands:\n")
    self.print_columns(list(others.items()))
    print("Put --help before a command to see its flags.\n")


class Script(Program):
    display_with_columns = list_commands

    def print_help(self) -> None:
        self.list_tasks()
        print(f"Usage: {NAME} [options] COMMAND [flags] ...\n")
        self.print_columns(self.initial_context.help_tuples())


def main() -> None:
    os.environ["LLAMA_SUFFIX_PROGRAM"] = NAME  # read when core.errors is first imported
    from llama_suffix.tasks import collection

    Script(name=NAME, binary=NAME, version=version(NAME), namespace=collection()).run()
