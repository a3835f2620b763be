"""Living with carried items: conflicts, edits, updates, dropping and switching off."""

import json

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.series.apply import apply, switched_off
from llama_suffix.series.sync import sync
from llama_suffix.stack import carry
from llama_suffix.stack.export import adopt, export, find_drift
from llama_suffix.stack.merge import SeriesDoesNotFit

from support.carrying import (
    ALICE,
    BOB,
    FASTER,
    KERNELS,
    assert_plain_git_am_agrees,
    carry_branch,
    carry_pull_request,
    kernels,
    log,
    pull_request,
    rebase_tree,
    stored,
)
from support.miniature import CACHE_NOTES, FILES, NUMBERED, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough


def names(paths, mini):
    return [path.relative_to(mini.root).as_posix() for path in paths]


def test_a_conflict_with_the_series_stops_aborts_and_continues(mini, cli):
    before = snapshot(mini.root)
    pull_request(mini, 7, (ALICE, "spell out", {"notes.txt": NUMBERED.replace("line 30\n", "line thirty\n")}))
    said = cli(mini.root, "carry", "--pr", "7", expect=1).stderr
    assert "Conflict in the patch 'docs : describe the cache' (in patches/, by Tester)" in said
    assert json.loads(cli(mini.root, "status", "--json").stdout)["next"] == "llama-suffix carry --continue"
    assert "`llama-suffix carry --continue`" in cli(mini.root, "rebase", "--abort", expect=1).stderr
    write(rebase_tree(mini), {"notes.txt": "half done\n"})
    cli(mini.root, "carry", "--abort")
    assert snapshot(mini.root) == before
    kept = git(rebase_tree(mini), "for-each-ref", "--format=%(refname)", "refs/kept")
    assert git(rebase_tree(mini), "show", f"{kept}:notes.txt") == "half done"

    cli(mini.root, "carry", "--pr", "7", expect=1)
    write(rebase_tree(mini), {"notes.txt": CACHE_NOTES["notes.txt"].replace("line 30,", "line thirty,")})
    assert json.loads(cli(mini.root, "carry", "--continue", "--json").stdout)["tests"] == ["test-suffix-tree"]
    assert "line thirty, cached" in (mini.tree / "notes.txt").read_text()
    assert_plain_git_am_agrees(mini)


def test_a_compile_error_names_the_item_and_its_correction_goes_there(mini):
    series = snapshot(mini.root / "patches")
    broken = {"common/engine.cpp": FILES["common/engine.cpp"] + "\n\n\n\nint extra = missing;\n"}
    own_test = {"tests/test-theirs.cpp": "int elsewhere();\nint main() { return elsewhere(); }\n"}
    with pytest.raises(SeriesDoesNotFit, match=r"Compile error in the patch 'extra' \(in the carried item pr-7, by Al"):
        carry_pull_request(mini, commits=[(ALICE, "extra", broken | own_test)], check=True)
    replace_in(rebase_tree(mini) / "common/engine.cpp", "missing", "1")
    carry.resume(mini.project)
    assert b"+int extra = 1;" in stored(mini)[0].read_bytes()
    assert snapshot(mini.root / "patches") == series


def test_templates_see_what_is_carried(mini):
    header = FILES["common/common.h"].replace("int n_past", "int n_past, int n_max")
    carry_branch(mini, commits=[(BOB, "two arguments", {"common/common.h": header})])
    assert "step(8, 0)" in (mini.tree / "common/engine.cpp").read_text()
    assert find_drift(mini.project, None) == []
    assert_plain_git_am_agrees(mini)


@pytest.mark.windows
def test_edits_are_exported_to_the_item_that_they_belong_to(mini):
    carry_pull_request(mini)
    carry_branch(mini, commits=[(BOB, "fix", {"ggml/sauce.txt": "one\n"})])
    write(mini.tree, {"ggml/sauce.txt": "two\n"})
    git(mini.tree, "commit", "--all", "--fixup", "HEAD~3")
    assert names(export(mini.project), mini) == ["carried/0020-sauce/0001-fix.patch"]
    commit(mini.tree, "tune", {"ggml/tuning.txt": "tile size is 32\n"})
    commit(mini.tree, "new\n\nCarried-in: mine", {"mine.txt": "x\n"})
    assert sorted(names(export(mini.project), mini)) == [
        "carried/0010-pr-7/0003-tune.patch",
        "carried/0030-mine/0001-new.patch",
        "carried/0030-mine/item.toml",
    ]
    assert find_drift(mini.project, None) == []
    assert_plain_git_am_agrees(mini)


