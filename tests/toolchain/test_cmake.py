"""Real CMake and Ninja, on faults that are the machine's and not the code's."""

import sys

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Workspace
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild, CompileFailure

PROJECT = "cmake_minimum_required(VERSION 3.19)\nproject(toy CXX)\nadd_library(toy toy.cpp)\n"


@pytest.fixture
def compile_toy(checkout):
    def run(root, source="", **options):
        workspace = Workspace(root)
        workspace.tree.mkdir(parents=True)
        (workspace.tree / "CMakeLists.txt").write_text(PROJECT)
        (workspace.tree / "toy.cpp").write_text(source)
        build = CMakeBuild(workspace, "toy", Toolchain.for_cpu(checkout))
        build.configure(workspace.tree, options)
        build.compile(["toy"])
        return build

    return run


@pytest.mark.parametrize("character", "$[';")
@pytest.mark.thorough
def test_a_character_that_is_syntax_to_cmake_works_or_is_named(compile_toy, cli, tmp_path, character):
    root = tmp_path / f"a{character}b"
    try:
        assert list(compile_toy(root / ".work", "int a;").folder.glob("*toy.*"))
    except Failure as failure:
        assert f"The character {character} in the path" in failure.cause
        assert not isinstance(failure, CompileFailure)
    (root / "fork.local.toml").write_text('[build]\nwork_dir = ".work"\n')
    assert f"The character {character} in the path" in cli(root, "doctor", "--profile", "cpu", expect=None).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="signals and address-space limits")
@pytest.mark.parametrize(
    "launcher",
    ["kill -9 $$", 'exec "$@" -wrapper sh,-c,kill\\ -9\\ \\$$', 'ulimit -v 60000; exec "$@"'],
    ids=["the driver is killed", "the compiler proper is killed", "no more memory"],
)
@pytest.mark.thorough
def test_a_compiler_that_runs_out_of_memory_is_no_fault_of_the_code(compile_toy, tmp_path, launcher):
    script = tmp_path / "launcher"
    script.write_text(f"#!/bin/sh\n{launcher}\n")
    script.chmod(0o755)
    with pytest.raises(Failure, match="ran out of memory") as raised:
        compile_toy(tmp_path, "#include <regex>\nstd::regex r;", CMAKE_CXX_COMPILER_LAUNCHER=str(script))
    assert not isinstance(raised.value, CompileFailure)  # which is what a rebase blames on a tag
    assert "--jobs" in raised.value.next_step


def test_an_error_in_the_code_is_one_whatever_its_words(compile_toy, tmp_path):
    with pytest.raises(CompileFailure, match="no_such_name"):
        compile_toy(tmp_path, "int a = no_such_name; // memory exhausted, Killed\n")


def test_a_compiler_that_fails_cmakes_trial_build_is_quoted(compile_toy, tmp_path):
    include = "/FIno_such_header.h" if sys.platform == "win32" else "-include no_such_header.h"
    with pytest.raises(Failure, match=r"fatal error.*no_such_header\.h") as raised:
        compile_toy(tmp_path, CMAKE_CXX_FLAGS=include)
    assert not isinstance(raised.value, CompileFailure)
