"""The series' own C++ and its unit tests, compiled for Windows with mingw-w64 and run under Wine."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_suffix.series.sync import sync

from support.windows_programs import Windows, mingw

pytestmark = pytest.mark.real

NEED_LIBLLAMA = {"suffix-adapter", "suffix-scratch", "draft-head", "draft-head-matrix"}  # compiled, but not linked


def test_the_unit_tests_pass(checkout, tmp_path):
    compiler = mingw()
    with checkout.workspace.lock():
        sync(checkout, None)
    tree = checkout.workspace.tree
    ours = [*sorted(tree.glob("common/suffix-*.cpp")), *sorted(tree.glob("common/draft-head*.cpp"))]
    sources = [each for each in ours if each.stem not in NEED_LIBLLAMA]
    tests = [*sorted(tree.glob("tests/test-suffix-*.cpp")), tree / "tests/test-draft-head-rows.cpp"]
    assert sources
    assert tests

    def compile_one(source):
        target = tmp_path / f"{source.stem}.o"
        flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", "-Icommon", "-isystem", "vendor", "-Wa,-mbig-obj"]
        flags += ["-isystem", "include", "-isystem", "ggml/include"]
        subprocess.run([compiler, *flags, "-c", source, "-o", target], cwd=tree, check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = dict(zip([*ours, *tests], pool.map(compile_one, [*ours, *tests]), strict=True))
    for test in tests:
        program = tmp_path / f"{test.stem}.exe"
        subprocess.run([compiler, "-static", "-o", program, *map(objects.get, [test, *sources])], check=True)
        done = Windows().run(program, cwd=tmp_path)
        assert done.returncode == 0, f"{test.name}\n{done.stdout}{done.stderr}"
