import json
import re

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.stack import carry, rebase
from llama_suffix.stack.export import export, find_drift, generate
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.undo import undo

from support.carrying import abort, assert_plain_git_am_agrees, carry_branch, stored
from support.miniature import FILES, NUMBERED, commit, everything_under, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

NEARBY = {"notes.txt": NUMBERED.replace("line 7\n", "line seven\n")}
NO_ANCHOR = {"common/engine.cpp": FILES["common/engine.cpp"].replace("drafters", "guessers")}


@pytest.mark.windows
def test_a_rebase_is_shown_undone_and_done_again(mini, cli, tmp_path):
    mini.release("b101", "later", NEARBY)
    before = snapshot(mini.root)
    done = cli(mini.root, "rebase", "--onto", "b101", "--no-check")
    assert "It was not compiled." in done.stdout and not (mini.root / ".work/rebase/b").exists()
    after, untouched = snapshot(mini.root), everything_under(tmp_path)
    shown = cli(mini.root, "undo", "--dry").stdout
    assert everything_under(tmp_path) == untouched
    assert "Would take back change 1 (rebase)." in shown and "would restore fork.toml" in shown

    said = cli(mini.root, *re.search(r"`llama-suffix (undo.*)` takes this back", done.stderr)[1].split()).stdout
    assert said == shown.replace("Would take", "Took").replace("would restore", "restored")
    assert (snapshot(mini.root), "seven" in (mini.tree / "notes.txt").read_text()) == (before, False)
    assert json.loads(cli(mini.root, "undo", "--json").stdout)["undone"] == [{"number": 2, "command": "undo"}]
    assert snapshot(mini.root) == after
    assert_plain_git_am_agrees(mini)


def test_each_earlier_state_can_be_had_back(mini):
    states = [snapshot(mini.root)]
    for change in (
        lambda: carry_branch(mini),
        lambda: (commit(mini.tree, "mine\n\nWhy.", {"mine.txt": "x\n"}), export(mini.project)),
        lambda: carry.drop(mini.project, "sauce", check=False),
    ):
        change()
        states.append(snapshot(mini.root))
    for number in (3, 1, 4, 2):
        undo(mini.project, number)
        assert (snapshot(mini.root), find_drift(mini.project, None)) == (states[number - 1], [])


@pytest.mark.quick
def test_a_later_setting_stays_and_a_later_edit_to_a_patch_needs_force(mini):
    mini.release("b101", "later", NEARBY)
    rebase.start(mini.project, "b101", check=False)
    replace_in(mini.root / "fork.toml", "[build]", "[build]\njobs = 1")
    replace_in(mini.patches[1], "+a cache", "+my cache")
    edited = snapshot(mini.root)
    with pytest.raises(Failure, match=r"^patches/0002-docs\S* changed afterwards"):
        undo(mini.project)
    assert snapshot(mini.root) == edited
    undo(mini.project, force=True)
    assert (mini.project.pin.tag, mini.project.config.build.jobs) == ("b100", 1)
    undo(mini.project)
    assert snapshot(mini.root) == edited


def test_a_template_that_was_corrected_for_a_rebase_goes_back_with_it_or_after_an_abort(mini):
    before, template = snapshot(mini.root), mini.root / "templates/wiring/patch.toml"
    mini.release("b101", "reword", NO_ANCHOR)
    for is_aborted in (False, True):
        with pytest.raises(SeriesDoesNotFit):
            rebase.start(mini.project, "b101", check=False)
        with pytest.raises(Failure, match="in progress"):
            undo(mini.project)
        replace_in(template, "// drafters", "// guessers")
        abort(mini, "rebase") if is_aborted else (rebase.resume(mini.project), undo(mini.project))
        assert (snapshot(mini.root), find_drift(mini.project, None)) == (before, [])
    undo(mini.project)
    assert "// guessers" in template.read_text()


def test_work_in_the_tree_outlives_an_undo(mini, capsys):
    carry_branch(mini)
    write(mini.tree, {"ggml/kernels.txt": "mine\n"})
    undo(mini.project)
    assert (len(stored(mini)), (mini.tree / "ggml/kernels.txt").read_text()) == (3, "mine\n")
    assert "stays behind" in capsys.readouterr().err


@pytest.mark.parametrize(("number", "complaint"), [(None, "nothing to undo"), (4, "no change 4")])
def test_a_change_that_was_never_made_is_refused(mini, number, complaint):
    with pytest.raises(Failure, match=complaint):
        undo(mini.project, number)


@pytest.mark.parametrize(("deleted", "complaint"), [("000001/fork.toml", "copy of fork.toml"), ("000001", "is gone")])
def test_a_deleted_copy_is_not_taken_for_a_file_that_was_not_there(mini, deleted, complaint):
    mini.release("b101", "later", NEARBY)
    rebase.start(mini.project, "b101", check=False)
    carry_branch(mini)
    remove(mini.project.workspace.backups / deleted)
    before = snapshot(mini.root)
    with pytest.raises(Failure, match=complaint):
        undo(mini.project, 1)
    assert snapshot(mini.root) == before


def test_an_edit_between_two_changes_needs_force(mini):
    commit(
        mini.tree, "mine\n\nWhy.", {"notes.txt": (mini.tree / "notes.txt").read_text().replace("line 9\n", "nine\n")}
    )
    export(mini.project)
    replace_in(mini.patches[3], "+nine", "+my nine")
    generate(mini.project, None)
    with pytest.raises(Failure, match="0004-mine"):
        undo(mini.project, 1)


def test_an_undo_that_has_written_succeeds_although_the_work_tree_cannot_follow(mini, cli):
    carry_branch(mini)
    write(mini.root, {"patches/0009-stray.patch": ""})
    done = cli(mini.root, "undo")
    assert ("Took back" in done.stdout, "is not listed" in done.stderr) == (True, True)
