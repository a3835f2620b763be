"""Real CMake on a project that drops features the way ggml does."""

import shutil

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Workspace
from llama_suffix.series.apply import apply_stock
from llama_suffix.series.worktree import WorkTree
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild, llama_options
from llama_suffix.toolchain.profile import load_profile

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
    workspace = Workspace(tmp_path)
    workspace.tree.mkdir()
    (workspace.tree / "CMakeLists.txt").write_text(PROJECT)
    (workspace.tree / "toy.cpp").touch()
    macros = load_profile(checkout, "sycl").defines
    with_sycls_macros = load_profile(checkout, "cpu").model_copy(update={"name": "sycl", "defines": macros})
    build = CMakeBuild(workspace, "toy", Toolchain(checkout, with_sycls_macros))

    def run(**requested):
        build.configure(workspace.tree, llama_options(checkout.pin) | requested)
        build.require_enabled(requested)
        return build.options_in_effect()

    return run


@pytest.mark.thorough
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
        "GGML_SYCL_F61 is not an option of this build",
        "ZZ_LAST is not an option of this build",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cuda", "vulkan"])
def test_the_data_only_profiles_configure_the_real_tree(checkout, tmp_path, name):
    """Needs the whole CUDA Toolkit, cuBLAS included, or the Vulkan SDK."""
    profile = load_profile(checkout, name)
    if not all(map(shutil.which, profile.here.programs)):
        pytest.skip(f"needs {', '.join(profile.here.programs)}")
    workspace = Workspace(tmp_path)
    apply_stock(WorkTree(workspace.tree), checkout.pin)
    build = CMakeBuild(workspace, name, Toolchain(checkout, profile))
    build.configure(workspace.tree, llama_options(checkout.pin) | profile.cmake)
    build.require_enabled(profile.cmake)
    assert build.options_in_effect()[f"GGML_{name.upper()}"] == "ON"


def test_every_shipped_profile_names_a_macro_for_its_back_end(checkout):
    profiles = [load_profile(checkout, path.stem) for path in checkout.resource("buildenv").glob("*.toml")]
    assert {profile.name for profile in profiles} >= {"cpu", "cuda", "graft", "sycl", "vulkan"}
    for profile in profiles:
        back_end = f"GGML_{profile.name.upper()}"
        assert (back_end in profile.cmake) == (back_end in profile.defines) == (profile.name not in ("cpu", "graft"))
