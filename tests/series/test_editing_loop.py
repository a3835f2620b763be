"""apply, export, generate and check, on real git."""

import codecs
import json
import os
import shutil
from pathlib import Path

import psutil
import pytest

from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.core.git import Repo
from llama_suffix.series.apply import apply
from llama_suffix.series.sync import sync
from llama_suffix.stack.export import adopt, export, find_drift, generate

from support.miniature import INDEX, NUMBERED, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

HOSTILE_SETTINGS = """\
[core]
    autocrlf = true
    abbrev = 5
    hooksPath = ~/hooks
[commit]
    gpgsign = true
[gpg]
    program = no-such-program
[diff]
    noprefix = true
    context = 1
    algorithm = patience
[format]
    signoff = true
    numbered = true
    subjectPrefix = RFC
    headers = "X-Extra: 1"
[apply]
    whitespace = error
"""


def tree_id(folder):
    return git(folder, "rev-parse", "HEAD^{tree}")


def with_plain_git_am(mini, name="plain", *options):
    clone = mini.clone(name, *options)
    git(clone, "am", *mini.patches)
    return clone


def reapply(mini):
    remove(mini.project.workspace.root)
    apply(mini.project)


@pytest.mark.quick
def test_apply_then_export_changes_no_byte_and_git_am_gives_the_same_tree(mini):
    before = snapshot(mini.root)
    reapply(mini)
    assert export(mini.project) == []
    assert snapshot(mini.root) == before
    assert tree_id(with_plain_git_am(mini)) == tree_id(mini.tree)
    assert find_drift(mini.project, None) == []


def test_the_users_git_settings_and_hooks_change_nothing(mini, monkeypatch):
    before, head = snapshot(mini.root), git(mini.tree, "rev-parse", "HEAD")
    hooks = dict.fromkeys(("hooks/post-checkout", "hooks/reference-transaction"), "#!/bin/sh\nexit 1\n")
    write(Path.home(), {".gitconfig": HOSTILE_SETTINGS, "git/attributes": "* text eol=crlf\n", **hooks})
    for hook in hooks:
        (Path.home() / hook).chmod(0o755)
    reapply(mini)
    export(mini.project)
    assert (snapshot(mini.root), git(mini.tree, "rev-parse", "HEAD")) == (before, head)
    assert (mini.tree / "common/suffix-tree.cpp").read_bytes() == INDEX["common/suffix-tree.cpp"].encode()
    assert git(mini.tree, "config", "core.longpaths") == "true"


@pytest.mark.windows
def test_files_saved_with_crlf_and_a_bom_give_the_same_tree_and_export(mini):
    commit(mini.tree, "scripts : extend\n\nIt has CRLF.", {"windows.bat": "one\r\nmore\r\ntwo\r\nthree\r\n"})
    export(mini.project)
    clean, tree = {path: path.read_bytes() for path in mini.patches}, tree_id(mini.tree)
    assert tree_id(with_plain_git_am(mini)) == tree
    for name, content in snapshot(mini.root).items():
        (mini.root / name).write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n") + b"\r\n")
    reapply(mini)
    export(mini.project)
    assert tree_id(mini.tree) == tree
    assert {path: path.read_bytes() for path in mini.patches} == clean


def test_applying_again_touches_only_the_file_that_changed(mini):
    def times():
        return {name: (mini.tree / name).stat().st_mtime_ns for name in git(mini.tree, "ls-files").split("\n")}

    for name in times():
        os.utime(mini.tree / name, (1e9, 1e9))
    before = times()
    replace_in(mini.patches[0], "NONE + 3", "NONE + 4")
    apply(mini.project)
    assert [name for name, time in times().items() if time != before[name]] == ["common/suffix-tree.cpp"]


@pytest.mark.windows
@pytest.mark.quick
def test_own_work_stops_apply_is_built_and_is_kept_under_a_ref(mini, capsys):
    commit(mini.tree, "mine", {"committed.txt": "a"})
    write(mini.tree, {"notes.txt": "edited", "new file.txt": "b"})
    replace_in(mini.patches[0], "NONE + 3", "NONE + 4")
    with pytest.raises(Failure, match="commits that are not exported and uncommitted edits"):
        apply(mini.project)
    assert set(sync(mini.project, None)[1].edited) == {"notes.txt", "new file.txt"}
    apply(mini.project, force=True)
    kept = git(mini.tree, "for-each-ref", "--format=%(refname)", "refs/kept")
    shown = [git(mini.tree, "show", f"{kept}:{name}") for name in ("committed.txt", "notes.txt", "new file.txt")]
    assert shown == ["a", "edited", "b"]
    assert for_shell(["git", "-C", mini.tree, "log", "-p", "-m", kept]) in capsys.readouterr().err
    assert git(mini.tree, "status", "--porcelain") == ""


def test_a_fixup_lands_in_its_patch_alone(mini):
    replace_in(mini.tree / "common/suffix-tree.cpp", "+ 3", "+ 1 + 2")
    with pytest.raises(Failure, match="uncommitted edits"):
        export(mini.project)
    git(mini.tree, "commit", "--all", "--fixup", "HEAD~2")
    assert export(mini.project) == [mini.patches[0]]
    assert len(mini.patches) == 3
    assert b"+ 1 + 2" in mini.patches[0].read_bytes()


