"""Commands that the releases 94fdc08 and 99be26f left stopped or killed, and an item that 99be26f carried.

Each folder of the archive is a miniature project as that release left it. Never make it again with a later one.
"""

import tarfile
from pathlib import Path

import pytest

from llama_suffix.stack import carry, rebase, upgrade
from llama_suffix.stack.export import find_drift
from llama_suffix.stack.merge import SeriesDoesNotFit, TakenDifferently
from llama_suffix.stack.undo import undo

from support.carrying import BOB, KERNELS, abort, assert_plain_git_am_agrees, branch, kernels, rebase_tree
from support.miniature import CACHE_NOTES, Miniature, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

each_release = pytest.mark.parametrize("release", ["94fdc08", "99be26f"])


@pytest.fixture
def left(mini, tmp_path):
    def unpack(name):
        with tarfile.open(Path(__file__).parent.parent / "support/earlier_stops.tar.xz") as archive:
            archive.extractall(tmp_path, [each for each in archive if each.name.startswith(name)], filter="data")
        return Miniature(tmp_path / name / "upstream", tmp_path / name / "fork")

    return unpack


@each_release
@pytest.mark.quick
def test_a_rebase_goes_on_from_its_conflict(left, release):
    old = left(f"{release}-conflict")
    before, resolved = snapshot(old.root), CACHE_NOTES["notes.txt"].replace("line 30,", "line thirty,")
    with pytest.raises(SeriesDoesNotFit, match="hunk at line 31"):
        rebase.resume(old.project)
    write(rebase_tree(old), {"notes.txt": resolved})
    assert rebase.resume(old.project, check=False).new_tag == old.project.pin.tag == "b101"
    assert ((old.tree / "notes.txt").read_text(), find_drift(old.project, None)) == (resolved, [])
    undo(old.project)
    assert snapshot(old.root) == before


@each_release
def test_a_rebase_is_aborted(left, release):
    old = left(f"{release}-conflict")
    before = snapshot(old.root)
    abort(old, "rebase")
    assert (snapshot(old.root), old.project.workspace.stopped_command()) == (before, None)


@each_release
def test_a_rebase_goes_on_from_its_compile_error(left, release):
    old = left(f"{release}-compile")
    replace_in(rebase_tree(old) / "common/suffix-tree.cpp", "TYPE_NONE", "TYPE_OFF")
    rebase.resume(old.project, check=False)
    assert (old.project.pin.tag, len(old.patches), b"TYPE_OFF" in old.patches[0].read_bytes()) == ("b101", 3, True)


@each_release
def test_a_rebase_that_was_killed_while_it_wrote_is_finished(left, release, cli):
    old = left(f"{release}-killed")
    assert "The pin is b101" in cli(old.root, "rebase", "--continue").stdout
    assert (old.project.workspace.stopped_command(), old.project.journal.is_unfinished) == (None, False)
    cli(old.root, "apply")
    assert_plain_git_am_agrees(old)


def test_an_update_goes_on_from_its_question(left):
    old = left("99be26f-update")
    assert len(carry.resume(old.project, "skip").items[0].patches) == 2
    assert [(old.tree / name).read_text() for name in ("tuning.txt", "more.txt")] == ["16\n", "x\n"]
    assert carry.update(old.project, None, check=False).range_diff == ""


def test_an_upgrade_goes_on_from_its_conflict(left):
    old = left("99be26f-upgrade")
    write(rebase_tree(old), {"notes.txt": CACHE_NOTES["notes.txt"].replace("a cache", "my better cache")})
    assert upgrade.resume(old.project).upgraded
    assert (b"+my better cache" in old.patches[1].read_bytes(), len(old.patches)) == (True, 3)
    assert "step(9)" in (old.tree / "common/engine.cpp").read_text()


def test_an_item_takes_the_origins_change_and_keeps_the_users_edit(left):
    old, changed = left("99be26f-item"), kernels(k3="kernel 3\nlock the queue\npush two jobs")
    branch(old.upstream, "sauce", (BOB, "queue", changed), (BOB, "tune", {"tuning.txt": "16\n"}))
    carry.update(old.project, None, check=False)
    assert [(old.tree / name).read_text() for name in (KERNELS, "tuning.txt")] == [changed[KERNELS], "32\n"]
    assert "version = 2" in (old.root / "carried/0010-sauce/item.toml").read_text()


def test_an_item_whose_record_cannot_tell_who_reordered_its_lines_asks(left):
    old, reordered = left("99be26f-item"), kernels(k3="kernel 3\npush the job\nlock the queue")
    branch(old.upstream, "sauce", (BOB, "queue", reordered), (BOB, "tune", {"tuning.txt": "16\n"}))
    with pytest.raises(TakenDifferently):
        carry.update(old.project, None, check=False)
