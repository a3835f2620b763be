"""The live comparison: its interval by simulation, and the command on scripted servers behind llama-swap."""

import json
import runpy
from types import SimpleNamespace

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.measure.live import live_at, live_from_swap

from support.lab import BENCHMARKS, lab_fixture  # noqa: F401


@pytest.fixture(scope="module")
def simulation():
    return SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "live_simulation.py")))


@pytest.mark.parametrize(("count", "share"), [(60, 0.5), (1000, 0.2)])
@pytest.mark.thorough
def test_the_interval_holds_the_truth_about_95_times_in_100(simulation, count, share):
    covered = [simulation.coverage(traffic, count, share, trials=300)[0] for traffic in simulation.TRAFFIC]
    assert min(covered) > 0.9
    assert 0.935 < sum(covered) / len(covered) < 0.98


def group(count, speed):
    microseconds = [int(1e8 / speed * (1.02 if place % 2 else 0.98)) for place in range(count)]
    return {"requests": count, "spells": count, "tokens": [100] * count, "microseconds": microseconds}


def comparing(lab, counts=None, *, script=None, **options):
    told = {"version": 1, "share": 0.2, "is_saved": True, "suffix": group(60, 60), "stock": group(20, 50)}
    script = {"slot": {"speculative_suffix": {"compare": told | (counts or {})}}} | (script or {})
    server = lab.server("ours", calls=lab.root / "production-calls.jsonl", **script)
    return lab.swap(server, key="hush-hush", **options)


@pytest.mark.thorough
def test_the_gain_opens_the_report_and_nothing_is_loaded(lab, cli):
    swap = comparing(lab)
    said = cli(lab.root, "live", "--from-swap", "prod")
    assert said.stdout.startswith("On your traffic, suffix is 20% faster (19% to 21%) than stock's drafting.\n")
    assert "hush" not in said.stdout + said.stderr
    url = f"{swap.url}/upstream/prod/v1"
    told = json.loads(cli(lab.root, "live", "--url", url, "--json", env={"LLAMA_SWAP_API_KEY": "hush-hush"}).stdout)
    assert (told["answer"]["verdict"], told["stock"]["requests"], told["suffix"]["tokens"]) == ("faster", 20, 6000)
    assert swap.history == []


def test_a_model_that_is_not_loaded_stays_so(lab, monkeypatch):
    swap = comparing(lab, more="profiles: {trial: {pins: {prod: org/sandbox}}}")
    monkeypatch.setenv("LLAMA_API_KEY", "hush-hush")
    with pytest.raises(Failure, match="'org/sandbox' is not loaded"):
        live_from_swap(lab.project, "org/sandbox")
    swap.activate("trial")
    for name in ("org/sandbox", "prod"):
        with pytest.raises(Failure, match="'org/sandbox' is not loaded"):
            live_at(f"{swap.url}/upstream/{name}")
    assert live_from_swap(lab.project, "prod").answer.verdict == "faster"
    assert swap.history == []


@pytest.mark.parametrize(
    ("counts", "summary"),
    [
        ({"suffix": group(0, 1), "stock": group(0, 1)}, "about 50 more requests should give a first interval"),
        ({"stock": group(4, 50)}, "about 30 more requests should give a first interval"),
        ({"share": 1, "suffix": group(0, 1)}, "no request uses the suffix drafter"),
        ({"suffix": group(60, 50)}, "suffix is as fast (-1.1% to +1.1%) as stock's drafting"),
        ({"suffix": group(60, 40)}, "20% slower"),
    ],
)
@pytest.mark.thorough
def test_it_says_only_what_the_counts_show(lab, counts, summary):
    comparing(lab, counts)
    assert summary in live_from_swap(lab.project, "prod").summary


@pytest.mark.parametrize(
    ("counts", "script", "cause"),
    [
        ({}, {"slot": {}}, "is not comparing"),
        ({}, {"properties": {"is_sleeping": True}}, "asleep"),
        ({}, {"properties": {"endpoint_slots": False}}, "hides /slots"),
        ({"version": 2}, {}, "version 2"),
        ({"stock": group(20, 50) | {"tokens": [1]}}, {}, "does not answer like a llama-server"),
    ],
)
@pytest.mark.thorough
def test_a_server_that_cannot_tell_says_why(lab, counts, script, cause):
    comparing(lab, counts, script=script)
    with pytest.raises(Failure, match=cause):
        live_from_swap(lab.project, "prod")


@pytest.mark.parametrize("given", ["--spec-synth-len", "LLAMA_ARG_SPEC_SYNTH_LEN"])
@pytest.mark.thorough
def test_a_server_that_fakes_its_acceptance_gives_no_figure(lab, given):
    as_flag = given.startswith("-")
    swap = comparing(lab, **{"flags": f"{given} 3"} if as_flag else {"entries": {"prod": f"env: [{given}=3]"}})
    (running,) = swap.request("GET", "/running").json()["running"]
    for ask in (lambda: live_from_swap(lab.project, "prod"), lambda: live_at(running["proxy"])):
        with pytest.raises(Failure, match=f"With {given}, the server accepts drafts by chance"):
            ask()
