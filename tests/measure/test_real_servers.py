"""The measuring commands on the real server. No assertion here rests on a close race between timings."""

import io
import json
import re
import runpy
import shutil
import socket
import sys
import tarfile
from dataclasses import replace

import gguf
import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.settings import GateSettings
from llama_suffix.deploy.alias import alias
from llama_suffix.deploy.promote import promote, rollback
from llama_suffix.llama.client import Client
from llama_suffix.llama.flag_check import refused
from llama_suffix.llama.flags import Flags
from llama_suffix.llama.known_flags import flags_of
from llama_suffix.llama.server import serve
from llama_suffix.measure.bench import bench
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.gate import gate
from llama_suffix.measure.live import live_from_swap
from llama_suffix.measure.runs import all_runs
from llama_suffix.measure.workloads import load_workloads, prompts_of
from llama_suffix.setups import SetupChoice
from llama_suffix.upstream import releases

from support import github_stand_in
from support.lab import BENCHMARKS, lab_fixture  # noqa: F401

pytestmark = pytest.mark.real

# Only a candidate at about half the speed fails this, and an equal one passes it even on a busy machine.
LENIENT = 'workloads = ["json"]\nmargin = 0.45\ndetail_margin = 0.49\n'


@pytest.fixture
def real(lab, tiny_model):
    (lab.root / "lenient.toml").write_text(LENIENT)
    lab.configure(measure={"model": str(tiny_model), "flags": "-t 1"})
    return lab


def run_gate(lab, stock, ours, **options):
    return gate(lab.project, lab.request(ours, **{"definition": "lenient.toml", "launches": 2} | options), str(stock))


def rewriting(lab, server, old, new):
    """The real server, with one of its arguments replaced."""
    script = lab.root / "rewrite.py"
    words = f"[{new!r} if word == {old!r} else word for word in sys.argv[1:]]"
    script.write_text(f"import subprocess, sys\nsubprocess.run({words})\n")
    return lab.launcher("rewritten", [sys.executable, script, server])


def test_a_build_passes_against_itself_beside_a_live_llama_swap(real, staged_server, tiny_model):
    swap = real.swap(staged_server, tiny_model, "-c 4096 -np 1 -t 1 --spec-type draft-mtp")
    result = run_gate(real, staged_server, staged_server, from_swap="prod", yes=True, launches=32)
    assert result.verdict == "pass"
    assert (result.mode, result.differences, result.candidate.devices) == ("draft-mtp", [], "cpu")
    assert all(cell.acceptance.mean > 0.5 for cell in result.cells)
    assert swap.history == ["unload prod", "load prod"]
    assert swap.ask("prod", "/completion", {"prompt": [1, 300], "n_predict": 8})["tokens_predicted"] == 8


@pytest.mark.skipif(sys.platform != "linux", reason="the release is packed as for Linux")
def test_the_weekly_answer_on_real_servers(real, staged_server, tiny_model, monkeypatch):
    """Our own build stands in for the official release."""
    real.swap(staged_server, tiny_model, "-c 4096 -np 1 -t 1 --spec-type draft-mtp --spec-draft-n-max 3")
    real.configure(gate={"download": True})
    search = "[stock]\nn_max = []\nrounds = 1\nngram = ['--spec-type ngram-cache']\n"
    (real.root / "weekly.toml").write_text(f"beside_production = ['official', 'fork']\n{search}")
    request = real.request(staged_server, from_swap="prod", yes=True, launches=2, definition="weekly.toml")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        archive.add(staged_server.parent, "llama", filter=lambda each: None if ".json" in each.name else each)
    with github_stand_in.serving() as github:
        monkeypatch.setenv(releases.API_VARIABLE, github.url)
        github.publish("b99999", releases.asset_name("b99999", "cpu"), packed.getvalue())
        result = bench(real.project, request)
    assert [(arm.role, arm.sound) for arm in result.arms.values()][1:] == [("official", True), ("fork", True)]
    assert result.arms["fork"].drafters["draft-mtp"].drafted
    assert "The newest official release b99999 with its best flags (" in result.verdict.sentences[1]
    [search] = all_runs(real.project, "tune")
    assert any("ngram-cache" in launch.drafters for launch in search.attempts())


def test_a_slowed_build_fails(real, staged_server):
    slowed = runpy.run_path(str(BENCHMARKS / "gate_servers.py"))["slowed"](staged_server, 0.08, real.root)
    result = run_gate(real, staged_server, slowed, launches=16, workloads="counting", max_tokens=128)
    assert result.verdict == "fail"
    assert "speed" in result.reasons[0]


