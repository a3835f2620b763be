"""Taking in pull requests, branches and files, on real git."""

import codecs
import json
import shutil

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.series.sync import sync
from llama_suffix.stack import carry
from llama_suffix.stack.export import export, find_drift
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.origins import Origin

from support.carrying import (
    ALICE,
    BOB,
    FASTER,
    KERNELS,
    assert_plain_git_am_agrees,
    branch,
    carry_branch,
    commit_as,
    kernels,
    log,
    pull_request,
    rebase_tree,
)
from support.miniature import FILES, commit, file_url, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

FASTER_LOG = [f"{ALICE}: [SYCL] ggml : speed up kernel 3", f"{BOB}: fix"]


def add(mini, origin, **options):
    return carry.add(mini.project, origin, check=False, **options)


def carried_log(mini):
    return log(mini.tree, "base..HEAD~3")


def in_tree(mini, name=KERNELS):
    return (mini.tree / name).read_bytes().decode()


@pytest.mark.windows
def test_a_pull_request_is_stored_as_plain_patches_and_builds_with_no_network(mini, cli):
    series = snapshot(mini.root / "patches")
    tip = pull_request(mini, 7, *FASTER)
    cli(mini.root, "carry", "--pr", "#7", "--reason", 'C:\\temp "is" 3% faster', "--no-check")
    [item] = json.loads(cli(mini.root, "carry", "--json").stdout)["items"]
    assert (item["name"], item["commit"], item["reason"]) == ("pr-7", tip, 'C:\\temp "is" 3% faster')
    assert item["origin"] == "pull request 7 of https://example.invalid/up"
    assert carried_log(mini) == FASTER_LOG
    assert snapshot(mini.root / "patches") == series
    assert b"Carried-in" not in b"".join(snapshot(mini.root).values())
    assert_plain_git_am_agrees(mini)
    assert (export(mini.project), find_drift(mini.project, None)) == ([], [])

    head = git(mini.tree, "rev-parse", "HEAD")
    shutil.move(mini.upstream, mini.upstream.with_name("gone"))
    remove(mini.project.workspace.root)
    assert sync(mini.project, None)[0].tip == head


@pytest.mark.parametrize("filters", ["true", "false"])
def test_a_pull_request_on_a_newer_master_is_fetched_from_a_url(mini, filters):
    git(mini.upstream, "config", "uploadpack.allowFilter", filters)
    replace_in(mini.root / "fork.toml", "../upstream", file_url(mini.upstream))
    commit(mini.upstream, "later", kernels(k25="upstream's own change"))
    pull_request(mini, 7, (ALICE, "faster", kernels(k25="upstream's own change", k3="faster")), start="master")
    add(mini, Origin(pull_request=7))
    assert in_tree(mini) == kernels(k3="faster")[KERNELS]


def test_a_pull_request_that_the_mirror_lacks_comes_from_upstream(mini):
    mini.clone("mirror")
    pull_request(mini, 7, *FASTER)
    replace_in(mini.root / "fork.toml", "../upstream", "../mirror")
    replace_in(mini.root / "fork.toml", "https://example.invalid/up", file_url(mini.upstream))
    with pytest.raises(Failure, match="no pull request 8"):
        add(mini, Origin(pull_request=8))
    add(mini, Origin(pull_request=7))
    assert carried_log(mini) == FASTER_LOG


def merging_master(mini, theirs, merged):
    """A branch of two commits, with a merge of the release b101 between them."""
    mini.release("b101", "later", theirs)
    clone = mini.clone("clone")
    git(clone, "checkout", "-b", "topic", "b100")
    commit_as(clone, ALICE, "first", kernels(k3="mine"))
    git(clone, "merge", "--no-commit", "--strategy=ours", "b101")
    commit_as(clone, BOB, "Merge master", merged)
    commit_as(clone, ALICE, "second", {"second.txt": "2\n"})
    return Origin.of_branch(str(clone), None, None)


def test_merges_of_master_bring_none_of_its_changes_but_their_own(mini):
    later = {"later.txt": "x\n"}
    add(mini, merging_master(mini, later, later | {"slipped-in.txt": "y\n"}))
    assert carried_log(mini) == [f"{ALICE}: first", f"{ALICE}: second", f"{BOB}: Changes made in merges"]
    assert [(mini.tree / name).exists() for name in ("later.txt", "slipped-in.txt")] == [False, True]


