"""What the user, or another command, does while a command runs."""

import subprocess

import pytest

from llama_suffix.core import journal
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.core.git import Repo
from llama_suffix.series.apply import apply
from llama_suffix.stack import carry, rebase, transaction
from llama_suffix.stack.export import export, find_drift, generate
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.undo import undo

from support.carrying import BOB, abort, branch, carry_branch, kernels, rebase_tree, stored
from support.miniature import NUMBERED, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough


@pytest.fixture
def before_git(monkeypatch):
    """Does something once, just before the git command that starts with these words."""

    def arrange(words, act):
        def run(repo, *args, real=Repo.run, **options):
            if waiting and " ".join(map(str, args)).startswith(words):
                waiting.pop()()
            return real(repo, *args, **options)

        waiting = [act]
        monkeypatch.setattr(Repo, "run", run)

    return arrange


@pytest.fixture
def while_compiling(mini, monkeypatch):
    mini.release("b101", "later", {"later.txt": ""})

    def arrange(act):
        def compile_check(*_):
            while waiting:
                waiting.pop()()
            return []

        waiting = [act]
        monkeypatch.setattr(transaction, "compile_check", compile_check)

    return arrange


@pytest.mark.parametrize("moment", ["mailinfo", pytest.param("read-tree -m -u", marks=pytest.mark.windows)])
@pytest.mark.quick
def test_files_that_are_saved_or_made_during_an_export_stay(mini, before_git, capsys, moment):
    commit(mini.tree, "mine\n\nWhy.", {"mine.txt": "x\n"})
    saved = {"mine.txt": "saved meanwhile\n", "new/file.txt": "made meanwhile\n"}
    before_git(moment, lambda: write(mini.tree, saved))
    export(mini.project)
    assert {name: (mini.tree / name).read_text() for name in saved} == saved
    assert "(mine.txt, new/file.txt). They were saved meanwhile" in capsys.readouterr().err
    commit(mini.tree, "more\n\nWhy.", {})
    export(mini.project)
    assert (len(mini.patches), find_drift(mini.project, None)) == (5, [])


@pytest.mark.quick
def test_a_commit_during_an_export_stops_it(mini, before_git):
    before = snapshot(mini.root)
    commit(mini.tree, "mine\n\nWhy.", {"mine.txt": "x\n"})
    before_git("mailinfo", lambda: commit(mini.tree, "more\n\nWhy.", {"more.txt": "x\n"}))
    with pytest.raises(Failure, match="A commit was made"):
        export(mini.project)
    assert snapshot(mini.root) == before
    export(mini.project)
    assert len(mini.patches) == 5


@pytest.mark.parametrize("moment", ["read-tree --dry-run", "read-tree -m -u"])
@pytest.mark.quick
def test_apply_does_not_replace_a_file_that_is_saved_at_the_last_moment(mini, before_git, moment):
    replace_in(mini.patches[1], "+a cache", "+one cache")
    before_git(moment, lambda: write(mini.tree, {"notes.txt": "saved meanwhile\n"}))
    with pytest.raises(Failure, match=r"saved just now|notes\.txt"):
        apply(mini.project, force=True)
    assert (mini.tree / "notes.txt").read_text() == "saved meanwhile\n"


@pytest.mark.parametrize("command", [export, lambda project: generate(project, None)], ids=["export", "generate"])
@pytest.mark.quick
def test_a_patch_that_is_saved_during_an_export_or_generate_stops_it(mini, before_git, command):
    before_git("log --format=%H %f", lambda: replace_in(mini.patches[1], "+a cache", "+my cache"))
    with pytest.raises(Failure, match=r"0002-docs.*changed after"):
        command(mini.project)
    assert b"+my cache" in mini.patches[1].read_bytes()


@pytest.mark.quick
def test_a_patch_that_is_saved_while_a_rebase_compiles_stops_it(mini, while_compiling):
    while_compiling(lambda: replace_in(mini.patches[1], "+a cache", "+my cache"))
    with pytest.raises(Failure, match=r"patches/0002-docs\S* changed after this rebase began"):
        rebase.start(mini.project, "b101")
    assert mini.project.pin.tag == "b100"
    abort(mini, "rebase")
    rebase.start(mini.project, "b101")
    assert "my cache" in (mini.tree / "notes.txt").read_text()


def test_a_pin_that_is_changed_while_a_rebase_compiles_stops_it(mini, while_compiling):
    while_compiling(lambda: replace_in(mini.root / "fork.toml", 'tag = "b100"', 'tag = "b99"'))
    with pytest.raises(Failure, match="the pin changed"):
        rebase.start(mini.project, "b101")
    assert mini.project.pin.tag == "b99"


def test_settings_and_reasons_that_are_saved_while_it_compiles_are_kept(mini, while_compiling):
    carry_branch(mini, reason="old")
    while_compiling(lambda: replace_in(mini.root / "fork.toml", "[build]", "[build]\njobs = 1"))
    rebase.start(mini.project, "b101")
    assert (mini.project.pin.tag, mini.project.config.build.jobs) == ("b101", 1)
    branch(mini.upstream, "sauce", (BOB, "other", kernels(k9="ninth")))
    while_compiling(lambda: replace_in(mini.root / "carried/0010-sauce/item.toml", '"old"', '"new"'))
    assert carry.update(mini.project, None).items[0].reason == "new"


def test_an_edit_to_the_work_tree_while_a_rebase_compiles_stops_it(mini, while_compiling):
    while_compiling(lambda: write(mini.tree, {"notes.txt": "mine\n"}))
    with pytest.raises(Failure, match="uncommitted edits"):
        rebase.start(mini.project, "b101")
    assert ((mini.tree / "notes.txt").read_text(), mini.project.pin.tag) == ("mine\n", "b100")


