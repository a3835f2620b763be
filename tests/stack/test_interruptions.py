"""An export that stops half-way, and the commands that come after it."""

import json
import os

import pytest

from llama_suffix.core import journal
from llama_suffix.core.git import Repo
from llama_suffix.series.worktree import WorkTree
from llama_suffix.stack.export import export, find_drift

from support.miniature import commit, everything_under, git, replace_in

pytestmark = pytest.mark.thorough


@pytest.fixture
def edited(mini):
    """Commits that change the first two patches and add another."""
    for name, old, new, target in (
        ("common/suffix-tree.cpp", "+ 3", "+ 1 + 2", ":/^common : add"),
        ("notes.txt", "a cache", "one cache", ":/^docs : describe"),
    ):
        replace_in(mini.tree / name, old, new)
        git(mini.tree, "commit", "--all", "--fixup", target)
    commit(mini.tree, "docs : more\n\nWhy.", {"more.txt": "x\n"})
    return mini


@pytest.fixture
def half_exported(edited, monkeypatch):
    def fill_the_disk(path, content, real=journal.write_atomic, **options):
        if path == edited.root / "patches/series":
            raise OSError(28, "No space left on device")
        real(path, content, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(journal, "write_atomic", fill_the_disk)
        export(edited.project)
    return edited


def test_commands_that_only_read_write_nothing_and_say_what_to_run(half_exported, cli, tmp_path):
    root = half_exported.root
    replace_in(half_exported.patches[0], "1 + 2", "2 + 1")
    before = everything_under(tmp_path)
    status = json.loads(cli(root, "status", "--json").stdout)
    assert (status["unfinished_change"], status["next"]) == (True, "llama-suffix export")
    assert "unfinished" in cli(root, "check", expect=1).stdout
    for command in ("doctor", "runs"):
        cli(root, command, expect=None)
    assert everything_under(tmp_path) == before


def test_the_same_export_goes_on(half_exported, cli):
    cli(half_exported.root, "export")
    assert len(half_exported.patches) == 4
    assert find_drift(half_exported.project, None) == []


@pytest.mark.parametrize("keeps_its_time", [False, True])
@pytest.mark.quick
def test_an_edit_made_in_between_is_kept(half_exported, cli, keeps_its_time):
    replace_in(half_exported.patches[0], "1 + 2", "2 + 1")
    if keeps_its_time:
        os.utime(half_exported.patches[0], (1e9, 1e9))
    said = cli(half_exported.root, "export", expect=1).stderr
    assert "keeps your version" in said
    assert b"2 + 1" in half_exported.patches[0].read_bytes()


@pytest.mark.parametrize("moment", ["before the tree is switched", "update-ref", "symbolic-ref"])
def test_an_export_goes_on_after_ctrl_c_late_in_it(edited, monkeypatch, moment):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def run(repo, *args, real=Repo.run, **options):
        return interrupt() if args[0] == moment else real(repo, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((WorkTree, "switch", interrupt) if " " in moment else (Repo, "run", run)))
        export(edited.project)
    export(edited.project)
    assert len(edited.patches) == 4
    assert find_drift(edited.project, None) == []
