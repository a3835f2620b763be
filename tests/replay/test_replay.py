import itertools
import json
import random
from dataclasses import replace

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.replay.cost_profiles import (
    CostProfile,
    choose_profile,
    costs_with,
    load_profiles,
    profile_for_pin,
    shipped_costs,
    store_profile,
)
from llama_suffix.replay.prediction import predict
from llama_suffix.replay.simulator import Conditions, Simulator
from llama_suffix.replay.trace import VOCABULARY, TokenizedConversation, Trace

from support.chat_logs import WRITERS, assistant, lines, user

FLAT = CostProfile(verify_ms={1: 10, 257: 10})
END = 0
# No stalls: the sample is too short to earn them back, and docs/results.md gives what they cost.
HARSH = Conditions(noise=0.25, misled=True)
CONFIDENT = CostProfile(
    verify_ms={1: 10, 257: 10}, mtp_tokens=3, mtp_draft_ms=3, mtp_right_new=0.8, mtp_decay=0.5, mtp_head_share=0.75
)


@pytest.fixture(scope="module")
def simulator(checkout):
    return Simulator(checkout)


@pytest.fixture(scope="module")
def sample(checkout):
    return shipped_costs(checkout).with_name("sample.jsonl")


def trace_of(*requests):
    conversations = [
        TokenizedConversation([*prompt, *reply, END], [range(len(prompt), len(prompt) + len(reply) + 1)])
        for prompt, reply in requests
    ]
    return Trace(conversations, 100_000, END)


def run(simulator, trace, drafter, profile, **conditions):
    return simulator.run(trace, drafter, profile, Conditions(**conditions))


def words(seed, count):
    return random.Random(seed).sample(range(1, 100_000), count)


@pytest.mark.real
def test_the_tokenizer_agrees_with_upstreams_test_vectors(simulator, checkout):
    vocabulary = checkout.workspace.tree / VOCABULARY
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in vocabulary.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [simulator.tokenizer.encode(text) for text in texts] == expected


@pytest.mark.real
def test_a_step_is_charged_by_the_profile(simulator):
    text = words(1, 100)
    trace = trace_of((text, [*text[:27], *words(2, 9)]))
    profile = CostProfile(verify_ms={1: 10, 11: 20, 65: 128}, rollback_window=3, checkpoint_ms=1000, restore_ms=20000)

    assert run(simulator, trace, "baseline", profile).request_ms == [36 * 10]
    # ngram-mod drafts 64 tokens once 24 match, and 3 of them are right: the step yields 5, after a replay of 5.
    long_step = 1000 + 128 + 20000 + 14
    assert run(simulator, trace, "ngram-mod", profile).request_ms == [(36 - 5) * 10 + long_step]


@pytest.mark.real
def test_the_stand_in_for_mtp_has_its_stated_rates(simulator):
    profile = FLAT.model_copy(update={"mtp_tokens": 1})
    text = words(1, 8000)
    for prompt, rate in (([1], 0.72), (text, 0.98)):
        steps = run(simulator, trace_of((prompt, text)), "baseline", profile).steps
        assert len(text) / steps == pytest.approx(1 + rate, abs=0.02)


@pytest.mark.real
def test_an_mtp_with_a_confidence_is_right_less_often_the_deeper_it_drafts(simulator):
    text = words(1, 20000)
    for count, accepted in enumerate(itertools.accumulate((0.80, 0.58, 0.39)), 1):
        profile = CONFIDENT.model_copy(update={"mtp_tokens": count, "mtp_draft_ms": count})
        result = run(simulator, trace_of(([1], text)), "baseline", profile)
        assert len(text) / result.steps == pytest.approx(1 + accepted, abs=0.04)
        assert result.total_ms == pytest.approx(result.steps * (10 + count))