@pytest.mark.quick
def test_a_correction_that_is_saved_while_a_rebase_compiles_goes_into_its_patch(mini, while_compiling):
    while_compiling(lambda: replace_in(rebase_tree(mini) / "notes.txt", "a cache", "my cache"))
    with pytest.raises(Failure, match="edited while it was being checked"):
        rebase.start(mini.project, "b101")
    rebase.resume(mini.project)
    assert b"+my cache" in mini.patches[1].read_bytes()


@pytest.mark.quick
def test_an_abort_keeps_a_resolution_that_was_already_taken(mini, capsys):
    carry_branch(mini)
    mini.release("b101", "later", kernels(k20="theirs") | {"notes.txt": NUMBERED.replace("line 30\n", "thirty\n")})
    with pytest.raises(SeriesDoesNotFit):
        rebase.start(mini.project, "b101", check=False)
    write(rebase_tree(mini), kernels(k20="resolved with care"))
    with pytest.raises(SeriesDoesNotFit):
        rebase.resume(mini.project)
    git(rebase_tree(mini), "checkout", "--quiet", "HEAD", "--", ".")
    abort(mini, "rebase")
    assert "+resolved with care" in git(rebase_tree(mini), "log", "-p", capsys.readouterr().err.split()[-2].strip("'"))


@pytest.mark.quick
def test_a_file_that_is_saved_between_two_writes_is_not_replaced(mini, monkeypatch, capsys):
    def write_atomic(path, *args, real=journal.write_atomic, **options):
        if path == stored(mini)[0]:
            replace_in(mini.patches[1], "+a cache", "+my cache")
        real(path, *args, **options)

    for name, subject in {"common/suffix-tree.cpp": "common : add", "notes.txt": "docs : describe"}.items():
        commit(mini.tree, f"fixup! {subject}", {name: "// top\n" + (mini.tree / name).read_text()})
    monkeypatch.setattr(journal, "write_atomic", write_atomic)
    export(mini.project)
    assert b"+my cache" in mini.patches[1].read_bytes()
    assert "keeps your version" in capsys.readouterr().err
    with pytest.raises(Failure, match="0002-docs"):
        undo(mini.project)


def test_a_generate_that_waited_for_a_rebase_works_on_the_new_pin(mini, cli_argv):
    mini.release("b101", "later", {"common/common.h": "int step(int n_past, int n_max);\n"})
    with mini.project.workspace.lock():
        waiting = subprocess.Popen([*cli_argv, "generate"], cwd=mini.root, stderr=subprocess.PIPE)
        assert waiting.stderr.readline().startswith(b"Waiting")
        rebase.start(mini.project, "b101", check=False)
        rebased = snapshot(mini.root)
    waiting.communicate()
    assert (waiting.returncode, snapshot(mini.root)) == (0, rebased)
    assert "step(8, 0)" in (mini.tree / "common/engine.cpp").read_text()


def test_a_template_that_is_saved_while_a_rebase_compiles_is_taken_in(mini, while_compiling):
    while_compiling(lambda: replace_in(mini.root / "templates/options.toml", "default = 8", "default = 12"))
    with pytest.raises(Failure, match="A template was saved"):
        rebase.start(mini.project, "b101")
    write(mini.root, {"templates/notes.md": "not for the rebase"})
    rebase.resume(mini.project)
    assert (b"step(12)" in mini.patches[2].read_bytes(), find_drift(mini.project, None)) == (True, [])
    undo(mini.project)
    assert (mini.root / "templates/notes.md").exists()


@pytest.mark.parametrize("deleted", ["tree", "templates-before"])
def test_a_rebase_can_be_aborted_after_its_folders_were_deleted(mini, deleted):
    before = snapshot(mini.root)
    mini.release("b101", "later", {"notes.txt": NUMBERED.replace("line 30\n", "thirty\n")})
    with pytest.raises(SeriesDoesNotFit):
        rebase.start(mini.project, "b101")
    remove(rebase_tree(mini).with_name(deleted))
    with pytest.raises(Failure, match="are gone" if deleted == "tree" else "Conflict"):
        rebase.resume(mini.project)
    abort(mini, "rebase")
    assert (snapshot(mini.root), mini.project.workspace.stopped_command()) == (before, None)


def test_a_new_file_beside_a_resolution_is_not_left_out_in_silence(mini):
    mini.release("b101", "later", {"notes.txt": NUMBERED.replace("line 30\n", "thirty\n")})
    with pytest.raises(SeriesDoesNotFit):
        rebase.start(mini.project, "b101", check=False)
    write(rebase_tree(mini), {"notes.txt": "resolved\n", "helper.txt": "needed\n"})
    with pytest.raises(Failure, match=r"does not track: helper\.txt"):
        rebase.resume(mini.project)


def test_a_patch_that_is_edited_after_a_kill_at_the_very_end_stays(mini, monkeypatch):
    def remove_all_but_the_journal(path):
        if "journal" in path.name:
            raise KeyboardInterrupt
        remove(path)

    commit(mini.tree, "mine\n\nWhy.", {"mine.txt": "first\n"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal, "remove", remove_all_but_the_journal)
        export(mini.project)
    replace_in(mini.patches[3], "+first", "+second")
    apply(mini.project, force=True)
    assert ((mini.tree / "mine.txt").read_text(), mini.project.journal.last_number) == ("second\n", 1)
