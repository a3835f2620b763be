"""The weekly question, on scripted servers behind a llama-swap, with releases from a stand-in for GitHub."""

import json
import os
import re
import shlex
import shutil
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import Flags
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure import runs
from llama_suffix.measure.bench import bench
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.duration import launch_seconds
from llama_suffix.measure.tune import tune
from llama_suffix.measure.workloads import load_workloads
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.tasks import line
from llama_suffix.upstream import releases

from support.lab import lab_fixture  # noqa: F401
from support.sycl_log import sycl_log
from support.weekly import github_fixture, owner_fixture, release, write_log  # noqa: F401

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(sys.platform != "linux", reason="a release's server is a shell script here"),
]


def weekly(lab, script=None, **options):
    ours = lab.server("ours", **{"factors": {"suffix,": 1.5}} | (script or {}))
    return bench(lab.project, MeasureRequest(candidate=ours, **options))


def launched(lab, name):
    return [Flags.parse(call["argv"]) for call in lab.calls() if call["name"] == name]


def next_command(output):
    return shlex.split(re.search(r"`llama-suffix (.*?)`", output.splitlines()[-1])[1])


def test_three_servers_are_compared_with_no_flag_and_the_answer_comes_last(owner, github, cli):
    release(owner, github, "b10600", factors={"ngram-cache": 1.1, "n-max 5": 1.1})
    github.publish("b10800", "llama-b10800-xcframework.zip", b"its other files are still on their way")
    release(owner, github, "b10700", factors={"ngram-cache": 1.1, "n-max 5": 1.1})
    swap, ours = owner.swaps[0], owner.server("ours", factors={"suffix,": 1.5})
    config = swap.config.read_bytes()
    done = cli(owner.root, "bench", "--candidate", ours)

    result = json.loads(cli(owner.root, "report", "bench", "--json").stdout)
    verdict, arms = result["verdict"], result["arms"]
    assert done.stdout.splitlines()[-6:] == [*verdict["sentences"], f"next: {verdict['next']}"]
    expected = [
        r"On 2 requests from your log chats.jsonl, production writes [\d.]+ tokens a second.",
        r"The newest official release b10700 with its best flags \(.*\) is 21% faster \(.*\) than production.",
        r"The fork is 50% faster \(\d+% to \d+%\) than production, and 24% faster \(.*\) than the newest .* b10700.",
        r"The fork is built on b10488, and not on the newest release, b10700.",
        r"The fork wins.",
    ]
    for pattern, sentence in zip(expected, verdict["sentences"], strict=True):
        assert re.fullmatch(pattern, sentence)
        assert all(sentence in Path(result["files"][kind]).read_text() for kind in ("markdown", "html"))
    assert (verdict["winner"], next_command(done.stdout)) == ("fork", ["promote", "--candidate", ours])
    assert str(owner.root) not in Path(result["files"]["markdown"]).read_text()

    assert [note.split(" `")[0] for note in result["notes"]] == ["The suffix drafter runs without"]

    official = arms["official"]
    assert [(each["role"], each["sound"]) for each in arms.values()] == [
        ("production", None),
        ("official", True),
        ("fork", True),
    ]
    assert (official["release"], official["binary"]) == ("b10700", binary_fingerprint(Path(official["server"])))
    assert Flags.parse(official["drafter_flags"]).drafters == ["ngram-cache", "draft-mtp"]
    limits = [launched(owner, name)[-1].values("--spec-draft-n-max") for name in ("b10700", "ours")]
    assert (limits, {cell["phase"] for cell in result["cells"]}) == ([["5"], []], {"cold"})
    assert (swap.history, swap.config.read_bytes()) == (["unload prod", "load prod"], config)
    assert re.search(r"(?s)Measuring takes about .* a guess .*Unloading .*Launch 6 of 6, with about", done.stderr)


