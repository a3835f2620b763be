"""Each hint about the patches is run as printed, in the state that printed it, and leads on."""

import json

import pytest

from llama_suffix.core.files import write_atomic
from llama_suffix.series.carried import read_items
from llama_suffix.stack import releases, upgrade
from llama_suffix.stack.export import find_drift
from llama_suffix.status import read_status

from support.carrying import BOB, PRIVATE, branch, carry_branch, kernels, rebase_tree
from support.hints import commands_in
from support.miniature import NUMBERED, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

CONFLICTING = {"notes.txt": NUMBERED.replace("line 30\n", "line thirty\n")}
MINE = ("docs : mine\n\nWhy.", {"mine.txt": "x\n"})


@pytest.fixture
def refused(mini, cli):
    return lambda *arguments: cli(mini.root, *arguments, expect=1)


@pytest.fixture
def status(mini, cli):
    return lambda: json.loads(cli(mini.root, "status", "--json").stdout)


@pytest.mark.parametrize(("words", "pin"), [("--continue", "b101"), ("--skip", "b101"), ("--abort", "b100")])
def test_from_a_trial_through_a_conflict(mini, refused, follow, words, pin):
    mini.release("b101", "conflicts", CONFLICTING)
    stop = follow(mini.root, refused("rebase", "--onto", "b101", "--dry-run", "--no-check"), expect=1)
    if words == "--continue":
        write(rebase_tree(mini), {"notes.txt": NUMBERED.replace("line 30\n", "line thirty, cached\n")})
    follow(mini.root, stop, words)
    assert (mini.project.pin.name, mini.project.workspace.stopped_command()) == (pin, None)


def test_a_stopped_command_is_named_by_others_and_waits_for_work_in_the_tree(mini, cli, refused, follow, status):
    follow(mini.root, refused("rebase", "--continue"), "--help")
    mini.release("b101", "conflicts", CONFLICTING)
    refused("rebase", "--onto", "b101", "--no-check")
    follow(mini.root, refused("undo"), "--abort")
    refused("rebase", "--onto", "b101", "--no-check")
    commit(mini.tree, *MINE)
    blocked = refused("rebase", "--skip")
    follow(mini.root, blocked, "apply --force")
    follow(mini.root, blocked, "--continue")
    assert (status()["pin"], status()["rebase_in_progress"]) == ("b101", False)


def test_a_pin_that_was_moved_by_hand(mini, refused, follow):
    old, new = mini.project.pin.commit, mini.release("b101", "conflicts", CONFLICTING)
    settings = mini.root / "fork.toml"
    before = settings.read_bytes()
    replace_in(settings, "b100", "b101")
    without_its_commit = refused("apply", "--mirror", mini.upstream, "--source", "git")
    replace_in(settings, old, new)
    for message in (without_its_commit, refused("apply")):
        settings.write_bytes(before)
        stop = follow(mini.root, message, "rebase", expect=1)
        assert "Conflict in the patch" in stop.stderr
        follow(mini.root, stop, "--abort")


def test_status_leads_from_loose_edits_to_a_patch(mini, follow, status, monkeypatch):
    write_atomic(mini.root / releases.RECORD, releases.record_of(releases.files_under(mini.root)))
    monkeypatch.setenv("GIT_EDITOR", "echo 'docs : mine' >")
    git(mini.tree, "switch", "--create", "other")
    write(mini.tree, MINE[1])
    follow(mini.root, status()["next"], "switch")
    line = status()["next"]
    for argv in commands_in(line):
        follow(mini.root, line, " ".join(argv))
    assert (len(mini.patches), status()["unexported"]) == (4, None)


def test_export_leads_through_what_it_lacks(mini, refused, follow):
    mini.tree.rename(mini.root.parent / "away")
    follow(mini.root, refused("export"), "apply")
    commit(mini.tree, *MINE)
    git(mini.tree, "switch", "--detach")
    follow(mini.root, refused("export"), "switch")
    follow(mini.root, refused("check"), "export")
    assert len(mini.patches) == 4


@pytest.mark.parametrize(("words", "patches"), [("export", 4), ("apply --force", 3)])
def test_own_work_is_exported_or_set_aside(mini, refused, follow, words, patches):
    commit(mini.tree, *MINE)
    follow(mini.root, refused("apply"), words)
    assert (len(mini.patches), find_drift(mini.project, None)) == (patches, [])


@pytest.mark.parametrize(("words", "patches"), [("export --force", 4), ("apply --force", 3)])
def test_patches_that_changed_under_own_work(mini, refused, follow, words, patches):
    commit(mini.tree, *MINE)
    replace_in(mini.patches[0], "Drafts come", "All drafts come")
    follow(mini.root, refused("export"), words)
    assert (len(mini.patches), find_drift(mini.project, None)) == (patches, [])


def test_drift_is_generated_and_that_is_undone(mini, cli, refused, follow):
    replace_in(mini.root / "templates/options.toml", "default = 8", "default = 9")
    before = snapshot(mini.root)
    follow(mini.root, cli(mini.root, "apply"), "generate")
    cli(mini.root, "undo")
    generated = follow(mini.root, refused("check"), "generate")
    assert find_drift(mini.project, None) == []
    replace_in(mini.patches[-1], "step(9", "step(7")
    follow(mini.root, follow(mini.root, generated, "undo", expect=1), "--force")
    assert snapshot(mini.root) == before


