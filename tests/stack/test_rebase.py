"""Rebasing, on real git with real CMake and a real compiler."""

import json
from pathlib import Path

import pytest

from llama_suffix.core import journal
from llama_suffix.core.errors import Failure
from llama_suffix.stack import bisection, rebase
from llama_suffix.stack.export import export, find_drift
from llama_suffix.stack.merge import Merger, SeriesDoesNotFit
from llama_suffix.upstream import releases
from llama_suffix.upstream.targets import resolve_target

from support.carrying import abort
from support.first_release import second_release_runs
from support.github_stand_in import serving
from support.miniature import CACHE_NOTES, FILES, INDEX, NUMBERED, commit, file_url, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

NEW_API = {
    "common/common.h": FILES["common/common.h"].replace("int n_past", "int n_past, int n_max"),
    "common/engine.cpp": FILES["common/engine.cpp"].replace("int n)", "int n, int)"),
    "notes.txt": NUMBERED.replace("line 7\n", "line seven\n"),
}
CONFLICTING = {"notes.txt": NUMBERED.replace("line 30\n", "line thirty\n")}
RESOLVED = {"notes.txt": CACHE_NOTES["notes.txt"].replace("line 30,", "line thirty,")}
RENAMED = {"common/common.h": FILES["common/common.h"].replace("TYPE_NONE", "TYPE_OFF")}


def rebase_tree(mini):
    return mini.project.workspace.nested("rebase").tree


def stopped_at(mini, tag):
    with pytest.raises(SeriesDoesNotFit) as stop:
        rebase.start(mini.project, tag, "git")
    return stop.value.cause


def test_there_and_back_restores_every_byte(mini, cli):
    before = snapshot(mini.root)
    mini.release("b99", "older by number", {"a.txt": ""})
    pinned = mini.release("b1000", "step takes n_max", NEW_API)
    report = json.loads(cli(mini.root, "rebase", "--onto", "latest", "--json").stdout)
    assert (mini.project.pin.tag, mini.project.pin.commit) == ("b1000", pinned)
    assert report["tests"] == ["test-suffix-tree"]
    assert "common : wire the drafter" in report["range_diff"]
    assert "common/engine.cpp" in report["upstream_changes"]
    assert "step(8, 0)" in (mini.tree / "common/engine.cpp").read_text()
    assert find_drift(mini.project, None) == []
    rebase.start(mini.project, "b100", None)
    assert snapshot(mini.root) == before


def test_a_rebase_prints_a_summary_and_keeps_the_range_diff_in_a_file(mini, cli):
    mini.release("b101", "step takes n_max", NEW_API)
    said = cli(mini.root, "rebase", "--onto", "b101").stdout
    assert "Patches: 3, of which 2 make the same changes" in said
    assert "beside other lines:\n  common : wire the drafter\nUpstream" in said
    assert "step(8, 0)" not in said
    details = Path(said.partition("range-diff of the patches is in ")[2].splitlines()[0])
    assert "step(8, 0)" in details.read_text(encoding="utf-8")


def test_latest_is_the_newest_tag_whose_release_is_complete(mini, monkeypatch, capsys):
    for number in (101, 102, 103):
        mini.release(f"b{number}", "work", {f"{number}.txt": ""})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(releases, "asset_name", lambda tag, profile: f"{tag}-{profile}.zip")
    with serving() as github:
        monkeypatch.setenv(releases.API_VARIABLE, github.url)
        with pytest.raises(Failure, match="None of the tags") as none:
            resolve_target(mini.project, "latest", None)
        assert "--onto b103" in none.value.next_step
        github.publish("b101", "b101-cpu.zip", b"")
        github.publish("b102", "b102-other.zip", b"")
        assert [resolve_target(mini.project, each, None)[0].tag for each in ("latest", "b103")] == ["b101", "b103"]
        assert "`--onto b103` takes that one" in capsys.readouterr().err
        github.routes["/releases/tags/b103"] = (429, {}, b"")
        assert resolve_target(mini.project, "latest", None)[0].tag == "b103"
        assert "may not have a release" in capsys.readouterr().err


def test_a_local_mirrors_own_commits_stay_in_the_local_file(mini):
    local = f'[upstream]\ncommit = "{mini.project.pin.commit}"\n'
    write(mini.root, {"fork.local.toml": local, "ci/known-tags.toml": f'tags.b101.commit = "{"a" * 40}"\n'})
    mirrored = mini.release("b101", "later", {"later.txt": ""})
    rebase.start(mini.project, "b101", "git")
    assert mini.project.pin.commit == mirrored
    assert "a" * 40 in (mini.root / "fork.toml").read_text()


