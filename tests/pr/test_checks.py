"""Which checks run for a branch, and what its fact sheet may then say."""

import re

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.pr import branches
from llama_suffix.pr.checks import code_problems
from llama_suffix.series.apply import apply
from llama_suffix.stack.export import export

from support.miniature import FILES, INDEX, commit, git, replace_in, write
from support.offering import run

pytestmark = pytest.mark.thorough

LIBRARY = {
    "CMakeLists.txt": FILES["CMakeLists.txt"].replace("add_subdirectory(tests)", "enable_testing()\n")
    + "include_directories(include)\nadd_subdirectory(src)\nadd_subdirectory(tests)\n",
    "include/llama.h": "int llama_rollback();\n",
    "src/CMakeLists.txt": "add_library(llama STATIC llama.cpp)\n",
    "src/llama.cpp": '#include "depth.h"\nint llama_rollback() { return DEPTH; }\n',
    "tests/make-model.cpp": '#include <fstream>\nint main() { std::ofstream("model.txt") << 2; }\n',
}
REGISTRATION = """\
add_executable(make-model make-model.cpp)
add_test(NAME test-generate-models COMMAND $<TARGET_FILE:make-model>)
set_tests_properties(test-generate-models PROPERTIES FIXTURES_SETUP models)
add_executable(test-moves test-moves.cpp)
target_link_libraries(test-moves llama)
add_test(NAME test-moves COMMAND $<TARGET_FILE:test-moves>)
set_tests_properties(test-moves PROPERTIES FIXTURES_REQUIRED models)
"""
TEST = """\
#include "llama.h"

#include <fstream>

int main() {
    int depth = 0;
    std::ifstream("model.txt") >> depth;
    return llama_rollback() > depth;
}
"""
GROUP = """
[[group]]
name = "rollback"
alone = true
fix = true
patches = ["memory : mend it"]
flags = "-np 4"
facts = ["It mends the depth."]
related.123 = "That one is wider."
"""


def with_a_fix(mini, *, before=3, after=2, registration=REGISTRATION):
    """A clone whose library is right if DEPTH is at most what the fixture's model holds, and a patch that sets it."""
    pinned = mini.project.pin.commit
    library = LIBRARY | {"src/depth.h": f"#define DEPTH {before}\n", "common/arg.cpp": '// flags\n// "-np"\n'}
    git(mini.upstream, "tag", "-d", "b100")
    replace_in(mini.root / "fork.toml", pinned, mini.release("b100", "a library", library))
    apply(mini.project)
    fix = {
        "src/depth.h": f"#define DEPTH {after}\n",
        "tests/test-moves.cpp": TEST,
        "tests/CMakeLists.txt": registration + INDEX["tests/CMakeLists.txt"],
    }
    commit(mini.tree, "memory : mend it\n\nIt was wrong.", fix)
    export(mini.project)
    groups = mini.root / "patches/groups.toml"
    groups.write_text(groups.read_text() + GROUP)
    return mini.clone("clone")


def test_a_fix_is_tested_with_its_fixture_and_without_itself_and_the_facts_are_its_own(mini, monkeypatch, capfd):
    monkeypatch.setattr(branches, "latest_markdown", lambda *_: "| a table of the fork |")
    clone = with_a_fix(mini)
    _, cache, fix = run(mini, clone)
    facts = fix.facts_file.read_text()
    tests = len((REGISTRATION + TEST).splitlines())
    expected = [
        "ran on this branch and passed: test-moves.",
        "without the fix, and failed: test-moves.",
        "--target llama-server make-model test-moves\n",
        "MODEL.gguf -np 4\n",
        f"removed: {tests + 2}, or 2 without the tests",
        f"own files: {len(REGISTRATION.splitlines()) + 2} (files: 2)",
        f"{(tests + 2) / 400:.1f} to {(tests + 2) / 200:.1f} hours",
        "needs no other branch",
        "- It mends the depth.",
        "pull/123): That one is wider.",
    ]
    assert [part for part in expected if part not in facts] == []
    assert not re.search("suffix(?!-3-rollback)|a table", facts)
    assert re.search(r"(?s)for `core`.*not this branch's.*a table of the fork", cache.facts_file.read_text())

    assert "Checking" in capfd.readouterr().err
    assert run(mini, clone, branch="rollback")[0].facts_file.read_text() == facts
    assert "Checking" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"before": 1}, "without the fix its tests still pass: test-moves"),
        ({"after": 4}, "A test of suffix-3-rollback fails"),
        ({"registration": "add_executable(test-moves test-moves.cpp)\n"}, "does not run test-moves"),
    ],
)
def test_a_fix_that_its_test_does_not_prove_is_refused(mini, fault, cause):
    clone = with_a_fix(mini, **fault)
    with pytest.raises(Failure, match=cause):
        run(mini, clone, branch="rollback")
    assert git(clone, "branch", "--list", "suffix-*") == ""


