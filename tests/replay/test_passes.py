"""Replay splits a batch into the passes over the weights that a real server makes of it."""

import pytest

from llama_suffix.core import process
from llama_suffix.replay.simulator import REPLAY_SOURCES, compile_against_tree

from support.passes import steps_of
from support.tiny_variants import write_counter

pytestmark = pytest.mark.real

UNSURE_MTP = ("--spec-type", "draft-mtp", "--spec-draft-n-max", 7, "--spec-draft-p-min", 0.9999)
LONG_COPIES = ("--spec-ngram-mod-n-match", 4, "--spec-ngram-mod-n-min", 1, "--spec-ngram-mod-n-max", 12)


@pytest.fixture(scope="module")
def assert_split_alike(checkout):
    programs = compile_against_tree(checkout, "replay", REPLAY_SOURCES)

    def simulated(window, slots):
        argv = [programs.path("replay"), "--passes", *map(str, (window, *slots))]
        return tuple(map(int, process.run(argv, env=programs.env).stdout.split()))

    def check(steps, window):
        different = set(steps)
        assert sum(len(set(step.slots)) > 1 for step in different) >= 10
        assert {step for step in different if step.passes != simulated(window, step.slots)} == set()

    return check


@pytest.mark.parametrize(
    ("flags", "window", "busy"),
    [
        (UNSURE_MTP, 7, 8),
        (("--spec-type", "ngram-mod,draft-mtp", *LONG_COPIES), 3, 4),
        (("--spec-type", "ngram-mod", *LONG_COPIES), 0, 4),
    ],
    ids=["within the window", "beyond the window", "no window"],
)
def test_a_hybrid_model(assert_split_alike, either_server, tiny_model, tmp_path, flags, window, busy):
    assert_split_alike(steps_of(either_server, tiny_model, flags, tmp_path / "server.log", busy), window)


def test_an_attention_model(assert_split_alike, either_server, tmp_path):
    model, flags = write_counter(tmp_path / "counter.gguf", distraction=2.0), ("--spec-type", "ngram-mod", *LONG_COPIES)
    assert_split_alike(steps_of(either_server, model, flags, tmp_path / "server.log"), -1)
