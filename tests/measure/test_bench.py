import base64
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure import runs
from llama_suffix.measure.bench import bench
from llama_suffix.measure.compare import compare
from llama_suffix.measure.document import report_of
from llama_suffix.measure.gate import gate
from llama_suffix.measure.standing import gate_standing
from llama_suffix.measure.tune import tune
from llama_suffix.measure.workloads import load_workloads, template_messages
from llama_suffix.setups import resolve_setup

from support.lab import lab_fixture  # noqa: F401

pytestmark = pytest.mark.thorough

FACTORS = {"draft-mtp": 2, "suffix": 1.25}


def run_bench(lab, arms=(), script=None, skip_gate=True, **options):
    request = lab.request(lab.server("ours", **{"factors": FACTORS} | (script or {})), **{"launches": 2} | options)
    return bench(lab.project, request, arms, skip_gate=skip_gate)


def run_tune(lab, sweeps, script, **options):
    return tune(lab.project, lab.request(lab.server("ours", **script), workloads="json", launches=2, **options), sweeps)


def speedups(result, phase):
    overall = [cell for cell in result.cells if (cell.workload, cell.phase) == ("overall", phase) and cell.speedup]
    return {cell.arm: round(cell.speedup.ratio, 1) for cell in overall}


@pytest.mark.quick
def test_four_arms_with_cold_and_warm_apart_and_no_inherited_drafter(lab):
    lab.configure(measure={"flags": "--spec_type ngram-simple", "env": {"LLAMA_ARG_SPEC_TYPE": "ngram-cache"}})
    result = run_bench(lab, script={"factors": {"draft-mtp": 2, "suffix": 1.2}})

    assert speedups(result, "cold") == {"none": 0.5, "ngram-mod+mtp": 1.0, "suffix+mtp": 1.2}
    assert speedups(result, "warm") == {"none": 0.5, "ngram-mod+mtp": 1.0, "suffix+mtp": 3.6}
    assert {name: list(arm.drafters) for name, arm in result.arms.items()} == {
        "none": [],
        "mtp": ["draft-mtp"],
        "ngram-mod+mtp": ["ngram-mod", "draft-mtp"],
        "suffix+mtp": ["suffix", "draft-mtp"],
    }
    assert result.arms["mtp"].drafters["draft-mtp"].drafted == 800  # the warm-up is not counted
    samples = runs.find_run(lab.project, result.run).attempts()[0].samples
    assert [each.phase for each in samples] == ["cold", "cold", "warm", "warm"]


def test_no_mtp_where_the_model_lacks_it(lab):
    result = run_bench(lab, model=lab.model("plain.gguf", mtp=False))
    assert (list(result.arms), result.reference) == (["none", "ngram-mod", "suffix"], "none")


@pytest.mark.parametrize(
    ("script", "message"),
    [({"adds_drafter": "ngram-mod"}, "ran suffix, draft-mtp, ngram-mod"), ({"lacks": "suffix"}, "ran draft-mtp when")],
)
def test_drafters_that_are_not_the_ones_asked_for_stop_the_run(lab, script, message):
    with pytest.raises(Failure, match=message):
        run_bench(lab, ["suffix+mtp"], script)


@pytest.mark.quick
def test_only_a_failed_gate_of_this_binary_model_and_flags_blocks_a_benchmark(lab):
    def standing(**options):
        setup = resolve_setup(lab.project, lab.request(lab.server("ours"), **options))
        return gate_standing(lab.project, binary_fingerprint(Path(lab.server("ours"))), setup).reason

    def refused(message, **options):
        with pytest.raises(Failure, match=message):
            run_bench(lab, ["mtp"], skip_gate=False, **options)

    assert "never gated" in standing()
    gate(lab.project, lab.request(lab.server("ours"), flags="-c 4096 -ngl 99"), lab.server("stock"))
    assert "had `-np 1 -c 4096 -ngl 99`, and this run has `-np 1 -c 8192 -ngl 99`" in standing(flags="-c 8192 -ngl 99")
    assert "another model" in standing(flags="-c 4096 -ngl 99", model=lab.model("other.gguf"))

    same = "--n-gpu-layers 99 --spec-draft-n-max 2 --ctx-size 4096"
    result = run_bench(lab, ["mtp"], skip_gate=False, flags=same)
    assert result.gate == "pass in run 0001-gate, on mtp.gguf against the user's stock binary with a margin of 3%"
    assert not result.gate_overridden

    gate(lab.project, lab.request(lab.server("ours", speed=0.5), flags=same), lab.server("stock"))
    refused("fail in run 0003-gate", flags=same)


