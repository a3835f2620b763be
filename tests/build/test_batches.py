"""The smoke test's comparison with the CPU, on real llama.cpp and a stand-in card with planted faults."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from llama_suffix.build import batches
from llama_suffix.core.errors import Failure
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import parse_devices, serve
from llama_suffix.llama.server_files import SERVER

from support import card_stand_in
from support.lab import wait_for

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is an ELF library")]


@pytest.fixture(scope="module")
def stage(served_project, either_server, tmp_path_factory):
    folder = Path(shutil.copytree(either_server.parent, tmp_path_factory.mktemp("card") / "stage"))
    card_stand_in.install(served_project, folder)
    return folder


@pytest.fixture
def compare(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "LARGEST_BATCH", 58)
    return lambda **faults: batches.compare_with_cpu(stage, tmp_path, bare_environment(faults))


def test_rounding_to_half_precision_passes_at_every_size(stage, cli, tmp_path):
    one_thread = {"OMP_THREAD_LIMIT": "1"}  # the stand-in computes in many small parts
    result = json.loads(cli(tmp_path, "smoke", "--stage", stage, "--json", env=one_thread).stdout)
    assert (result["backend"], result["batches"]["largest_batch"]) == ("level_zero", 256)
    assert "unproven" not in result
    errors = result["batches"]["largest_error"]
    assert errors.keys() == {"F32", "Q8_0", "Q4_0"}
    assert all(0 < errors[weights] < batches.TOLERANCES[weights] for weights in errors)


@pytest.mark.parametrize(("planted", "named"), [("2,8", "2 to 8"), ("33,33", "33")])
def test_wrong_batch_sizes_are_named_with_their_weights(compare, planted, named):
    with pytest.raises(Failure) as raised:
        compare(STAND_IN_BAD_BATCHES=planted)
    assert raised.value.cause.splitlines()[1:] == [
        f"  on {weights} weights, batches of {named} tokens" for weights in ("Q8_0", "Q4_0")
    ]


def test_a_wrong_rollback_depth_is_named(compare):
    with pytest.raises(Failure, match="on F32 weights, taking back 5 drafted tokens\n"):
        compare(STAND_IN_BAD_SNAPSHOT="5")


def test_a_crash_names_its_batch(compare):
    with pytest.raises(Failure, match="exited with 7 during batches of 17 tokens"):
        compare(STAND_IN_CRASH="17")


@pytest.mark.parametrize("chosen", [[], ["-dev", "SYCL0"]])
def test_the_card_behind_a_tensor_split_is_read_from_the_log(stage, tiny_model, tmp_path, chosen):
    flags = ["-c", "512", "-t", "1", "-lv", "4", "--no-warmup", "-fa", "on", "-sm", "tensor", *chosen]
    with serve(stage / SERVER, tiny_model, flags, tmp_path / "log", env=bare_environment(), cwd=stage) as server:
        log = wait_for(lambda: "offloaded" in (text := server.log_text()) and text)
    assert [(device.name, device.backend) for device in parse_devices(log).devices] == [("SYCL0", "level_zero")]


def test_the_comparison_does_not_pass_on_the_cpu_alone(staged_server, tmp_path):
    with pytest.raises(Failure, match="cannot find a card"):
        batches.compare_with_cpu(staged_server.parent, tmp_path, bare_environment())
