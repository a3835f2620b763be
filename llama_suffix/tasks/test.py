"""test: the project's own checks."""

import sys

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.tasks.arguments import find_project, flag
from llama_suffix.tasks.command import command


@command()
def test(quick: bool = flag("Take under two minutes, with no build and no network.", False)) -> None:
    """Run ruff, mypy, the check of layers, the drift check, the real build and the tests."""
    from llama_suffix.core import process

    root = find_project().root
    if not (root / "tests").is_dir():
        raise Failure(f"{root} has no tests.", f"Run `{PROGRAM} test` in a checkout of llama-suffix.")
    checks = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports", "--no-cache"]]
    real = [["invoke", "check"], ["invoke", "build", "--profile", "cpu"]]
    pytest = ["pytest", "-n", "auto", "--dist", "loadfile"]  # the tests of one file can share a real server
    if quick:
        pytest = ["pytest", "-n", "6", "--dist", "worksteal", "-m", "quick"]  # they often wait, so they share cores
    for name, *arguments in (*checks, *([] if quick else real), pytest):
        console.note(f"$ {' '.join([name, *arguments])}")
        program = process.find_program(name) or name
        with process.spawn([program, *arguments], cwd=root, stdout=sys.stdout.buffer) as child:
            if child.wait():
                raise Failure(f"{name} failed.", "Correct what it reports above.")
