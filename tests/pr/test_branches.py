"""Branches for upstream, on real git with a real compiler."""

import os

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.pr import checks
from llama_suffix.stack.export import export, generate
from llama_suffix.upstream.archive import import_archive

from support.miniature import FILES, NUMBERED, commit, git, replace_in, source_archive, write
from support.offering import AUTHOR, run

pytestmark = pytest.mark.thorough


@pytest.fixture
def clone(mini):
    return mini.clone("clone")


def branches(clone):
    return git(clone, "branch", "--list", "suffix-*", "--format=%(refname:short)").split()


def test_the_stack_sits_on_real_history_and_each_branch_holds_only_its_own(mini, clone, cli):
    git(clone, "remote", "add", "mine", "git@github.com:a-user/llama.cpp.git")
    upstream_refs = git(mini.upstream, "for-each-ref")
    printed = cli(mini.root, "pr", "--clone", clone, "--author", AUTHOR).stdout
    assert branches(clone) == ["suffix-1-core", "suffix-2-cache"]
    assert git(clone, "rev-parse", "suffix-2-cache~2") == mini.project.pin.commit
    first = git(clone, "diff", "b100", "suffix-1-core")
    assert "suffix_n_max" in first
    assert "notes.txt" not in first
    assert git(clone, "rev-parse", "suffix-2-cache^{tree}") == git(mini.tree, "rev-parse", "HEAD^{tree}")
    log = git(clone, "log", "--format=fuller", "--patch", "b100..suffix-2-cache")
    assert (log.count(AUTHOR), "llama-suffix" in log, "Generated-from" in log) == (4, False, False)
    for part in ("model-written", "must still write", "related ones", "mine suffix-1-core", "a-user:suffix-1-core"):
        assert part in printed
    texts = mini.project.workspace.pull_requests / "core"
    assert (texts / "description.md").read_text() == FILES[".github/pull_request_template.md"]
    facts = (texts / "facts.md").read_text()
    assert ("common/suffix-tree.cpp" in facts, "not measured" in facts, "MODEL.gguf" in facts) == (True, True, False)
    assert git(mini.upstream, "for-each-ref") == upstream_refs


def test_a_group_that_stands_alone_starts_at_upstream_and_is_not_in_the_stack(mini, clone):
    commit(mini.tree, "docs : add a note\n\nIt needs no drafter.", {"docs/note.md": "A note.\n"})
    export(mini.project)
    alone = '[[group]]\nname = "note"\nalone = true\npatches = ["docs : add a note"]\n\n[[group]]\nname = "cache"'
    replace_in(mini.root / "patches/groups.toml", '[[group]]\nname = "cache"', alone)

    assert [each.name for each in run(mini, clone)] == ["suffix-1-core", "suffix-2-note", "suffix-3-cache"]
    assert git(clone, "rev-parse", "suffix-2-note^") == mini.project.pin.commit
    assert git(clone, "diff", "--name-only", "b100", "suffix-2-note") == "docs/note.md"
    assert git(clone, "rev-parse", "suffix-3-cache^") == git(clone, "rev-parse", "suffix-1-core")
    assert "docs/note.md" not in git(clone, "diff", "--name-only", "b100", "suffix-3-cache")


def test_a_group_beside_the_stack_can_start_at_an_earlier_one(mini, clone):
    commit(mini.tree, "docs : add a note\n\nIt needs no cache.", {"docs/note.md": "A note.\n"})
    export(mini.project)
    groups = mini.root / "patches/groups.toml"
    note = '\n[[group]]\nname = "note"\nalone = true\nafter = "core"\npatches = ["docs : add a note"]\n'
    groups.write_text(groups.read_text() + note)

    assert [each.name for each in run(mini, clone)] == ["suffix-1-core", "suffix-2-cache", "suffix-3-note"]
    assert git(clone, "rev-parse", "suffix-3-note^") == git(clone, "rev-parse", "suffix-1-core")
    assert git(clone, "diff", "--name-only", "suffix-1-core", "suffix-3-note") == "docs/note.md"
    replace_in(groups, 'after = "core"', 'after = "note"')
    with pytest.raises(Failure, match="must name an earlier group"):
        run(mini, clone)


