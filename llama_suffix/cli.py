"""The `llama-suffix` script: the same commands as `invoke`, for use outside a checkout."""

from importlib.metadata import version

from invoke.program import Program

from llama_suffix.tasks import collection


def main() -> None:
    Program(name="llama-suffix", binary="llama-suffix", version=version("llama-suffix"), namespace=collection()).run()