def test_reports_carry_the_override_and_keep_text_as_text_and_secrets_out(lab, cli):
    lab.configure(measure={"env": {"LAB_PASSWORD": "hush", "ONEAPI_DEVICE_SELECTOR": "level_zero:0"}})
    hostile = "<script>$x|*y*"
    flags = ["--api-key", "hush", "--mmproj", str(lab.root / "mmproj.gguf")]
    lab.configure(measure={"flags": flags})
    gate(lab.project, lab.request(lab.server("ours", speed=0.5)), lab.server("stock"))
    result = run_bench(lab, ["mtp", f"{hostile}=-ctk q8_0"])

    page, markdown = (Path(result.files[kind]).read_text(encoding="utf-8") for kind in ("html", "markdown"))
    for text in (page, markdown, cli(lab.root, "report", "bench").stdout):
        assert "GATE OVERRIDDEN: fail in run 0001-gate" in text
    assert "<script>" not in page
    assert r"| \<script\>\$x\|\*y\* |" in markdown
    assert "ONEAPI_DEVICE_SELECTOR=level_zero:0" in markdown
    assert "--mmproj mmproj.gguf" in markdown
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 2
    for source in sources:
        plot = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert hostile in "".join(plot.itertext())
    assert lab.calls()[0]["env"]["LAB_PASSWORD"] == "hush"
    written = [path for path in lab.project.workspace.root.rglob("*") if path.is_file()]
    assert written
    assert not any(b"hush" in path.read_bytes() for path in written)

    run = runs.find_run(lab.project, "bench")
    assert runs.latest_markdown(lab.project, "bench", "abc") is None
    run.update(series_hash="abc")
    shared = runs.latest_markdown(lab.project, "bench", "abc")
    assert "| overall | mtp |" in shared
    assert not re.search(r"llama-suffix|invoke|my lab|^#", shared, re.MULTILINE)