@pytest.mark.real
def test_tuned_stock_finds_the_flags_that_suit_the_machine(simulator):
    def flags(text, **costs):
        return run(simulator, trace_of(([1], text)), "tuned-stock", CONFIDENT.model_copy(update=costs)).flags

    new = words(1, 1000)
    assert flags(new, mtp_draft_ms=0).startswith("--spec-type draft-mtp --spec-draft-n-max 1")  # 10 or 15
    assert "--spec-draft-n-max 4 " in flags(new, mtp_draft_ms=0, verify_ms={1: 10, 5: 10, 6: 500})
    assert flags(new[:200] * 5, mtp_draft_ms=30).startswith("--spec-type ngram-mod,draft-mtp ")


@pytest.mark.real
@pytest.mark.parametrize("name", ["b70-b10488", "b70-xmx"])
def test_the_sample_gains_over_tuned_stock(simulator, checkout, sample, name):
    profile = load_profiles(shipped_costs(checkout))[name]
    assert predict(simulator, simulator.read(sample), profile, Conditions()).over_tuned_stock > 1.03


@pytest.mark.real
def test_the_short_head_makes_calls_cheaper_and_rare_tokens_no_slower(simulator):
    def gain(first_id):
        text = random.Random(1).choices(range(first_id, first_id + 6000), k=3000)
        whole, short = (run(simulator, trace_of(([1], text)), "suffix", CONFIDENT, head_percent=n) for n in (100, None))
        return whole.total_ms / short.total_ms

    assert gain(1) > 1.1
    assert 0.98 < gain(90_000) < 1.02


@pytest.mark.real
def test_the_short_head_pays_for_its_trip_and_a_profile_can_have_none(simulator):
    trace = trace_of(([1], random.Random(1).choices(range(1, 6000), k=3000)))

    def suffix_speed(head_percent=None, **costs):
        result = predict(simulator, trace, CONFIDENT.model_copy(update=costs), Conditions(head_percent=head_percent))
        return result.tokens_per_second["suffix"], result.short_head

    (free, is_on), (with_trip, _), off = suffix_speed(), suffix_speed(head_trip_ms=0.3), suffix_speed(100)
    assert is_on
    assert free > with_trip > off[0]
    assert suffix_speed(mtp_head_share=None) == off == (off[0], False)


@pytest.mark.real
def test_a_switch_is_charged_for_each_change_of_batch_size(simulator):
    text = words(1, 100)
    trace = trace_of((text, [*text[:27], *words(2, 9)]))
    # After the first step, ngram-mod's one draft changes the size, and the step after it changes it back.
    free, dear = (run(simulator, trace, "ngram-mod", FLAT.model_copy(update={"switch_ms": ms})) for ms in (0, 1000))
    assert (dear.switches, dear.total_ms - free.total_ms) == (3, 3000)


@pytest.mark.real
def test_slots_share_their_steps(simulator):
    trace = trace_of(*[([1], words(n, 100)) for n in range(8)])
    one, four = (predict(simulator, trace, FLAT, Conditions(slots=slots)) for slots in (1, 4))
    assert (one.tokens_per_second["baseline"], four.tokens_per_second["baseline"]) == (100, 400)


@pytest.mark.real
def test_a_log_that_cannot_keep_the_slots_busy_is_refused_or_warned_of(simulator, capsys):
    trace = trace_of(([1], words(1, 900)), ([1], words(2, 100)), ([1], []))
    with pytest.raises(Failure, match="3 slots busy, and the replay has 2"):
        predict(simulator, trace, FLAT, Conditions(slots=3))
    predict(simulator, trace, FLAT, Conditions(slots=2))
    assert "about 1.1 of the 2 slots" in " ".join(capsys.readouterr().err.split())


@pytest.mark.real
def test_the_command_counts_the_passes_of_several_slots(cli, checkout):
    def replayed(profile, *flags):
        return cli(checkout.root, "replay", "--cost-profile", profile, "--slots", 4, *flags).stdout

    hybrid, attention = (json.loads(replayed(name, "--json")) for name in ("b70-xmx", "b70-moe"))
    assert (hybrid["slots"], hybrid["short_head"]) == (4, True)
    assert hybrid["passes_per_step"]["ngram-mod"] > hybrid["passes_per_step"]["baseline"] == 1
    assert set(attention["passes_per_step"].values()) == {1}
    text = replayed("b70-xmx", "--no-short-head")
    assert "in 4 slots, with no short head" in text
    assert f"{hybrid['passes_per_step']['ngram-mod']:.2f} passes a step" in text