def test_export_refuses_to_lose_an_edit_to_generated_code(mini):
    replace_in(mini.tree / "common/engine.cpp", "step(8)", "step(9)")
    git(mini.tree, "commit", "--all", "--fixup", "HEAD")
    with pytest.raises(Failure, match="is generated"):
        export(mini.project)


@pytest.mark.quick
def test_export_refuses_to_undo_a_patch_that_was_pulled(mini):
    commit(mini.tree, "docs : more\n\nWhy.", {"more.txt": "x\n"})
    replace_in(mini.patches[0], "NONE + 3", "NONE + 4")
    with pytest.raises(Failure, match="patches/ changed"):
        export(mini.project)
    export(mini.project, force=True)
    [backup] = mini.project.workspace.backups.rglob("0001-*")
    assert b"NONE + 4" in backup.read_bytes()


def test_export_refuses_a_message_that_git_am_would_cut(mini):
    commit(mini.tree, "docs : more\n\nAbove\n---\nbelow", {"more.txt": "x\n"})
    with pytest.raises(Failure, match="start of the diff"):
        export(mini.project)


@pytest.mark.parametrize("options", [(), ("--depth=1",), ("--filter=blob:none",)])
def test_a_branch_of_the_users_clone_is_adopted(mini, options):
    git(mini.upstream, "config", "uploadpack.allowFilter", "true")
    clone = with_plain_git_am(mini, "theirs", *options)
    before = [path.read_bytes() for path in mini.patches]
    commit(clone, "docs : größer\n\nTheir own.", {"theirs.txt": "x\n"})
    with (clone / ".git/config").open("a") as config:
        config.write(HOSTILE_SETTINGS)
    adopt(mini.project, clone, "HEAD", None)
    assert [path.read_bytes() for path in mini.patches[:3]] == before
    assert tree_id(mini.tree) == tree_id(clone)
    assert git(mini.tree, "log", "-1", "--format=%s") == "docs : größer"


def test_a_branch_on_a_newer_upstream_is_not_adopted(mini):
    mini.release("b105", "later", {"later.txt": "x"})
    with pytest.raises(Failure, match="does not start at b100 but at b105"):
        adopt(mini.project, with_plain_git_am(mini), "HEAD", None)


def test_a_new_option_is_one_entry_and_check_sees_the_drift(mini, cli):
    with (mini.root / "templates/options.toml").open("a") as options:
        options.write('[[option]]\nname = "extra"\ntype = "int"\ndefault = 2\nmin = 0\nmax = 3\nhelp = "more"\n')
    [drift] = json.loads(cli(mini.root, "check", "--json", expect=1).stdout)["drift"]
    assert "differs from templates/wiring" in drift
    assert generate(mini.project, None) == [mini.patches[2]]
    assert "suffix_extra = step(2)" in (mini.tree / "common/engine.cpp").read_text()
    assert find_drift(mini.project, None) == []


def test_a_patch_that_does_not_apply_names_patch_file_and_hunk(mini):
    head = git(mini.tree, "rev-parse", "HEAD")
    replace_in(mini.patches[1], "-line 30\n", "-line thirty\n")
    with pytest.raises(Failure, match=r"0002-docs.*does not apply: notes.txt, hunk #2 \(@@ -27,7"):
        apply(mini.project)
    assert git(mini.tree, "rev-parse", "HEAD") == head


def test_a_patch_with_abbreviated_ids_merges_three_ways_on_a_shallow_base(mini):
    clone = mini.clone("other")
    commit(clone, "docs : nearby\n\nWhy.", {"notes.txt": NUMBERED.replace("line 7\n", "line seven\n")})
    git(clone, "format-patch", "-1", "--start-number=4", "-o", mini.root / "patches")
    with (mini.root / "patches/series").open("a") as order:
        order.write("0004-docs-nearby.patch\n")
    apply(mini.project)
    assert git(mini.tree, "rev-parse", "--is-shallow-repository") == "true"
    assert "a cache\nline 6\nline seven" in (mini.tree / "notes.txt").read_text()


def test_a_patch_that_the_order_file_lacks_is_not_ignored(mini):
    shutil.copy(mini.patches[0], mini.root / "patches/0009-stray.patch")
    with pytest.raises(Failure, match=r"0009-stray\.patch is not listed"):
        apply(mini.project)


@pytest.mark.quick
def test_a_kill_during_the_checkout_is_mended_by_the_next_run(mini, monkeypatch):
    real_run = Repo.run

    def die_in_checkout(self, *args, **options):
        if args[:3] == ("read-tree", "-m", "-u"):
            write(mini.tree, {".git/index.lock": "", "notes.txt": "half writ"})
            raise KeyboardInterrupt
        return real_run(self, *args, **options)

    replace_in(mini.patches[1], "+a cache", "+one cache")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Repo, "run", die_in_checkout)
        apply(mini.project)
    assert sync(mini.project, None)[1].edited == {}
    assert "one cache" in (mini.tree / "notes.txt").read_text()