def test_a_conflict_stops_aborts_continues_and_is_remembered(mini):
    before = snapshot(mini.root)
    commit(mini.upstream, "unrelated work", {"other.txt": ""})
    mini.release("b101", "spell out thirty", CONFLICTING)
    cause = stopped_at(mini, "b101")
    for part in ("docs : describe the cache", "notes.txt, hunk at line 31", "line thirty", "spell out thirty"):
        assert part in cause
    assert "unrelated work" not in cause
    assert snapshot(mini.root) == before
    with pytest.raises(Failure, match="in progress"):
        rebase.start(mini.project, "b101", None)
    with pytest.raises(SeriesDoesNotFit, match="hunk at line 31"):
        rebase.resume(mini.project)

    write(rebase_tree(mini), {"notes.txt": "half resolved\n>>>>>>> theirs\n"})
    with pytest.raises(SeriesDoesNotFit, match="hunk at line 2"):
        rebase.resume(mini.project)

    write(rebase_tree(mini), {"notes.txt": "a resolution that is given up\n"})
    replace_in(mini.root / "templates/options.toml", "default = 8", "default = 9")
    abort(mini, "rebase")
    assert snapshot(mini.root) == before
    [backup] = mini.project.workspace.backups.rglob("options.toml")
    assert "default = 9" in backup.read_text()

    stopped_at(mini, "b101")
    write(rebase_tree(mini), RESOLVED | {"notes.txt.orig": "left by a merge tool"})
    rebase.resume(mini.project)
    assert not (mini.tree / "notes.txt.orig").exists()
    assert (mini.tree / "notes.txt").read_text() == RESOLVED["notes.txt"]

    for name, content in before.items():
        (mini.root / name).write_bytes(content)
    assert rebase.dry_run(mini.project, "b101", None).new_tag == "b101"
    rebase.start(mini.project, "b101", None)
    assert (mini.tree / "notes.txt").read_text() == RESOLVED["notes.txt"]


def test_history_is_fetched_from_a_remote(mini):
    git(mini.upstream, "config", "uploadpack.allowFilter", "true")
    replace_in(mini.root / "fork.toml", "../upstream", file_url(mini.upstream))
    commit(mini.upstream, "spell out thirty", CONFLICTING)
    mini.release("b101", "unrelated work", {"other.txt": ""})
    *_, heading, only_commit = stopped_at(mini, "b101").split("\n")
    assert heading == "Upstream commits that touched notes.txt:"
    assert only_commit.endswith("spell out thirty")


def test_a_clean_merge_that_does_not_compile_stops_until_it_is_corrected(mini):
    before = snapshot(mini.root)
    mini.release("b101", "rename the type", RENAMED)
    cause = stopped_at(mini, "b101")
    for part in (
        "Compile error in the patch 'common : add the index'",
        "suffix-tree.cpp",
        "TYPE_NONE",
        "rename the type",
    ):
        assert part in cause
    assert snapshot(mini.root) == before
    replace_in(rebase_tree(mini) / "common/suffix-tree.cpp", "TYPE_NONE + 3", "TYPE_OFF + 4")
    with pytest.raises(SeriesDoesNotFit, match="Failing test"):
        rebase.resume(mini.project)
    replace_in(rebase_tree(mini) / "common/suffix-tree.cpp", "+ 4", "+ 3")
    rebase.resume(mini.project)
    assert len(mini.patches) == 3
    assert b"TYPE_OFF + 3" in mini.patches[0].read_bytes()


def test_a_touched_upstream_file_is_compiled_too(mini):
    mini.release("b101", "rename step", {"common/common.h": FILES["common/common.h"].replace("step", "advance")})
    assert "Compile error in the patch 'common : wire the drafter'" in stopped_at(mini, "b101")


def test_a_missing_anchor_is_corrected_in_the_template(mini):
    mini.release("b101", "reword", {"common/engine.cpp": FILES["common/engine.cpp"].replace("drafters", "guessers")})
    assert "'// drafters' is missing from common/engine.cpp" in stopped_at(mini, "b101")
    replace_in(mini.root / "templates/wiring/patch.toml", "// drafters", "// guessers")
    mine = commit(rebase_tree(mini), "mine", {"mine.txt": ""})
    assert rebase.resume(mini.project).new_tag == "b101"
    assert "refs/kept/" in git(rebase_tree(mini), "for-each-ref", "--contains", mine)


@pytest.mark.parametrize("ending", ["continue", "abort"])
def test_a_kill_in_mid_merge_is_taken_up(mini, monkeypatch, ending):
    before = snapshot(mini.root)
    mini.release("b101", "step takes n_max", NEW_API)

    def die(*_, **__):
        write(rebase_tree(mini), {".git/index.lock": ""})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(Failure, match="Interrupted"):
        patch.setattr(Merger, "_commit", die)
        rebase.start(mini.project, "b101", None)
    if ending == "abort":
        abort(mini, "rebase")
        assert snapshot(mini.root) == before
    else:
        rebase.resume(mini.project)
        assert (mini.project.pin.tag, len(mini.patches)) == ("b101", 3)
    assert not mini.project.workspace.rebase_state.exists()