def test_running_again_takes_the_users_words_and_never_drops_their_commits(mini, clone):
    [first] = run(mini, clone, squash=True)
    assert run(mini, clone, squash=True)[0].commit == first.commit

    first.message_file.write_bytes("\ufeffspec : my words\r\n\r\n#123 explains.\r\n".encode())
    first.description_file.write_text("my description")
    git(clone, "checkout", first.name)
    [second] = run(mini, clone, squash=True)
    assert git(clone, "log", "-1", "--format=%B") == "spec : my words\n\n#123 explains."
    assert "my words" in second.range_diff
    assert second.description_file.read_text() == "my description"

    mine = commit(clone, "spec : address review", {"review.txt": "x\n"})
    replace_in(mini.root / "templates/options.toml", "default = 8", "default = 9")
    generate(mini.project, None)
    [third] = run(mini, clone, squash=True)
    assert git(clone, "rev-parse", first.name) == mine
    assert (third.name, third.left_alone) == ("suffix-squashed-new", first.name)
    assert f"rebase --onto {third.commit} {second.commit} {first.name}" in third.carry_over
    assert run(mini, clone, squash=True)[0].carry_over == third.carry_over

    git(clone, "rebase", "--onto", third.commit, second.commit, first.name)
    [fourth] = run(mini, clone, squash=True)
    assert (fourth.name, fourth.commit, fourth.left_alone) == (first.name, third.commit, None)


def test_a_chosen_branch_is_made_alone_on_the_commit_that_the_one_below_will_have(mini, clone, cli):
    done = cli(mini.root, "pr", "--clone", clone, "--author", AUTHOR, "--branch", "cache")
    assert "core below it has no message" in done.stderr
    assert branches(clone) == ["suffix-2-cache"]
    made = git(clone, "rev-parse", "suffix-2-cache^", "suffix-2-cache").split()
    assert [each.commit for each in run(mini, clone)] == made
    assert [each.name for each in run(mini, clone, branch="suffix-1-core")] == ["suffix-1-core"]
    with pytest.raises(Failure, match="no group 'policy'") as refusal:
        run(mini, clone, branch="policy")
    assert "core, cache" in refusal.value.next_step
    assert "only one of them" in cli(mini.root, "pr", "--branch", "core", "--squash", expect=1).stderr


def test_a_conflict_in_a_later_group_does_not_stop_a_chosen_branch(mini):
    commit(mini.upstream, "in the way", {"notes.txt": NUMBERED.replace("line 30", "line thirty")})
    clone = mini.clone("clone")
    assert [each.name for each in run(mini, clone, onto="origin/master", branch="core")] == ["suffix-1-core"]
    with pytest.raises(Failure, match="describe the cache"):
        run(mini, clone, onto="origin/master", branch="cache")


def test_new_groups_strand_no_branch_and_no_words(mini, clone, capfd):
    core, cache = run(mini, clone)
    git(clone, "checkout", core.name)
    git(clone, "commit", "--amend", "-m", "spec : my words")
    cache.message_file.write_text("docs : my other words")
    groups = mini.root / "patches/groups.toml"
    groups.write_text('[[group]]\nname = "first"\n' + groups.read_text().replace('"cache"', '"notes"'))
    replace_in(mini.root / "templates/options.toml", 'group = "cache"', 'group = "notes"')

    kept, renamed = run(mini, clone)
    assert (kept.name, kept.message_written, renamed.name) == ("suffix-1-core", True, "suffix-3-notes")
    assert "holds words of yours" in " ".join(capfd.readouterr().err.split())
    assert cache.message_file.read_text() == "docs : my other words"


@pytest.mark.parametrize("cut", ["{% if 'cache' in groups %}\nint a;\n{% endif %}", '{{ "core" not in groups }}'])
def test_templates_that_are_cut_up_by_group_need_an_upgrade(mini, clone, cut):
    replace_in(mini.root / "templates/wiring/patch.toml", "{% endfor %}", "{% endfor %}\n" + cut)
    with pytest.raises(Failure, match="cut up by `groups`") as refusal:
        run(mini, clone)
    assert "upgrade" in refusal.value.next_step


