"""The real server beside a stand-in for ggml-sycl, which says what the real one says on each kind of machine."""

import json
import shutil
import sys

import pytest

from llama_suffix.build import batches, smoke
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.server_files import SERVER

from support.lab import lab_fixture  # noqa: F401
from support.stages import staged
from support.sycl_log import B70, sycl_log
from support.windows_programs import compile_source

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is an ELF library")]

BACK_END = """
#include <cstdio>
#include <stdexcept>
extern "C" void * ggml_backend_init() { BEHAVIOUR return nullptr; }
"""
NO_GPU = 'throw std::runtime_error("can not find preferred GPU platform");'


def says(*kinds):
    return f"fputs({json.dumps(sycl_log(*kinds) + chr(10))}, stderr);"


@pytest.fixture
def prove(staged_server, tmp_path, monkeypatch):
    monkeypatch.delenv("ONEAPI_DEVICE_SELECTOR", raising=False)
    folder = shutil.copytree(staged_server.parent, tmp_path / "stage")
    (folder / batches.CHECKER).unlink()  # this stand-in only talks; test_batches.py has one that computes

    def run(behaviour, vendors, *, root=tmp_path, use_cards=True, patched=False, yes=False):
        source = BACK_END.replace("BEHAVIOUR", behaviour)
        compile_source("c++", folder / "libggml-sycl.so", source, "-shared", "-fPIC")
        monkeypatch.setattr(smoke, "card_vendors", lambda: vendors)
        return smoke.prove(Project.at(root), folder, patched=patched, use_cards=use_cards, yes=yes)

    return run


def test_level_zero_cards_are_reported(prove):
    result = prove(says("level_zero:gpu", "level_zero:gpu"), {smoke.INTEL})
    assert result["backend"] == "level_zero"
    assert [device["description"] for device in result["devices"]] == [B70, B70]
    assert result["unproven"] == batches.NOT_COMPARED  # and for no other reason


@pytest.mark.parametrize("checker_failed", [False, True], ids=["first release", "the checker did not compile"])
def test_smoke_says_that_a_card_was_not_compared_with_the_cpu(prove, cli, tmp_path, checker_failed):
    assert "not compared" in prove(says("level_zero:gpu"), {smoke.INTEL})["unproven"]
    staged(tmp_path / "stage", smoke={"drafters": {}}, checker_failed=checker_failed)
    assert "not compared" in cli(tmp_path, "smoke", "--stage", "stage", expect=int(checker_failed)).stderr


def test_smoke_fails_where_it_cannot_use_a_card(prove, tmp_path):
    prove("", set())
    staged(tmp_path / "stage", smoke={"drafters": {}})
    with pytest.raises(Failure, match="has no Intel card"):
        smoke.prove_stage(Project.at(tmp_path), tmp_path / "stage", yes=False)


@pytest.mark.parametrize(
    ("behaviour", "vendors", "cause"),
    [
        (says("opencl:gpu"), {smoke.INTEL}, "fell back to opencl"),
        (says("opencl:gpu"), set(), "fell back to opencl"),
        ("", {smoke.INTEL}, "fell back to cpu"),
        ("", None, "fell back to cpu"),
        (NO_GPU, {smoke.INTEL}, "can not find preferred GPU platform"),
    ],
    ids=["opencl", "opencl, card unlisted", "cpu", "cpu, cards unknown", "abort"],
)
def test_a_fall_back_fails(prove, behaviour, vendors, cause):
    with pytest.raises(Failure, match=cause):
        prove(behaviour, vendors)


def test_opencl_passes_when_the_user_selected_it(prove, tmp_path):
    (tmp_path / "fork.local.toml").write_text("[measure.env]\nONEAPI_DEVICE_SELECTOR = 'opencl:gpu'\n")
    assert prove(says("opencl:gpu"), {smoke.INTEL})["backend"] == "opencl"


@pytest.mark.parametrize(("behaviour", "cause"), [(NO_GPU, "can not find preferred GPU"), ("", "ran on the CPU")])
def test_without_a_card_the_stage_is_unproven_but_drafts(prove, behaviour, cause):
    result = prove(behaviour, {smoke.NVIDIA}, patched=True)
    assert "no Intel card" in result["unproven"]
    assert cause in result["unproven"]
    assert result["drafters"]["suffix"]["suffix_accepted"] > 0


def test_the_cards_of_a_llama_swap_are_used_only_with_consent(prove, lab, tmp_path):
    swap, opened = lab.swap(), tmp_path / "opened"
    behaviour = f'fclose(fopen("{opened}", "w")); {says("level_zero:gpu")}'
    assert "--no-cards" in prove(behaviour, {smoke.INTEL}, root=lab.root, use_cards=False)["unproven"]
    with pytest.raises(Failure, match="consent"):
        prove(behaviour, {smoke.INTEL}, root=lab.root)
    assert (swap.history, opened.exists()) == ([], False)
    assert prove(behaviour, {smoke.INTEL}, root=lab.root, yes=True)["backend"] == "level_zero"
    assert (swap.history, opened.exists()) == (["unload prod", "load prod"], True)


def test_the_card_variables_of_the_configured_set_up_reach_the_smoke_test(tmp_path):
    (tmp_path / "fork.local.toml").write_text('[measure]\nsetup = "lab-sandbox"\n')
    assert smoke.card_environment(Project.at(tmp_path))["ONEAPI_DEVICE_SELECTOR"] == "level_zero:0"


def test_the_toolchain_is_not_in_the_servers_environment(monkeypatch):
    for name in ("LD_LIBRARY_PATH", "ONEAPI_ROOT", "MKLROOT", "PATH"):
        monkeypatch.setenv(name, "/opt/intel/oneapi")
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "level_zero:0")
    env = smoke.bare_environment()
    assert "/opt/intel/oneapi" not in env.values()
    assert env["ONEAPI_DEVICE_SELECTOR"] == "level_zero:0"


def test_the_smoke_command_proves_a_copied_stage_and_notices_damage(cli, staged_server, tmp_path):
    folder = shutil.copytree(staged_server.parent, tmp_path / "copied stage")
    result = json.loads(cli(tmp_path, "smoke", "--stage", folder.name, "--json").stdout)
    assert (result["backend"], result["drafters"]["suffix"]["same_tokens"]) == ("cpu", True)
    (folder / SERVER).write_bytes(b"")
    assert f"manifest in: {SERVER}" in cli(tmp_path, "smoke", "--stage", folder, expect=1).stderr
