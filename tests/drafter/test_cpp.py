"""The series' own C++ tests, with their fuzzers, under AddressSanitizer and UBSan where the compiler has them."""

import os
from pathlib import Path

import pytest

from llama_suffix.core import process
from llama_suffix.replay.simulator import compile_against_tree

pytestmark = pytest.mark.real

PARTS = ["tree", "cache", "corpus", "predictor", "costs", "policy", "timer", "arbiter", "comparison", "drafter"]
PARTS += ["memory"]
PROGRAMS = [*(f"test-suffix-{part}" for part in PARTS), "test-draft-head-rows"]


@pytest.fixture(scope="module")
def programs(checkout):
    return compile_against_tree(checkout, "sanitized", Path(__file__).parent / "sanitized")


@pytest.mark.parametrize("name", PROGRAMS)
def test_cpp_tests_pass(programs, name):
    # The leak checker needs ptrace, which containers often forbid.
    env = programs.env | {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "detect_leaks=0")}
    done = process.run([programs.path(name)], env=env, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_cpp_test_is_left_out(programs, checkout):
    sources = checkout.workspace.tree.glob("tests/test-suffix-*.cpp")
    assert {source.stem.removeprefix("test-suffix-") for source in sources} == set(PARTS)