def test_a_feature_whose_test_needs_the_library_runs_it_too(mini):
    clone = with_a_fix(mini, before=1)
    replace_in(mini.root / "patches/groups.toml", "fix = true\n", "")
    facts = run(mini, clone, branch="rollback")[0].facts_file.read_text()
    assert ("passed: test-moves." in facts, "without the fix" in facts) == (True, False)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("fix = true", "wants a test with every fix"),
        ('flags = "--spec-suffix-corpus a.json"', "name --spec-suffix-corpus, which suffix-2-cache does not have"),
        ('flags = "--spec-type none,suffix"', "name suffix, which"),
    ],
)
def test_a_group_cannot_claim_what_its_branch_lacks(mini, key, cause):
    commit(mini.upstream, "flags", {"common/arg.cpp": '// "--spec-type" "none"\n'})
    replace_in(mini.root / "patches/groups.toml", 'name = "cache"', f'name = "cache"\n{key}')
    with pytest.raises(Failure, match=cause):
        run(mini, mini.clone("clone"), branch="cache", onto="origin/master")


def test_only_what_changed_is_checked_again(mini, capfd):
    def checked(**options):
        made = run(mini, clone, **options)
        return made, re.findall(r"Checking (.*) \.\.\.", capfd.readouterr().err)

    clone = mini.clone("clone")
    [cache], first = checked(branch="cache")
    assert first == ["the form of suffix-1-core", "the form of suffix-2-cache", "that suffix-2-cache compiles"]
    cache.message_file.write_text("docs : my words")
    assert checked(branch="cache")[1] == []
    assert git(clone, "log", "-1", "--format=%s", cache.name) == "docs : my words"
    assert checked()[1] == ["that suffix-1-core compiles"]

    replace_in(mini.patches[1], "+a cache", "+a larger cache")
    assert checked()[1] == first[1:]
    write(mini.root, {"fork.local.toml": "[build.cmake]\nGGML_OPENMP = false\n"})
    assert checked(branch="core")[1] == ["that suffix-1-core compiles"]
    commit(mini.upstream, "newer", {"new.txt": "x\n"})
    git(clone, "fetch")
    assert len(checked(branch="core", onto="origin/master")[1]) == 2


def test_an_adapter_may_need_the_library_and_a_header_may_have_no_source(mini):
    clone = with_a_fix(mini)
    adapter = {
        "common/adapter.cpp": '#include "../include/llama.h"\n\nint adapt() {\n    return llama_rollback();\n}\n',
        "common/CMakeLists.txt": INDEX["common/CMakeLists.txt"].replace(")", "    adapter.cpp\n)"),
        "common/engine-suffix.h": "int adapted = 1;\n",
        "common/engine.cpp": (mini.tree / "common/engine.cpp").read_text() + '#include "engine-suffix.h"\n',
    }
    commit(mini.tree, "common : adapt\n\nWhy.", adapter)
    export(mini.project)
    replace_in(mini.root / "patches/groups.toml", 'the index"', 'the index", "common : adapt"')
    assert "passed: test-suffix-tree." in run(mini, clone, branch="core")[0].facts_file.read_text()

    replace_in(mini.patches[-1], "adapted = 1", "adapted = missing")
    with pytest.raises(Failure, match="common : adapt") as stop:
        run(mini, clone, branch="core")
    assert stop.value.files == ["common/engine-suffix.h"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a\r\n", "whitespace"),
        ("a \n", "whitespace"),
        ("\ta\n", "tab in indent"),
        ("a", "insert_final_newline"),
    ],
)
def test_a_new_file_must_follow_editorconfig(mini, text, problem):
    base, tip = git(mini.tree, "rev-parse", "HEAD"), commit(mini.tree, "new", {"bad.txt": text, "good.txt": "a\n"})
    [found] = code_problems(Repo(mini.tree), base, tip, None)
    assert found.startswith("bad.txt")
    assert problem in found