@pytest.mark.quick
def test_export_does_not_undo_an_edit_to_a_carried_file(mini):
    carry_branch(mini)
    commit(mini.tree, "docs : more\n\nWhy.", {"more.txt": "x\n"})
    replace_in(stored(mini)[0], "the secret", "a secret")
    with pytest.raises(Failure, match="carried/ or patches/ changed"):
        export(mini.project)


def test_adopting_a_series_keeps_the_items(mini):
    carry_branch(mini)
    before, clone = snapshot(mini.root), mini.clone("clone")
    git(clone, "am", *stored(mini))
    adopt(mini.project, clone, "HEAD", None)
    assert snapshot(mini.root) == before


def test_an_update_takes_new_commits_and_keeps_edits_comments_and_own_patches(mini, cli):
    carry_pull_request(mini, reason="speed")
    record = mini.root / "carried/0010-pr-7/item.toml"
    record.write_bytes(b"# ask Alice\n" + record.read_bytes())
    tune_by_hand(mini)
    commit(mini.tree, "mine\n\nCarried-in: pr-7", {"mine.txt": "x\n"})
    export(mini.project)
    assert "Nothing has changed" in cli(mini.root, "carry", "--update").stdout

    tip = pull_request(mini, 7, *FASTER, (ALICE, "document it", {"ggml/README": "Fast.\n"}))
    assert "document it" not in git(mini.tree, "log") and sync(mini.project, None)[0].carried == ["pr-7"]
    report = json.loads(cli(mini.root, "carry", "--update", "7", "--no-check", "--json").stdout)
    assert "> 3:" in report["range_diff"] and "document it" in report["range_diff"]
    assert (report["items"][0]["commit"], report["items"][0]["reason"]) == (tip, "speed")
    assert [line.partition(": ")[2] for line in log(mini.tree, "base..HEAD~3")][1:] == ["fix", "document it", "mine"]
    assert (mini.tree / "ggml/tuning.txt").read_text() == "tile size is 32\n"
    assert record.read_text(encoding="utf-8").startswith("# ask Alice\n")


def tune_by_hand(mini):
    write(mini.tree, {"ggml/tuning.txt": "tile size is 32\n"})
    git(mini.tree, "commit", "--all", "--fixup", "HEAD~3")
    export(mini.project)


def test_an_update_stops_at_an_edited_commit_that_the_origin_has_removed(mini, cli):
    carry_pull_request(mini)
    tune_by_hand(mini)
    before = snapshot(mini.root)
    pull_request(mini, 7, (ALICE, FASTER[0][1], kernels(k3="rewritten")))
    said = cli(mini.root, "carry", "--update", "--no-check", expect=1).stderr
    assert ("'fix' (in the carried item pr-7" in said, "+tile size is 32" in said) == (True, True)
    assert snapshot(mini.root) == before
    assert "++rewritten" in carry.resume(mini.project, "skip").range_diff
    assert any(b"tile size is 32" in path.read_bytes() for path in mini.project.workspace.backups.rglob("*.patch"))
    assert (mini.tree / KERNELS).read_text() == kernels(k3="rewritten")[KERNELS]


@pytest.mark.parametrize(("going", "size"), [("continue", 32), ("skip", 16)])
def test_an_update_lets_the_user_choose_where_both_changed_a_commit(mini, going, size):
    carry_pull_request(mini)
    tune_by_hand(mini)
    pull_request(mini, 7, FASTER[0], (BOB, "fix", FASTER[1][2] | {"ggml/README": "Fast.\n"}))
    with pytest.raises(SeriesDoesNotFit, match=r"(?s)-tile size is 16.*\+tile size is 32"):
        carry.update(mini.project, "pr-7", check=False)
    if going == "continue":
        with pytest.raises(SeriesDoesNotFit, match="Conflict"):
            carry.resume(mini.project)
        write(rebase_tree(mini), {"ggml/tuning.txt": "tile size is 32\n"})
    report = carry.resume(mini.project, going)
    assert (len(report.items[0].patches), report.dropped) == (2, [])
    assert (mini.tree / "ggml/tuning.txt").read_text() == f"tile size is {size}\n"
    assert (mini.tree / "ggml/README").exists()
    assert carry.update(mini.project, "pr-7", check=False).changed == []


def test_an_update_does_not_stop_where_the_origin_has_made_the_users_edit_too(mini):
    carry_pull_request(mini)
    tune_by_hand(mini)
    theirs = FASTER[1][2] | {"ggml/tuning.txt": "tile size is 32\n", "ggml/README": "Fast.\n"}
    pull_request(mini, 7, FASTER[0], (BOB, "fix", theirs))
    report = carry.update(mini.project, "pr-7", check=False)
    assert (len(report.items[0].patches), report.dropped) == (2, [])