def test_an_unfinished_git_am_is_mended_by_the_next_run(mini):
    head = git(mini.tree, "rev-parse", "HEAD")
    git(mini.tree, "reset", "--hard", "base")
    with pytest.raises(AssertionError):
        git(mini.tree, "am", mini.patches[0], mini.patches[0])
    sync(mini.project, None)
    assert git(mini.tree, "rev-parse", "HEAD") == head
    assert not (mini.tree / ".git/rebase-apply").exists()


@pytest.mark.windows
def test_nothing_holds_the_work_tree_afterwards(mini):
    apply(mini.project)
    export(mini.project)
    assert [child for child in psutil.Process().children() if "git" in child.name()] == []
    assert [each for each in psutil.Process().open_files() if ".work" in each.path] == []


def test_a_cp1252_console_prints_any_path(mini, cli):
    done = cli(mini.root, "apply", env={"PYTHONIOENCODING": "cp1252"})
    assert "\\u4e2d" in done.stdout


def test_commits_are_safe_while_something_else_is_checked_out(mini):
    mine, before = commit(mini.tree, "mine", {"mine.txt": "x"}), snapshot(mini.root)
    git(mini.tree, "checkout", "HEAD~1")
    with pytest.raises(Failure, match="not on the branch suffix"):
        export(mini.project)
    with pytest.raises(Failure, match="commits that are not exported"):
        apply(mini.project)
    apply(mini.project, force=True)
    assert "refs/kept/" in git(mini.tree, "for-each-ref", "--contains", mine)
    assert snapshot(mini.root) == before


def test_a_new_template_is_drift_and_survives_an_export(mini):
    edit = '[[edit]]\nfile = "extra.txt"\ncreate = true\ntext = "{{ 1 + 1 }}"\n'
    write(mini.root, {"templates/extra/patch.toml": f'subject = "x : extra"\nreason = "Why."\n{edit}'})
    assert "templates/extra is not in the series" in find_drift(mini.project, None)[0]
    commit(mini.tree, "docs : more\n\nWhy.", {"more.txt": "x\n"})
    generate(mini.project, None)
    export(mini.project)
    assert [(mini.tree / name).read_text() for name in ("extra.txt", "more.txt")] == ["2", "x\n"]
    replace_in(mini.root / "templates/extra/patch.toml", "1 + 1", "1 + 'a'")
    with pytest.raises(Failure, match=r"Cannot render extra\.txt for .*: TypeError"):
        generate(mini.project, None)


def test_files_that_the_user_ignores_everywhere_are_no_edits(mini):
    write(Path.home(), {".gitconfig": "[core]\nexcludesFile = ~/ignore\n", "ignore": ".idea/\n"})
    write(mini.tree, {".idea/workspace.xml": ""})
    assert export(mini.project) == []
    assert (mini.tree / ".idea/workspace.xml").exists()


def test_upstreams_own_commits_are_not_adopted(mini):
    commit(mini.upstream, "untagged", {"later.txt": "x"})
    clone = with_plain_git_am(mini)
    git(clone, "remote", "set-url", "origin", mini.project.pin.url)
    with pytest.raises(Failure, match="upstream's later commit"):
        adopt(mini.project, clone, "HEAD", None)


def kept_by_force(mini):
    with pytest.raises(Failure, match="The work tree"):
        apply(mini.project)
    apply(mini.project, force=True)
    return git(mini.tree, "log", "-p", "-m", "--glob=refs/kept", "^base")


@pytest.mark.quick
def test_edits_that_git_has_set_aside_or_staged_are_kept(mini):
    write(mini.tree, {"notes.txt": "stashed by git\n"})
    with pytest.raises(AssertionError):
        git(mini.tree, "rebase", "--autostash", "--exec", "false", "HEAD^")
    generate(mini.project, None)
    write(mini.tree, {"new.txt": "only staged\n"})
    git(mini.tree, "add", "new.txt")
    write(mini.tree, {"new.txt": "saved later\n"})
    kept = kept_by_force(mini)
    assert [text for text in ("stashed by git", "only staged", "saved later") if f"+{text}" not in kept] == []


def test_an_ignored_file_that_a_patch_would_replace_is_kept(mini):
    write(mini.tree, {".git/info/exclude": "*.local\n", "a.local": "my own\n"})
    replace_in(mini.patches[0], "tests/test-suffix-tree.cpp", "a.local")
    assert "+my own" in kept_by_force(mini)


def test_edits_on_a_branch_with_no_commit_are_kept(mini):
    git(mini.tree, "checkout", "--orphan", "try")
    write(mini.tree, {"notes.txt": "my own\n"})
    assert "+my own" in kept_by_force(mini)


@pytest.mark.quick
def test_a_folder_of_the_users_is_not_taken_for_the_work_tree(mini):
    remove(mini.tree)
    write(mini.tree, {"notes.txt": "my own\n"})
    with pytest.raises(Failure, match="did not put there"):
        apply(mini.project, force=True)
    assert snapshot(mini.tree) == {"notes.txt": b"my own\n"}
