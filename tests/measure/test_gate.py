import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from llama_suffix.build import pipeline, stage
from llama_suffix.core.errors import Failure
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure import runs, tested_servers
from llama_suffix.measure import standing as gates
from llama_suffix.measure.gate import gate
from llama_suffix.measure.runner import balanced_order
from llama_suffix.measure.stopping_rule import DECODE, LOOKS, StoppingRule
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.upstream import releases, tested

from support.lab import BENCHMARKS, lab_fixture  # noqa: F401
from support.stages import staged

pytestmark = pytest.mark.thorough

SYCL_LOG = ["using device SYCL0 (Intel Arc Pro B70) (unknown id) - 32000 MiB free", "offloaded 65/65 layers to GPU"]


def run_gate(lab, stock=None, options=None, **script):
    request = lab.request(lab.server("ours", **script), **options or {})
    return gate(lab.project, request, lab.server("stock", **stock or {}))


@pytest.fixture(scope="module")
def simulation():
    return SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "gate_simulation.py")))


def test_simulated_error_rates_on_a_quiet_machine(simulation):
    equal, slower = (simulation.rates(simulation.QUIET, ratio, 1500) for ratio in (1, 0.97))
    assert equal["fail"] <= 0.05
    assert equal["pass by 4"] >= 0.85
    assert slower["pass"] <= 0.05


def test_simulated_error_rates_on_a_noisy_machine(simulation):
    equal, slower, third = (simulation.rates(simulation.NOISY, ratio, 1000) for ratio in (1, 0.97, 0.33))
    assert equal["fail"] <= 0.05
    assert slower["pass"] <= 0.05
    assert third["fail"] == 1


@pytest.mark.quick
def test_all_looks_together_spend_five_percent():
    assert sum(LOOKS.values()) == pytest.approx(0.05)


@pytest.mark.parametrize("arms", ["ab", "abcd", "abcde"])
@pytest.mark.quick
def test_every_two_rounds_give_each_arm_the_same_mean_position(arms):
    for first in (1, 3, 5):
        order = balanced_order(arms, first) + balanced_order(arms, first + 1)
        assert {sum(place for place, each in enumerate(order) if each == arm) for arm in arms} == {len(order) - 1}


@pytest.mark.quick
def test_a_doubtful_detail_holds_back_an_early_pass_but_not_the_last():
    stock = [{DECODE: 100, "prompt speed": 100}, {DECODE: 100.01, "prompt speed": 120}]
    ours = [{DECODE: 100, "prompt speed": 50}, {DECODE: 100.01, "prompt speed": 60}]
    assert StoppingRule(launches=8).decide(stock, ours).verdict == "inconclusive"
    last = StoppingRule(launches=2).decide(stock, ours)
    assert last.verdict == "pass"
    assert "prompt speed is 50.0%" in last.reasons[1]


@pytest.mark.quick
def test_equal_binaries_pass_early_in_balanced_order_with_the_same_flags(lab, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-mod")
    flags = "--spec-type suffix --spec-suffix-n-max 9 --spec-draft-n-max 3 --host 0.0.0.0 --api-key hush"
    result = run_gate(lab, options={"flags": flags})

    assert (result.verdict, result.launches, result.mode) == ("pass", 2, "draft-mtp")
    assert result.overall.decode.low < 1 < result.overall.decode.high
    assert list(result.workloads) == ["counting", "json"]
    assert [call["name"] for call in lab.calls()] == ["stock", "ours", "ours", "stock"]
    expected = "-c 36864 -np 1 --spec-draft-n-max 3 --spec-type draft-mtp -lv 4 --host 127.0.0.1 --port"
    assert {" ".join(call["argv"][2:-1]) for call in lab.calls()} == {expected}
    assert not any("LLAMA_ARG_SPEC_TYPE" in call["env"] for call in lab.calls())
    assert not lab.survivors()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ({"speed": 0.9}, "overall decode speed is 90.0%"),
        ({"prompt_speed": 0.7}, "overall prompt speed is 70.0%"),
        ({"slow_word": "Leeds", "speed": 1.12}, "decode speed on json is 89."),
        ({"acceptance": 0.6}, "draft acceptance is 75.0%"),
        ({"lacks": "draft-mtp"}, "does not draft with MTP"),
        ({"garbage_from": 20}, "garbage on counting"),
        ({"longest_reply": 0}, "its reply is empty"),
        ({"log": SYCL_LOG}, "(SYCL0 Intel Arc Pro B70), the baseline on cpu"),
    ],
)
def test_what_fails_a_candidate(lab, script, reason):
    result = run_gate(lab, **script)
    assert result.verdict == "fail"
    assert reason in " ".join(result.reasons)
    assert reason in Path(result.files["markdown"]).read_text(encoding="utf-8")


