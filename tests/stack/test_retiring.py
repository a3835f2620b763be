"""Carried items when upstream takes them."""

import json

import pytest

from llama_suffix.stack import rebase
from llama_suffix.stack.merge import SeriesDoesNotFit, TakenDifferently

from support.carrying import (
    ALICE,
    BOB,
    FASTER,
    KERNELS,
    assert_plain_git_am_agrees,
    carry_branch,
    carry_pull_request,
    commit_as,
    kernels,
)
from support.miniature import file_url, git, replace_in, snapshot

pytestmark = pytest.mark.thorough

MERGED = FASTER[1][2]


def to_master(mini):
    return rebase.start(mini.project, "master", None)


def carried(mini):
    return sorted(path.name for path in mini.root.glob("carried/*"))


@pytest.mark.parametrize("how", ["squashed", "one by one", "merged"])
def test_a_merged_item_is_dropped_and_the_others_stay(mini, how):
    scratch = (BOB, "debug", {"scratch.txt": "temporary\n"}), (BOB, "tidy", {"scratch.txt": None})
    carry_pull_request(mini, commits=[scratch[0], *FASTER, scratch[1]])
    carry_branch(mini)
    if how == "merged":
        git(mini.upstream, "merge", "--no-ff", "-m", "Merge pull request #7 from alice", "refs/pull/7/head")
    for each in {"squashed": [(ALICE, "another title", MERGED)], "one by one": FASTER}.get(how, []):
        commit_as(mini.upstream, *each)
    assert to_master(mini).dropped == ["pr-7"]
    assert carried(mini) == ["0020-sauce"]
    assert list(mini.project.workspace.backups.rglob("item.toml"))
    assert_plain_git_am_agrees(mini)


@pytest.mark.parametrize("remote", [False, True])
def test_an_item_that_upstream_has_built_on_since_is_dropped(mini, remote):
    carry_pull_request(mini)
    if remote:
        git(mini.upstream, "config", "uploadpack.allowFilter", "true")
        replace_in(mini.root / "fork.toml", "../upstream", file_url(mini.upstream))
    commit_as(mini.upstream, ALICE, "ggml : faster (#7)", MERGED)
    commit_as(mini.upstream, BOB, "rewrite", kernels(k3="rewritten") | {"ggml/tuning.txt": "none\n"})
    assert (to_master(mini).dropped, carried(mini)) == (["pr-7"], [])


def test_one_patch_of_a_private_item_retires_alone(mini):
    own = [(BOB, f"change {name}", {f"ggml/{name}.txt": f"all about {name}\n"}) for name in "abc"]
    carry_branch(mini, commits=own)
    for each in own[1:]:
        commit_as(mini.upstream, *each)
    assert to_master(mini).dropped == ["sauce: change b", "sauce: change c"]
    assert [path.name for path in mini.root.glob("carried/*/*.patch")] == ["0001-change-a.patch"]


def test_another_version_stops_with_the_difference_and_can_be_taken(mini, cli):
    carry_pull_request(mini)
    before = snapshot(mini.root)
    commit_as(mini.upstream, ALICE, "ggml : faster (#7)", MERGED | kernels(k3="a reviewed third kernel"))
    said = cli(mini.root, "rebase", "--onto", "master", expect=1).stderr
    expected = ("different version", "item pr-7, by Alice", "faster (#7)", "-a reviewed third", "+a faster and correct")
    assert [part for part in expected if part not in said] == []
    assert snapshot(mini.root) == before
    assert json.loads(cli(mini.root, "rebase", "--skip", "--json").stdout)["dropped"] == ["pr-7"]
    assert (carried(mini), "reviewed" in (mini.tree / KERNELS).read_text()) == ([], True)


def test_another_version_that_would_merge_cleanly_stops_too_and_can_be_kept(mini):
    helper = "a helper that both have\nand its second line"
    carry_branch(mini, commits=[(BOB, "add a helper", kernels(k3=f"kernel 3\n{helper}"))])
    commit_as(mini.upstream, ALICE, "something else", kernels(k25=f"kernel 25\n{helper}"))
    with pytest.raises(TakenDifferently, match="'add a helper'"):
        to_master(mini)
    assert rebase.resume(mini.project).dropped == []
    assert (mini.tree / KERNELS).read_text().count(helper) == 2


def test_a_pull_request_that_was_reverted_is_not_dropped(mini):
    carry_pull_request(mini)
    git(mini.upstream, "revert", "--no-edit", commit_as(mini.upstream, ALICE, "ggml : faster (#7)", MERGED))
    with pytest.raises(TakenDifferently):
        to_master(mini)
    rebase.resume(mini.project)
    assert carried(mini) == ["0010-pr-7"]


def test_a_pull_request_that_was_reverted_is_not_dropped_after_a_later_edit_either(mini):
    carry_pull_request(mini)
    git(mini.upstream, "revert", "--no-edit", commit_as(mini.upstream, ALICE, "ggml : faster (#7)", MERGED))
    commit_as(mini.upstream, BOB, "rename", kernels(k3="the slow third kernel"))
    with pytest.raises(TakenDifferently):
        to_master(mini)


@pytest.mark.parametrize(("title", "going"), [("ggml : faster (#7)", "skip"), (FASTER[0][1], "continue")])
def test_a_version_with_all_of_the_item_and_more_stops_and_shows_the_rest(mini, title, going):
    carry_pull_request(mini)
    commit_as(mini.upstream, ALICE, title, MERGED | {"ggml/default.txt": "off unless asked for\n"})
    with pytest.raises(TakenDifferently, match=r"(?s)all of yours.*ggml/default\.txt.*\+off unless asked for"):
        to_master(mini)
    assert (rebase.resume(mini.project, going).dropped, carried(mini)) == (["pr-7"], [])


def test_a_plain_conflict_says_whose_patch_it_is(mini):
    carry_branch(mini)
    commit_as(mini.upstream, ALICE, "unrelated", kernels(k20="upstream's twentieth"))
    with pytest.raises(SeriesDoesNotFit, match=r"Conflict in the patch .* \(in the carried item sauce, by Bob\)"):
        to_master(mini)
    assert rebase.resume(mini.project, "skip").dropped == ["sauce"]