def test_a_build_that_does_not_draft_fails(real, staged_server):
    result = run_gate(real, staged_server, rewriting(real, staged_server, "draft-mtp", "none"))
    assert (result.verdict, result.reasons) == (
        "fail",
        ["The candidate does not draft with MTP, and the baseline does."],
    )


def test_a_build_that_computes_wrongly_writes_garbage(real, staged_server, tiny_model):
    scrambled = shutil.copy(tiny_model, real.root / "scrambled.gguf")
    head = next(each for each in gguf.GGUFReader(scrambled, "r+").tensors if each.name == "output.weight")
    head.data[300:] = head.data[300:][::-1].copy()
    result = run_gate(real, staged_server, rewriting(real, staged_server, str(tiny_model), str(scrambled)))
    assert result.verdict == "fail"
    assert "garbage" in result.reasons[0]


def test_a_damaged_model_is_named_with_the_log(real, staged_server, tiny_model):
    (real.root / "cut.gguf").write_bytes(tiny_model.read_bytes()[:5_000_000])
    with pytest.raises(Failure, match=r"(?s)while starting.*Its log ends.*cut\.gguf looks damaged"):
        run_gate(real, staged_server, staged_server, model="cut.gguf")


def test_a_port_in_use_is_named_with_the_log(real, staged_server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr("llama_suffix.llama.server.free_port", lambda: taken.getsockname()[1])
        with pytest.raises(Failure, match=r"(?s)port that another program holds.*Its log ends"):
            run_gate(real, staged_server, staged_server)


def test_no_flag_of_the_server_for_tunnels_or_tools_is_measured(either_server):
    risky = [
        name for name in flags_of(either_server) if re.match(r"--(?!no-).*(connect|tools|mcp|agent|private)", name)
    ]
    assert "--tools" in risky
    assert Flags(tuple((name,) for name in risky)).for_measuring().words == []


def test_the_loading_flags_of_b10488_start_the_server_of_any_pin(real, either_server):
    request = real.request(either_server, workloads="json", max_tokens=8, launches=2, flags="-dio --no-mmap -dt 0.1")
    assert bench(real.project, request, ["mtp"], skip_gate=True).arms["mtp"].drafters["draft-mtp"].drafted


def test_acceptance_that_a_variable_fakes_is_seen_in_the_log(real, either_server):
    if "--spec-synth-len" not in flags_of(either_server):
        pytest.skip("this llama.cpp cannot fake acceptance")
    real.configure(measure={"env": {"LLAMA_ARG_SPEC_SYNTH_LEN": "3"}})
    with pytest.raises(Failure, match="accepts drafts by chance"):
        bench(real.project, real.request(either_server), ["mtp"], skip_gate=True)


def test_a_build_of_either_commit_passes_against_the_pins(real, staged_server, either_server):
    result = run_gate(real, staged_server, either_server, launches=32)
    assert (result.verdict, result.mode, result.differences) == ("pass", "draft-mtp", [])


def test_bench_sees_which_drafters_ran(real, staged_server):
    request = real.request(
        staged_server, workloads="json", max_tokens=128, launches=2, flags="--spec-type ngram-simple --temp 0"
    )
    fixed = "suffix+mtp=--spec-type suffix,draft-mtp --spec-suffix-policy fixed"
    result = bench(real.project, request, ["none", "mtp", "ngram-mod+mtp", fixed], skip_gate=True)
    assert {name: set(arm.drafters) for name, arm in result.arms.items()} == {
        "none": set(),
        "mtp": {"draft-mtp"},
        "ngram-mod+mtp": {"ngram-mod", "draft-mtp"},
        "suffix+mtp": {"suffix", "draft-mtp"},
    }
    assert result.arms["suffix+mtp"].drafters["suffix"].accepted > 0
    assert not any(arm.replies_unlike_reference for arm in result.arms.values())


def test_the_alias_serves_with_the_suffix_drafter(real, staged_server, tiny_model):
    swap = real.swap(staged_server, tiny_model, "-c 4096 -np 1 -t 1", watches_config=True)
    request = SetupChoice(from_swap="prod", candidate=str(staged_server), flags="--spec-suffix-policy fixed", yes=True)
    assert alias(real.project, request, add=True).reloaded
    body = {"prompt": [1, 300, 400], "n_predict": 64, "temperature": 0}
    production = swap.ask("prod", "/completion", body)
    replies = [swap.ask("prod-suffix", "/completion", body) for _ in range(2)]
    assert replies[1]["content"] == production["content"]
    assert replies[1]["timings"]["draft_n_accepted"] > 0


def test_a_promotion_serves_compares_and_is_rolled_back(real, staged_server, tiny_model):
    swap = real.swap(staged_server, tiny_model, "-c 4096 -np 1 -t 1 --spec-type draft-mtp", watches_config=True)
    config, body = swap.config.read_bytes(), {"prompt": [1, 300, 400], "n_predict": 64, "temperature": 0}
    before = swap.ask("prod", "/completion", body)["content"]
    request = MeasureRequest(
        from_swap="prod", candidate=str(staged_server), flags="--spec-suffix-compare 0.5", yes=True
    )
    assert promote(real.project, request, skip_gate=True).action == "promoted"
    assert swap.ask("prod", "/completion", body)["content"] == before
    live = live_from_swap(real.project, "prod")
    assert (live.is_saved, live.suffix["tokens"] + live.stock["tokens"] >= 63) == (True, True)
    rollback(real.project)
    assert swap.config.read_bytes() == config
    with pytest.raises(Failure, match="not comparing"):
        live_from_swap(real.project, "prod")


def test_the_server_names_all_that_it_refuses_and_touches_nothing(lab, staged_server):
    (log := lab.root / "prod.log").write_text("production's")
    good = "-m absent.gguf --port ${PORT} --api-key hush --log-file prod.log --spec-type suffix,draft-mtp"

    def named(flags, **env):
        parsed = Flags.parse(f"{good} {flags}", known=flags_of(staged_server))
        return [each.partition(" (")[0] for each in refused(staged_server, parsed, env, lab.root, sees_devices=True)]

    assert (named("-c 4096"), named("--alias")) == ([], ["--alias"])
    found = named("--merge-qkv -ctk turbo3 -c 4096 --slot-file ${env.X}", LLAMA_ARG_CACHE_TYPE_V="turbo4")
    assert found == ["--slot-file", "LLAMA_ARG_CACHE_TYPE_V", "--merge-qkv", "-ctk turbo3"]
    assert log.read_text() == "production's"
    assert named("-c 4096 ${env.MORE}", LLAMA_ARG_RPC="no address", LLAMA_ARG_DEVICE="RPC0") == []
    devices = Flags.parse("-dev SYCL0", known=flags_of(staged_server)), {"LLAMA_ARG_DEVICE": "SYCL0"}, lab.root
    assert [len(refused(staged_server, *devices, sees_devices=sees)) for sees in (True, False)] == [2, 0]


def test_bench_samples_as_the_flags_say(real, staged_server):
    def warm_acceptance(temperature):
        flags = f"--temp {temperature}"
        request = real.request(staged_server, workloads="json", launches=2, flags=flags)
        arm = "ours=--spec-type suffix --spec-suffix-policy fixed --spec-suffix-min-prob 0"
        result = bench(real.project, request, ["none", arm], skip_gate=True)
        assert not result.arms["ours"].replies_unlike_reference  # the seeds are paired
        warm = next(cell for cell in result.cells if (cell.arm, cell.phase) == ("ours", "warm"))
        return warm.acceptance.mean if warm.acceptance else 0

    assert warm_acceptance(5) < 0.5 < warm_acceptance(0)


def test_logged_tool_calls_go_through_the_models_own_template(real, checkout, staged_server, tiny_model):
    call = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": '{"city": "Tartu"}'}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "reasoning_content": "I must ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
        {"role": "assistant", "content": "It snows."},
    ]
    tools = [{"type": "function", "function": {"name": "look_up", "description": "Finds weather", "parameters": {}}}]
    (log := real.root / "log.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    [workload] = load_workloads(real.project, [], [log], 24, 8)
    template = checkout.workspace.tree / "models" / "templates" / "Qwen3.5-4B.jinja"
    flags = ["-c", "4096", "-np", "1", "--chat-template-file", str(template)]
    with serve(staged_server, tiny_model, flags, real.root / "server.log") as server:
        text = server.ask("/detokenize", {"tokens": prompts_of(workload, Client(server, 60))[2]}, 60)["content"]
    for part in ("Finds weather", "I must ask.", "<parameter=city>\nTartu\n</parameter>", "<tool_response>\nSnow"):
        assert part in text.replace("\u2581", " ")  # the tiny vocabulary spells spaces so


@pytest.mark.slow
def test_the_patched_build_passes_against_stock_built_here(checkout, staged_server, tmp_path):
    (tmp_path / "lenient.toml").write_text(LENIENT)
    offline = replace(checkout, config=checkout.config.model_copy(update={"gate": GateSettings(download=False)}))
    options = {"definition": str(tmp_path / "lenient.toml"), "launches": 32, "fresh": True}
    result = gate(offline, MeasureRequest(flags="-t 1", candidate=str(staged_server), **options))
    assert (result.verdict, result.baseline.source, result.mode, result.differences) == (
        "pass",
        "built",
        "draft-mtp",
        [],
    )
    assert not any("same binary" in note for note in result.notes)