@pytest.mark.quick
def test_a_fall_back_to_opencl_fails_after_one_pair(lab):
    level_zero = [*SYCL_LOG, "| 0| [level_zero:gpu:0]| Intel Arc Pro B70|"]
    result = run_gate(lab, stock={"log": level_zero}, log=[*SYCL_LOG, "| 0| [opencl:gpu:0]| Intel Arc Pro B70|"])
    assert (result.verdict, result.launches) == ("fail", 1)
    assert "runs on opencl" in result.reasons[0]


def test_a_near_tie_is_reported_and_passes(lab):
    result = run_gate(lab, near_tie_at=5)
    assert result.verdict == "pass"
    assert [(each.workload, each.token) for each in result.differences] == [("counting", 5), ("json", 5)]


def test_a_model_without_mtp_is_gated_on_plain_decoding(lab):
    options = {"model": lab.model("plain.gguf", mtp=False, context=4096), "flags": "--spec-type draft-mtp"}
    result = run_gate(lab, stock={"build": "b9000-0"}, options=options | {"workloads": "json,long-context"})
    assert (result.verdict, result.mode) == ("pass", "plain")
    assert result.notes == [
        "The model has no MTP head, so it was gated on plain decoding.",
        "The baseline reports the version b9000-0, and not b10488.",
        "Left out long-context: too long for the context of 4096 tokens.",
    ]
    assert not any("--spec-type" in call["argv"] for call in lab.calls())


def test_the_long_workload_fills_32k_tokens_where_there_is_room(lab):
    result = run_gate(lab, options={"workloads": "long-context"})
    (sample,) = runs.find_run(lab.project, result.run).attempts()[0].samples
    assert sample.prompt_n == pytest.approx(32000, rel=0.01)


def test_an_inconclusive_run_says_how_many_more_and_goes_on(lab):
    noisy = {"noise": 0.02}
    first = run_gate(lab, noisy, {"launches": 2}, **noisy)
    assert first.verdict == "inconclusive"
    assert first.launches + first.more_launches in LOOKS

    second = run_gate(lab, noisy, {"launches": 4}, **noisy)
    assert (second.run, second.launches, len(lab.calls())) == (first.run, 4, 8)


@pytest.mark.quick
def test_a_run_resumes_after_a_crash_and_a_torn_record(lab):
    with pytest.raises(Failure, match="candidate: llama-server exited with 139"):
        run_gate(lab, fault="crash", at_launch=3, at_request=3)
    (run,) = runs.all_runs(lab.project)
    samples = run.folder / "samples.jsonl"
    assert len(samples.read_text().splitlines()) == 5  # the half launch is kept too
    with samples.open("a") as stream:
        stream.write('{"attempt": 3, "workl')

    result = run_gate(lab)
    assert (result.run, result.verdict) == (run.name, "pass")
    assert [call["name"] for call in lab.calls()] == ["stock", "ours", "ours", "ours", "stock"]
    assert [len(launch.samples) for launch in run.attempts()] == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"fault": "crash"}, "exited with 139 during /completion.*\n.*last words"),
        ({"fault": "hang"}, "did not answer /completion within 3 s.*\n.*last words"),
        ({"fault": "html"}, "malformed reply to /completion.*\n.*last words"),
        ({"fault": "wrong types"}, r"malformed reply to /completion \(timings.prompt_n.*\n.*last words"),
        ({"dies_with": "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"}, "ran out of memory.*\n.*UR_RESULT"),
        ({"dies_with": "failed to load model"}, "could not load the model.*\n.*failed to load"),
        ({"dies_with": "couldn't bind HTTP server socket"}, "port is in use.*\n.*couldn't bind"),
    ],
)
def test_a_broken_server_gives_its_cause_and_the_end_of_its_log(lab, script, message):
    lab.configure(measure={"request_timeout": 3 if script.get("fault") == "hang" else 120})
    with pytest.raises(Failure, match=f"(?s){message}"):
        run_gate(lab, stock=script)
    assert not lab.survivors()


