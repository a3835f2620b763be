"""The branches of the series that we ship, on real upstream sources."""

import json
import re

import pytest

from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project
from llama_suffix.pr.branches import stacked_branches
from llama_suffix.pr.checks import code_problems, require_flags
from llama_suffix.pr.clone import Clone
from llama_suffix.pr.offer import Offer
from llama_suffix.series.apply import apply
from llama_suffix.series.patch_folder import read_groups
from llama_suffix.stack.releases import files_under
from llama_suffix.stack.transaction import Transaction

from support.tools import tool

pytestmark = pytest.mark.real


@pytest.fixture
def offer(served_project, tmp_path):
    """Not by `offering`, which refuses a source archive."""
    for name, content in files_under(served_project.root).items():
        write_atomic(tmp_path / "copy" / name, content)
    project = Project.at(tmp_path / "copy")
    base = apply(project).source.base
    with Transaction.trial(project) as trial:
        yield Offer(trial, Clone(project.workspace.tree), base, ("A", "a@example.invalid"), tmp_path)


def test_each_group_is_a_branch_that_keeps_upstreams_rules_and_has_its_flags(offer):
    clang_format, repo, base = tool("clang-format-19"), offer.repo, offer.base
    groups = read_groups(offer.project.resource("patches"))
    stack = stacked_branches(offer, groups, None, squash=False)
    can_replay = (offer.project.workspace.tree / "src/llama-memory-replay.h").exists()
    assert [each.group for each in stack] == [each for each in groups if can_replay or each.name != "replay"]
    assert len(groups) <= 6
    for each in stack:
        repo.run("checkout", "--quiet", "--force", "--detach", each.tip)
        assert code_problems(repo, base, each.tip, clang_format) == []
        require_flags(repo, each)
        assert any(name.startswith("tests/test-") for name in repo.changed_files(each.parent, each.tip))
        if each.group.alone:
            assert not re.search("(?im)^[+].*suffix", repo.text("diff", base, each.tip))


@pytest.mark.slow
def test_every_branch_compiles_and_passes_its_tests_at_the_tested_commit(tested, cli):
    """The command also requires that the test of the rollback fix fails without the fix."""
    apply(tested)
    made = json.loads(cli(tested.root, "pr", "--author", "A <a@example.invalid>", "--json").stdout)["branches"]
    assert len(made) == len(read_groups(tested.resource("patches")))
