"""What is published, and what never is."""

import json

import pytest

from llama_suffix.pr.branches import make_carried_branch
from llama_suffix.pr.offer import offering
from llama_suffix.stack.export import export, generate
from llama_suffix.stack.merge import SeriesDoesNotFit

from support.carrying import ALICE, BOB, carry_branch, carry_pull_request, commit_as, kernels, log
from support.miniature import NUMBERED, git, replace_in, write
from support.offering import run

pytestmark = pytest.mark.thorough

ME = "A User <user@example.invalid>"


@pytest.mark.parametrize("options", [[], ["--squash"]])
def test_only_what_the_groups_name_is_published_and_the_rest_is_listed(mini, cli, options):
    series_alone, clone = git(mini.tree, "rev-parse", "HEAD^{tree}"), mini.clone("clone")
    nearby = {"notes.txt": NUMBERED.replace("line 7\n", "line 7, secret\n")}
    carry_branch(mini, commits=[(BOB, "ggml : secret sauce", kernels(k20="secret") | nearby)])
    commit_as(mini.tree, ALICE, "a picked pull request", {"picked.txt": "secret\n"})
    export(mini.project)
    template = 'subject = "mine"\nreason = "Why."\n[[edit]]\nfile = "secret.txt"\ncreate = true\ntext = "secret"\n'
    write(mini.root, {"templates/mine/patch.toml": template})
    generate(mini.project, None)

    done = cli(mini.root, "pr", "--clone", clone, "--author", ME, *options, "--json")
    result = json.loads(done.stdout)
    assert result["left_out"] == ["sauce", "a picked pull request", "mine"]
    assert "Left out" in done.stderr
    assert git(clone, "rev-parse", f"{result['branches'][-1]['name']}^{{tree}}") == series_alone
    everything = git(clone, "cat-file", "--batch-all-objects", "--batch-check=%(objectname) %(objecttype)")
    readable = [line.split()[0] for line in everything.split("\n") if not line.endswith("tree")]
    assert "secret" not in git(clone, "show", *readable)


@pytest.mark.quick
def test_a_published_patch_that_needs_a_private_one_is_refused(mini):
    commit_as(mini.tree, BOB, "private", kernels(k3="secret"))
    commit_as(mini.tree, BOB, "public\n\nWhy.", kernels(k3="secret, improved"))
    export(mini.project)
    replace_in(mini.root / "patches/groups.toml", '"common : add the index"', '"common : add the index", "public"')
    with pytest.raises(SeriesDoesNotFit) as stop:
        run(mini, mini.clone("clone"))
    assert "left out: private" in stop.value.next_step


def test_an_item_that_is_named_becomes_a_branch_with_its_authors(mini, cli):
    carry_branch(mini)
    carry_pull_request(mini, commits=[(ALICE, "ggml : a", kernels(k3="a")), (BOB, "b\n\nWhy.", kernels(k3="b"))])
    clone = mini.clone("clone")
    assert "Reword 'b'" in cli(mini.root, "pr", "--carried", "pr-7", "--clone", clone, "--author", ME).stderr
    assert log(clone, "b100..carried-pr-7") == [f"{ALICE}: ggml : a", f"{BOB}: b"]
    shown = git(clone, "log", "--format=fuller", "--patch", "b100..carried-pr-7")
    assert [word for word in ("secret", "suffix", "Carried-in") if word in shown] == []
    assert (shown.count(ME), git(clone, "branch", "--list", "suffix-*")) == (2, "")
    with offering(mini.project, clone, author=ME) as offer:
        again = make_carried_branch(offer, "pr-7")
    assert (again["name"], again["range_diff"]) == ("carried-pr-7", None)