def test_a_server_that_never_gets_ready_is_stopped(lab):
    lab.configure(measure={"startup_timeout": 1})
    with pytest.raises(Failure, match="not ready within 1 s"):
        run_gate(lab, stock={"starts_after": 600})
    assert not lab.survivors()


@pytest.mark.parametrize(
    ("script", "code", "verdict"),
    [({}, 0, "pass"), ({"speed": 0.5}, 3, "fail"), ({"noise": 0.05}, 2, "inconclusive"), ({"fault": "crash"}, 1, None)],
)
def test_each_outcome_has_its_exit_code_and_json(lab, cli, script, code, verdict):
    sides = ["--baseline", lab.server("stock"), "--candidate", lab.server("ours", **script)]
    done = cli(lab.root, "gate", *sides, "--workloads", "json", "--launches", "2", "--json", expect=code)
    assert json.loads(done.stdout).get("verdict") == verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"launches": "many"}, "launches: Input should be a valid integer"),
        ({"launches": "1000"}, "launches: Input should be less than or equal to 128"),
        ({"workloads": "poetry"}, "ci/workloads has no 'poetry'"),
        ({"workloads": "json,json"}, "used by two workloads"),
        ({"model": "missing.gguf"}, "does not exist"),
        ({"flags": '-c "8'}, "quote is never closed"),
        ({"from_swap": "prod"}, "No llama-swap config"),
        ({"setup": "EMPTY.TOML"}, "is empty"),
        ({"definition": "turns.toml"}, "turns: unknown key"),
    ],
)
@pytest.mark.quick
def test_bad_options_are_refused_before_any_launch(lab, options, message):
    (lab.root / "EMPTY.TOML").touch()
    (lab.root / "turns.toml").write_text("turns = 3\n")
    with pytest.raises(Failure, match=message):
        run_gate(lab, options=options)
    assert not lab.calls()


@pytest.mark.quick
def test_the_baseline_is_the_users_else_the_release_else_the_pin_built_here(lab, monkeypatch):
    lab.configure(upstream={"tag": "b11434", "commit": "5" * 40, "mirror": "mirror"}, gate={"download": True})
    setup = resolve_setup(lab.project, SetupChoice())
    ours = tested_servers.TestedServer(Path(lab.server("ours")), "staged", "", "", profile="cpu")
    stock, asked = Path(lab.server("stock")), []

    def chosen(named=None):
        return tested_servers.baseline(lab.project, named, setup, ours)

    def unreachable(tag, asset):
        raise Failure("Cannot download.")

    def build_stock(project, pin, profile):
        asked.append((pin.tag, pin.commit[:7], pin.mirror, profile))
        return SimpleNamespace(server=stock)

    assert chosen(str(stock)).source == "user"
    monkeypatch.setattr(releases, "asset_name", lambda tag, profile: f"{tag}-{profile}.zip")
    monkeypatch.setattr(releases, "downloaded", lambda tag, asset: stock)
    assert chosen().description == "the official release b10488-cpu.zip"
    monkeypatch.setattr(releases, "downloaded", unreachable)
    monkeypatch.setattr(pipeline, "build_stock", build_stock)
    assert chosen().source == "built"
    assert asked == [("b10488", "9d77fa1", "mirror", "cpu")]


