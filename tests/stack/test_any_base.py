"""Pins that have no tag."""

import json
import re

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.series.apply import apply
from llama_suffix.stack import bisection, rebase
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.upstream.targets import resolve_target

from support.miniature import FILES, commit, file_url, git, replace_in, snapshot

pytestmark = pytest.mark.thorough

NO_ANCHOR = {"common/engine.cpp": FILES["common/engine.cpp"].replace("drafters", "guessers")}


@pytest.fixture(params=["a clone", "a URL"])
def mirrored(mini, request):
    if request.param == "a URL":
        git(mini.upstream, "config", "uploadpack.allowFilter", "true")
        replace_in(mini.root / "fork.toml", "../upstream", file_url(mini.upstream))
    return mini


def test_a_branch_is_pinned_by_its_commit_and_a_tag_restores_every_byte(mini, cli):
    before = snapshot(mini.root)
    pinned = [commit(mini.upstream, name, {name: ""}) for name in "ab"][-1]
    name = f"b100-2-g{pinned[:9]}"
    assert json.loads(cli(mini.root, "rebase", "--onto", "master", "--json").stdout)["new_tag"] == name
    assert rebase.start(mini.project, "latest", None) is None
    mini.release("b103", "later", {"c": ""})
    remove(mini.project.workspace.root)
    assert apply(mini.project).source.base == pinned
    status = json.loads(cli(mini.root, "status", "--behind", "--json").stdout)
    assert [status[key] for key in ("pin", "tag", "commit", "tags_behind")] == [name, None, pinned, 1]
    assert mini.project.pin.number == 102
    rebase.start(mini.project, "b100", None)
    assert snapshot(mini.root) == before


def test_every_way_to_name_a_commit(mirrored):
    up = mirrored.upstream
    untagged, tagged = commit(up, "one", {"a": ""}), mirrored.release("b102", "two", {"b": ""})
    git(up, "tag", "--annotate", "-m", "v", "v0.1", untagged)
    git(up, "tag", "b1-mine", untagged)
    loose = git(up, "commit-tree", "HEAD^{tree}", "-p", "HEAD", "-m", "on no branch")
    git(up, "update-ref", "refs/pull/5/head", loose)
    name = f"b100-1-g{untagged[:9]}"
    cases = dict.fromkeys((untagged, untagged[:8], name, "v0.1", "master~1"), name)
    cases |= {"master": "b102", tagged: "b102", "refs/pull/5/head": f"b102-1-g{loose[:9]}"}
    assert {wanted: resolve_target(mirrored.project, wanted, None)[0].name for wanted in cases} == cases
    with pytest.raises(Failure, match="no tag, branch or commit mastre"):
        resolve_target(mirrored.project, "mastre", None)
    with pytest.raises(Failure, match="no source archive of it is known"):
        resolve_target(mirrored.project, "master", "archive")


def test_a_commit_can_be_pinned_by_hand(mirrored, cli):
    pinned, old = commit(mirrored.upstream, "one", {"a": ""}), mirrored.project.pin.commit
    replace_in(mirrored.root / "fork.toml", f'tag = "b100"\ncommit = "{old}"', f'commit = "{pinned}"')
    assert f"applied to {pinned[:9]} " in cli(mirrored.root, "apply").stdout
    commit(mirrored.upstream, "reword", NO_ANCHOR)
    with pytest.raises(SeriesDoesNotFit, match="in the suffix series") as stop:
        rebase.dry_run(mirrored.project, "master", None)
    assert re.search(r"Upstream commits that touched .*:\n  \w+ reword$", stop.value.cause)
    assert json.loads(cli(mirrored.root, "status", "--behind", "--json").stdout)["tags_behind"] == 0


def test_bisect_finds_the_commit_between_any_two(mirrored):
    commits = [commit(mirrored.upstream, str(n), NO_ANCHOR if n == 3 else {f"{n}.txt": ""}) for n in range(1, 7)]
    found = bisection.bisect(mirrored.project, "master", None, commits[0])
    assert (found.last_good, found.first_bad) == (f"b100-2-g{commits[1][:9]}", f"b100-3-g{commits[2][:9]}")
    assert len(found.tried) < 5
