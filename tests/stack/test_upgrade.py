"""Upgrading a project that `init` wrote: on the miniature upstream, and from the real earlier releases."""

import codecs
import json

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project
from llama_suffix.stack import releases, upgrade
from llama_suffix.stack.export import export, find_drift, generate
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.releases import init

from support.carrying import abort, assert_plain_git_am_agrees, carry_branch, rebase_tree
from support.first_release import first_release, second_release
from support.miniature import NUMBERED, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

PROFILE = 'version = 1\ndescription = "CPU"\n\n# room\n\ndisk_gb = 1\n'


def fix_up(project, subject, name, old, new):
    replace_in(project.tree / name, old, new)
    git(project.tree, "commit", "--all", "--fixup", f":/^{subject}")
    export(project.project)


@pytest.fixture
def newer(mini, tmp_path, monkeypatch):
    """`mini` is what `init` wrote. This is the maintainer's project, and the release that is installed now."""
    write(mini.root, {"buildenv/cpu.toml": PROFILE, "buildenv/old.toml": PROFILE})
    write_atomic(mini.root / releases.RECORD, releases.record_of(releases.files_under(mini.root)))
    newer = mini.copy_to(tmp_path / "newer")
    fix_up(newer, "docs : describe", "notes.txt", "a cache", "a better cache")
    commit(newer.tree, "docs : more\n\nWhy.", {"more.txt": "x\n"})
    export(newer.project)
    replace_in(newer.root / "templates/options.toml", "default = 8", "default = 9")
    generate(newer.project, None)
    replace_in(newer.root / "buildenv/cpu.toml", "disk_gb = 1", "disk_gb = 2")
    (newer.root / "buildenv/old.toml").rename(newer.root / "buildenv/new.toml")
    monkeypatch.setattr(releases, "installed", lambda: releases.files_under(newer.root))
    return newer


def run(project, **options):
    return upgrade.start(project, lambda plan: None, **options)


def test_an_untouched_project_becomes_the_release_after_the_plan_is_shown(mini, newer):
    def refuse(plan):
        assert plan == upgrade.preview(mini.project)
        raise Failure("No.")

    before = snapshot(mini.root)
    with pytest.raises(Failure, match="No"):
        upgrade.start(mini.project, refuse)
    assert snapshot(mini.root) == before
    report = run(mini.project)
    assert (report.patches["docs : more"], report.patches["docs : describe the cache"]) == ("added", "updated")
    assert (report.files["buildenv/old.toml"], report.files["buildenv/new.toml"]) == ("removed", "added")
    assert releases.files_under(mini.root) == releases.installed()
    assert not run(mini.project).upgraded


def test_the_users_pin_items_settings_and_edits_are_kept(mini, newer, cli):
    commit(mini.upstream, "later", {"notes.txt": NUMBERED.replace("line 15\n", "line fifteen\n")})
    cli(mini.root, "rebase", "--onto", "master")
    carry_branch(mini)
    fix_up(mini, "docs : describe", "notes.txt", "30, cached", "30, my edit")
    commit(mini.tree, "mine", {"mine.txt": "x\n"})
    export(mini.project)
    replace_in(mini.root / "templates/options.toml", "size of the cache", "my words")
    mine = PROFILE.replace("CPU", "My CPU").replace("\n", "\r\n")
    (mini.root / "buildenv/cpu.toml").write_bytes(codecs.BOM_UTF8 + mine.encode())
    write(mini.root, {"buildenv/mine.toml": PROFILE})
    kept = {name: content for name, content in snapshot(mini.root).items() if name.startswith(("fork", "carried"))}

    assert run(mini.project).patches["docs : describe the cache"] == "merged with your edits"
    assert kept.items() <= snapshot(mini.root).items()
    assert [path.name[5:9] for path in mini.patches] == ["comm", "docs", "comm", "docs", "mine"]
    assert all(part in mini.patches[1].read_text() for part in ("a better cache", "30, my edit"))
    assert all(part in (mini.root / "templates/options.toml").read_text() for part in ("my words", "default = 9"))
    assert (mini.root / "buildenv/cpu.toml").read_bytes() == codecs.BOM_UTF8 + mine.replace("b = 1", "b = 2").encode()
    assert ((mini.root / "buildenv/mine.toml").exists(), find_drift(mini.project, None)) == (True, [])
    assert_plain_git_am_agrees(mini)