def test_dropping_restores_every_byte_and_keeps_a_backup(mini, cli):
    before = snapshot(mini.root)
    carry_pull_request(mini)
    carry_branch(mini, commits=[(BOB, "nearby", {"notes.txt": NUMBERED.replace("line 7\n", "line seven\n")})])
    assert_plain_git_am_agrees(mini)
    with pytest.raises(Failure, match="pr-7 is carried already"):
        carry_pull_request(mini, name="again")
    cli(mini.root, "carry", "--drop", "pr-7", "--no-check")
    assert [path.name for path in (mini.root / "carried").iterdir()] == ["0020-sauce"]
    carry.drop(mini.project, "sauce", check=False)
    assert snapshot(mini.root) == before
    assert list(mini.project.workspace.backups.rglob("0002-fix.patch"))


def test_an_item_is_switched_off_for_a_while(mini, follow):
    carry_pull_request(mini)
    carry_branch(mini)
    before, whole = snapshot(mini.root), apply(mini.project)
    with switched_off(mini.project, whole, ["pr-7"]) as reduced:
        assert (mini.tree / KERNELS).read_text() == kernels(k20="the secret twentieth kernel")[KERNELS]
        assert (reduced.carried, reduced.series_hash != whole.series_hash) == (["sauce"], True)
        assert export(mini.project) == []  # as after a kill
    assert (git(mini.tree, "rev-parse", "HEAD"), snapshot(mini.root)) == (whole.tip, before)
    commit(mini.tree, "on top\n\nCarried-in: more", {"ggml/tuning.txt": "tile size is 32\n"})
    export(mini.project)
    with pytest.raises(Failure, match=r"Without pr-7, carried/0030-more/0001-on-top\.patch does not apply") as refusal:
        switched_off(mini.project, apply(mini.project), ["pr-7"]).__enter__()
    assert "Conflict in the patch" in follow(mini.root, refusal.value.next_step, "--drop", expect=1).stderr


def test_a_pull_does_not_conflict_and_a_refit_follows_a_moved_pin(mini, cli, follow):
    write(mini.root, {".gitignore": ".work\n", ".gitattributes": "*.patch -text\n"})
    git(mini.root, "init", "--initial-branch=main")
    commit(mini.root, "release", {})
    git(mini.root.parent, "clone", mini.root, "maintainer")
    maintainer = mini.root.parent / "maintainer"
    shifting = {"notes.txt": NUMBERED.replace("line 15\n", "line 15\nmore\n")} | kernels(k3="fast")
    carry_branch(mini, commits=[(BOB, "shift the lines", shifting)])
    assert git(mini.root, "status", "--porcelain") == "?? carried/"

    mini.release("b101", "later", kernels(k5="nearby") | {"notes.txt": "first\n" + NUMBERED})
    cli(maintainer, "rebase", "--onto", "b101")
    commit(maintainer, "move the pin", {})
    git(mini.root, "pull", maintainer, "main")
    remove(mini.project.workspace.root)  # with the old pin's files in it, `apply` can merge by itself
    follow(mini.root, cli(mini.root, "apply", expect=1), "carry --refit")
    assert (mini.tree / KERNELS).read_text() == kernels(k3="fast", k5="nearby")[KERNELS]
    assert git(mini.root, "status", "--porcelain") == "?? carried/"
    assert_plain_git_am_agrees(mini)


def test_a_refit_adapts_a_restored_series_with_the_remembered_resolution(mini, capsys):
    released = snapshot(mini.root / "patches")
    with pytest.raises(SeriesDoesNotFit):
        carry_branch(mini, commits=[(BOB, "spell out", {"notes.txt": NUMBERED.replace("line 30\n", "line thirty\n")})])
    write(rebase_tree(mini), {"notes.txt": CACHE_NOTES["notes.txt"].replace("line 30,", "line thirty,")})
    carry.resume(mini.project)
    adapted = snapshot(mini.root)
    for name, content in released.items():
        (mini.root / "patches" / name).write_bytes(content)
    carry.refit(mini.project, check=False)
    assert "remembered resolution" in capsys.readouterr().err
    assert snapshot(mini.root) == adapted


def test_a_stray_patch_is_not_ignored(mini):
    write(mini.root, {"carried/mine.patch": ""})
    with pytest.raises(Failure, match=r"mine\.patch is not part of an item"):
        apply(mini.project)
