"""Sampled replies follow the model's own distribution, whoever drafts and however the draft is verified."""

import math
import re
from collections import Counter
from functools import cache

import pytest

from llama_suffix.llama.tiny_model import Shape, write_model

from support.drafting import PROMPTS, WITH_MTP, complete, has_flag, statistics

pytestmark = pytest.mark.real

TOP_K, TEMPERATURE = 4, 1.5
SAMPLING = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": 1, "min_p": 0}
REPLIES, LENGTH = 120, 12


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


@pytest.mark.parametrize("way", ["greedy", "probabilistic"])
def test_tokens_come_as_often_as_the_model_says(start, staged_server, tmp_path, way):
    if way != "greedy" and not has_flag(staged_server, "--spec-draft-sampling"):
        pytest.skip("this llama.cpp does not sample its drafts")
    model = tmp_path / "wide.gguf"
    write_model(model, "F32", Shape(vocabulary=20_000))
    with start(*WITH_MTP, *([] if way == "greedy" else ["--spec-draft-sampling", way]), model=model) as server:
        drafted = [complete(server, PROMPTS[0], LENGTH, seed=seed, **SAMPLING) for seed in range(REPLIES)]
        seen = statistics(server)
    print(seen)
    assert sum(each["accepted"] for each in drafted) > REPLIES
    assert seen["other_call_ms"] > 0  # which only steering measures
    assert re.search(r"short draft head: \d+ MiB", server.log_text())

    with start(model=model) as plain:

        @cache
        def chances_after(before):
            reply = complete(plain, PROMPTS[0] + list(before), 1, n_probs=TOP_K)
            best = reply["completion_probabilities"][0]["top_logprobs"]
            weights = {each["id"]: math.exp(each["logprob"] / TEMPERATURE) for each in best}
            return {token: weight / sum(weights.values()) for token, weight in weights.items()}

        found = deviations([each["tokens"] for each in drafted], chances_after)
        print(found)
        assert max(map(abs, found.values())) < 4
        assert deviations([drafted[0]["tokens"]] * REPLIES, chances_after)["repeated"] > 4