def test_conflicts_change_nothing_until_all_are_resolved(mini, newer):
    fix_up(mini, "docs : describe", "notes.txt", "a cache", "my cache")
    replace_in(mini.root / "templates/options.toml", "default = 8", "default = 7")
    before, staged = snapshot(mini.root), rebase_tree(mini).with_name("upgrade") / "templates/options.toml"
    with pytest.raises(Failure, match=r"(?s)templates/options\.toml, hunk.*default = 7.*default = 9"):
        run(mini.project)
    staged.write_bytes(b"half done")
    abort(mini, "upgrade")
    assert snapshot(mini.root) == before
    assert [path.read_bytes() for path in mini.project.workspace.backups.rglob("options.toml")] == [b"half done"]

    with pytest.raises(Failure, match="conflict"):
        run(mini.project, check=False)
    staged.write_bytes(before["templates/options.toml"])
    with pytest.raises(SeriesDoesNotFit, match="my cache"):
        upgrade.resume(mini.project)
    assert snapshot(mini.root) == before
    write(rebase_tree(mini), {"notes.txt": (newer.tree / "notes.txt").read_text().replace("a better", "my better")})
    upgrade.resume(mini.project)
    assert (len(mini.patches), b"+my better cache" in mini.patches[1].read_bytes()) == (4, True)
    assert "step(7)" in (mini.tree / "common/engine.cpp").read_text()


@pytest.mark.quick
def test_a_patch_that_the_user_removed_stays_removed(mini, newer):
    git(mini.tree, "rebase", "--onto", "HEAD~2", "HEAD~1")
    export(mini.project)
    assert run(mini.project, check=False).patches["docs : describe the cache"] == "stays removed"
    assert "cache" not in (mini.tree / "notes.txt").read_text()


def test_a_patch_that_the_user_reworded_still_gets_its_update(mini, newer):
    commit(mini.tree, "amend! docs : describe the cache\n\ndocs : my title\n\nUsers must know.", {})
    export(mini.project)
    run(mini.project, check=False)
    assert all(part in mini.patches[1].read_text() for part in ("docs : my title", "a better cache"))


def written_by(release, folder):
    for name, content in release.items():
        write_atomic(folder / name, content)
    return folder


def test_the_release_of_a_project_is_recorded_or_recognised(tmp_path, cli, checkout):
    earlier, installed = releases.earlier_releases(), releases.installed()
    assert releases.release_of(first_release(tmp_path), installed) == earlier["94fdc08"]
    for name, release in earlier.items():
        assert releases.release_of(written_by(release, tmp_path / name), installed) == release
    assert "needs your consent" in cli(tmp_path / "94fdc08", "upgrade", expect=1).stderr
    init(tmp_path / "new")
    assert releases.release_of(tmp_path / "new", {}) == installed
    assert json.loads(cli(tmp_path / "new", "upgrade", "--json").stdout)["upgraded"] is False
    with pytest.raises(Failure, match="git pull"):
        upgrade.preview(checkout)


@pytest.mark.real
def test_projects_of_the_earlier_releases_get_the_installed_files(tmp_path):
    first, installed = first_release(tmp_path), releases.installed()
    for root, own in (
        (first, {"buildenv/mine.toml", "templates/reports/report.md.j2"}),
        (second_release(tmp_path), set()),
    ):
        before = releases.files_under(root)
        run(Project.at(root))
        after = releases.files_under(root)
        assert {name for name in after | installed if after.get(name) != installed.get(name)} - {"fork.toml"} == own
        assert after["fork.toml"] == before["fork.toml"]
    assert "My own footer" in (first / "templates/reports/report.md.j2").read_text()


@pytest.mark.quick
def test_a_profile_that_is_saved_while_the_user_is_asked_is_not_replaced(mini, newer):
    with pytest.raises(Failure, match="changed after this upgrade began"):
        upgrade.start(mini.project, lambda plan: replace_in(mini.root / "buildenv/cpu.toml", "CPU", "mine"))
    abort(mini, "upgrade")
    assert "mine" in (mini.root / "buildenv/cpu.toml").read_text()