def test_a_message_that_the_user_amended_stands(mini, clone):
    [first] = run(mini, clone, squash=True)
    git(clone, "checkout", first.name)
    git(clone, "commit", "--amend", "-m", "spec : my words\n\nAssisted-by: a model")
    [second] = run(mini, clone, squash=True)
    assert (second.name, second.commit) == (first.name, git(clone, "rev-parse", "HEAD"))
    assert (second.message_written, second.discloses) == (True, True)


def test_onto_a_newer_commit(mini):
    newer = commit(mini.upstream, "nearby", {"notes.txt": NUMBERED.replace("line 7\n", "line seven\n")})
    clone = mini.clone("clone", "--depth=1")
    [branch] = run(mini, clone, onto="origin/master", squash=True)
    assert git(clone, "rev-parse", f"{branch.name}^") == newer
    assert "a cache\nline 6\nline seven" in git(clone, "show", f"{branch.name}:notes.txt")


def test_the_work_tree_serves_when_it_came_from_git(mini):
    [branch] = run(mini, None, squash=True)
    assert git(mini.tree, "rev-parse", f"{branch.name}^") == mini.project.pin.commit
    git(mini.tree, "checkout", branch.name)
    assert run(mini, None, squash=True)[0].commit == branch.commit


@pytest.mark.quick
def test_an_imported_base_is_refused(mini, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(source_archive(FILES))
    imported = Repo.create(tmp_path / "imported")
    import_archive(tmp_path / "a.tar.gz", "b100", imported)
    with pytest.raises(Failure, match="shares no history with upstream"):
        run(mini, imported.path, onto="refs/imported")


@pytest.mark.quick
def test_the_author_is_never_made_up(mini, clone):
    with pytest.raises(Failure, match="does not know who you are"):
        run(mini, clone, author=None)


def test_a_branch_that_needs_a_later_one_is_refused(mini, clone):
    commit(mini.tree, "common : size the cache\n\nWhy.", {"common/cache.h": "int cache_size = 1;\n"})
    export(mini.project)
    replace_in(mini.root / "patches/groups.toml", 'the cache"', 'the cache", "common : size the cache"')
    replace_in(mini.root / "templates/wiring/patch.toml", "{% endfor %}", '{% endfor %}\n#include "cache.h"')
    with pytest.raises(Failure, match=r"cache\.h"):
        run(mini, clone)
    assert branches(clone) == []


def test_upstreams_rules_stop_a_branch(mini, clone):
    untidy = {"common/suffix-extra.h": "int  a; \n\tint b; // é llama-suffix"}
    commit(mini.tree, "common : untidy\n\nWhy.", untidy)
    export(mini.project)
    replace_in(
        mini.root / "patches/groups.toml", '"common : add the index"', '"common : add the index", "common : untidy"'
    )
    with pytest.raises(Failure) as refusal:
        run(mini, clone, squash=True)
    expected = ["not ASCII", "mentions this tool", "trailing whitespace", "tab in indent", "insert_final_newline"]
    expected += ["clang-format"] if checks.find_clang_format(mini.tree) else []
    assert [part for part in expected if part not in refusal.value.cause] == []
    assert branches(clone) == []


@pytest.mark.parametrize(
    "message", ["Add things", "spec: add", "spec : é", "spec : a\nb", "spec : a\n\nCo-authored-by: x <x@y>"]
)
@pytest.mark.quick
def test_a_message_must_follow_upstreams_form(message):
    assert len(checks.message_problems(message)) == 1
    assert checks.message_problems("common, server : add it\n\nAssisted-by: a model") == []


@pytest.mark.skipif(os.name != "posix", reason="a script stands in for clang-format")
def test_a_clang_format_that_cannot_read_upstreams_settings_is_not_used(mini, tmp_path, monkeypatch):
    commit(mini.upstream, "style", {".clang-format": "NewKey: true\n"})
    write(tmp_path, {"clang-format": "#!/bin/sh\n[ ! -e .clang-format ] || { echo unknown key >&2; exit 1; }\n"})
    (tmp_path / "clang-format").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    [branch] = run(mini, mini.clone("clone"), onto="origin/master", squash=True)
    assert "were not checked against .clang-format" in branch.facts_file.read_text()