def write_log(lab, *conversations):
    lines = [json.dumps({"messages": [{"role": r, "content": c} for r, c in each]}) for each in conversations]
    (lab.root / "chats.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines), encoding="utf-8", newline="")
    return lab.root / "chats.jsonl"


@pytest.mark.quick
def test_each_assistant_turn_of_a_log_is_a_request_with_the_recorded_history(lab):
    chat = [("developer", "s"), ("user", "a"), ("assistant", "b"), ("tool", "c"), ("tool", "d"), ("assistant", "e")]
    (workload,) = load_workloads(lab.project, [], [write_log(lab, [("user", "g")], chat, [("user", "f")])], turns=3)
    written = [template_messages(turn.messages, with_tools=False) for turn in workload.turns]
    results = "<tool_response>\nc\n</tool_response>\n\n<tool_response>\nd\n</tool_response>"
    assert [[(each["role"], each["content"]) for each in turn] for turn in written] == [
        [("system", "s"), ("user", "a")],
        [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", results)],
        [("user", "f")],
    ]


@pytest.mark.quick
def test_own_conversations_are_measured_and_stay_out_of_the_record(lab):
    log = write_log(lab, [("user", "confidential"), ("assistant", "yes"), ("user", "long " * 5000)])
    result = run_bench(lab, ["mtp"], workloads=None, conversations=(log,), flags="-c 4096")
    assert {cell.workload for cell in result.cells} == {"chats", "overall"}
    assert result.notes == ["Left out 1 of the 2 turns of chats: too long for the context of 4096 tokens."]
    samples = runs.find_run(lab.project, result.run).attempts()[0].samples
    assert [(each.phase, each.text, each.tokens) for each in samples] == [("cold", "", []), ("warm", "", [])]


@pytest.mark.quick
def test_a_bad_log_or_arm_is_refused_before_any_launch(lab):
    log = write_log(lab, [("user", "fine")])
    line = log.read_text(encoding="utf-8-sig")
    log.write_text(f"{line}\n{{broken\n{line}", encoding="utf-8")
    with pytest.raises(Failure, match="line 2, is not JSON"):
        run_bench(lab, conversations=(log,))
    with pytest.raises(Failure, match="'sufix' is unknown"):
        run_bench(lab, ["sufix"])
    assert not lab.calls()


def test_two_saved_runs_are_compared(lab, cli):
    run_bench(lab, ["none", "mtp"])
    run_bench(lab, ["mtp"], {"speed": 1.5}, flags="-t 2")
    result = json.loads(cli(lab.root, "compare", "1", "0002-bench", "--json").stdout)
    assert {(each["arm"], round(each["decode"]["ratio"], 1)) for each in result["changes"]} == {("mtp", 1.5)}
    assert "The runs differ in their flags." in result["notes"]
    assert "mtp, cold: faster" in Path(result["files"]["markdown"]).read_text(encoding="utf-8")
    assert [each["run"] for each in json.loads(cli(lab.root, "runs", "--json").stdout)["runs"]] == [
        "0002-bench",
        "0001-bench",
    ]

    third = run_bench(lab, ["other=-t 3"])
    with pytest.raises(Failure, match="share no arm"):
        compare(runs.find_run(lab.project, "1"), runs.find_run(lab.project, third.run))


def test_a_comparison_points_out_other_temperatures(lab):
    greedy, again, sampled = (
        runs.find_run(lab.project, run_bench(lab, ["mtp"], flags=flags).run) for flags in ("-t 1", "-t 2", "--temp 0.7")
    )
    notes = [" ".join(compare(greedy, other).notes) for other in (again, sampled)]
    assert ["different temperatures" in each for each in notes] == [False, True]


def test_tune_drops_losers_survives_a_crash_and_confirms_the_winner_afresh(lab):
    script = {"factors": {"n-max 2": 1.1, "p-min 0.6": 1.1}, "dies_on": "n-max 9", "dies_with": "out of memory"}
    sweeps = ["--spec-draft-n-max=2,3,9", "--draft-p-min=0,0.6"]
    result = run_tune(lab, sweeps, script, flags="--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0")

    assert result.improved
    assert result.flags == "-c 36864 -np 1 --spec-draft-n-max 2 --draft-p-min 0.6 --spec-type draft-mtp"
    assert result.confirmation.decode.ratio == pytest.approx(1.21, rel=0.01)
    assert [(each.fate.split(":")[0], each.launches) for each in result.trials] == [
        ("confirmed", 1),
        *[("dropped after round 1", 1)] * 2,
        *[("failed", 0)] * 2,
    ]
    assert "ran out of memory" in result.trials[-1].fate
    assert len(lab.calls()) == 3 + 5 + 4


def test_a_lucky_launch_wins_the_race_but_not_the_confirmation(lab):
    result = run_tune(lab, ["-ctk -ctv=q8_0,q4_0"], {"lucky_launches": {"2": 1.3}})
    assert (result.finalist, result.improved, result.flags) == ("-ctk q8_0 -ctv q8_0", False, "-c 36864 -np 1")
    assert report_of(result).headline.startswith("Nothing beat the current flags: on fresh launches")


def test_sweeping_an_option_turns_its_drafter_on(lab):
    script = {"factors": {"suffix": 0.5}}
    result = run_tune(lab, ["--spec-suffix-n-max=7"], script, flags="--spec-type draft-mtp")
    assert {each.flags for each in result.trials} == {
        "--spec-type suffix,draft-mtp",
        "--spec-suffix-n-max 7 --spec-type suffix,draft-mtp",
    }
    assert (result.finalist, result.improved) == (None, False)


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        ([], "missing, unknown"),
        (["mpt"], "missing, unknown"),
        (["-t="], "has no values"),
        (["-np=1"], "changes none"),
        ([f"-{flag}=1,2,3,4,5,6,7" for flag in ("t", "b", "ub")], "343 combinations"),
    ],
)
@pytest.mark.quick
def test_bad_sweeps_are_refused_before_any_launch(lab, sweeps, message):
    with pytest.raises(Failure, match=message):
        run_tune(lab, sweeps, {})
    assert not lab.calls()
