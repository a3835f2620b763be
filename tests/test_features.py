"""Real CMake on a project that drops features the way ggml does."""

import pytest

from llama_suffix.build import cmake, features, toolchain
from llama_suffix.build.profile import load_profile
from llama_suffix.errors import Failure
from llama_suffix.project import Workspace

PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(toy CXX)
option(GGML_SYCL_DNN "" ON)
set(GGML_FORCED OFF CACHE BOOL "" FORCE)
add_library(ggml-sycl MODULE toy.cpp)
if (GGML_SYCL_DNN AND EXISTS "${CMAKE_SOURCE_DIR}/onednn")
    target_compile_definitions(ggml-sycl PRIVATE GGML_SYCL_DNNL=1)
else()
    target_compile_definitions(ggml-sycl PRIVATE GGML_SYCL_DNNL=0)
endif()
if (GGML_SYCL)
endif()
"""


@pytest.fixture
def configure(checkout, tmp_path):
    workspace, log = Workspace(tmp_path), tmp_path / "log"
    workspace.tree.mkdir()
    (workspace.tree / "CMakeLists.txt").write_text(PROJECT)
    (workspace.tree / "toy.cpp").touch()
    tools = toolchain.resolve(checkout, load_profile(checkout, "cpu"))

    def run(**requested):
        folder = cmake.configure(
            workspace, "toy", tools, cmake.options_for(checkout.pin, tools.options, requested), log
        )
        features.require_enabled(folder, load_profile(checkout, "sycl"), requested, log)
        return cmake.options_in_effect(folder)

    return run


def test_a_dropped_feature_fails_until_its_library_is_there(configure, tmp_path):
    with pytest.raises(Failure, match="GGML_SYCL_DNN is on, but"):
        configure(GGML_SYCL=True, GGML_SYCL_DNN=True)
    (tmp_path / "tree" / "onednn").touch()
    assert configure(GGML_SYCL=True, GGML_SYCL_DNN=True)["GGML_SYCL_DNN"] == "ON"


def test_a_feature_that_is_turned_off_is_not_missed(configure):
    assert configure(GGML_SYCL_DNN="off")["GGML_SYCL_DNN"] == "off"


def test_misspelt_and_overruled_options(configure):
    with pytest.raises(Failure) as raised:
        configure(GGML_SYCL_F61=True, ZZ_LAST=False, GGML_FORCED=True)
    assert [line.strip() for line in raised.value.cause.splitlines()[1:]] == [
        "GGML_FORCED became OFF",
        "GGML_SYCL_F61 is no option of this build",
        "ZZ_LAST is no option of this build",
    ]
