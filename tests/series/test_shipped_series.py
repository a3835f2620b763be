"""The series that we ship, on real upstream sources."""

import os
import re
import subprocess
import sys

import pytest

from llama_suffix.build.pipeline import build
from llama_suffix.core.project import Project
from llama_suffix.series.apply import apply
from llama_suffix.stack import rebase
from llama_suffix.stack.export import export
from llama_suffix.stack.releases import init
from llama_suffix.stack.three_way import series_in

from support.miniature import git, snapshot

pytestmark = pytest.mark.real


@pytest.fixture
def copy(tmp_path):
    init(tmp_path / "copy")
    return Project.at(tmp_path / "copy")


def test_apply_then_export_changes_no_byte_and_git_am_gives_the_same_tree(copy):
    apply(copy)
    assert export(copy) == []
    tree = copy.workspace.tree
    applied = git(tree, "rev-parse", "HEAD^{tree}")
    git(tree, "reset", "--hard", "base")
    git(tree, "am", *sorted((copy.root / "patches").glob("*.patch")))
    assert git(tree, "rev-parse", "HEAD^{tree}") == applied
    assert git(tree, "diff", "--name-only", "base", "HEAD", "--", "ggml") == ""


def test_it_moves_to_the_newest_known_tag_and_back_with_its_cpp_tests_passing(copy):
    before = snapshot(copy.root)
    assert "test-suffix-tree" in rebase.start(copy, "b11434", "archive").tests
    assert "test-suffix-tree" in rebase.start(Project.at(copy.root), copy.pin.tag, "archive").tests
    assert snapshot(copy.root) == before


def test_at_the_tested_commit_it_builds_without_the_patches_that_upstream_has(checkout, tested):
    def subjects(project):
        return {change.subject for change in series_in(project.root / "patches") if change.diffs}

    assert "memory : roll Gated DeltaNet back by a replay, not by snapshots" in subjects(tested) - subjects(checkout)
    assert subjects(checkout) - subjects(tested) == {
        "graph : write no convolution snapshots beyond the ubatch",
        "server : give the tokens of a suffix draft their probabilities",
        "server : draft from the position after an image, not from a token count",
    }
    manifest = build(tested, profile="cpu").manifest
    assert manifest.commit == tested.pin.commit != checkout.pin.commit
    assert manifest.smoke["drafters"]["suffix,draft-mtp"]["same_tokens"]


def test_templates_are_short_and_upstreams_files_change_little(copy):
    templates = [path for path in (copy.root / "templates").glob("*/*") if path.parent.name != "reports"]
    # A whole file of plain C++, for a patch that fits only some commits, is copied as it is.
    plain = [path for path in templates if path.suffix in (".h", ".cpp")]
    assert [path for path in plain if re.search("{[{%#]", path.read_text())] == []
    assert [path for path in templates if path not in plain and len(path.read_text().splitlines()) > 120] == []
    apply(copy)
    changes = git(copy.workspace.tree, "diff", "--numstat", "--diff-filter=M", "base", "HEAD", "--", ":!docs")
    assert 0 < sum(int(line.split()[0]) for line in changes.splitlines()) < 546 / 2  # those of commit 99be26f


def test_a_wheel_carries_the_series(checkout, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", site, checkout.root], check=True)
    script = "import llama_suffix.cli as cli; print(cli.__file__); cli.main()"
    env = os.environ | {"PYTHONPATH": str(site)}
    run = {"cwd": empty, "env": env, "text": True}
    assert subprocess.check_output([sys.executable, "-c", script, "apply"], **run).startswith(str(site))
    assert (Project.at(empty).workspace.tree / "common/suffix-tree.cpp").exists()
    subprocess.check_output([sys.executable, "-c", script, "init"], **run)
    for name in ("patches", "templates", "buildenv"):
        assert snapshot(empty / name) == snapshot(checkout.root / name)