@pytest.mark.quick
def test_stock_for_an_untagged_pin_is_built_from_it_unless_a_tag_is_chosen(lab, monkeypatch):
    lab.configure(upstream={"tag": "", "commit": "5" * 40, "described": "b10488-2-g55555"}, gate={"download": True})
    setup = resolve_setup(lab.project, SetupChoice())
    ours = tested_servers.TestedServer(Path(lab.server("ours")), "staged", "", "", profile="mine")
    monkeypatch.setattr(pipeline, "build_stock", lambda project, pin, profile: SimpleNamespace(server=ours.path))

    def chosen(named=None):
        return tested_servers.baseline(lab.project, named, setup, ours).description

    assert chosen() == "unpatched b10488-2-g55555, built with profile mine"
    lab.configure(gate={"baseline_tag": "b10488"})
    assert (chosen().split(",")[0], chosen("pin").split(",")[0]) == ("unpatched b10488", "unpatched b10488-2-g55555")


@pytest.mark.quick
def test_the_tested_commit_is_gated_against_the_reference_tag(lab):
    lab.configure(upstream={"tag": "", "commit": tested.record().newest, "archive_sha256": ""})
    stock = tested_servers.baseline_pin(lab.project)
    assert (stock.name, stock.commit[:7], stock.archive_sha256[:7]) == ("b10488", "9d77fa1", "757fcd0")
    assert not tested.known(stock.commit)


@pytest.mark.skipif(sys.platform == "win32", reason="the scripted server is no .exe, as a stage's is")
def test_the_baseline_can_be_an_earlier_stage(lab):
    workspace = lab.project.workspace
    workspace.stages.mkdir(parents=True)
    with pytest.raises(Failure, match="no stage from before"):
        gate(lab.project, lab.request(lab.server("ours")), "previous")
    for name, speed, fields in (
        ("b10488-cpu-1", 1, {"without": ["pr-7"]}),
        ("b10488-cpu-2", 1.1, {"carried": ["pr-7"]}),
    ):
        folder = Path(lab.server(name, speed=speed, build="b10490-abc")).parent.rename(workspace.stages / name)
        for _ in range(2):
            stage.select(workspace, staged(folder, **fields), "inputs")
    for baseline in ("previous", "b10488-cpu-1"):
        result = gate(lab.project, lab.request("b10488-cpu-2"), baseline)
        assert (result.verdict, result.notes) == ("pass", [])
        assert result.overall.decode.ratio == pytest.approx(1.1, abs=0.02)
        assert "with the patch series, without pr-7" in result.facts["Baseline"]
        assert "and 1 carried item," in result.facts["Candidate"]


def test_the_baseline_can_be_productions_binary_whatever_else_is_set(lab):
    lab.configure(gate={"baseline": lab.server("stock")})
    with pytest.raises(Failure, match="llama-swap entry"):
        gate(lab.project, lab.request(lab.server("ours")), "production")
    lab.swap()
    setup = resolve_setup(lab.project, SetupChoice(from_swap="prod"))
    assert tested_servers.baseline(lab.project, "production", setup, None).path.parent.name == "production"


def gate_state(lab):
    server = Path(lab.server("ours"))
    return gates.gate_standing(lab.project, binary_fingerprint(server), None).state


@pytest.mark.quick
def test_the_gate_state_follows_the_binary_its_libraries_and_a_rebase(lab):
    assert gate_state(lab) == "none"
    run_gate(lab)
    assert gate_state(lab) == "pass"
    library = lab.root / "ours" / "ggml-sycl.dll"
    library.write_bytes(b"other kernels")
    assert gate_state(lab) == "stale"
    library.unlink()
    lab.configure(upstream={"tag": "b11434"})
    assert gate_state(lab) == "stale"
