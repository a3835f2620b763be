"""Patches that have the same lines, and are not the same."""

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove, write_atomic
from llama_suffix.stack import carry, rebase, releases, upgrade
from llama_suffix.stack.export import adopt, export
from llama_suffix.stack.merge import TakenDifferently
from llama_suffix.stack.origins import Origin

from support.carrying import ALICE, BOB, KERNELS, assert_plain_git_am_agrees, branch, carry_branch, commit_as, kernels
from support.miniature import commit, git, replace_in, write

pytestmark = pytest.mark.thorough

TAKEN = kernels(k3="kernel 3\nlock the queue\npush the job")
OTHERS = {
    "reordered": kernels(k3="kernel 3\npush the job\nlock the queue"),
    "indented": kernels(k3="kernel 3\nlock the queue\n  push the job"),
    "moved": kernels(k12="kernel 12\nlock the queue\npush the job"),
}
each_other_version = pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)


def in_tree(mini):
    return {KERNELS: (mini.tree / KERNELS).read_text()}


def fix_up(mini, files, subject="queue"):
    commit(mini.tree, f"fixup! {subject}", files)
    export(mini.project)


@each_other_version
def test_an_update_takes_the_origins_other_version(mini, other):
    carry_branch(mini, commits=[(BOB, "queue", TAKEN)])
    branch(mini.upstream, "sauce", (BOB, "queue", other))
    carry.update(mini.project, None, check=False)
    assert in_tree(mini) == other


@each_other_version
def test_an_update_keeps_the_users_other_version_and_asks_once_the_origin_changes(mini, other):
    carry_branch(mini, commits=[(BOB, "queue", TAKEN)])
    fix_up(mini, other)
    assert (carry.update(mini.project, None, check=False).changed, in_tree(mini)) == ([], other)
    branch(mini.upstream, "sauce", (BOB, "queue", TAKEN | {"more.txt": "x\n"}))
    with pytest.raises(TakenDifferently):
        carry.update(mini.project, None, check=False)


def test_a_line_that_moves_between_like_neighbours_is_seen(mini):
    def table(row):
        return {"table.txt": "".join(f"row {n}\nbegin\n" + "new\n" * (n == row) + "end\n" for n in range(9))}

    mini.release("b101", "a table", table(None))
    rebase.start(mini.project, "b101", check=False)
    branch(mini.upstream, "sauce", (BOB, "queue", table(2)), start="b101")
    carry.add(mini.project, Origin.of_branch(str(mini.upstream), "sauce", None), check=False)
    branch(mini.upstream, "sauce", (BOB, "queue", table(6)), start="b101")
    with pytest.raises(TakenDifferently):
        carry.update(mini.project, None, check=False)
    carry.resume(mini.project, "skip")
    assert (mini.tree / "table.txt").read_text() == table(6)["table.txt"]


@pytest.mark.parametrize("is_a_file", [False, True])
def test_a_rebase_past_nearby_changes_is_no_edit(mini, tmp_path, is_a_file):
    def publish(files):
        branch(mini.upstream, "sauce", (BOB, "queue", files))
        write(tmp_path, {"sauce.diff": git(mini.upstream, "diff", "b100", "sauce")})

    publish(TAKEN)
    origin = Origin(file=tmp_path / "sauce.diff") if is_a_file else Origin.of_branch(str(mini.upstream), "sauce", None)
    carry.add(mini.project, origin, check=False)
    mini.release("b101", "nearby", kernels(k5="nearby"))
    assert rebase.start(mini.project, "b101", check=False).changed == []
    assert carry.update(mini.project, "sauce", check=False).changed == []
    publish(OTHERS["reordered"])
    carry.update(mini.project, "sauce", check=False)
    assert "push the job\nlock the queue\nkernel 4\nnearby" in in_tree(mini)[KERNELS]


@each_other_version
@pytest.mark.parametrize("by", ["user", "release"])
def test_an_upgrade_keeps_the_other_version(mini, tmp_path, monkeypatch, other, by):
    commit(mini.tree, "queue\n\nWhy.", TAKEN | {"more.txt": "1\n"})
    export(mini.project)
    write_atomic(mini.root / releases.RECORD, releases.record_of(releases.files_under(mini.root)))
    newer = mini.copy_to(tmp_path / "newer")
    monkeypatch.setattr(releases, "installed", lambda: releases.files_under(newer.root))
    fix_up(mini if by == "user" else newer, other)
    if by == "user":
        fix_up(newer, {"more.txt": "2\n"})
    report = upgrade.start(mini.project, lambda plan: None, check=False)
    assert (report.patches, in_tree(mini)) == (
        {"queue": "merged with your edits" if by == "user" else "updated"},
        other,
    )


