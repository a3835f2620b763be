"""The whole server through real icx and oneMKL, and its kernels on the OpenCL CPU device.

docs/contributing.md says how to run it.
"""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from llama_suffix.build.smoke import batches
from llama_suffix.core.project import cache_dir
from llama_suffix.host import cards
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import serve
from llama_suffix.llama.server_files import libraries_in
from llama_suffix.llama.tiny_model import Shape, tiny_model, write_model

from support.drafting import EAGER
from support.windows_programs import compile_source

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"
PROMPT = [1, 300, 400, 500]
NEAR_TIE = 0.3  # in log probability


@pytest.fixture(scope="module")
def built(checkout):
    from llama_suffix.build.pipeline import build
    from llama_suffix.build.plan import BuildRequest

    return build(checkout, BuildRequest(profile="sycl"))


def test_it_is_proven_on_level_zero_or_says_why_not(built):
    smoke = built.manifest.smoke
    assert "oneAPI" in built.manifest.toolchain["cxx"]
    assert smoke["drafters"]["suffix,draft-mtp"]["suffix_accepted"] > 0
    if cards.vendors() is None or cards.INTEL in cards.vendors():
        assert smoke["backend"] == "level_zero"
    else:
        assert "no Intel card" in built.manifest.unproven


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc's loader")
def test_every_library_comes_from_the_stage_or_the_system(built):
    libraries = libraries_in(built.path)
    assert "libggml-sycl.so" in libraries
    for name in libraries:
        env = bare_environment() | {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": name}
        done = subprocess.run([built.server], env=env, capture_output=True, text=True, check=True)
        assert not done.stderr, name
        resolved = dict(re.findall(r"(\S+) => (not found|.*(?= \())", done.stdout))
        assert name in resolved
        for needed, origin in resolved.items():
            is_ours = Path(origin).parent == built.path
            assert is_ours or (needed in built.manifest.from_system and origin.startswith(("/lib", "/usr/lib"))), origin


@pytest.fixture(scope="module")
def on_the_cpu_device(tmp_path_factory):
    """The environment in which the unchanged stage runs ggml-sycl's kernels with no card."""
    run_time = os.environ.get("LLAMA_SUFFIX_TEST_OPENCL") or pytest.skip(
        "LLAMA_SUFFIX_TEST_OPENCL names no libintelocl.so"
    )
    shims, kernels = tmp_path_factory.mktemp("shims"), cache_dir() / "tests" / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    preloaded = [
        compile_source("c++", shims / f"{name}.so", (SUPPORT / f"{name}.cpp").read_text(), "-shared", "-fPIC")
        for name in ("cpu_as_card", "kernel_cache")
    ]
    selection = {"OCL_ICD_FILENAMES": run_time, "ONEAPI_DEVICE_SELECTOR": "opencl:cpu"}
    options = {
        # These replace the build's own, which only a card's compiler knows. Optimised, the kernels for quantised
        # batches of 2 to 8 tokens take over a quarter of an hour to compile.
        "SYCL_PROGRAM_COMPILE_OPTIONS": "-cl-opt-disable",
        "SYCL_PROGRAM_LINK_OPTIONS": " ",
        "CL_CONFIG_CPU_O0_VECTORIZATION": "true",  # without it, those kernels compute wrong results
        "GGML_SYCL_ENABLE_FLASH_ATTN": "0",  # its kernels also take minutes to compile
    }
    shimmed = {"LD_PRELOAD": ":".join(map(str, preloaded)), "KERNEL_CACHE": str(kernels)}
    return bare_environment() | selection | options | shimmed


@pytest.fixture
def start(built, on_the_cpu_device, tmp_path):
    @contextmanager
    def started(weights, *flags, model=None, env=None):
        common = ["-c", "512", "-np", "1", "-ngl", "99", "-lv", "4", "--fit", "off", "--cache-ram", "0"]
        # On this device, upstream's top-k kernel can read before its array, with plain MTP too.
        common.append("--no-spec-draft-backend-sampling")
        model, log, env = model or tiny_model(weights), tmp_path / "server.log", on_the_cpu_device | (env or {})
        with serve(built.server, model, [*common, *map(str, flags)], log, env=env) as server:
            yield server
            assert re.search(r"SYCL0 model buffer size = +[1-9]", server.log_text())

    return started


def complete(server, prompt, count, **options):
    request = {"n_predict": count, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    return server.post("/completion", {"prompt": prompt, **request, **options})


@pytest.mark.parametrize("weights", ["F32", "Q8_0"])
def test_suffix_beside_mtp_decodes_as_plain_decoding_does_on_sycl(start, tmp_path, weights):
    with start(weights) as server:
        plain = complete(server, PROMPT, 120)["tokens"]
    # A corpus that is nearly right makes long drafts, which are rejected at many depths.
    nearly_right = [300 if at in (20, 27, 50, 90) else token for at, token in enumerate(plain)]
    np.asarray(PROMPT + nearly_right, dtype=np.int32).tofile(tmp_path / "corpus.bin")
    eager = [*EAGER, "--spec-suffix-n-max", 24]
    corpus = ["--spec-suffix-corpus", tmp_path / "corpus.bin"]
    with start(weights, "--spec-type", "suffix,draft-mtp", *eager, *corpus, "-lv", 5) as server:
        drafted = complete(server, PROMPT, 120)["tokens"]
        seen = server.session.get(f"{server.url}/slots").json()[0]["speculative_suffix"]
    log = server.log_text()
    steps = [(int(right), int(length)) for right, length in re.findall(r"accepted +(\d+)/ *(\d+) draft tokens", log)]
    assert seen["rollback_window"] == 7
    assert seen["suffix"]["accepted"] > 0
    assert seen["other"]["accepted"] > 0
    assert any(right > 8 for right, _ in steps)
    assert any(0 < length - right <= 7 for right, length in steps)
    assert "restoring speculative checkpoint" in log  # a rejection deeper than the window
    if weights == "F32":
        assert drafted == plain
    elif drafted != plain:
        # Rounding may flip a near tie, after which the texts part. Every token must be one of plain decoding's best.
        with start(weights) as server:
            for at in range(len(drafted)):
                reply = complete(server, PROMPT + drafted[:at], 1, n_probs=5, cache_prompt=True)
                chances = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
                assert max(chances.values()) - chances[drafted[at]] < NEAR_TIE


def test_the_short_head_takes_new_rows_after_its_weights_were_reordered(start, tmp_path):
    shape, model = Shape(vocabulary=20_000, words=range(19_993, 20_000)), tmp_path / "wide.gguf"
    write_model(model, "Q8_0", shape)

    def reply(percent):
        flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", 1, "--spec-draft-head-percent", percent, "-lv", 5]
        with start("Q8_0", *flags, model=model, env={"CPU_AS_INTEL_GPU": "1"}) as server:
            return complete(server, [1, *shape.words], 12), server

    (whole, _), (short, server) = reply(100), reply(45)
    assert re.search(r"short draft head: \d+ MiB on SYCL0", server.log_text())
    assert re.search(r"short draft head: \d{4} of 20000 rows, and [78] recent", server.log_text())
    assert short["timings"]["draft_n_accepted"] >= whole["timings"]["draft_n_accepted"] - 1 > 2


def test_sycl_gives_the_cpus_logits_in_batches_and_after_rollbacks(built, on_the_cpu_device, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "LARGEST_BATCH", 34)  # past each change of kernel; this device is slow
    errors = batches.compare_with_cpu(built.path, tmp_path, on_the_cpu_device)["largest_error"]
    print(errors)
    assert "SYCL0 compute buffer" in (tmp_path / "smoke-batches-Q8_0.log").read_text()
    assert all(0 < errors[weights] < batches.TOLERANCES[weights] for weights in batches.TOLERANCES)
