"""Compares a card's results with the CPU's at every batch size and rollback depth that the drafter uses.

Back ends choose their kernels by batch size and weight type, and stock never runs most of these sizes. The server's
API shows the logits of no drafted token, so a small program of ours, which every stage holds, does the decoding.
"""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llama_suffix.core import console, process
from llama_suffix.core.errors import Failure
from llama_suffix.llama.server import interlock
from llama_suffix.llama.server_files import executable_name
from llama_suffix.llama.tiny_model import tiny_model
from llama_suffix.toolchain.cmake import CMakeBuild, CompileFailure

CHECKER = "batch-check"
CMAKE_OPTIONS = {"CMAKE_PROJECT_llama.cpp_INCLUDE": Path(__file__).with_name(f"{CHECKER}.cmake").as_posix()}
NOT_COMPARED = f"This stage has no {CHECKER}, so the card's results were not compared with the CPU's."
LARGEST_BATCH, WINDOW = 256, 31  # the largest with the drafter's default options

# How far a token's logits may lie from the CPU's, as a share of their length. Logits that are simply wrong lie at
# about 1. Rounding is larger on quantised weights, where each back end also quantises the activations its own way.
TOLERANCES = {"F32": 0.1, "Q8_0": 0.4, "Q4_0": 0.4}

_TIMEOUT = 900
_CASES = {
    "batch": "batches of {} tokens",
    "rollback": "taking back {} drafted tokens",
    "checkpoint": "taking back {} drafted tokens through a checkpoint",
}


def compile_checker(build: CMakeBuild) -> list[str]:
    """The checker's name, or nothing where a newer llama.cpp has changed the functions that it calls."""
    try:
        build.compile([CHECKER])
    except CompileFailure:
        console.warn(f"{CHECKER} does not compile; see {build.log}. Update llama-suffix, and build with --recheck.")
        return []
    return [CHECKER]


def compare_with_cpu(stage: Path, logs: Path, env: process.Env) -> dict[str, Any] | None:
    """What the manifest records. Raises a failure that names each size and depth at which the card is wrong."""
    checker = stage / executable_name(CHECKER)
    if not checker.exists():
        return None
    console.note("Comparing the card's results with the CPU's ...")
    errors = {weights: _errors(checker, weights, logs / f"smoke-batches-{weights}.log", env) for weights in TOLERANCES}
    if faults := [fault for weights, found in errors.items() for fault in _faults(weights, found)]:
        raise Failure(
            "\n  ".join(["The card computes other results than the CPU, by more than rounding explains:", *faults]),
            "Do not serve from this build. Update the card's driver, or build with another compiler or other options.",
        )
    largest = {weights: round(max(found.values()), 4) for weights, found in errors.items()}
    return {"largest_batch": LARGEST_BATCH, "window": WINDOW, "largest_error": largest}


def _errors(checker: Path, weights: str, log: Path, env: process.Env) -> dict[tuple[str, int], float]:
    model = tiny_model(weights)
    log.parent.mkdir(parents=True, exist_ok=True)
    # A relative name, since a C++ main() on Windows cannot be given every path.
    argv: process.Argv = [checker, model.name, str(LARGEST_BATCH), str(WINDOW)]
    with (
        log.open("wb") as stream,
        process.spawn(argv, cwd=model.parent, env=env, stderr=stream) as child,
        interlock.covering(child),
    ):
        output = process.output_of(child, CHECKER, _TIMEOUT)[0].decode(errors="replace")
    interlock.check()
    # A back end may print to the same stream, between these lines.
    begun, cases = re.findall(r"(?m)^begin (\w+) (\d+)", output), re.findall(r"(?m)^result (\w+) (\d+) (\S+)", output)
    if child.returncode or not cases:
        during = _CASES[begun[-1][0]].format(begun[-1][1]) if len(begun) > len(cases) else "its start or end"
        end = process.tail(log.read_text(encoding="utf-8", errors="replace"))
        raise Failure(
            f"{CHECKER} exited with {child.returncode} during {during}, on {weights} weights:\n{end}", f"Read {log}."
        )
    return {(kind, int(tokens)): float(error) for kind, tokens, error in cases}


def _faults(weights: str, errors: dict[tuple[str, int], float]) -> list[str]:
    """Only the first kind of case that fails is named, since a rollback also runs batches."""
    for kind, description in _CASES.items():
        if wrong := [size for (each, size), error in errors.items() if each == kind and error > TOLERANCES[weights]]:
            return [f"on {weights} weights, {description.format(_as_ranges(wrong))}"]
    return []


def _as_ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ", ".join(f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans)