def test_the_answer_names_the_winner(owner, github):
    release(owner, github, "b10488")
    on_a_card = sycl_log("level_zero:gpu").splitlines()
    for stock, ours, winner, words, command in [
        ({"speed": 1.8}, {}, "official", "Stock wins", "promote --official"),
        ({"speed": 1.5}, {}, "official", "and as fast (", "promote --official"),
        ({"speed": 0.9}, {"speed": 0.6}, "production", "Keep production", "rebase --onto latest build gate bench"),
        ({"speed": 1.2}, {"garbage_from": 9}, "official", "It writes garbage", "promote --official"),
        ({"speed": 1.8, "garbage_from": 9}, {"prompt_speed": 0.5}, "fork", "At reading prompts", "promote"),
        ({}, {"log": on_a_card}, None, "different devices", "doctor"),
    ]:
        owner.server("b10488", **stock)
        verdict = weekly(owner, ours).verdict
        assert (verdict.winner, f"`invoke {command}`" in verdict.next) == (winner, True), words
        assert words in " ".join(verdict.sentences)
        assert "not on the newest" not in " ".join(verdict.sentences)


def test_no_answer_says_how_to_go_on_and_keeps_its_release_meanwhile(owner, github, cli):
    release(owner, github, "b10600", speed=0.5)
    weekly(owner)
    unlucky = {str(len(owner.calls()) + 2): 0.8}  # the fork's first launch
    ours = owner.server("ours", lucky_launches=unlucky, factors={"suffix,": 1.3})
    first = cli(owner.root, "bench", "--candidate", ours)
    assert "cannot tell yet" in first.stdout
    release(owner, github, "b10700")
    result = json.loads(cli(owner.root, *next_command(first.stdout), "--json").stdout)
    assert (result["run"], result["launches"] > 2, result["verdict"]["winner"]) == ("0003-bench", True, "fork")
    sentences = " ".join(result["verdict"]["sentences"])
    assert ("The official release b10600" in sentences, "The newest release is b10700" in sentences) == (True, True)


def test_the_best_flags_are_kept_until_the_release_or_the_kind_of_traffic_changes(owner, github):
    def searches(**options):
        weekly(owner, **options)
        return len(runs.all_runs(owner.project, "tune"))

    release(owner, github, "b10600")
    assert searches() == 1
    config = owner.swaps[0].config  # as after `promote --official`
    config.write_text(config.read_text().replace("draft-mtp --spec-draft-n-max 3", "ngram-cache,draft-mtp"))
    write_log(owner, "one", "two", "three")
    assert searches() == 1
    assert searches(workloads="json") == 2
    release(owner, github, "b10700")
    assert searches() == 3


def test_a_later_release_starts_from_the_last_winner_and_is_searched_in_full_if_that_is_clearly_beaten(owner, github):
    def best_length(tag, **factors):
        release(owner, github, tag, factors={f"n-max {n[1:]} ": gain for n, gain in factors.items()}, noise=0)
        found = Flags.parse(weekly(owner).arm_of("official").drafter_flags).values("--spec-draft-n-max")
        return found, any(each.values("--spec-draft-n-max") == ["20"] for each in launched(owner, tag))

    definition = owner.root / "ci" / "bench.toml"
    definition.write_text(definition.read_text().replace("n_max = [5]", "n_max = [5, 20]"))
    assert best_length("b10600", n5=1.2) == (["5"], True)
    assert best_length("b10700", n5=1.2, n6=1.22) == (["6"], False)
    assert best_length("b10800", n6=1.2, n13=1.4, n20=1.6) == (["20"], True)


def test_productions_ngram_drafter_hides_no_better_limit(lab):
    (lab.root / "tune.toml").write_text("rounds = 1\n[stock]\nn_max = [5]\np_min = [0]\nngram = []\n")
    ours = lab.server("ours", factors={"ngram-mod": 1.3, "draft-mtp": 1.5, "n-max 5": 1.1})
    request = lab.request(ours, flags="--spec-type ngram-mod,draft-mtp", launches=2, definition="tune.toml")
    found = Flags.parse(tune(lab.project, request, ["stock"]).stock_flags)
    assert (found.drafters, found.values("--spec-draft-n-max")) == (["ngram-mod", "draft-mtp"], ["5"])


