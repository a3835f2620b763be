"""Whatever clients do, the real server answers with a drafter as it does with none."""

import json
import random
from typing import NamedTuple

import pytest

from llama_suffix.llama.tiny_model import tiny_model as write_tiny_model

from support.drafting import EAGER, EXACT, PROMPTS, SUFFIX, WITH_MTP, complete, statistics, token_file
from support.series_tests import NEEDS_IMPORT_LIBRARIES, SeriesTest
from support.tiny_variants import FIRST_WORD, LAST_WORD, ring, write_counter

pytestmark = pytest.mark.real

STOP_WORDS = ["77", "31 ", "5 w9"]
DRAFTERS = {
    "fixed": (*SUFFIX, "--spec-suffix-policy", "fixed"),
    "eager with mtp": (*WITH_MTP, *EAGER),
    "cost": SUFFIX,
    "cost with mtp": WITH_MTP,
    "mtp alone": ("--spec-type", "draft-mtp"),
}


class Outcome(NamedTuple):
    replies: list
    drafted: int
    accepted: int


def cancel_after_one_piece(server, prompt):
    body = {"prompt": prompt, "n_predict": 300, "temperature": 0, "stream": True}
    with server.session.post(f"{server.url}/completion", json=body, stream=True, timeout=120) as response:
        assert json.loads(next(response.iter_lines()).removeprefix(b"data: "))["tokens"]


def traffic(server, seed, new_prompt, count, cached_share, moves_slots=False):
    """Rounds of chats, many more at once than there are slots. Some chats go on from the reply before."""
    chance, replies, drafted, accepted = random.Random(seed), [], 0, 0
    pool = [new_prompt(chance) for _ in range(10)]
    for _ in range(3):
        prompts = [chance.choice(pool) for _ in range(24)]
        cancel_after_one_piece(server, chance.choice(pool))
        body = {"prompt": prompts, "n_predict": count, "temperature": 0, "return_tokens": True}
        body |= {"stop": chance.sample(STOP_WORDS, chance.randrange(4)), "cache_prompt": chance.random() < cached_share}
        body |= {"ignore_eos": True}
        response = server.session.post(f"{server.url}/completion", json=body, timeout=120)
        assert response.ok, response.text
        if moves_slots:
            for action, slot in zip(("save", "restore"), chance.sample(range(4), 2), strict=True):
                assert server.session.post(f"{server.url}/slots/{slot}?action={action}", json={"filename": "s"}).ok
        answers = sorted(response.json(), key=lambda each: each["index"])
        replies += [each["tokens"] for each in answers]
        drafted += sum(each["timings"].get("draft_n", 0) for each in answers)
        accepted += sum(each["timings"].get("draft_n_accepted", 0) for each in answers)
        turns = [[*prompt, *each["tokens"], FIRST_WORD] for prompt, each in zip(prompts, answers, strict=True)]
        pool += [turn for turn in turns[-5:] if len(turn) < 200]
    return Outcome(replies, drafted, accepted)


def assert_like_plain_decoding(outcome_with, drafters):
    plain = outcome_with()
    outcomes = {name: outcome_with(*flags) for name, flags in drafters.items()}
    assert [name for name, each in outcomes.items() if each.replies != plain.replies] == []
    assert [name for name, each in outcomes.items() if not each.drafted > each.accepted > 0] == []


def test_busy_slots_on_a_hybrid_model(start, tmp_path):
    def new_prompt(chance):
        return [chance.randrange(FIRST_WORD, LAST_WORD) for _ in range(chance.choice([3, 20, 60]))]

    def replies(*flags):
        caches = ("--cache-ram", 64, "--slot-save-path", tmp_path)
        with start(*EXACT, "-c", 4096, "-np", 4, "-kvu", *caches, *flags) as server:
            found = traffic(server, 2, new_prompt, 60, 0.7, moves_slots=True)
            assert "restored context checkpoint" in server.log_text()
            return found

    assert_like_plain_decoding(replies, DRAFTERS)


def test_busy_slots_whose_contexts_shift(start, counter, tmp_path):
    model = write_counter(tmp_path / "distracted.gguf", distraction=2.0)

    def replies(*flags):
        with start(*EXACT, "-c", 768, "-np", 3, "--context-shift", *flags, model=model) as server:
            # No cache: what a shifted context leaves in it depends on the slot, and so on timing.
            found = traffic(server, 3, lambda chance: ring(chance.randrange(200), chance.choice([3, 230])), 60, 0)
            assert "context shift" in server.log_text()
            return found

    with_model = ("--spec-type", "suffix,draft-simple", "-md", counter)
    assert_like_plain_decoding(replies, {"fixed": DRAFTERS["fixed"], "cost": SUFFIX, "draft model": with_model})