def test_an_item_is_not_dropped_for_upstreams_reordered_version(mini):
    carry_branch(mini, commits=[(BOB, "queue", TAKEN)])
    commit_as(mini.upstream, ALICE, "queue", OTHERS["reordered"])
    with pytest.raises(TakenDifferently):
        rebase.start(mini.project, "master", check=False)


@pytest.mark.quick
def test_export_does_not_lose_a_reordering_of_generated_lines(mini):
    first, second = "int suffix_n_max = step(8);\n", "int suffix_cache_size = step(4);\n"
    replace_in(mini.tree / "common/engine.cpp", first + second, second + first)
    git(mini.tree, "commit", "--all", "--amend", "--no-edit")
    with pytest.raises(Failure, match="is generated"):
        export(mini.project)


def functions(*, header=0, mine=None):
    """Three functions whose bodies are alike, so that a hunk fits each."""
    body = "{}() {{\n  a;\n  b;\n  c;\n{}  d;\n  e;\n  f;\n}}\n"
    text = "".join(body.format(name, "  mine;\n" * (name == mine)) for name in ("one", "two", "three"))
    return {"like.txt": "// header\n" * header + text}


@pytest.mark.quick
def test_a_fixup_lands_on_its_line_although_a_later_patch_has_shifted_it(mini):
    commit(mini.tree, "queue\n\nWhy.", functions())
    commit(mini.tree, "header\n\nWhy.", functions(header=8))
    export(mini.project)
    fix_up(mini, functions(header=8, mine="two"))
    assert (mini.tree / "like.txt").read_text() == functions(header=8, mine="two")["like.txt"]


def test_a_pulled_patch_lands_on_its_line_although_an_item_has_shifted_it(mini, cli):
    mini.release("b101", "functions", functions())
    rebase.start(mini.project, "b101", check=False)
    commit(mini.tree, "mine\n\nWhy.", functions(mine="two"))
    export(mini.project)
    released, wanted = mini.patches[-1].read_bytes(), functions(header=8, mine="two")["like.txt"]
    branch(mini.upstream, "sauce", (BOB, "header", functions(header=8)), start="b101")
    carry.add(mini.project, Origin.of_branch(str(mini.upstream), "sauce", None), check=False)
    mini.patches[-1].write_bytes(released)
    remove(mini.project.workspace.root)
    assert "patch files differ" in cli(mini.root, "apply").stderr
    assert (mini.tree / "like.txt").read_text() == wanted
    assert carry.refit(mini.project, check=False).changed == [mini.patches[-1]]
    assert_plain_git_am_agrees(mini)
    assert (mini.tree / "like.txt").read_text() == wanted


def test_a_line_of_the_users_beside_generated_ones_is_no_edit_of_those(mini):
    generated, engine = git(mini.tree, "rev-parse", "HEAD"), mini.tree / "common/engine.cpp"
    whole = engine.read_text().replace("step(4);\n", "step(4);\n// mine\n")
    git(mini.tree, "reset", "--hard", "HEAD^")
    commit(mini.tree, "mine\n\nWhy.", {"common/engine.cpp": engine.read_text().replace("ers\n", "ers\n// mine\n")})
    write(mini.tree, {"common/engine.cpp": whole})
    git(mini.tree, "commit", "--all", "--reuse-message", generated)
    export(mini.project)
    assert engine.read_text() == whole


def test_adopting_a_branch_does_not_lose_its_edit_to_generated_lines_where_the_files_are_broken(mini):
    clone = mini.clone("clone")
    git(clone, "am", *mini.patches)
    replace_in(clone / "common/engine.cpp", "step(8)", "step(9)")
    git(clone, "commit", "--all", "--amend", "--no-edit")
    replace_in(mini.patches[1], "-line 30\n", "-line thirty\n")
    with pytest.raises(Failure, match="is generated"):
        adopt(mini.project, clone, "HEAD", None)


@pytest.mark.windows
def test_a_subject_that_changes_only_in_case_keeps_its_file(mini):
    names = mini.patches
    commit(mini.tree, "amend! docs : describe the cache\n\ndocs : describe the CACHE\n\nUsers must know.", {})
    export(mini.project)
    assert (list(map(str, mini.patches)), b"the CACHE" in names[1].read_bytes()) == (list(map(str, names)), True)