@pytest.mark.quick
def test_the_newest_requests_are_taken_which_an_export_has_first(lab):
    def taken(name):
        [workload] = load_workloads(None, [], [lab.root / name], turns=2)
        return [turn.messages[-1].content for turn in workload.turns]

    write_log(lab, *"abcde")
    (lab.root / "export.json").write_text(f"[{','.join((lab.root / 'chats.jsonl').read_text().splitlines())}]")
    assert (taken("chats.jsonl"), taken("export.json")) == (["d", "e"], ["a", "b"])


def test_a_run_that_goes_on_keeps_its_requests_while_the_log_grows(owner):
    def measured(*questions, **options):
        write_log(owner, *questions)
        result = weekly(owner, turns=2, **options)
        return result.run, runs.find_run(owner.project, result.run).log_ends[0][0]

    owner.configure(gate={"download": False})
    assert measured(*"abc") == ("0001-bench", 3)
    assert measured(*"abcd", launches=3) == ("0001-bench", 3)
    runs.find_run(owner.project, "1").update(finished=None)
    assert measured(*"abcde") == ("0001-bench", 3)
    runs.find_run(owner.project, "1").update(finished=None, started=datetime.now(UTC) - timedelta(days=7))
    assert measured(*"abcde") == ("0002-bench", 5)
    assert measured(*"uvwxyz", launches=3) == ("0003-bench", 6)


def test_replies_that_the_corpus_holds_are_not_measured(owner, cli):
    def add_chat(topic):
        reply = {"role": "assistant", "content": f'All about "{topic}", déjà vu.\n' * 9}
        with (owner.root / "chats.jsonl").open("a") as log:
            log.write(json.dumps({"messages": [{"role": "user", "content": topic}, reply]}) + "\n")

    owner.configure(gate={"download": False})
    write_log(owner)
    add_chat("cats")
    cli(owner.root, "corpus", "--from", "chats.jsonl")
    flags = shlex.join(["--spec-suffix-corpus", str(owner.root / "corpus.jsonl")])
    with pytest.raises(Failure, match="holds the replies of chats"):
        weekly(owner, flags=flags)
    add_chat("dogs")
    assert weekly(owner, flags=flags).verdict.sentences[0].startswith("On 1 request from")


def test_saved_captures_are_the_traffic_where_no_log_is_named(owner):
    owner.configure(measure={"conversations": []}, gate={"download": False})
    assert "not your own traffic" in weekly(owner, max_tokens=8).verdict.sentences[0]
    folder = owner.project.workspace.root / "captures" / "prod"
    folder.mkdir(parents=True)
    shutil.copy(owner.root / "chats.jsonl", folder)
    assert weekly(owner).verdict.sentences[0].startswith("On 2 requests from your log prod,")


def test_settings_that_change_the_entry_lead_to_a_benchmark_without_them(owner, cli):
    owner.configure(measure={"flags": "-t 3"}, gate={"download": False})
    first = cli(owner.root, "bench", "--candidate", owner.server("ours", factors={"suffix,": 1.5}))
    second = cli(owner.root, *next_command(first.stdout))
    assert next_command(first.stdout)[0] == "bench"
    assert "--spec-type suffix" in cli(owner.root, *next_command(second.stdout), "--dry").stdout


def test_a_search_goes_on_after_an_interruption(owner, github, monkeypatch):
    release(owner, github, "b10600", factors={"n-max 5": 1.2})
    append = runs.Run.append

    def interrupted(run, record):
        if record.attempt == 4:
            raise KeyboardInterrupt
        append(run, record)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.Run, "append", interrupted)
        weekly(owner)
    assert owner.swaps[0].history == ["unload prod", "load prod"]
    release(owner, github, "b10700")
    official = weekly(owner).arm_of("official")
    [search] = runs.all_runs(owner.project, "tune")
    assert (official.release, "5" in official.drafter_flags) == ("b10600", True)
    assert len(launched(owner, "b10600")) == len(search.attempts()) + 1 + 2  # the one cut short, and the benchmark's


def test_with_no_network_no_release_is_called_the_newest(owner, github):
    def answer():
        github.routes.clear()
        result = weekly(owner)
        sentences = " ".join(result.verdict.sentences)
        assert "The newest official release was not to be had" in sentences
        assert "newest official release b" not in sentences
        return list(result.arms), sentences

    assert answer()[0] == ["production", "fork"]
    release(owner, github, "b10600")
    releases.downloaded("b10600", releases.asset_name("b10600", "cpu"))
    assert "The official release b10600 with" in answer()[1]


