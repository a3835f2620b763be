"""The `vulkan` profile on lavapipe, which is Mesa's Vulkan device for CPUs.

It needs `invoke doctor --profile vulkan` to pass. Install conda-forge's `mesa-lavapipe`, and set
LLAMA_SUFFIX_TEST_LAVAPIPE to the path of its lvp_icd.*.json. Debian 12's lavapipe crashes, with upstream's own MTP too.
"""

import os
import re
from contextlib import contextmanager

import pytest

from llama_suffix.build import batches
from llama_suffix.build.pipeline import build
from llama_suffix.build.smoke import prove_stage
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import serve
from llama_suffix.llama.tiny_model import tiny_model

from support.back_ends import FLAGS, assert_suffix_beside_mtp_decodes_as_plain_decoding_does
from support.tools import tool

LAVAPIPE = os.environ.get("LLAMA_SUFFIX_TEST_LAVAPIPE")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not LAVAPIPE, reason="LLAMA_SUFFIX_TEST_LAVAPIPE names no driver")]


@pytest.fixture(scope="module")
def built(checkout):
    tool("glslc")
    return build(checkout, profile="vulkan", use_cards=False)


@pytest.fixture
def on_lavapipe(built, monkeypatch):
    """It becomes the only device, and is named, since ggml-vulkan would pass over a CPU."""
    monkeypatch.setenv("VK_ICD_FILENAMES", LAVAPIPE)
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")


def test_the_stage_passes_the_smoke_test_for_cards(checkout, built, on_lavapipe, monkeypatch):
    monkeypatch.setattr(batches, "LARGEST_BATCH", 58)  # the least for the window; this device is slow
    smoke = prove_stage(checkout, built.path, yes=False)
    print(smoke)
    assert smoke["backend"] == "vulkan"
    assert "llvmpipe" in smoke["devices"][0]["description"]
    assert smoke["drafters"]["suffix,draft-mtp"]["suffix_accepted"] > 0
    assert all(error > 0 for error in smoke["batches"]["largest_error"].values())  # so the CPU was not compared twice


@pytest.mark.parametrize("weights", ["F32", "Q8_0"])
def test_suffix_beside_mtp_decodes_as_plain_decoding_does_on_vulkan(built, on_lavapipe, tmp_path, weights):
    @contextmanager
    def start(weights, *flags):
        model, log = tiny_model(weights), tmp_path / "server.log"
        with serve(built.server, model, [*FLAGS, *map(str, flags)], log, env=bare_environment()) as server:
            yield server
            assert re.search(r"Vulkan0 model buffer size = +[1-9]", server.log_text())

    assert_suffix_beside_mtp_decodes_as_plain_decoding_does(start, tmp_path, weights)
