"""The drafter in the real server. Where a test counts drafts it uses the fixed rule, which no timing can sway."""

import gzip
import json
import re

import numpy as np
import psutil
import pytest

from llama_suffix.chats.corpus import make_corpus
from llama_suffix.core.files import remove
from llama_suffix.llama.server import ServerFailure

from support.drafting import (
    EAGER,
    PROMPTS,
    SUFFIX,
    WITH_MTP,
    complete,
    complete_all,
    default_window,
    has_flag,
    slots,
    statistics,
    token_file,
    with_errors,
)
from support.lab import wait_for
from support.tiny_variants import CYCLE, END, FIRST_WORD, LAST_WORD, ring, write_counter

pytestmark = pytest.mark.real


@pytest.mark.parametrize("n_slots", [1, 3])
@pytest.mark.parametrize("policy", [(), EAGER], ids=["cost", "fixed"])
@pytest.mark.parametrize("types", [SUFFIX, WITH_MTP], ids=["alone", "mtp"])
def test_greedy_tokens_equal_plain_decoding(start, plain, tmp_path, types, policy, n_slots):
    nearly_right = token_file(tmp_path / "c.bin", [token for reply in plain for token in with_errors(reply, 23)])
    with start(*types, *policy, "-np", n_slots, "--spec-suffix-corpus", nearly_right) as server:
        for _ in range(2):
            assert [reply["tokens"] for reply in complete_all(server, PROMPTS, 150)] == plain
        seen = statistics(server)
    assert seen["rollback_window"] == default_window(server)
    assert seen["suffix"]["accepted"] > 100 if policy else seen["curves"]


def test_sampled_tokens_equal_plain_decoding(start):
    replies = []
    for flags in ((), (*WITH_MTP, *EAGER)):
        with start(*flags) as server:
            replies.append([complete(server, PROMPTS[0], 100, temperature=0.9, seed=seed) for seed in (1, 2)])
    assert [each["tokens"] for each in replies[0]] == [each["tokens"] for each in replies[1]]
    assert replies[1][1]["accepted"] > 0


def test_statistics_tell_the_drafters_apart(start):
    # Within the window, since after a restore llama.cpp's log counts the model's own token as accepted too.
    with start(*WITH_MTP, "--spec-suffix-n-max", 7) as server:
        replies = [complete(server, PROMPTS[0], 150) for _ in range(3)]
        seen = statistics(server)
        wait_for(lambda: server.log_text().count("suffix state: ") == 3)
        log = server.log_text()

    def logged(name, what):
        return int(re.findall(rf"statistics +{name}:.*#{what} tokens = +(\d+)", log)[-1])

    origins = [seen[name] for name in ("suffix", "appended", "other")]
    assert sum(each["drafted"] for each in origins) == sum(reply["drafted"] for reply in replies)
    assert sum(each["accepted"] for each in origins) == sum(reply["accepted"] for reply in replies)
    assert logged("suffix", "gen") == seen["suffix"]["drafted"] + seen["appended"]["drafted"]
    assert logged("draft-mtp", "gen") == seen["other"]["drafted"]
    assert logged("draft-mtp", "acc") == seen["other"]["accepted"] > 0
    assert seen["other_draft_ms"] > 0 and seen["curves"][0]["verify_ms"]["1"] > 0


def test_mtp_is_steered_within_the_limits_that_the_user_gives(start, plain):
    def mtp_statistics(*flags):
        with start(*WITH_MTP, "--no-spec-suffix-cache", *flags) as server:
            assert [complete(server, prompt, 150)["tokens"] for prompt in PROMPTS] == plain
            assert statistics(server)["rollback_window"] == default_window(server)
            return statistics(server)

    free = mtp_statistics()
    assert free["other_call_ms"] > 0
    short = mtp_statistics("--spec-draft-n-max", 1)["other"]
    assert short["drafted"] == short["drafts"] > 0
    assert mtp_statistics("--spec-draft-p-min", 1.1)["other"]["drafted"] == 0
    fixed = mtp_statistics("--spec-suffix-policy", "fixed")
    assert "other_call_ms" not in fixed
    assert fixed["other"]["drafted"] / fixed["other"]["drafts"] == pytest.approx(3, abs=0.1)


def test_the_fixed_rule_drafts_no_more_than_mtp_would(start, plain):
    with start(*WITH_MTP, "--spec-suffix-policy", "fixed", "--spec-draft-n-max", 2) as server:
        assert [complete(server, PROMPTS[0], 150)["tokens"] for _ in range(2)] == [plain[0]] * 2
        own = statistics(server)["suffix"]
    assert 2 * own["drafts"] >= own["drafted"] == own["accepted"] > 40