@pytest.mark.parametrize(("pin", "expected"), [("b100", "mine"), ("b101", "both")])
def test_a_conflict_that_a_merge_resolved_needs_no_resolving(mini, cli, pin, expected):
    origin = merging_master(mini, kernels(k3="theirs"), kernels(k3="both"))
    cli(mini.root, "rebase", "--onto", pin)
    add(mini, origin)
    assert in_tree(mini) == kernels(k3=expected)[KERNELS]
    assert carried_log(mini)[:2] == [f"{ALICE}: first", f"{ALICE}: second"]


@pytest.mark.parametrize("options", [(), ("--depth=1",), ("--filter=blob:none",)])
def test_a_branch_leaves_upstreams_untagged_commits_behind(mini, options):
    git(mini.upstream, "config", "uploadpack.allowFilter", "true")
    commit(mini.upstream, "untagged", {"later.txt": "x\n"})
    clone = mini.clone("clone", *options)
    commit_as(clone, *FASTER[0])
    commit_as(clone, BOB, "run CI again", {})
    before = snapshot(clone / ".git/refs")
    [item] = add(mini, Origin.of_branch(str(clone), None, None)).items
    assert (item.name, item.origin) == ("master", "branch master of ../clone")
    assert (carried_log(mini), snapshot(clone / ".git/refs")) == (FASTER_LOG[:1], before)


def test_since_takes_commits_out_of_upstreams_own_history(mini):
    commit(mini.upstream, "unwanted", {"later.txt": "x\n"})
    wanted = commit_as(mini.upstream, *FASTER[0])
    mini.release("b101", "later", {"more.txt": ""})
    with pytest.raises(Failure, match="no commits that upstream lacks"):
        add(mini, Origin.of_branch(str(mini.upstream), wanted, None))
    add(mini, Origin.of_branch(str(mini.upstream), wanted, f"{wanted}^"), name="backport")
    assert carried_log(mini) == FASTER_LOG[:1]


def test_a_file_that_upstream_has_renamed_is_followed(mini, cli):
    git(mini.upstream, "mv", KERNELS, "ggml/moved.txt")
    mini.release("b101", "move", {})
    cli(mini.root, "rebase", "--onto", "b101")
    carry_branch(mini)
    assert "secret" in in_tree(mini, "ggml/moved.txt")


def test_a_branch_of_a_url_is_recorded_without_its_key(mini):
    fork = mini.clone("fork")
    branch(fork, "team/Fast", *FASTER)
    [item] = add(mini, Origin.of_branch(file_url(fork), "team/Fast", None)).items
    assert (item.name, carried_log(mini)) == ("team-fast", FASTER_LOG)
    keyed = Origin.of_branch("https://me:hush@example.invalid/fork?token=hush", "x", None)
    assert keyed.record(mini.project, [], None, None).repository == ("https://example.invalid/fork")


def test_messages_that_git_am_would_cut_and_fixups_are_carried(mini, capsys):
    odd = (ALICE, "odd\n\nAbove\n---\nbelow", {"a.txt": "1\n"}), (BOB, "fixup! gone", {"a.txt": "2\n"})
    carry_branch(mini, commits=odd)
    assert "are indented" in capsys.readouterr().err
    assert git(mini.tree, "log", "-1", "--format=%b", "HEAD~4").startswith("Above\n ---\nbelow")
    assert export(mini.project) == []
    assert_plain_git_am_agrees(mini)


SAVED_AS = {
    "as it is": lambda text: text.encode(),
    "CRLF and a BOM": lambda text: codecs.BOM_UTF8 + f"\n{text}\n".replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + f"{text}\n".replace("\n", "\r\n").encode("utf-16-le"),
}


@pytest.mark.windows
@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_githubs_patch_of_several_commits_gives_what_git_am_gives(mini, tmp_path, save):
    renamed = {KERNELS: None, "ggml/renamed.txt": kernels(k3="a faster third kernel")[KERNELS], "scratch.txt": None}
    commits = FASTER[0], (BOB, "add", {"scratch.txt": "x\n"}), (BOB, "tidy", renamed)
    tip = branch(mini.upstream, "topic", *commits)
    (tmp_path / "123.patch").write_bytes(save(git(mini.upstream, "format-patch", "--stdout", "b100..topic")))
    [item] = add(mini, Origin(file=tmp_path / "123.patch")).items
    assert (item.commit, carried_log(mini)) == (tip, [FASTER_LOG[0], f"{BOB}: add", f"{BOB}: tidy"])
    assert git(mini.tree, "rev-parse", "HEAD~3^{tree}") == git(mini.upstream, "rev-parse", "topic^{tree}")


