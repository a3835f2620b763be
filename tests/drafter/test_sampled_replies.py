"""Sampled replies follow the model's own distribution, whoever drafts and however the draft is verified."""

import math
import re
import shutil
import sys
from collections import Counter
from functools import cache

import pytest

from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import serve
from llama_suffix.llama.tiny_model import Shape, write_model
from llama_suffix.llama.tiny_model import tiny_model as write_tiny_model

from support import card_stand_in
from support.drafting import PROMPTS, WITH_MTP, complete, has_flag, statistics

pytestmark = pytest.mark.real

TOP_K, TEMPERATURE = 4, 1.5
SAMPLING = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": 1, "min_p": 0}
REPLIES, LENGTH = 120, 12
DRAWN = ("--spec-draft-sampling", "probabilistic")


def deviations(replies, chances_after):
    """For each kind of token, how many standard deviations its count is from the model's expectation."""
    surplus, variance, latest = Counter(), Counter(), {}
    for reply in replies:
        for at, token in enumerate(reply):
            before = tuple(reply[:at])
            chances = chances_after(before)
            assert token in chances
            # A fault would favour what MTP drafts, which is mostly the likeliest token, or what history drafts.
            kinds = {f"rank {rank}": each for rank, each in enumerate(chances)} | {"repeated": latest.get(before[-2:])}
            for kind, favoured in kinds.items():
                chance = chances.get(favoured, 0)
                surplus[kind] += (token == favoured) - chance
                variance[kind] += chance * (1 - chance)
            latest[before[-2:]] = token
    assert min(variance.values()) > 20
    return {kind: surplus[kind] / math.sqrt(variance[kind]) for kind in surplus}


def sample(server):
    return [complete(server, PROMPTS[0], LENGTH, seed=seed, **SAMPLING)["tokens"] for seed in range(REPLIES)]


def assert_follow_the_model(replies, plain):
    @cache
    def chances_after(before):
        reply = complete(plain, PROMPTS[0] + list(before), 1, n_probs=TOP_K)
        best = reply["completion_probabilities"][0]["top_logprobs"]
        weights = {each["id"]: math.exp(each["logprob"] / TEMPERATURE) for each in best}
        return {token: weight / sum(weights.values()) for token, weight in weights.items()}

    found = deviations(replies, chances_after)
    print(found)
    assert max(map(abs, found.values())) < 4.5
    assert deviations([replies[0]] * REPLIES, chances_after)["repeated"] > 4.5


def require_drawn_drafts(server_program):
    if not has_flag(server_program, DRAWN[0]):
        pytest.skip("this llama.cpp does not sample its drafts")


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is an ELF library")
@pytest.mark.parametrize("way", [(), DRAWN], ids=["greedy", "drawn"])
def test_steered_drafts_with_the_short_head(start, served_project, staged_server, tmp_path, way):
    if way:
        require_drawn_drafts(staged_server)
    model = tmp_path / "wide.gguf"
    write_model(model, "F32", Shape(vocabulary=20_000))
    # Drafts hardly pay on a CPU, so the stand-in makes a step dear, as it is on a card.
    stage = shutil.copytree(staged_server.parent, tmp_path / "stage")
    card_stand_in.install(served_project, stage)
    flags = [*WITH_MTP, *way, "-c", "2048", "-np", "1", "-t", "1", "-ngl", "99", "--fit", "off"]
    env = bare_environment({"STAND_IN_STEP_MS": "20"})
    with serve(stage / staged_server.name, model, flags, tmp_path / "server.log", env=env) as server:
        replies, seen = sample(server), statistics(server)
    print(seen)
    assert re.search(r"short draft head: \d+ MiB", server.log_text())
    assert seen["other_call_ms"] > 0  # which only steering measures
    assert seen["other"]["accepted"] > REPLIES
    assert seen["drawn"]["accepted"] > REPLIES / 2 if way else seen["drawn"]["drafted"] == 0
    with start(model=model) as plain:
        assert_follow_the_model(replies, plain)


def test_drawn_drafts_that_are_restored_after_each_rejection(start, staged_server):
    require_drawn_drafts(staged_server)
    drafters = ("--spec-type", "suffix,draft-simple", "-md", write_tiny_model("Q4_0"), "--spec-suffix-policy", "fixed")
    with start(*drafters, *DRAWN) as server:
        replies = sample(server)
        assert statistics(server)["restore_ms"] > 0
    with start() as plain:
        assert_follow_the_model(replies, plain)
