import pytest

from llama_suffix.llama.server import Device, parse_devices
from llama_suffix.series.sync import sync

from support.sycl_log import B70, sycl_log


def test_two_level_zero_cards():
    found = parse_devices(sycl_log("level_zero:gpu", "level_zero:gpu") * 2)
    assert found.devices == (Device("SYCL0", B70, "level_zero"), Device("SYCL1", B70, "level_zero"))
    assert str(found) == f"level_zero (SYCL0 {B70}, SYCL1 {B70})"


def test_fall_backs_are_told_apart():
    assert parse_devices(sycl_log("opencl:gpu")).backend == "opencl"
    assert parse_devices(sycl_log("opencl:cpu")).backend == "cpu"
    assert parse_devices(sycl_log("level_zero:gpu", "opencl:gpu")).backend == "level_zero+opencl"


@pytest.mark.parametrize("kinds", [["level_zero:gpu"] * 4, ["opencl:gpu"] * 2, ["level_zero:gpu", "opencl:gpu"], [""]])
def test_a_tensor_split_shows_the_same_cards_as_a_layer_split(kinds):
    assert parse_devices(sycl_log(*kinds, tensor_split=True)) == parse_devices(sycl_log(*kinds))


def test_the_warning_alone_shows_opencl():
    log = "\n".join(line for line in sycl_log("opencl:gpu").splitlines() if "|" not in line)
    assert parse_devices(log).backend == "opencl"


def test_no_table_and_no_warning_means_level_zero():
    assert parse_devices(sycl_log("")).backend == "level_zero"


@pytest.mark.real
@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("src/llama.cpp", "using device %s (%s) (%s) - %zu MiB free"),
        ("src/llama.cpp", "%s: - device %zu: %s (%s)"),
        ("src/llama-model.cpp", "offloaded %d/%d layers to GPU"),
        ("ggml/src/ggml-sycl/ggml-sycl.cpp", "|%2d|%19s|%39s|"),
        ("ggml/src/ggml-sycl/ggml-sycl.cpp", 'GGML_LOG_WARN("SYCL GPU device %d does not use Level Zero backend'),
    ],
)
def test_the_pinned_source_still_logs_these_messages(checkout, file, message):
    with checkout.workspace.lock():
        sync(checkout, None)
    assert message in (checkout.workspace.tree / file).read_text(encoding="utf-8")


def test_a_card_without_layers_is_not_in_use():
    assert str(parse_devices(sycl_log("level_zero:gpu", offloaded=0))) == "cpu"
    assert parse_devices("").backend == "cpu"


def test_other_back_ends_are_named_after_their_devices():
    log = "using device CUDA0 (NVIDIA H100 (PCIe)) (0000:01:00.0) - 80000 MiB free\noffloaded 6/6 layers to GPU"
    assert parse_devices(log).devices == (Device("CUDA0", "NVIDIA H100 (PCIe)", "cuda"),)
