"""The flags and log lines that llama.cpp has gained or lost since b10488, on scripted servers."""

import runpy
import sys

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.deploy.alias import alias
from llama_suffix.deploy.promote import promote
from llama_suffix.llama.flags import DRAFT_SAMPLING, Flags
from llama_suffix.measure.bench import bench
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.gate import gate
from llama_suffix.measure.tune import tune
from llama_suffix.setups import SetupChoice, flags_removed_at_pin
from llama_suffix.swap.config import SwapConfig

from support.lab import BENCHMARKS, lab_fixture  # noqa: F401
from support.sycl_log import sycl_log

pytestmark = pytest.mark.thorough

OLD = "-lm, --load-mode MODE\n--mlock\n--mmap, --no-mmap\n-dio,  --direct-io, -ndio\n-dt, --defrag-thold N"
NEW = "-lm,   --load-mode MODE\n--spec-draft-sampling {greedy,probabilistic}"


def flags_given_to(lab, name):
    return [Flags.parse(call["argv"]) for call in lab.calls() if call["name"] == name]


def test_a_fall_back_to_opencl_fails_the_gate_under_a_tensor_split(lab):
    def server(name, kind):
        return lab.server(name, log=sycl_log(kind, kind, tensor_split=True).splitlines())

    result = gate(lab.project, lab.request(server("ours", "opencl:gpu")), server("stock", "level_zero:gpu"))
    assert result.verdict == "fail"
    assert "runs on opencl (SYCL0" in result.reasons[0]


@pytest.mark.quick
def test_tunnels_tools_and_their_secrets_reach_no_measured_server_and_no_report(lab, capsys):
    flags = (
        "-c 4096 --connect --connect_code hush --tools all -ag --tools-runtime docker:x --allow-unauthenticated-tools "
        "--mcp-servers-json hush --mcp-servers-config x --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls "
        "--webui-config hush --media-path x --media-allow-private-urls --path x --props --log-jsonl"
    )
    names = "CONNECT CONNECT_CODE TOOLS AGENT MCP_SERVERS_JSON UI_CONFIG STATIC_PATH ENDPOINT_PROPS SLOT_SAVE_PATH"
    env = [f"LLAMA_ARG_{name}={'hush' if name.endswith(('CODE', 'JSON', 'CONFIG')) else 1}" for name in names.split()]
    lab.swap(lab.server("stock"), flags=flags, entries={"prod": f"env: {[*env, 'LLAMA_ARG_TOP_K=7']}"}, loaded=())
    ours = lab.server("ours")
    gate(lab.project, lab.request(ours, from_swap="prod", yes=True))

    expected = {"--model", "--ctx-size", "--spec-type", "--log-verbosity", "--host", "--port"}
    assert {name for call in lab.calls() for name in Flags.parse(call["argv"]).names} == expected
    assert {name for call in lab.calls() for name in call["env"] if "LLAMA" in name} == {"LLAMA_ARG_TOP_K"}
    sibling = alias(lab.project, SetupChoice(from_swap="prod", candidate=ours), add=False).entry
    assert ("--tools all" in sibling, "connect" in sibling.lower(), "SLOT_SAVE" in sibling) == (True, False, False)
    change = promote(lab.project, MeasureRequest(from_swap="prod", candidate=ours), dry=True).change
    assert "--connect_code SAME-AS-PRODUCTION" in change
    saved = [path.read_bytes() for path in lab.project.workspace.root.rglob("*") if path.is_file()]
    assert saved
    assert "hush" not in str([sibling, change, capsys.readouterr(), saved])


@pytest.mark.parametrize(
    ("old", "mode", "notice"),
    [
        ("--no-mmap", ["none"], "--no-mmap is gone, and `--load-mode none` replaces it."),
        ("-dio", ["dio"], "-dio is gone, and `--load-mode dio` replaces it."),
        ("--no-mmap --mlock", ["mlock"], "--mlock is gone, and `--load-mode mlock` replaces it."),
        ("--mlock -lm dio", ["dio"], "--mlock is gone"),
        ("-dt 0.1", [], "-dt is gone, and it did nothing."),
    ],
)
def test_a_removed_flag_is_named_and_replaced_for_the_newer_server_alone(lab, capsys, old, mode, notice):
    request = lab.request(lab.server("ours", help=NEW), flags=old, workloads="json", launches=2)
    gate(lab.project, request, lab.server("stock", help=OLD))
    said = " ".join(capsys.readouterr().err.split())
    assert (said.count(notice), said.index(notice) < said.index("Launch 1")) == (1, True)
    ours, stock = (flags_given_to(lab, name)[0] for name in ("ours", "stock"))
    assert (ours.values("--load-mode"), old.split()[0] in ours.words) == (mode, False)
    assert old in str(stock)