def test_a_draft_model_is_steered_too(start, counter):
    with start("--spec-type", "suffix,draft-simple", "-md", counter, model=counter) as server:
        assert complete(server, ring(0, 1), 150)["tokens"] == ring(1, 150)
        seen = statistics(server)
    assert seen["other_call_ms"] > 0
    assert seen["other"]["accepted"] == seen["other"]["drafted"] > 0


def test_with_suffix_off_nothing_changes(start):
    with start("--spec-type", "draft-mtp", "--spec-suffix-corpus", "no-such-file") as server:
        complete(server, PROMPTS[0], 20)
        assert "speculative_suffix" not in slots(server)[0]
        assert wait_for(lambda: re.search(r"n_rs_seq += (\d+)", server.log_text()))[1] == "3"


@pytest.mark.parametrize(("flags", "window"), [(("--spec-suffix-window", 12), 12), (("-ub", 6), 4)])
def test_window_follows_its_flag_and_fits_the_ubatch(start, plain, flags, window):
    with start(*SUFFIX, *EAGER, *flags) as server:
        assert [complete(server, PROMPTS[0], 150)["tokens"] for _ in range(2)] == [plain[0]] * 2
        assert statistics(server)["rollback_window"] == window


@pytest.mark.parametrize("is_on", [True, False])
def test_replies_reach_other_slots_to_their_last_token(start, counter, is_on):
    with start(*SUFFIX, *EAGER, "-np", 2, *([] if is_on else ["--no-spec-suffix-cache"]), model=counter) as server:
        complete(server, ring(0, 1), 30, id_slot=0)
        again = complete(server, ring(0, 1), 60, id_slot=1)
    assert again["accepted"] == again["drafted"] == (29 if is_on else 0)


def test_regenerating_from_a_shorter_prompt(start, counter):
    with start(*SUFFIX, *EAGER, "--no-spec-suffix-cache", model=counter) as server:
        complete(server, ring(0, CYCLE + 150), 40, cache_prompt=True)
        again = complete(server, ring(0, CYCLE + 10), 40, cache_prompt=True)
    assert again["tokens"] == ring(10, 40)
    assert again["accepted"] == again["drafted"] > 30


def test_an_unrelated_prompt_gets_no_stale_draft(start, counter):
    with start(*SUFFIX, *EAGER, model=counter) as server:
        complete(server, ring(0, 150), 5)
        assert complete(server, ring(20, 3), 40)["drafted"] == 0


@pytest.mark.parametrize("policy", [(), EAGER], ids=["cost", "fixed"])
def test_drafting_follows_a_context_shift(start, counter, policy):
    with start(*SUFFIX, *policy, "-c", 512, "--context-shift", model=counter) as server:
        reply = complete(server, ring(0, 450), 1500)
    assert reply["truncated"] and reply["tokens"] == ring(450, 1500)
    assert not policy or reply["accepted"] > 1400


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_two_slots_finish_in_a_nearly_full_cache(start, counter, tiny_model, plain, tmp_path, is_hybrid):
    # Both go on like the corpus for a while, which tempts to drafts far longer than the space that is left.
    beginnings = [reply[:20] for reply in plain[:2]] if is_hybrid else [ring(0, 20), ring(50, 20)]
    prompts = [[*ring(0, 200), *beginning[:10]] for beginning in beginnings]
    corpus = token_file(tmp_path / "c.bin", [token for each in beginnings for token in [*each, *range(600, 900)]])
    flags = (*SUFFIX, *EAGER, "-c", 512, "-np", 2, "-kvu", "--spec-suffix-corpus", corpus)
    with start(*flags, model=tiny_model if is_hybrid else counter) as server:
        replies = complete_all(server, prompts, 44)
    assert [len(reply["tokens"]) for reply in replies] == [44, 44]
    assert all(reply["drafted"] for reply in replies)


@pytest.mark.parametrize("window", [0, 7])
def test_rejected_long_drafts_do_not_replay_forever(start, plain, tmp_path, window):
    corpus = token_file(tmp_path / "c.bin", with_errors(plain[0], 5))
    with start(*SUFFIX, *EAGER, "--spec-suffix-window", window, "--spec-suffix-corpus", corpus) as server:
        reply = complete(server, PROMPTS[0], 150)
        assert "restore_ms" in statistics(server)
    assert reply["tokens"] == plain[0]
    assert reply["drafted"] > 5 * reply["accepted"] > 0


