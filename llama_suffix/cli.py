"""The `llama-suffix` script: the same commands as `invoke`, for use outside a checkout."""

import os
from importlib.metadata import version

from invoke.program import Program

NAME = "llama-suffix"


def main() -> None:
    os.environ["LLAMA_SUFFIX_PROGRAM"] = NAME  # read when core.invocation is first imported
    from llama_suffix.tasks import collection

    Program(name=NAME, binary=NAME, version=version(NAME), namespace=collection()).run()