@pytest.mark.parametrize("options", [(), ("--no-prefix",), ("--src-prefix=old/", "--dst-prefix=new/")])
def test_a_plain_diff_is_credited_to_the_user(mini, tmp_path, options):
    branch(mini.upstream, "topic", *FASTER)
    write(tmp_path, {"My Fix.diff": git(mini.upstream, "diff", *options, "b100", "topic")})
    write(tmp_path, {"home/.gitconfig": "[user]\nname = Me\nemail = me@example.invalid\n"})
    assert add(mini, Origin(file=tmp_path / "My Fix.diff")).items[0].name == "my-fix"
    assert carried_log(mini) == ["Me <me@example.invalid>: My Fix"]
    assert git(mini.tree, "rev-parse", "HEAD~3^{tree}") == git(mini.upstream, "rev-parse", "topic^{tree}")


def test_a_diff_from_another_commit_is_merged_with_the_mirrors_files(mini, tmp_path):
    commit(mini.upstream, "nearby", kernels(k5="nearby"))
    branch(mini.upstream, "topic", (BOB, "mine", kernels(k5="nearby", k3="mine")), start="master")
    write(tmp_path, {"old.diff": git(mini.upstream, "diff", "master", "topic")})
    add(mini, Origin(file=tmp_path / "old.diff"))
    assert in_tree(mini) == kernels(k3="mine")[KERNELS]


def test_a_diff_that_no_longer_applies_stops_with_its_rejects(mini, tmp_path):
    hunks = "@@ -2,3 +2,3 @@\n kernel 2\n-kernel three\n+fast\n kernel 4\n"
    hunks += "@@ -19,3 +19,3 @@\n kernel 19\n-kernel 20\n+faster\n kernel 21\n"
    gone = "--- a/gone.txt\n+++ b/gone.txt\n@@ -1 +1 @@\n-a\n+b\n"
    write(tmp_path, {"old.diff": f"--- a/{KERNELS}\n+++ b/{KERNELS}\n{hunks}{gone}"})
    with pytest.raises(SeriesDoesNotFit, match=r"(?s)carried item old.*kernels\.txt\.rej.*kernel three.*gone\.txt"):
        add(mini, Origin(file=tmp_path / "old.diff"))
    replace_in(rebase_tree(mini) / KERNELS, "kernel 3\n", "fast\n")
    for rejects in sorted(rebase_tree(mini).rglob("*.rej")):
        with pytest.raises(SeriesDoesNotFit, match=rejects.name):
            carry.resume(mini.project)
        rejects.unlink()
    carry.resume(mini.project)
    assert in_tree(mini) == kernels(k3="fast", k20="faster")[KERNELS]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("<html>Not Found</html>\n", "holds no diff"),
        ("", "holds no diff"),
        ("--- a/x\n+++ b/x\n@@ -1,3 +1,3 @@\n-cut", "is damaged"),
        ("diff --git a/x b/x\nindex 1..2 100644\nBinary files a/x and b/x differ\n", "lacks the content of a binary"),
        (f"--- a/notes.txt\n+++ b/notes.txt\n@@ -1,2 +1,2 @@\n-line 0\n+{FILES['notes.txt'][:7]} line 2\n", "has all"),
    ],
)
@pytest.mark.quick
def test_a_useless_file_is_refused_and_nothing_changes(mini, tmp_path, content, complaint):
    before = snapshot(mini.root)
    write(tmp_path, {"x.patch": content})
    with pytest.raises(Failure, match=complaint):
        add(mini, Origin(file=tmp_path / "x.patch"))
    assert (snapshot(mini.root), mini.project.workspace.stopped_command()) == (before, None)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--pr", "seven"], "--pr cannot be 'seven'"),
        (["--pr", "7", "--patch", "x"], "one origin"),
        (["--pr", "7", "--name", "../up"], "cannot be called"),
        (["--from", "../upstream", "--branch", "none"], "with a branch none"),
        (["--drop", "none"], "no carried item 'none'"),
        (["--reason", "why"], "do not go together"),
        (["--continue"], "No carry is in progress"),
    ],
)
def test_wrong_flags_are_named(mini, cli, arguments, complaint):
    assert complaint in json.loads(cli(mini.root, "carry", *arguments, "--json", expect=1).stdout)["error"]