def test_a_draft_stops_at_the_end_of_generation(start, counter):
    ending = list(range(LAST_WORD - 19, LAST_WORD + 1))
    with start(*SUFFIX, *EAGER, model=counter) as server:
        reply = complete(server, [*ending, END, *ring(0, 100), ending[0]], 200)
    assert reply["tokens"] == [*ending[1:], END]
    assert reply["drafted"] == reply["accepted"] == 18


@pytest.mark.parametrize("is_lazy", [False, True], ids=["grammar", "tool-call"])
def test_a_draft_across_a_grammar(start, plain, is_lazy):
    words = [f" w{token - FIRST_WORD}" for token in plain[0]]
    # The model is led off the text that the drafter remembers; a tool call's grammar begins at a trigger.
    forced = "".join(words[30:33] if is_lazy else words[:33])
    options = {"grammar": f'root ::= "{forced} w7 w7" (" w" [0-9]+)*'}
    if is_lazy:
        options |= {"grammar_lazy": True, "grammar_triggers": [{"type": 1, "value": "".join(words[30:32])}]}
    replies = []
    for flags in ((), (*WITH_MTP, *EAGER)):
        with start(*flags) as server:
            complete(server, PROMPTS[0], 80)
            replies.append(complete(server, PROMPTS[0], 80, **options))
    assert replies[1]["tokens"] == replies[0]["tokens"] != plain[0][:80]
    assert replies[1]["drafted"] > replies[1]["accepted"] > 20


def test_a_corpus_of_millions_of_tokens_takes_bounded_memory(start, tmp_path):
    corpus = token_file(tmp_path / "c.bin", np.random.default_rng(1).integers(FIRST_WORD, LAST_WORD, 5_000_000))
    resident = []
    for flags in ((), ("--spec-suffix-corpus", corpus, "--spec-suffix-corpus-size", 32)):
        with start(*SUFFIX, *flags) as server:
            resident.append(psutil.Process(server.child.pid).memory_info().rss)
            seen = statistics(server)
    assert "was not read to its end" in server.log_text()
    assert seen["corpus_tokens"] > 300_000 and seen["corpus_bytes"] <= 32 << 20
    assert resident[1] - resident[0] < 64 << 20


def test_drafts_are_cut_to_the_batch_and_the_context(start, counter):
    with start(*SUFFIX, *EAGER, "-c", 1024, "-np", 2, "-b", 32, "-ub", 32, model=counter) as server:
        replies = complete_all(server, [ring(0, 300), ring(7, 300)], 1000)
    for first, reply in zip((300, 307), replies, strict=True):
        assert reply["stop_type"] == "limit" and reply["tokens"] == ring(first, 512 - 300)
        assert reply["accepted"] > 180


def test_a_draft_leaves_a_reply_all_of_its_slots_share_of_the_context(start, staged_server, counter):
    if not has_flag(staged_server, "--kv-unified-per-slot"):
        pytest.skip("this llama.cpp gives each slot all of a unified cache")
    replies = []
    for flags in ((), (*SUFFIX, *EAGER)):
        with start("-np", 2, "-kvu", "--kv-unified-per-slot", 512, *flags, model=counter) as server:
            replies.append(complete(server, ring(0, 300), 1000))
    assert replies[1]["tokens"] == replies[0]["tokens"]
    assert replies[1]["accepted"] > 180


def test_a_corpus_made_from_a_log_is_drafted_from(start, counter, tmp_path):
    # This vocabulary has no merges, so text is spelt in bytes; a grammar makes the model say it.
    text = "a-line-from-an-earlier-reply"
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"messages": [{"role": "assistant", "content": text}]}))
    corpus = make_corpus([log], tmp_path / "corpus ü.jsonl", max_bytes=1000, prompts=False).path
    with start(*SUFFIX, *EAGER, "--spec-suffix-corpus", corpus, model=counter) as server:
        reply = complete(server, ring(0, 1), 100, grammar=f'root ::= "{text}"')
    assert reply["content"] == text
    assert reply["accepted"] >= len(text) - 2


def test_a_bad_corpus_stops_the_start(start, tmp_path):
    (tmp_path / "broken.jsonl").write_text('"fine"\n{"content": \n"fine"\n')
    with pytest.raises(ServerFailure) as failure, start(*SUFFIX, "--spec-suffix-corpus", tmp_path / "broken.jsonl"):
        pass
    assert "broken.jsonl': line 2" in failure.value.log_text


