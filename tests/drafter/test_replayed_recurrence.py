"""At the tested commit, a Gated DeltaNet model takes tokens back by replaying its recurrence."""

import random
import re
import shutil

import pytest

from llama_suffix.llama.tiny_model import Shape, write_model

from support import card_stand_in
from support.drafting import EAGER, EXACT, SUFFIX, WITH_MTP, complete, statistics, token_file
from support.series_tests import NEEDS_IMPORT_LIBRARIES, SeriesTest
from support.tiny_variants import FIRST_WORD, LAST_WORD, ring

pytestmark = pytest.mark.real

WINDOW = 31
# Only the corpus is drafted from, and each of its drafts fills the window.
FROM_THE_CORPUS = (*EAGER, "--spec-suffix-n-max", WINDOW, "--spec-suffix-min-match-len", 8, "--no-spec-suffix-cache")
FROM_THE_CORPUS += ("--spec-suffix-beside-match-len", 8)
PROMPT = ring(0, 200)


@pytest.fixture(scope="module")
def served_project(tested):
    return tested


@NEEDS_IMPORT_LIBRARIES
def test_logits_and_saved_states_are_those_of_snapshots(served_project, staged_server, tmp_path):
    stage = shutil.copytree(staged_server.parent, tmp_path / "stage")
    write_model(model := tmp_path / "model.gguf", "F32", Shape(embd=64, ff=256, key_heads=8, value_heads=24))
    replay = SeriesTest(served_project, stage / staged_server.name, "replay", tmp_path)
    log = replay.run(model, GGML_SCHED_DEBUG_REALLOC="1")  # so that a second plan is an error
    assert set(re.findall(r"rolled back by (.*)", log)) == {"a replay", "snapshots"}
    card_stand_in.install(served_project, stage)
    # The stand-in rounds nothing while it is slowed down.
    assert "Meta(" in replay.run(model, 2, STAND_IN_STEP_MS="1", OMP_THREAD_LIMIT="1")


@pytest.mark.parametrize("types", [SUFFIX, WITH_MTP], ids=["alone", "mtp"])
def test_a_rejection_at_every_depth_needs_no_checkpoint(start, tmp_path, types):
    chance = random.Random(1)
    prompts = [[chance.randrange(FIRST_WORD, LAST_WORD) for _ in range(9)] for _ in range(WINDOW)]
    with start(*EXACT) as server:
        plain = [complete(server, prompt, 45)["tokens"] for prompt in prompts]
    corpus = []
    for n_right, (prompt, reply) in enumerate(zip(prompts, plain, strict=True)):
        corpus += [*prompt, *reply[: 1 + n_right], *[FIRST_WORD - 1] * WINDOW]
    flags = (*types, *FROM_THE_CORPUS, "--spec-suffix-corpus", token_file(tmp_path / "c.bin", corpus), "-lv", 5)
    with start(*EXACT, *flags) as server:
        assert [complete(server, prompt, 45)["tokens"] for prompt in prompts] == plain
    log = server.log_text()
    assert {int(n) for n in re.findall(rf"accepted +(\d+)/{WINDOW} draft tokens", log)} >= set(range(WINDOW))
    assert "speculative checkpoint" not in log


def test_a_variable_brings_back_the_snapshots_and_their_narrow_window(start, tmp_path, monkeypatch):
    write_model(model := tmp_path / "model.gguf", "F32", Shape(state=128))  # as wide as Qwen's heads

    def seen():
        with start(*SUFFIX, model=model) as server:
            window = statistics(server)["rollback_window"]
        way = re.search(rf"up to {window} tokens are rolled back by (.*)", server.log_text())[1]
        return window, way.strip(), float(re.search(r"RS buffer size = +([\d.]+)", server.log_text())[1])

    *replayed, replayed_mib = seen()
    monkeypatch.setenv("LLAMA_RS_SNAPSHOTS", "1")
    *copied, copied_mib = seen()
    assert (replayed, copied) == ([WINDOW, "a replay"], [7, "snapshots"])
    assert replayed_mib < copied_mib


def test_a_reply_that_stops_inside_a_long_draft_goes_on_from_the_cache_and_from_a_file(start, tmp_path):
    def slot(server, action, name):
        assert server.session.post(f"{server.url}/slots/0?action={action}", json={"filename": name}).ok

    def next_turn(server):
        reply = complete(server, [*PROMPT, *text[:stop_at], FIRST_WORD, FIRST_WORD], 20, cache_prompt=True)
        return reply["tokens"], reply["timings"]["prompt_n"]

    files = (*EXACT, "--slot-save-path", tmp_path, "--ctx-checkpoints", 0)
    with start(*files) as plain:
        text = complete(plain, PROMPT, 80)["tokens"]
        # The word must be new, and must not begin a longer word.
        stop_at = next(at for at in range(44, 56) if text.index(text[at]) == at and text[at] >= FIRST_WORD + 103)
        stop = {"stop": [f" w{text[stop_at] - FIRST_WORD}"]}
        complete(plain, PROMPT, 80, **stop)
        slot(plain, "save", "plain")
        expected = next_turn(plain)
        assert expected[1] == 2

        corpus = token_file(tmp_path / "c.bin", [*PROMPT[-8:], *text])
        with start(*files, *SUFFIX, *FROM_THE_CORPUS, "--spec-suffix-corpus", corpus) as ours:
            for saves in (False, True):
                assert complete(ours, PROMPT, 80, **stop)["accepted"] == 2 * WINDOW
                if saves:
                    slot(ours, "save", "ours")
                assert next_turn(ours) == expected
            slot(ours, "restore", "plain")
            assert next_turn(ours) == expected
        slot(plain, "restore", "ours")
        assert next_turn(plain) == expected


@pytest.mark.parametrize("flags", [SUFFIX, WITH_MTP, (*SUFFIX, *EAGER)], ids=["alone", "mtp", "fixed"])
def test_a_stop_word_in_a_draft_of_any_length_has_no_token_read_again(start, flags):
    with start(*EXACT, *flags, "--ctx-checkpoints", 0) as server:
        text = complete(server, PROMPT, 120)["tokens"]
        stop_at = next(at for at in range(44, 120) if text.index(text[at]) == at and text[at] >= FIRST_WORD + 103)
        for _ in range(5):  # the drafts grow as the reply is repeated
            reply = complete(server, PROMPT, 200, stop=["", f" w{text[stop_at] - FIRST_WORD}"])
            assert reply["tokens"] == text[: stop_at + 1]
            next_turn = complete(server, [*PROMPT, *text[:stop_at], FIRST_WORD, FIRST_WORD], 1, cache_prompt=True)
            assert next_turn["timings"]["prompt_n"] == 2
    assert reply["accepted"] > WINDOW