@pytest.mark.parametrize("words", ["carry", "rebase"])
@pytest.mark.parametrize("is_tagged", [True, False])
def test_a_branch_on_a_later_base(mini, refused, follow, words, is_tagged):
    files = {"later.txt": "x\n"}
    later = mini.release("b101", "later", files) if is_tagged else commit(mini.upstream, "later", files)
    clone = mini.clone("my clone")
    git(clone, "remote", "set-url", "origin", mini.project.pin.url)
    branch(clone, "mine", *PRIVATE, start=later)
    follow(mini.root, refused("export", "--from", clone, "--branch", "mine"), words)
    assert read_items(mini.project) if words == "carry" else mini.project.pin.commit == later


@pytest.mark.parametrize(("words", "patches"), [("carry", 3), ("--force", 1)])
def test_a_branch_without_the_series(mini, refused, follow, words, patches):
    branch(mini.upstream, "mine", *PRIVATE)
    follow(mini.root, refused("export", "--from", mini.upstream, "--branch", "mine"), words)
    assert len(mini.patches) == patches


def test_a_branch_that_is_carried_already_and_then_merged(mini, cli, refused, follow):
    follow(mini.root, cli(mini.root, "carry"), "--help")
    carry_branch(mini)
    tip = branch(mini.upstream, "sauce", *PRIVATE, (BOB, "ggml : more", kernels(k20="more")))
    follow(mini.root, refused("carry", "--from", mini.upstream, "--branch", "sauce"), "--update")
    assert len(read_items(mini.project)[0].patches) == 2
    git(mini.upstream, "merge", "--ff-only", tip)
    git(mini.upstream, "tag", "b101")
    follow(mini.root, refused("carry", "--from", mini.upstream, "--branch", "sauce", "--name", "again"), "rebase")
    assert (mini.project.pin.name, read_items(mini.project)) == ("b101", [])


@pytest.mark.parametrize("place", ["carried/my fix.diff", "carried/0010-fix/0001-fix.patch"])
def test_a_plain_diff_that_was_put_among_the_patches(mini, refused, follow, place):
    branch(mini.upstream, "mine", *PRIVATE)
    write(mini.root, {place: git(mini.upstream, "diff", "b100", "mine") + "\n"})
    message, path = refused("apply"), mini.root / place
    path.rename(mini.root / path.name)
    follow(mini.root, message, "carry --patch")
    assert len(read_items(mini.project)) == 1


def test_a_branch_for_a_base_that_the_patches_do_not_fit(mini, refused, follow):
    mini.release("b101", "conflicts", CONFLICTING)
    message = refused("pr", "--clone", mini.clone("mine"), "--onto", "b101", "--author", BOB, "--branch", "cache")
    assert "Conflict in the patch" in follow(mini.root, message, "rebase", expect=1).stderr


def test_a_command_that_refuses_dry(mini, refused, follow):
    mini.release("b101", "later", {"later.txt": "x\n"})
    tried = follow(mini.root, refused("--dry", "rebase", "--onto", "b101", "--no-check"))
    assert ("The series fits b101" in tried.stdout, mini.project.pin.name) == (True, "b100")
    replace_in(mini.root / "templates/options.toml", "default = 8", "default = 9")
    follow(mini.root, refused("generate", "--dry"))
    assert find_drift(mini.project, None) == []


@pytest.mark.parametrize("name", ["buildenv/cpu.toml", "ci/gate.toml"])
@pytest.mark.parametrize("is_done_by_hand", [False, True])
def test_status_leads_to_an_upgrade_that_changes_no_patch(mini, monkeypatch, name, is_done_by_hand):
    write(mini.root, {name: "version = 1\n"})
    old = releases.files_under(mini.root)
    write_atomic(mini.root / releases.RECORD, releases.record_of(old))
    monkeypatch.setattr(releases, "installed", lambda: old | {name: b"version = 1\n# newer\n"})
    if is_done_by_hand:
        write(mini.root, {name: "version = 1\n# newer\n"})
    assert read_status(mini.project)["next"] == "invoke upgrade"
    upgrade.start(mini.project, lambda plan: None)
    assert (read_status(mini.project)["next"], "newer" in (mini.root / name).read_text()) == ("invoke build", True)


def test_a_project_without_a_series_and_an_upgrade_without_consent(tmp_path, cli, follow):
    follow(tmp_path, cli(tmp_path, "generate", expect=1), "init")
    older = releases.installed() | {"ci/gate.toml": b"version = 1\n"}
    write_atomic(tmp_path / releases.RECORD, releases.record_of(older))
    write(tmp_path, {"ci/gate.toml": "version = 1\n"})
    asked = follow(tmp_path, cli(tmp_path, "status"), "upgrade", expect=1)
    assert ["invoke", "upgrade", "--yes"] in commands_in(asked.stderr)


@pytest.mark.parametrize(("words", "kept"), [("--continue", "both"), ("--abort", "mine")])
def test_an_upgrade_that_conflicts_with_an_edit(mini, refused, follow, monkeypatch, words, kept):
    name = "ci/gate.toml"
    old = releases.files_under(mini.root) | {name: b"# old\n"}
    write_atomic(mini.root / releases.RECORD, releases.record_of(old))
    monkeypatch.setattr(releases, "installed", lambda: old | {name: b"# new\n"})
    write(mini.root, {name: "# mine\n"})
    stop = follow(mini.root, refused("upgrade"), "--yes", expect=1)
    write(mini.project.workspace.root / "rebase" / "upgrade", {name: "# both\n"})
    follow(mini.root, stop, words)
    assert ((mini.root / name).read_text(), mini.project.workspace.stopped_command()) == (f"# {kept}\n", None)


def test_stock_without_a_graft(mini, refused, follow):
    asked = refused("build", "--profile", "cpu", "--stock", mini.root / "my stock")
    assert "my stock does not exist" in follow(mini.root, asked, expect=1).stderr