def test_new_entries_get_the_replacement_of_a_removed_flag(lab, capsys):
    lab.swap(flags="-c 4096 --no-mmap", entries={"prod": "env: [LLAMA_ARG_DIO=1]"}, watches_config=True)
    assert (
        "--no-mmap"
        in alias(lab.project, SetupChoice(from_swap="prod", candidate=lab.server("old", help=OLD)), add=False).entry
    )
    assert "is gone" not in capsys.readouterr().err
    ours = lab.server("ours", help=NEW)
    sibling = alias(lab.project, SetupChoice(from_swap="prod", candidate=ours), add=False).entry
    assert "set LLAMA_ARG_LOAD_MODE=dio" in " ".join(capsys.readouterr().err.split())
    promote(lab.project, MeasureRequest(from_swap="prod", candidate=ours, yes=True), skip_gate=True)
    for cmd in (sibling, SwapConfig.of(lab.project).entry("prod").cmd):
        assert ("--load-mode none" in cmd, "--no-mmap" in cmd) == (True, False)


def test_the_work_tree_tells_which_flags_of_the_user_are_gone(lab):
    lab.configure(measure={"flags": "--mlock"})
    entries = {"prod": "env: [LLAMA_ARG_NO_MMAP=1]", "org/sandbox": "cmd: other ${PORT}"}
    lab.swap(flags="-dio", entries=entries, loaded=())
    assert flags_removed_at_pin(lab.project) == []
    source = lab.project.workspace.tree / "common" / "arg.cpp"
    source.parent.mkdir(parents=True)
    source.write_text('{"-lm", "--load-mode"} {"--mlock"} {"--no-mmap"} {"-dio", "--direct-io"}')
    assert flags_removed_at_pin(lab.project) == []
    source.write_text('{"-lm", "--load-mode"}')
    assert flags_removed_at_pin(lab.project) == [
        "For your set-up: --mlock is gone, and `--load-mode mlock` replaces it.",
        "For the llama-swap entry 'prod': -dio is gone, and `--load-mode dio` replaces it.",
        "For the llama-swap entry 'prod': LLAMA_ARG_NO_MMAP is now ignored, "
        "so set LLAMA_ARG_LOAD_MODE=none in its place.",
    ]


def test_a_rebase_names_the_flags_that_the_new_pin_lacks(mini, cli):
    with (mini.root / "fork.local.toml").open("a") as settings:
        settings.write("\n[measure]\nflags = '--no-mmap'\n")
    mini.release("b101", "one flag for loading", {"common/arg.cpp": '// flags\n// {"--load-mode"}\n'})
    said = " ".join(cli(mini.root, "rebase", "--onto", "b101").stderr.split())
    assert "--no-mmap is gone, and `--load-mode none` replaces it." in said


@pytest.mark.quick
def test_faked_acceptance_is_never_measured(lab):
    ours = lab.server("ours")
    for run in (
        lambda: gate(lab.project, lab.request(ours, flags="--spec-synth-len 3"), ours),
        lambda: bench(lab.project, lab.request(ours), ["fast=--spec-synth-rates 1,1,1"], skip_gate=True),
        lambda: tune(lab.project, lab.request(ours), ["--spec-synth-len=2,3"]),
    ):
        with pytest.raises(Failure, match="accepts drafts by chance"):
            run()
    assert lab.calls() == []
    # A variable or llama.cpp's config.ini shows only in the log.
    lab.server("ours", log=["W spec: synthetic speculative acceptance is enabled for benchmarking"])
    with pytest.raises(Failure, match="accepts drafts by chance"):
        bench(lab.project, lab.request(ours), ["mtp"], skip_gate=True)


