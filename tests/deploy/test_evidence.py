"""What a promotion rests on, for our build and for the official one."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.deploy.alias import alias
from llama_suffix.deploy.promote import promote, rollback
from llama_suffix.llama.flags import Flags
from llama_suffix.measure.bench import bench
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.gate import gate
from llama_suffix.measure.runs import all_runs
from llama_suffix.status import read_status
from llama_suffix.swap.promotions import all_promotions

from support.damage import damage
from support.first_release import second_release_promotion
from support.lab import claimed_ports, lab_fixture  # noqa: F401
from support.miniature import replace_in
from support.weekly import github_fixture, owner_fixture, release  # noqa: F401

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(sys.platform != "linux", reason="a release's server is a shell script here"),
]

FASTER = {"factors": {"suffix,": 1.5}}


def request(lab, script=FASTER, **options):
    return MeasureRequest(candidate=lab.server("ours", **script), yes=True, **options)


def run_bench(lab, script=FASTER, arms=("fork",), **options):
    return bench(lab.project, request(lab, script, **options), arms)


def run_gate(lab, script):
    return gate(lab.project, request(lab, script, workloads="json", max_tokens=8, launches=2)).verdict


def refused(lab, message, **options):
    before = lab.swaps[0].config.read_bytes()
    with pytest.raises(Failure, match=message):
        promote(lab.project, request(lab, **options))
    assert lab.swaps[0].config.read_bytes() == before


def served(lab):
    reply = lab.swaps[0].request("POST", "/v1/chat/completions", json={"model": "prod", "messages": []})
    return reply.json()["choices"][0]["message"]["content"]


def test_a_benchmark_that_is_clearly_ahead_takes_the_place_of_a_verdict(owner):
    assert run_gate(owner, {"lucky_launches": {2: 0.7, 3: 1.4}}) == "inconclusive"
    refused(owner, "Gate: inconclusive .* Benchmark: there is none")
    run_bench(owner)
    record = json.loads(promote(owner.project, request(owner)).record.read_text())["evidence"]
    assert (record["rests_on"], record["gate_skipped"], served(owner)) == ("bench", False, "ours")
    assert record["bench"].startswith("Run 0002-bench: ")
    assert "evidence" not in read_status(owner.project)["serving"][0]


def test_it_must_be_of_this_build_and_of_the_entry_as_it_is_now(owner):
    run_bench(owner)
    config = owner.swaps[0].config
    refused(owner, "did not run with these drafter flags", flags="--spec-suffix-n-max 9")
    with pytest.raises(Failure, match="Benchmark: there is none"):
        promote(owner.project, MeasureRequest(candidate=owner.server("other"), yes=True))
    owner.server("newer")
    for old, new, message in [
        ("-c 4096", "-c 8192", "Benchmark: there is none"),
        ("mtp.gguf", owner.model("other.gguf").name, "Benchmark: there is none"),
        ("n-max 3", "n-max 4", "production as it is now"),
        ("/production/", "/newer/", "production as it is now"),
    ]:
        replace_in(config, old, new)
        refused(owner, message)
        replace_in(config, new, old)
    assert promote(owner.project, request(owner), dry=True).action == "shown"
    damage(all_runs(owner.project)[0].folder / "result.json", "cut off")
    refused(owner, "Benchmark: there is none")


def test_the_latest_benchmark_decides_and_a_failed_gate_beats_it(owner):
    run_bench(owner)
    run_bench(owner, {})
    refused(owner, "in run 0002-bench, this server was not clearly ahead")
    run_bench(owner)
    assert run_gate(owner, {"speed": 0.5}) == "fail"
    refused(owner, "Gate: fail in run 0004-gate")
    promote(owner.project, request(owner), skip_gate=True)
    evidence = all_promotions(owner.project)[0].evidence
    assert (evidence.rests_on, evidence.gate_skipped) == (None, True)


def test_garbage_in_a_benchmark_beats_a_passed_gate(owner, capsys):
    assert run_gate(owner, {}) == "pass"
    run_bench(owner, FASTER | {"garbage_from": 4})
    refused(owner, "wrote garbage in run 0002-bench")
    run_bench(owner, {}, arms=("mtp",))
    refused(owner, "wrote garbage in run 0002-bench")
    run_bench(owner, {"speed": 0.5})
    promote(owner.project, request(owner))
    assert all_promotions(owner.project)[0].evidence.rests_on == "gate"
    assert re.search("Only the gate speaks .* 0004-bench: .* 50% slower", capsys.readouterr().err)


def test_ours_gets_mtp_after_an_official_build_that_was_fastest_without(owner, github):
    release(owner, github, "b10700", speed=2, factors={"draft-mtp": 0.5, "ngram": 0.5})
    run_bench(owner, arms=("official",))
    promote(owner.project, request(owner), official=True)
    assert "--spec-type none" in owner.swaps[0].config.read_text()
    assert "--spec-type suffix,draft-mtp" in alias(owner.project, request(owner), add=False).entry
    assert run_bench(owner, {"speed": 4}).arm_of("fork").drafter_flags == ["--spec-type", "suffix,draft-mtp"]
    promote(owner.project, request(owner))
    assert (served(owner), Flags.parse(owner.calls()[-1]["argv"]).drafters) == ("ours", ["suffix", "draft-mtp"])


def test_the_official_build_is_promoted_and_then_ours_and_both_are_rolled_back(owner, github):
    swap, as_official = owner.swaps[0], {"official": True, "soak_minutes": 0.001}
    original, asked = swap.config.read_bytes(), MeasureRequest(yes=True, workloads="json")
    with pytest.raises(Failure, match="No benchmark has measured an official release"):
        promote(owner.project, asked, **as_official)
    release(owner, github, "b10700", factors={"ngram-cache": 1.1, "n-max 5": 1.1})
    measured = run_bench(owner, arms=()).arm_of("official")
    cached = Path(measured.server).parent
    (cached / "libsycl-fallback.spv").write_text("kernels")

    promote(owner.project, asked, **as_official)
    record, flags = all_promotions(owner.project)[0], Flags.parse(owner.calls()[-1]["argv"])
    assert (served(owner), record.binary, record.evidence.rests_on) == (
        "b10700",
        "the official release b10700",
        "bench",
    )
    assert (flags.drafters, flags.values("--spec-draft-n-max")) == (["ngram-cache", "draft-mtp"], ["5"])
    assert not [name for name in flags.names if "suffix" in name]
    assert (record.evidence.soak["rounds"] >= 4, "the old server's" in record.evidence.reply) == (True, True)
    assert (record.server.parents[1], record.server.with_name("libsycl-fallback.spv").exists()) == (record.folder, True)
    assert promote(owner.project, asked, official=True).action == "unchanged"
    shutil.rmtree(cached)
    with pytest.raises(Failure, match="is gone or has changed"):
        promote(owner.project, asked, official=True)

    refused(owner, "production as it is now")
    run_bench(owner)
    promote(owner.project, request(owner))
    flags = Flags.parse(owner.calls()[-1]["argv"])
    assert (served(owner), flags.drafters, flags.values("--spec-draft-n-max")) == ("ours", ["suffix", "draft-mtp"], [])
    rollback(owner.project)
    assert served(owner) == "b10700"
    rollback(owner.project)
    assert (served(owner), swap.config.read_bytes()) == ("production", original)


def test_the_official_build_needs_its_own_evidence_and_takes_the_place_of_ours(owner, github):
    release(owner, github, "b10700")
    assert run_gate(owner, {}) == "pass"
    promote(owner.project, request(owner))
    for script, message in [({"speed": 1.5}, "not clearly ahead"), ({"speed": 3, "garbage_from": 4}, "wrote garbage")]:
        owner.server("b10700", **script)
        run_bench(owner, arms=("official",))
        with pytest.raises(Failure, match=message):
            promote(owner.project, request(owner), official=True)
    owner.server("b10700", speed=3)
    run_bench(owner, arms=("official",))
    promote(owner.project, request(owner), official=True)
    assert (served(owner), "suffix" in " ".join(owner.calls()[-1]["argv"][2:])) == ("b10700", False)


@pytest.mark.quick
def test_a_promotion_of_the_second_release_opens_whole_and_is_rolled_back(lab):
    second_release_promotion(lab.root)
    config = lab.root / "swap.yaml"
    with claimed_ports() as port:
        lab.configure(swap={"url": f"http://127.0.0.1:{port}", "config": str(config), "allow_stopped": True})
        [record] = all_promotions(lab.project)
        stored, opened = json.loads(record.file.read_text()), record.model_dump(mode="json", exclude_unset=True)
        assert {key: opened[key] for key in stored} == stored
        assert read_status(lab.project)["serving"][0].endswith("promoted on 2026-12-31 17:21 UTC)")
        rollback(lab.project)
    assert config.read_bytes() == record.config_before.read_bytes()
