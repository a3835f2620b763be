"""Which of the user's stages a graft may run on. test_graft.py runs real servers."""

import sys

import pytest

from llama_suffix.build import graft, new_stage, stage
from llama_suffix.build.plan import BuildPlan
from llama_suffix.clean import clean
from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.series.sync import sync
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild
from llama_suffix.toolchain.profile import load_profile

from support.carrying import KERNELS, carry_branch
from support.miniature import commit, write
from support.stages import staged
from support.windows_programs import compile_source


def plan_of(mini):
    project = mini.project
    return BuildPlan(Toolchain(project, load_profile(project, "graft")), *sync(project, None))


def built_now(mini, name, **changes):
    folder = mini.project.workspace.stages / name
    write(folder, {"ggml-sycl.dll": name})
    files = {"ggml-sycl.dll": fingerprints.of_file(folder / "ggml-sycl.dll")}
    return staged(folder, **{"tag": "b100", "ggml_changes": plan_of(mini).ggml_changes, "files": files} | changes).path


@pytest.fixture
def graft_on(mini, monkeypatch):
    """The checks of the libraries themselves need a real server."""
    monkeypatch.setattr(graft, "open_stock", lambda project: graft.Stock(project.path(project.config.graft.stock), ""))

    def run(folder):
        write(mini.root, {"fork.local.toml": f"[graft]\nstock = '{folder}'\n"})
        return graft.run_time_for(plan_of(mini)).folder

    return run


@pytest.mark.thorough
def test_only_the_same_base_and_the_same_ggml_fit(mini, graft_on):
    plain = built_now(mini, "b100-sycl-1")
    carry_branch(mini)
    ours = built_now(mini, "b100-sycl-2")
    with pytest.raises(Failure, match=f"The fork changes {KERNELS}") as refusal:
        graft.run_time_for(plan_of(mini))
    assert "b100-sycl-2" in refusal.value.next_step

    commit(mini.tree, "a change to the drafter", {"common/more.h": ""})
    assert graft_on(ours) == ours
    untagged = built_now(mini, "b100-1-gabcd-sycl-3", tag=None, commit="a" * 40, described="b100-1-gabcd")
    refusals = {
        plain: "from upstream's ggml/",
        untagged: "from b100-1-gabcd, and the pin is b100",
        built_now(mini, "b100-sycl-4", ggml_changes=None): "stock's ggml in its place",
        built_now(mini, "b100-sycl-5", files={"ggml-sycl.dll": "0"}): "differs from its manifest in: ggml-sycl.dll",
        mini.upstream: "stock's ggml in its place",
    }
    for folder, complaint in refusals.items():
        with pytest.raises(Failure, match=complaint):
            graft_on(folder)
    write(mini.tree, {KERNELS: "edited"})
    with pytest.raises(Failure, match="with other changes to ggml/"):
        graft_on(ours)


def test_kernels_that_the_fork_does_not_have_are_refused(mini, graft_on):
    with pytest.raises(Failure, match="changes to ggml/ that this build does not have"):
        graft_on(built_now(mini, "b100-sycl-1", ggml_changes="other"))


def test_an_untagged_pin_has_no_official_build(mini):
    with pytest.raises(Failure, match="has no tag, so there is no official build") as refusal:
        graft.asset_for(mini.project.pin.model_copy(update={"tag": None}))
    assert "--stock" in refusal.value.next_step


def test_clean_keeps_the_stage_that_a_graft_runs_on(mini, graft_on):
    graft_on(built_now(mini, "b100-sycl-1"))
    old = built_now(mini, "1a2b3c4d5-cpu-2")
    assert clean(mini.project, everything=False, cache=False) == [old]
    assert stage.Stage.holding(old) is None


@pytest.mark.skipif(sys.platform != "linux", reason="links ELF files")
def test_a_graft_stages_none_of_our_own_ggml(mini, tmp_path):
    build = CMakeBuild(mini.project.workspace, "graft", Toolchain.for_cpu(mini.project))
    write(build.folder, {"CMakeCache.txt": ""})
    ours, stock = build.folder / "bin", tmp_path / "stock"
    for folder, back_end in ((ours, "libggml-cpu.so"), (stock, "libggml-cpu-haswell.so")):
        for name in ("libggml.so.0", back_end):
            compile_source("c++", folder / name, "void f() {}", "-shared", f"-Wl,-soname,{name}")
    compile_source("c++", ours / "llama-server", "void f(); int main() { f(); }", ours / "libggml.so.0")
    files = new_stage._files_to_stage(build, ["llama-server"], graft.Stock(stock, "")).files
    assert {path for name, path in files.items() if "ggml" in name} == set(stock.iterdir())