def tune_stock(lab, flags, help_text):
    (lab.root / "tune.toml").write_text("[stock]\nn_max = [3, 5]\np_min = [0]\nngram = ['--spec-type ngram-mod']\n")
    factors = {"draft-mtp": 1.5, "probabilistic": 1.2, "n-max 5": 1.1, "ngram-mod": 1.1}
    ours = lab.server("ours", help=help_text, factors=factors)
    request = lab.request(ours, flags=flags, workloads="json", launches=2, definition="tune.toml")
    return Flags.parse(tune(lab.project, request, ["stock"]).stock_flags)


def test_tuned_stock_samples_its_drafts_where_that_is_faster(lab):
    found = tune_stock(lab, "--temp 0.7", NEW)
    assert [found.values(DRAFT_SAMPLING), found.values("--spec-draft-n-max")] == [["probabilistic"], ["5"]]
    assert found.drafters == ["ngram-mod", "draft-mtp"]
    for name, help_text in (("ours", NEW), ("old", OLD)):
        request = lab.request(lab.server(name, help=help_text), flags="--temp 0.7", workloads="json", launches=2)
        bench(lab.project, request, ["tuned-stock"], skip_gate=True)
        assert (DRAFT_SAMPLING in lab.calls()[-1]["argv"]) == (help_text == NEW)


@pytest.mark.parametrize(("flags", "help_text"), [("--temp 0", NEW), ("--temp 0.7", OLD)])
def test_sampled_drafts_are_not_tried_on_greedy_traffic_or_an_older_server(lab, flags, help_text):
    assert tune_stock(lab, flags, help_text).drafters == ["ngram-mod", "draft-mtp"]
    assert not any(DRAFT_SAMPLING in call["argv"] for call in lab.calls())


def test_our_arm_keeps_sampled_drafts_and_an_older_baseline_never_sees_the_flag(lab):
    flags = f"--spec-type draft-mtp {DRAFT_SAMPLING} probabilistic"
    request = lab.request(lab.server("ours", help=NEW), flags=flags)
    assert gate(lab.project, request, lab.server("stock", dies_with=1, dies_on=DRAFT_SAMPLING)).verdict == "pass"
    bench(lab.project, request, ["suffix"])
    assert flags_given_to(lab, "ours")[-1].values(DRAFT_SAMPLING) == ["probabilistic"]


def test_a_baseline_that_is_too_old_for_a_flag_names_the_way_out(lab):
    stock = lab.server("stock", dies_with=1, log=["error: invalid argument: --lazy-mode"])
    with pytest.raises(Failure) as caught:
        gate(lab.project, lab.request(lab.server("ours"), flags="--lazy-mode on"), stock)
    assert "--baseline pin" in caught.value.next_step


def test_a_block_drafter_may_be_logged_by_the_name_of_its_head(lab):
    ours = lab.server("ours", logs_as={"draft-dflash": "draft-dflash2"})
    request = lab.request(ours, flags=f"-md {lab.model('draft.gguf', mtp=False).name} --spec-type draft-dflash")
    assert gate(lab.project, request, lab.server("stock")).verdict == "pass"
    assert set(bench(lab.project, request, ["suffix"]).arms["suffix+draft"].drafters) == {"suffix", "draft-dflash2"}


def test_the_benchmark_of_stocks_drafters_takes_a_stock_binary(lab, monkeypatch, capsys):
    servers = [lab.server("ours", speed=2), str(lab.root / "mtp.gguf"), "--stock", lab.server("stock")]
    options = ["--arm", "ngram-mod", "--arm", "none", "--workloads", "prose", "--temperatures", "0", "--launches", "1"]
    monkeypatch.setattr(sys, "argv", ["stock_drafters.py", *servers, *options])
    runpy.run_path(str(BENCHMARKS / "stock_drafters.py"), run_name="__main__")
    assert [flags_given_to(lab, name)[0].drafters for name in ("ours", "stock")] == [["suffix"], ["ngram-mod"]]
    names, _, ratios = (row.strip("| ").split(" | ")[3:] for row in capsys.readouterr().out.splitlines())
    assert names == ["over ngram-mod", "over none", "none over ngram-mod"]
    assert [float(ratio) for ratio in ratios] == pytest.approx([2, 2, 1], rel=0.02)