def test_an_inconclusive_gate_stops_no_line_and_is_not_repeated(owner, github, cli):
    release(owner, github, "b10600")
    owner.configure(measure={"yes": False})
    ours = ["--candidate", owner.server("ours", noise=0.08, speed=0.95, factors={"suffix,": 3})]
    refused = cli(owner.root, "gate", *ours, "bench", *ours, expect=1)
    assert ("--yes" in refused.stderr, owner.calls()) == (True, [])
    done = cli(owner.root, "gate", *ours, "bench", *ours, "--yes", "--launches", "2")
    assert re.search(r"takes about .* for the gate, .* best flags, .* for the benchmark", done.stderr)
    assert (done.stdout.startswith("INCONCLUSIVE after 4 "), "The fork wins." in done.stdout) == (True, True)
    cli(owner.root, "gate", *ours, "bench", *ours, "--yes")
    assert [run.kind for run in runs.all_runs(owner.project)] == ["bench", "bench", "tune", "gate"]


def test_an_arm_has_a_server_of_its_own(lab):
    other = lab.server("another build", speed=2)
    (lab.root / "arms.toml").write_text(f"[arms]\nours = ''\nlisted = ['{Path(other).parent.name}', '-t', '3']\n")
    request = lab.request(lab.server("ours"), launches=2, definition="arms.toml")
    result = bench(lab.project, request, ["ours", "listed", f'typed="{other}" --spec-type draft-mtp'])
    assert [each.server for each in result.arms.values()] == [lab.server("ours"), other, other]
    assert {(*each.values("--threads"), *each.drafters) for each in launched(lab, "another build")} == {
        ("3",),
        ("draft-mtp",),
    }
    with pytest.raises(Failure, match="nowhere does not exist"):
        bench(lab.project, request, ["lost=nowhere -t 1"])


def test_a_definition_of_an_earlier_release_runs_all_its_arms_cold_and_warm(owner):
    (owner.root / "old.toml").write_text('workloads = ["json"]\nlaunches = 2\n[arms]\nnone = "--spec-type none"\n')
    result = weekly(owner, definition="old.toml")
    assert (list(result.arms), result.verdict) == (["production", "none", "suffix"], None)
    assert {(cell.workload, cell.phase) for cell in result.cells} >= {("json", "cold"), ("json", "warm")}


def test_the_sweep_stock_tries_ngram_cache(lab):
    ours = lab.server("ours", factors={"ngram-cache": 1.3, "ngram-": 1.1})
    request = lab.request(ours, model=lab.model("plain.gguf", mtp=False), workloads="json", launches=2)
    assert tune(lab.project, request, ["stock"]).stock_flags == ["--spec-type", "ngram-cache"]


def test_the_estimate_follows_the_speed_of_the_last_run(lab):
    def seconds_for_1000_tokens():
        short, long = (load_workloads(lab.project, ["json"], max_tokens=count) for count in (100, 1100))
        setup = resolve_setup(lab.project, SetupChoice())
        return launch_seconds(lab.project, setup, long) - launch_seconds(lab.project, setup, short)

    assert seconds_for_1000_tokens() == pytest.approx(25)
    bench(lab.project, lab.request(lab.server("ours", speed=2), launches=2), ["none"])
    assert seconds_for_1000_tokens() == pytest.approx(5, rel=0.02)


@pytest.mark.quick
def test_only_a_recent_unfinished_line_keeps_its_pin(lab, monkeypatch):
    def keeps(words="rebase --onto latest build bench"):
        monkeypatch.setattr(sys, "argv", ["invoke", *words.split()])
        return line.keeps_its_pin()

    assert not keeps()
    line.note_pin_of_line()
    assert (keeps(), keeps("rebase --onto latest"), keeps("rebase --onto latest bench --fresh")) == (True, False, False)
    [note] = lab.project.workspace.root.glob("unfinished-*")
    os.utime(note, (0, time.time() - 7 * 86400))
    assert not keeps()
    note.write_text("b1")
    assert not keeps()