@pytest.mark.real
def test_a_stall_is_charged(simulator):
    assert run(simulator, trace_of(([1], [2, 3, 4])), "baseline", FLAT, stall_ms=500).request_ms == [500 + 3 * 10]


@pytest.mark.real
def test_a_sampled_reply_is_not_taken_for_certain_when_it_is_asked_for_again(simulator):
    def drafted(is_sampled):
        prompts = [words(n, 20) for n in range(1, 9)]
        twice = trace_of(
            *[(prompt, [1, *words(100 * n + each, 100)]) for n, prompt in enumerate(prompts) for each in (50, 51)]
        )
        trace = replace(twice, conversations=[replace(each, is_sampled=is_sampled) for each in twice.conversations])
        return run(simulator, trace, "suffix", CostProfile(verify_ms={1: 10, 257: 300})).statistics["suffix"]["drafted"]

    assert drafted(True) < drafted(False) / 2


@pytest.mark.real
def test_the_drafter_cannot_see_ahead(simulator):
    result = predict(simulator, trace_of(*[(words(n, 50), words(-n - 99, 200)) for n in range(5)]), FLAT, Conditions())
    assert result.speedup == {"suffix": 1, "ngram-mod": 1, "tuned-stock": 1}
    assert result.learning.experienced_server == 1


@pytest.mark.real
def test_only_suffix_gets_the_wider_window(simulator, checkout):
    profile = FLAT.model_copy(update={"rollback_window": 3})
    default = 31 if (checkout.workspace.tree / "src/llama-memory-replay.h").exists() else 7
    for wanted, window in ((None, default), (15, 15), (1, 3)):
        result = run(simulator, trace_of(([1], [2, 3])), "suffix", profile, suffix_window=wanted)
        assert result.statistics["rollback_window"] == window


@pytest.mark.real
@pytest.mark.parametrize("conditions", [Conditions(), HARSH])
@pytest.mark.parametrize("name", ["b70-dense", "b70-moe", "cpu", "flat-gpu"])
def test_the_sample_gains_under_every_shipped_profile(simulator, checkout, sample, name, conditions):
    result = predict(simulator, simulator.read(sample), load_profiles(shipped_costs(checkout))[name], conditions)
    assert result.speedup["suffix"] > max(1.05, result.speedup["ngram-mod"])


@pytest.mark.real
def test_short_matches_do_not_slow_a_mixture_of_experts_down(simulator, checkout):
    rng = random.Random(1)
    babble = [[rng.randrange(1, 12) for _ in range(200)] for _ in range(20)]
    trace = trace_of(*zip(babble[::2], babble[1::2], strict=True))
    profile = load_profiles(shipped_costs(checkout))["b70-moe"]

    assert predict(simulator, trace, profile, Conditions(policy="fixed")).speedup["suffix"] < 0.95
    assert predict(simulator, trace, profile, Conditions()).speedup["suffix"] >= 0.99


@pytest.mark.real
def test_the_fixed_rule_is_not_behind_mtp_alone(simulator, checkout, sample):
    profiles = [each for each in load_profiles(shipped_costs(checkout)).values() if each.mtp_tokens]
    jump_after_mtp = CostProfile(verify_ms={1: 30, 4: 36, 5: 300, 257: 500}, mtp_tokens=3, mtp_draft_ms=4)
    trace = simulator.read(sample)
    for profile in (*profiles, jump_after_mtp):
        alone = run(simulator, trace, "baseline", profile)
        assert run(simulator, trace, "suffix", profile, policy="fixed", cache=False).total_ms < alone.total_ms