def test_a_patch_that_upstream_took_is_dropped_and_overlaps_are_called_out(mini):
    theirs = {
        "common/common.h": FILES["common/common.h"].replace("_NONE", "_NONE, COMMON_SPECULATIVE_TYPE_NGRAM_SUFFIX"),
        "common/arg.cpp": '// "--spec-suffix-n-max"\n',
    }
    mini.release("b101", "take the notes", CACHE_NOTES | theirs)
    report = rebase.start(mini.project, "b101", None)
    assert report.dropped == ["docs : describe the cache"]
    assert ["NGRAM_SUFFIX" in report.overlaps[0], "--spec-suffix-n-max" in report.overlaps[1]] == [True, True]
    assert len(mini.patches) == 2
    assert find_drift(mini.project, None) == []


def test_patches_that_upstream_squashed_are_dropped_together(mini):
    git(mini.tree, "reset", "--hard", "HEAD~2")
    later = {"common/suffix-tree.cpp": INDEX["common/suffix-tree.cpp"].replace("+ 3", "+ 1 + 2")}
    commit(mini.tree, "common : refine\n\nWhy.", later)
    export(mini.project)
    mini.release("b101", "squashed", INDEX | later)
    assert rebase.dry_run(mini.project, "b101", None).dropped == ["common : add the index", "common : refine"]


def test_a_patch_is_not_dropped_because_other_lines_look_like_its_result(mini):
    patched = CACHE_NOTES["notes.txt"].splitlines(keepends=True)
    alike = "".join(patched[2:9] + patched[27:34])
    mini.release("b101", "repeat", {"notes.txt": FILES["notes.txt"].replace("line 30\n", "line thirty\n") + alike})
    with pytest.raises(SeriesDoesNotFit, match="Conflict in the patch 'docs : describe the cache'"):
        rebase.start(mini.project, "b101", None)


def test_dry_run_and_bisect_change_nothing(mini, cli):
    for number in (103, 110, 120, 150, 200):
        mini.release(f"b{number}", f"work {number}", RENAMED if number == 120 else {f"{number}.txt": ""})
    before = snapshot(mini.root), snapshot(mini.project.workspace.root)
    assert "fits b110" in cli(mini.root, "rebase", "--onto", "b110", "--dry-run").stdout
    found = bisection.bisect(mini.project, "latest", None)
    assert (found.last_good, found.first_bad) == ("b110", "b120")
    assert len(found.tried) < 5
    assert (snapshot(mini.root), snapshot(mini.project.workspace.root)) == before
    status = json.loads(cli(mini.root, "status", "--behind", "--json").stdout)
    assert (status["tags_behind"], status["latest"]) == (5, "b200")


def test_an_unknown_tag_a_lost_connection_and_a_dirty_tree_change_nothing(mini):
    before = snapshot(mini.root)
    mini.release("b105", "later", {"later.txt": ""})
    with pytest.raises(Failure, match="no tag b104") as unknown:
        rebase.start(mini.project, "b104", None)
    assert "b105" in unknown.value.next_step
    with pytest.raises(Failure, match="Cannot fetch"):
        rebase.start(mini.project.with_mirror(str(mini.root / "nowhere")), "b105", "git")
    write(mini.tree, {"notes.txt": "mine"})
    with pytest.raises(Failure, match="uncommitted edits"):
        rebase.start(mini.project, "b105", None)
    assert (snapshot(mini.root), (mini.tree / "notes.txt").read_text()) == (before, "mine")
    assert not mini.project.workspace.rebase_state.exists()


def test_a_rebase_that_is_interrupted_while_it_writes_ends_with_pin_and_patches_in_step(mini, cli, monkeypatch):
    def fill_the_disk(path, content, real=journal.write_atomic, **options):
        if path == mini.root / "fork.toml":
            raise OSError(28, "No space left on device")
        real(path, content, **options)

    mini.release("b101", "later", {"later.txt": "x"})
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(journal, "write_atomic", fill_the_disk)
        rebase.start(mini.project, "b101", "git")
    replace_in(mini.root / "fork.toml", "# the pin", "# edited")
    assert "The pin is b101" in cli(mini.root, "rebase", "--continue").stdout
    assert "# edited" in (mini.root / "fork.toml").read_text()


def test_an_old_gate_whose_pin_is_unknown_counts_until_a_rebase(mini, cli):
    def state():
        return json.loads(cli(mini.root, "runs", "--json").stdout)["runs"][2]["state"]

    second_release_runs(mini.root)
    mini.release("b101", "more work", {"a.txt": ""})
    assert state() == "pass"
    cli(mini.root, "rebase", "--onto", "b101", "--no-check")
    assert state() == "stale"
