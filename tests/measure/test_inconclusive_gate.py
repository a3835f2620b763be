"""An inconclusive gate says what would help and blocks nothing. A failed or unreadable one blocks."""

import json
import re

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.settings import MAX_LAUNCHES
from llama_suffix.measure.bench import bench
from llama_suffix.measure.document import report_of
from llama_suffix.measure.gate import gate
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.stopping_rule import DECODE, LOOKS, StoppingRule

from support.damage import damage
from support.lab import lab_fixture  # noqa: F401

pytestmark = pytest.mark.thorough

SHORT = ["--workloads", "json", "--max-tokens", "8", "--launches", "2"]


def request(lab, **script):
    return lab.request(lab.server("ours", **script), workloads="json", max_tokens=8, launches=2)


def run_gate(lab, **script):
    return gate(lab.project, request(lab, **script), lab.server("stock"))


def run_bench(lab):
    return bench(lab.project, request(lab), ["mtp"])


@pytest.mark.quick
def test_it_never_asks_for_more_launches_than_a_run_can_have():
    asked = set()
    for count in (2, 3, 8, 100, MAX_LAUNCHES):
        for noise in (0.03, 0.1, 0.3):
            stock, ours = ([{DECODE: speed * (1 + noise * (-1) ** n)} for n in range(count)] for speed in (1, 0.975))
            decision = StoppingRule(launches=count).decide(stock, ours)
            if decision.verdict == "inconclusive":
                more = decision.more_launches
                assert count + more in LOOKS if more else "differ by about" in decision.reasons[-1]
                asked.add(bool(more))
    assert (asked, max(LOOKS)) == ({True, False}, MAX_LAUNCHES)


def test_an_old_report_does_not_ask_for_them_either(lab):
    result = run_gate(lab, noise=0.2).model_copy(update={"more_launches": 3195})
    assert "3195" not in report_of(result).headline


@pytest.mark.parametrize(("script", "code", "kinds"), [({"noise": 0.2}, 0, "bench gate"), ({"speed": 0.5}, 3, "gate")])
def test_only_a_failure_stops_the_commands_after_the_gate(lab, cli, script, code, kinds):
    ours = ["--candidate", lab.server("ours", **script), *SHORT]
    cli(lab.root, "gate", *ours, "--baseline", lab.server("stock"), "bench", *ours, "--arm", "mtp", expect=code)
    assert [run.kind for run in all_runs(lab.project)] == kinds.split()


def test_a_gate_at_the_end_of_a_line_still_exits_with_2(lab, cli):
    sides = ["--candidate", lab.server("ours", noise=0.2), "--baseline", lab.server("stock")]
    done = cli(lab.root, "runs", "gate", *sides, *SHORT, expect=2)
    assert re.search("next: .*stop what else runs on this machine", done.stderr)
    assert json.loads(cli(lab.root, "report", "gate", "--json").stdout)["more_launches"] is None


def test_a_benchmark_needs_no_verdict_and_is_not_stamped(lab):
    never = run_bench(lab)
    assert run_gate(lab, noise=0.2).verdict == "inconclusive"
    after = run_bench(lab)
    assert ("never gated" in never.gate, after.gate.startswith("inconclusive")) == (True, True)
    assert report_of(never).stamps == report_of(after).stamps == []


def test_only_a_pass_lifts_a_failure(lab):
    assert [run_gate(lab, speed=0.5).verdict, run_gate(lab, noise=0.2).verdict] == ["fail", "inconclusive"]
    for tag in ("b10488", "b11434"):
        lab.configure(upstream={"tag": tag})
        with pytest.raises(Failure, match="fail in run 0001-gate"):
            run_bench(lab)
    assert run_gate(lab).verdict == "pass"
    assert not run_bench(lab).gate_overridden


@pytest.mark.parametrize("before", [[], [{"noise": 0.2}]], ids=["alone", "after an inconclusive one"])
@pytest.mark.parametrize("file", ["run.json", "result.json"])
def test_an_unreadable_gate_blocks(lab, before, file):
    for script in [*before, {"speed": 0.5}]:
        run_gate(lab, **script)
    damage(all_runs(lab.project)[0].folder / file, "empty")
    with pytest.raises(Failure, match=f"{file} of .* is missing, damaged"):
        run_bench(lab)