@pytest.mark.real
@pytest.mark.parametrize(("project", "restores"), [("checkout", 0), ("tested", 1)])
def test_a_long_draft_is_restored_where_the_pinned_server_would_restore_it(request, project, restores):
    # The copy goes wrong at the last token of its draft of 8, which is a rejection well within the window.
    text = words(1, 30)
    trace = trace_of(([*text, *text[:7]], [*text[7:15], *words(2, 3)]))
    profile = FLAT.model_copy(update={"rollback_window": 7, "restore_ms": 1000})
    simulator = Simulator(request.getfixturevalue(project))
    simulated = run(simulator, trace, "suffix", profile, policy="fixed", suffix_window=7)
    assert simulated.total_ms // 1000 == restores


@pytest.mark.real
def test_the_command_reads_a_windows_file_like_the_clean_one(cli, checkout, sample, tmp_path):
    saved = tmp_path / "my log (ü).jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + sample.read_bytes().replace(b"\n", b"\r\n\r\n"))
    clean, other = (
        json.loads(cli(checkout.root, "replay", "--trace", log, "--cost-profile", "cpu", "--json").stdout)
        for log in (sample, saved)
    )
    assert set(clean["speedup"]) == {"suffix", "ngram-mod", "tuned-stock"}
    assert clean["tuned_stock_flags"].startswith("--spec-type ")
    assert clean["speedup"] == other["speedup"]


@pytest.mark.real
def test_tuning_is_said_to_take_from_a_gain_only_where_there_is_one(cli, checkout, sample, tmp_path):
    never_repeats = "".join(random.Random(0).choices("0123456789", k=1200))
    (new := tmp_path / "new.jsonl").write_text(lines({"messages": [user("Hello"), assistant(never_repeats)]}))
    for log, has_gain in ((sample, True), (new, False)):
        said = " ".join(cli(checkout.root, "replay", "--trace", log, "--cost-profile", "b70-dense").stdout.split())
        assert ("cannot be tuned" in said, "that gain" in said) == (True, has_gain)


@pytest.mark.real
def test_too_little_text_is_called_that(cli, checkout, tmp_path):
    (short := tmp_path / "short.jsonl").write_text(lines({"messages": [user("Hello"), assistant("Good morning.")]}))
    said = cli(checkout.root, "replay", "--trace", short).stdout
    assert ("too little text" in said, "times the speed" in said, "t/s" in said) == (True, False, False)
    assert json.loads(cli(checkout.root, "replay", "--trace", short, "--json").stdout)["enough_text"] is False


@pytest.mark.real
def test_missing_text_is_noticed_in_the_part_of_a_log_that_is_replayed(simulator, sample, tmp_path):
    redacted = lines({"messages": [user("Hello"), assistant("[REDACTED]")]})
    (tmp_path / "log.jsonl").write_bytes(redacted.encode() + sample.read_bytes())
    with pytest.raises(Failure, match="redacted"):
        simulator.read(tmp_path / "log.jsonl", limit=1000)


@pytest.mark.real
def test_a_log_with_no_reply_is_refused(simulator, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello"}]}')
    with pytest.raises(Failure, match="no reply to replay"):
        simulator.read(tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "not JSON"),
        ("{}", "no cost profile"),
        ('{"verify_ms": {"1": 1}}', "by name"),
        ('{"version": 2}', "version 2"),
        ('{"a": {"verify_ms": {"1": 5}}}', "at least one more"),
        ('{"a": {"verify_ms": {"1": 5, "8": -1}}}', "verify_ms.8"),
        ('{"a": {"verify_ms": {"1": 5, "8": NaN}}}', "verify_ms.8"),
        ('{"a": {"verify_ms": {"1": 5, "8": 6}, "mtp": 3}}', "mtp: unknown key"),
        ('{"a": {"verify_ms": {"1": 5, "8": 6}, "mtp_tokens": 3, "mtp_decay": 1}}', "go together"),
        ('{"a": {"verify_ms": {"1": 5, "8": 6}, "mtp_tokens": 3, "mtp_head_share": 0.5}}', "needs mtp_right_new"),
        ('{"a": {"verify_ms": {"1": 5, "8": 6}, "head_trip_ms": 0.5}}', "needs mtp_head_share"),
    ],
)
def test_a_bad_costs_file_is_refused(tmp_path, text, complaint):
    (tmp_path / "costs.json").write_text(text)
    with pytest.raises(Failure, match=complaint):
        choose_profile(tmp_path / "costs.json", None)


