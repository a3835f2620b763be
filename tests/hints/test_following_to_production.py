"""Each hint between a build and production is run as printed, in the state that printed it, and leads on."""

import json
import sys
from pathlib import Path

import pytest

from llama_suffix import status
from llama_suffix.build import stage
from llama_suffix.core.fingerprints import of_file
from llama_suffix.measure.runs import all_runs
from llama_suffix.swap.promotions import in_effect

from support.damage import damage
from support.hints import commands_in
from support.lab import lab_fixture  # noqa: F401
from support.miniature import replace_in, write
from support.stages import staged
from support.weekly import github_fixture, owner_fixture, release  # noqa: F401

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(sys.platform != "linux", reason="a stage's and a release's server is a shell script here"),
]

FASTER = {"factors": {"suffix,": 1.5}}
NEXT_WEEK = "invoke rebase --onto latest build gate bench"


@pytest.fixture
def built(owner, github, monkeypatch):
    """A scripted server stands in for an up-to-date stage. tests/build/test_pipeline.py gets that far for real."""
    monkeypatch.setattr(status, "_is_up_to_date", lambda project, profile: True)
    workspace = owner.project.workspace
    workspace.stages.mkdir(parents=True)
    folder = Path(owner.server("ours", **FASTER)).parent.rename(workspace.stages / "b10488-cpu-1")
    stage.select(workspace, staged(folder, files={"llama-server": of_file(folder / "llama-server")}), "inputs")
    write(owner.root, {"ci/gate.toml": 'workloads = ["json"]\nmax_tokens = 8\nlaunches = 2\n'})
    release(owner, github, "b10488")
    return owner


def next_step(lab):
    return status.read_status(lab.project)["next"]


def states(lab):
    return [f"{run.kind} {run.outcome}" for run in reversed(all_runs(lab.project)) if run.kind != "tune"]


def test_status_leads_past_an_inconclusive_gate_to_production_and_back(built, follow):
    built.server("ours", lucky_launches={2: 0.7, 3: 1.4, 6: 0.7, 7: 1.4})
    inconclusive = follow(built.root, next_step(built), "gate", expect=2)
    assert next_step(built) == "invoke bench"
    follow(built.root, inconclusive, "--fresh", expect=2)
    built.server("ours", **FASTER)
    follow(built.root, inconclusive, "bench")
    assert (next_step(built), states(built)) == ("invoke promote", ["gate inconclusive"] * 2 + ["bench done"])
    promoted = follow(built.root, follow(built.root, next_step(built), expect=1), "--yes")
    assert next_step(built) == NEXT_WEEK
    replace_in(built.swaps[0].config, "--spec-type suffix", "--threads 1 --spec-type suffix")
    follow(built.root, follow(built.root, promoted, "rollback", expect=1), "--yes")
    assert (in_effect(built.project), next_step(built)) == ([], "invoke promote")


def test_status_and_the_answer_lead_to_the_official_build(built, cli, follow):
    built.server("b10488", speed=2)
    answer = follow(built.root, cli(built.root, "promote", "--official", expect=1), "bench")
    assert next_step(built) == "invoke promote --official"
    follow(built.root, follow(built.root, answer, "--official", expect=1), "--yes")
    assert (in_effect(built.project)[0].binary, next_step(built)) == ("the official release b10488", NEXT_WEEK)


def test_status_and_promote_lead_on_from_a_benchmark_without_an_answer(built, cli, follow):
    built.server("ours", noise=0.2)
    cli(built.root, "bench", "--arm", "fork", "--fresh")
    follow(built.root, next_step(built), "--launches 4")
    follow(built.root, cli(built.root, "promote", expect=1), "--launches 8")
    assert [run.last_round() for run in all_runs(built.project)] == [8]
    built.server("ours", speed=0.5)
    cli(built.root, "bench", "--arm", "fork")
    assert next_step(built) == NEXT_WEEK
    replace_in(built.swaps[0].config, "n-max 3", "n-max 4")
    assert next_step(built) == "invoke bench"


def test_a_failed_and_then_an_unreadable_gate(built, cli, follow):
    built.server("ours", speed=0.5)
    cli(built.root, "gate", expect=3)
    blocked = cli(built.root, "bench", "--arm", "fork", expect=1)
    for message in (next_step(built), blocked):
        assert "FAIL" in follow(built.root, message, "report").stdout
    follow(built.root, blocked, "--skip-gate")
    built.server("ours", **FASTER)
    follow(built.root, blocked, "invoke gate")
    damage(all_runs(built.project)[0].folder / "result.json", "empty")
    assert next_step(built) == "invoke gate"
    follow(built.root, cli(built.root, "promote", "--yes", expect=1), "invoke gate")
    assert states(built) == ["gate fail", "bench ungated", "gate pass", "gate pass"]