SAMPLERS_WITH_A_STATE = {
    "adaptive_p": {"samplers": ["top_k", "temperature", "adaptive_p"], "adaptive_target": 0.6},
    "xtc": {"xtc_probability": 0.2, "xtc_threshold": 0.01},
    "mirostat": {"mirostat": 1},
    "mirostat 2": {"mirostat": 2},
    "penalties": {"repeat_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    "dry": {"dry_multiplier": 0.8, "dry_allowed_length": 1},
    "on the back end": {"backend_sampling": True},
}


def test_seeded_samplers_go_on_after_a_restore_as_if_there_were_none(start):
    def replies(server, options):
        options = options | {"temperature": 1.0, "logit_bias": [[token, False] for token in range(FIRST_WORD)]}
        return [complete(server, PROMPTS[0], 25, seed=seed, **options)["tokens"] for seed in range(12)]

    with start(*EXACT) as server:
        plain = {name: replies(server, options) for name, options in SAMPLERS_WITH_A_STATE.items()}
    with start(*EXACT, *SUFFIX, *EAGER, "--spec-suffix-window", 0, "--spec-suffix-n-max", 12) as server:
        assert [
            name for name, options in SAMPLERS_WITH_A_STATE.items() if replies(server, options) != plain[name]
        ] == []
        assert "restore_ms" in statistics(server)
    assert all(len(set(map(tuple, each))) > 6 for each in plain.values())


def test_a_hybrid_draft_model_that_errs(start, plain):
    with start("--spec-type", "suffix,draft-simple", "-md", write_tiny_model("Q4_0"), *EAGER) as server:
        reply = complete(server, PROMPTS[0], 150)
    assert reply["tokens"] == plain[0]
    assert reply["drafted"] > reply["accepted"] > 0


@NEEDS_IMPORT_LIBRARIES
def test_the_series_own_test_of_moved_rollback_snapshots(served_project, staged_server, tiny_model, tmp_path):
    moves = SeriesTest(served_project, staged_server, "state-moves", tmp_path)
    for way in ("0", "1"):
        moves.run(tiny_model, LLAMA_RS_SNAPSHOTS=way)


@pytest.mark.parametrize("post_sampling", [False, True])
def test_drafted_tokens_have_their_probabilities(start, post_sampling):
    options = {"n_probs": 3, "post_sampling_probs": post_sampling, "temperature": 0.9, "seed": 1}
    replies = []
    for flags in ((), (*WITH_MTP, *EAGER)):
        with start(*EXACT, *flags) as server:
            complete(server, PROMPTS[0], 60)
            replies.append(complete(server, PROMPTS[0], 60, **options))
    value = "prob" if post_sampling else "logprob"
    plain, drafted = (
        [
            (one["id"], one[value])
            for each in reply["completion_probabilities"]
            for one in (each, *each[f"top_{value}s"])
        ]
        for reply in replies
    )
    assert replies[1]["accepted"] > 10
    assert drafted == [(token, pytest.approx(chance, abs=1e-3)) for token, chance in plain]


@pytest.mark.parametrize(("longest", "window"), [(7, 7), (24, 7), (7, 0)], ids=["window", "checkpoint", "no window"])
def test_a_stop_word_inside_a_draft_keeps_the_prompt_cache(start, tmp_path, longest, window):
    prompt = ring(0, 200)
    with start(*EXACT) as server:
        text = complete(server, prompt, 120)["tokens"]
        # Each step yields longest + 1 tokens, and the word must not be a step's last, nor begin a longer word.
        inside = (at for at in range(30, 120) if 0 < at % (longest + 1) < 5 and text[at] >= FIRST_WORD + 103)
        stop_at = next(at for at in inside if text.index(text[at]) == at)
        next_turn = [*prompt, *text[:stop_at], FIRST_WORD, FIRST_WORD]
        expected = complete(server, next_turn, 20)["tokens"]
    corpus = token_file(tmp_path / "c.bin", [*prompt[-8:], *text])
    limits = ("--spec-suffix-n-max", longest, "--spec-suffix-window", window, "--ctx-checkpoints", 0)
    limits += ("--spec-suffix-min-match-len", 8)  # so that only the corpus is drafted from
    with start(*EXACT, *SUFFIX, *EAGER, *limits, "--spec-suffix-corpus", corpus) as server:
        first = complete(server, prompt, 120, stop=[f" w{text[stop_at] - FIRST_WORD}"], cache_prompt=True)
        second = complete(server, next_turn, 20, cache_prompt=True)
    assert first["tokens"] == text[: stop_at + 1]
    # A draft that would need a checkpoint ends before the word.
    steps = stop_at // (longest + 1)
    assert (
        first["accepted"] == first["drafted"] == (longest * (steps + 1) if longest <= window else stop_at - steps - 1)
    )
    assert second["tokens"] == expected
    assert second["timings"]["prompt_n"] == 2
