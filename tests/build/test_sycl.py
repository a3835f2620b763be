"""The whole server through real icx and oneMKL, and its kernels on the OpenCL CPU device.

It takes over an hour of CPU time, and needs `invoke doctor --profile sycl` to pass. On Linux, you can get the parts
without Intel's installer:

- Install conda-forge's `dpcpp_linux-64=2025.3.2` and `intel-opencl-rt`, and put their `bin` on PATH. Install Debian's
  `libze-dev`. For f5e6915c2 it must be that of Debian 13 or later.
- Install Intel's 2025.3 wheels with `pip install --no-deps --prefix P`. They are `mkl`, `mkl-include`, `mkl-devel`,
  `mkl-devel-dpcpp`, every `onemkl-sycl-*` and `intel-openmp`, with `tbb` and `tbb-devel` 2022.3. Set MKLROOT=P,
  LIBRARY_PATH=P/lib and CPATH=P/opt/compiler/include.
- Set `onednn = false` under [sycl], because oneDNN's wheel has no CMake package.
- Set LLAMA_SUFFIX_TEST_OPENCL to the path of libintelocl.so, which is Intel's OpenCL device for CPUs.

ggml-sycl refuses to run without a GPU, so the test preloads support/cpu_as_card.cpp, which says that the CPU device is
one. The stage itself is unchanged. That device compiles slowly, so the test turns optimisation and flash attention off,
and support/kernel_cache.cpp keeps the compiled kernels. Without optimisation, upstream's top-k kernel can crash there,
so MTP's drafts are sampled on the host. The device cannot run ESIMD kernels, such as those for XMX, so these are off.
"""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from llama_suffix.build import batches
from llama_suffix.core.project import cache_dir
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import serve
from llama_suffix.llama.server_files import libraries_in
from llama_suffix.llama.tiny_model import Shape, tiny_model, write_model

from support.back_ends import FLAGS, assert_suffix_beside_mtp_decodes_as_plain_decoding_does, complete
from support.windows_programs import compile_source

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"


@pytest.fixture(scope="module")
def built(checkout):
    from llama_suffix.build.pipeline import build

    return build(checkout, profile="sycl")


def test_it_is_proven_on_level_zero_or_says_why_not(built):
    smoke = built.manifest.smoke
    assert "oneAPI" in built.manifest.toolchain["cxx"]
    assert smoke["drafters"]["suffix,draft-mtp"]["suffix_accepted"] > 0
    if smoke.card_vendors() is None or smoke.INTEL in smoke.card_vendors():
        assert smoke["backend"] == "level_zero"
    else:
        assert "no Intel card" in built.manifest.unproven


def test_the_xmx_kernels_are_compiled_in_if_llama_cpp_has_them(built, checkout):
    if "GGML_SYCL_SUPPORT_XMX" not in built.manifest.cmake:
        pytest.skip(f"{checkout.pin.name} has no XMX kernels")
    [library] = built.path.glob("*ggml-sycl.*")
    assert b"xmx_traits_q8_0" in library.read_bytes()  # part of each such kernel's name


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
        "GGML_SYCL_ENABLE_ESIMD": "0",  # only a card runs these, which f5e6915c2 uses for reordered Q8_0 weights
    }
    shimmed = {"LD_PRELOAD": ":".join(map(str, preloaded)), "KERNEL_CACHE": str(kernels)}
    return bare_environment() | selection | options | shimmed


@pytest.fixture
def start(built, on_the_cpu_device, tmp_path):
    @contextmanager
    def started(weights, *flags, model=None, env=None):
        # On this device, upstream's top-k kernel can read before its array, with plain MTP too.
        common = [*FLAGS, "--no-spec-draft-backend-sampling"]
        model, log, env = model or tiny_model(weights), tmp_path / "server.log", on_the_cpu_device | (env or {})
        # The first start compiles kernels.
        with serve(built.server, model, [*common, *map(str, flags)], log, env=env, startup_timeout=1800) as server:
            yield server
            assert re.search(r"SYCL0 model buffer size = +[1-9]", server.log_text())

    return started


@pytest.mark.parametrize("weights", ["F32", "Q8_0"])
def test_suffix_beside_mtp_decodes_as_plain_decoding_does_on_sycl(start, tmp_path, weights):
    assert_suffix_beside_mtp_decodes_as_plain_decoding_does(start, tmp_path, weights)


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
    monkeypatch.setattr(batches, "LARGEST_BATCH", 58)  # the least for the window; this device is slow
    errors = batches.compare_with_cpu(built.path, tmp_path, on_the_cpu_device)["largest_error"]
    print(errors)
    assert "SYCL0 compute buffer" in (tmp_path / "smoke-batches-Q8_0.log").read_text()
    assert all(0 < errors[weights] < batches.TOLERANCES[weights] for weights in batches.TOLERANCES)
