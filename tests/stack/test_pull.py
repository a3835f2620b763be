"""A rebase in a clone, and then a `git pull` that conflicts."""

import json
import re
import subprocess

import pytest

from llama_suffix.series.apply import apply
from llama_suffix.stack import rebase
from llama_suffix.stack.export import export, find_drift, generate
from llama_suffix.stack.pull import Pull
from llama_suffix.stack.releases import files_under

from support.miniature import FILES, NUMBERED, Miniature, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

NEW_API = {
    "common/common.h": FILES["common/common.h"].replace("int n_past", "int n_past, int n_max"),
    "common/engine.cpp": FILES["common/engine.cpp"].replace("int n)", "int n, int)"),
    "notes.txt": NUMBERED.replace("line 7\n", "line seven\n"),
}


def fix_up(mini, old, new):
    replace_in(mini.tree / "notes.txt", old, new)
    git(mini.tree, "commit", "--all", "--fixup", ":/^docs : describe")
    export(mini.project)


@pytest.fixture
def clone(mini):
    """The user has moved to b101 and has work of their own, while the repository, `mini`, has gone on at b100."""
    git(mini.root, "init", "--quiet", "--initial-branch=main")
    commit(mini.root, "release", {"llama_suffix/cli.py": "", ".gitignore": "/.work/\n", ".gitattributes": "* -text\n"})
    git(mini.root.parent, "clone", "--quiet", mini.root, "clone")
    clone = Miniature(mini.upstream, mini.root.parent / "clone")
    for key, value in {"user.name": "User", "user.email": "user@example.invalid", "core.editor": "true"}.items():
        git(clone.root, "config", key, value)
    mini.release("b101", "step takes n_max", NEW_API)
    rebase.start(clone.project, "b101", None)
    fix_up(clone, "30, cached", "30, my edit")
    commit(clone.tree, "mine\n\nWhy.", {"mine.txt": "x\n"})
    export(clone.project)
    replace_in(clone.root / "templates/options.toml", "size of the cache", "my words")

    apply(mini.project)
    fix_up(mini, "a cache", "a better cache")
    commit(mini.tree, "docs : more\n\nWhy.", {"more.txt": "x\n"})
    export(mini.project)
    replace_in(mini.root / "templates/options.toml", "default = 8", "default = 9")
    generate(mini.project, None)
    commit(mini.root, "next release", {"README.md": "news\n"})
    return clone


def pull(clone, how):
    if how != "--autostash":
        commit(clone.root, "move to b101", {})
    subprocess.run(["git", "pull", how], cwd=clone.root, capture_output=True)
    assert "wire-the-drafter" in git(clone.root, "ls-files", "--unmerged")


def follow_status(cli, clone, expect=0):
    _, *arguments = json.loads(cli(clone.root, "status", "--json").stdout)["next"].split()
    return cli(clone.root, *arguments, expect=expect)


@pytest.mark.parametrize(
    ("how", "moves_the_pin"),
    [("--no-rebase", False), ("--rebase", False), ("--autostash", False), ("--no-rebase", True)],
)
def test_the_command_that_status_prints_mends_it(mini, clone, cli, how, moves_the_pin):
    if moves_the_pin:
        mini.release("b102", "later", {"later.txt": ""})
        rebase.start(mini.project, "b102", None)
        commit(mini.root, "move to b102", {})
    pull(clone, how)
    said = follow_status(cli, clone).stderr
    assert git(clone.root, "ls-files", "--unmerged") == ""
    git(clone.root, *re.search(r"`git (.*)` completes", said)[1].split())
    assert how == "--autostash" or git(clone.root, "status", "--porcelain") == ""
    git(clone.root, "merge-base", "--is-ancestor", "origin/main", "HEAD")

    assert (clone.project.pin.tag, find_drift(clone.project, None)) == ("b101", [])
    assert all(part in (clone.tree / "notes.txt").read_text() for part in ("seven", "a better cache", "my edit"))
    assert "step(9, 0)" in (clone.tree / "common/engine.cpp").read_text()
    assert "my words" in (clone.root / "templates/options.toml").read_text()
    assert all((clone.tree / name).exists() for name in ("mine.txt", "more.txt"))
    assert json.loads(cli(clone.root, "status", "--json").stdout)["next"].endswith("build")


def test_a_true_conflict_stops_and_the_pull_can_still_be_given_up(clone, cli):
    fix_up(clone, "a cache", "my cache")
    before = snapshot(clone.root)
    pull(clone, "--no-rebase")
    write(clone.root, {"patches/series": "half resolved by hand\n"})
    pulled = files_under(clone.root), git(clone.root, "ls-files", "--stage", "--", "templates", "patches/*.patch")
    assert "Conflict in the patch 'docs : describe" in follow_status(cli, clone, expect=1).stderr
    assert ["by hand" in path.read_text() for path in clone.project.workspace.backups.rglob("series")].count(True) == 1
    cli(clone.root, "upgrade", "--abort")
    assert (
        files_under(clone.root),
        git(clone.root, "ls-files", "--stage", "--", "templates", "patches/*.patch"),
    ) == pulled
    git(clone.root, "merge", "--abort")
    assert {name: data for name, data in snapshot(clone.root).items() if not name.startswith(".git/")} == {
        name: data for name, data in before.items() if not name.startswith(".git/")
    }


def test_a_stash_that_only_deletes_a_pulled_patch_is_such_a_pull_too(mini, clone):
    git(clone.root, "checkout", "--quiet", "--force", "HEAD", "--", ".")
    git(clone.root, "clean", "--quiet", "--force")
    next(clone.root.glob("patches/*docs-describe*")).unlink()
    subprocess.run(["git", "pull", "--autostash"], cwd=clone.root, capture_output=True)
    assert Pull.stopped_in(clone.root).ending == "git stash drop"