@pytest.mark.thorough
def test_bad_arguments_are_refused_before_anything_is_built(cli, tmp_path):
    assert "b70-moe" in cli(tmp_path, "replay", "--cost-profile", "nope", expect=1).stderr
    assert "nope.jsonl" in cli(tmp_path, "replay", "--trace", "nope.jsonl", expect=1).stderr
    assert "--seed" in cli(tmp_path, "replay", "--seed", "x", expect=1).stderr
    assert "from 1 to 16" in cli(tmp_path, "replay", "--slots", 0, expect=1).stderr
    assert "--no-short-head" in cli(tmp_path, "replay", "--no-short-head", "--head-percent", 30, expect=1).stderr
    assert "--url" in cli(tmp_path, "costs", "--url", "localhost", expect=1).stderr
    assert not list(tmp_path.iterdir())


def test_the_default_profile_follows_the_kernels_in_the_work_tree(tmp_path):
    project = Project.at(tmp_path)
    source = project.workspace.tree / "ggml" / "src" / "ggml-sycl" / "ggml-sycl.cpp"
    source.parent.mkdir(parents=True)
    for text, expected in (("MMVQ_MAX_BATCH_SIZE", "b70-b10488"), ('get_env("GGML_SYCL_XMX_MAX_COLS")', "b70-xmx")):
        source.write_text(text)
        name, reason = profile_for_pin(project)
        assert (choose_profile(shipped_costs(project), name)[0], "XMX kernels" in reason) == (expected, True)

    # A project of the first release has its own, shorter list.
    (tmp_path / "fork.toml").touch()
    store_profile(tmp_path / "ci" / "replay" / "costs.json", "b70-dense", FLAT)
    assert choose_profile(shipped_costs(project), profile_for_pin(project)[0]) == ("b70-dense", FLAT)


@pytest.mark.real
def test_a_plain_replay_says_which_profile_it_chose(cli, checkout):
    done = cli(checkout.root, "replay", "--json")
    name, reason = profile_for_pin(checkout)
    assert json.loads(done.stdout)["cost_profile"] == name != "b70-dense"
    assert json.loads(done.stdout)["enough_text"] is True
    assert f"{name}, since {reason}" in " ".join(done.stderr.split())


def test_storing_a_profile_keeps_the_others(tmp_path):
    store_profile(tmp_path / "costs.json", "a", FLAT)
    store_profile(tmp_path / "costs.json", "b", CostProfile(verify_ms={1: 1, 2: 2}))
    assert choose_profile(tmp_path / "costs.json", None) == ("a", FLAT)
    assert list(load_profiles(tmp_path / "costs.json")) == ["a", "b"]


def test_a_profile_is_found_in_the_costs_file_of_the_current_folder(checkout, tmp_path, monkeypatch):
    store_profile(tmp_path / "costs.json", "mine", FLAT)
    monkeypatch.chdir(tmp_path)
    assert choose_profile(costs_with(checkout, "mine"), "mine") == ("mine", FLAT)
    assert costs_with(checkout, "b70-moe") == shipped_costs(checkout)


@pytest.mark.real
def test_the_sample_gives_the_same_tokens_in_every_form(simulator, sample, tmp_path):
    chats = [json.loads(line)["messages"] for line in sample.read_text(encoding="utf-8").splitlines()]
    chats = [chat for chat in chats if {each["role"] for each in chat} == {"user", "assistant"}]
    traces = []
    for write in WRITERS.values():
        records = [record for number, chat in enumerate(chats) for record in write(chat, str(number))]
        (tmp_path / "log.json").write_text(json.dumps(records))
        traces.append(simulator.read(tmp_path / "log.json"))
    assert sum(traces[0].generated) > 500
    assert traces == [traces[0]] * len(WRITERS)


@pytest.mark.real
def test_a_million_spaces_in_a_reply_are_tokenised(simulator, tmp_path):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": " " * 1_000_000 + "b"}]
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": chat}))
    assert simulator.read(tmp_path / "log.jsonl").generated[0] > 1000