def test_a_log_whose_last_line_is_cut_off_is_a_corpus_with_a_warning(start, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"content": "a whole reply"}\n{"content": "half a rep')
    with start(*SUFFIX, "--spec-suffix-corpus", tmp_path / "log.jsonl") as server:
        assert statistics(server)["corpus_tokens"] > len("a whole reply")
    assert "log.jsonl' was not read to its end: line 2 is cut off" in server.log_text()


def test_backend_sampling_reserves_little_unless_long_drafts_are_asked_for(start, plain, tmp_path):
    corpus = token_file(tmp_path / "c.bin", [*PROMPTS[0], *plain[0]])

    def outputs_and_longest_draft(*flags):
        with start(*SUFFIX, "--spec-suffix-corpus", corpus, "-lv", 5, *EAGER[:4], *flags) as server:
            assert complete(server, PROMPTS[0], 150)["tokens"] == plain[0]
        reserved = re.search(r"n_outputs_max += (\d+)", server.log_text())[1]
        return int(reserved), max(map(int, re.findall(r"#draft=(\d+)", server.log_text())))

    assert outputs_and_longest_draft("-bs") == (32, 31)
    assert outputs_and_longest_draft("-bs", "--spec-suffix-n-max", 255) == (256, 148)
    assert outputs_and_longest_draft() == (256, 148)


def test_the_cache_file_survives_a_kill_and_is_refused_when_unfit(start, counter, tmp_path):
    path = tmp_path / "cache ü.bin"
    flags = (*SUFFIX, *EAGER, "--spec-suffix-cache-file", path)
    with start(*flags, model=counter) as server:
        empty = path.stat().st_size
        complete(server, ring(0, 1), 50)
        learned = statistics(server)["curves"]
        wait_for(lambda: path.stat().st_size > empty)
        server.child.kill()
    saved = path.read_bytes()

    with start(*flags, model=counter) as server:
        assert statistics(server)["curves"] == learned != []
        assert complete(server, ring(0, 1), 50)["accepted"] == 48

    other = write_counter(tmp_path / "other.gguf")
    other.write_bytes(other.read_bytes().replace(b"w1020", b"x1020"))
    for model, content, cause in ((other, saved, "another vocabulary"), (counter, saved[:-99], "damaged")):
        path.write_bytes(content)
        with start(*flags, model=model) as server:
            assert complete(server, ring(0, 1), 50)["drafted"] == 0
            wait_for(lambda cause=cause: re.search(f"{path.name}' is refused: .*{cause}", server.log_text()))
        assert path.read_bytes() == content


def test_a_cache_file_of_the_first_release_opens_with_its_replies(start, counter, checkout, tmp_path):
    path = tmp_path / "cache.bin"
    path.write_bytes(gzip.decompress((checkout.root / "tests/support/first_release_cache.gz").read_bytes()))
    with start(*SUFFIX, *EAGER, "--spec-suffix-cache-file", path, model=counter) as server:
        assert complete(server, ring(0, 1), 50)["accepted"] == 48


@pytest.mark.parametrize("other", [("-ctk", "f32"), ("-fa", "off"), ("-sm", "none"), ()], ids=str)
def test_costs_are_learned_again_under_other_settings(start, counter, tmp_path, other):
    path = tmp_path / "cache.bin"
    flags = (*SUFFIX, *EAGER, "--spec-suffix-cache-file", path)
    with start(*flags, model=counter) as server:
        empty = path.stat().st_size
        complete(server, ring(0, 1), 50)
        wait_for(lambda: path.stat().st_size > empty)
    with start(*flags, *other, model=counter) as server:
        assert bool(statistics(server)["curves"]) == (not other)
        assert complete(server, ring(0, 1), 50)["accepted"] == 48


def test_a_server_wakes_although_its_files_are_gone(start, counter, tmp_path):
    (folder := tmp_path / "files").mkdir()
    files = (
        "--spec-suffix-corpus",
        token_file(folder / "c.bin", ring(0, 50)),
        "--spec-suffix-cache-file",
        folder / "s",
    )
    with start(*SUFFIX, *files, "--sleep-idle-seconds", 1, model=counter) as server:
        wait_for(lambda: server.ask("/props")["is_sleeping"])
        remove(folder)
        assert complete(server, ring(0, 1), 20)["tokens"] == ring(1, 20)
        wait_for(lambda: "c.bin': it cannot be read" in server.log_text())