def test_flags_beside_the_entry_do_not_lead_in_a_circle(built, cli, follow):
    """`promote` serves the entry without them."""
    built.configure(measure={"flags": "-t 1"})
    cli(built.root, "gate")
    assert next_step(built) == "invoke gate --from-swap prod"
    follow(built.root, cli(built.root, "promote", "--yes", expect=1), "invoke gate")
    follow(built.root, cli(built.root, "alias"), "--add", expect=1)
    assert "now runs" in cli(built.root, "promote", "--yes").stdout


@pytest.mark.parametrize("flag", ["--model", "--setup"])
def test_a_run_on_another_model_promotes_nothing_and_leads_to_one_on_the_entrys(built, cli, follow, flag):
    other = built.model("other.gguf")
    write(built.root, {"mine.toml": 'from_swap = "prod"\nmodel = "other.gguf"\n'})
    answer = cli(built.root, "bench", "--arm", "fork", flag, other if flag == "--model" else "mine.toml")
    unproven = follow(built.root, cli(built.root, "promote", "--yes", "--model", other, expect=1), expect=1)
    assert "Benchmark: there is none" in unproven.stderr
    asked = follow(built.root, follow(built.root, answer, "bench"), "promote", expect=1)
    assert "now runs" in follow(built.root, asked, "--yes").stdout


def test_consent_is_asked_for_the_whole_line_and_for_an_alias(built, cli, follow):
    built.configure(measure={"yes": False})
    follow(built.root, cli(built.root, "alias"), "gate", expect=1)
    follow(built.root, cli(built.root, "gate", "bench", "--arm", "fork", expect=1))
    follow(built.root, follow(built.root, cli(built.root, "alias"), "--add", expect=1), "--yes")
    assert (states(built), "prod-suffix" in built.swaps[0].config.read_text()) == (["gate pass", "bench done"], True)


def test_a_run_is_continued_with_the_users_flags_and_never_with_a_key(lab, cli, follow):
    ours, short = lab.server("ours", fault="crash"), ["--workloads", "json", "--max-tokens", "8", "--launches", "2"]
    options = ["--candidate", ours, "--baseline", lab.server("stock"), *short, "--flags=-c 4096 --api-key hush"]
    follow(lab.root, cli(lab.root, "report", "1", expect=1), "runs")
    cli(lab.root, "gate", *options, "--fresh", expect=1)
    lab.server("ours", lucky_launches={3: 0.98, 4: 1.02})
    inconclusive = follow(lab.root, cli(lab.root, "report", "1", expect=1), expect=2)
    damage(all_runs(lab.project)[0].folder / "samples.jsonl", "cut off")
    lost = follow(lab.root, inconclusive, "invoke gate", expect=1)
    lab.server("ours")
    follow(lab.root, lost, "--fresh")
    assert (states(lab), all_runs(lab.project)[0].facts["Flags"]) == (
        ["gate inconclusive", "gate pass"],
        all_runs(lab.project)[1].facts["Flags"],
    )
    lab.server("ours", lucky_launches={10: 0.7, 11: 1.4})
    with_key = cli(lab.root, "gate", *options, "--json", expect=2)
    assert (json.loads(with_key.stdout)["verdict"], "hush" in with_key.stderr) == ("inconclusive", False)
    assert commands_in(with_key.stderr) == [["invoke", "bench", "--candidate", ours, "--flags=-c 4096"]]
    assert not any(b"hush" in path.read_bytes() for path in lab.root.glob(".work/runs/*/run.json"))


def test_an_arm_with_a_key_is_continued_without_it(built, cli, follow):
    built.server("ours", noise=0.2)
    cli(built.root, "bench", "--arm", "fork", "--arm", "mine=-t 1 --api-key hush")
    assert next_step(built) == "invoke bench --arm fork --arm 'mine=-t 1' --launches 4"
    follow(built.root, next_step(built))
    assert [run.last_round() for run in all_runs(built.project)] == [4]


def test_a_production_that_is_too_old_for_a_flag_gives_way_to_the_pin(built, cli, follow):
    built.server("production", dies_with=1, dies_on="--lazy-mode", log=["error: invalid argument: --lazy-mode"])
    follow(built.root, cli(built.root, "gate", "--flags=--lazy-mode on", expect=1), "--baseline pin")
    assert "the official release" in all_runs(built.project)[0].facts["Baseline"]


def test_an_arm_that_has_yet_to_be_tuned(built, cli, follow):
    search = "[stock]\nn_max = [5]\np_min = [0]\nngram = []\n"
    write(built.root, {"ci/tune.toml": f"launches = 2\nrounds = 1\n{search}"})
    options = ["--flags=-t 1", "--arm", "tuned-stock"]
    follow(built.root, cli(built.root, "bench", *options, expect=1), "tune")
    cli(built.root, "bench", *options)
