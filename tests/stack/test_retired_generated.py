"""A generated patch that renders to nothing on some pins."""

import pytest

from llama_suffix.core.files import write_atomic
from llama_suffix.stack import rebase, releases, upgrade
from llama_suffix.stack.export import adopt, export, find_drift, generate

from support.carrying import assert_plain_git_am_agrees, carry_branch
from support.miniature import commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

SUBJECT = "common : add the hook"
HOOK = f"""\
subject = "{SUBJECT}"
reason = "Upstream lacks it."
facts.has_hook = {{ file = "common/arg.cpp", contains = "// hook" }}

[[edit]]
file = "common/arg.cpp"
after = "// flags"
text = "// hook"
when = "not facts.has_hook"
"""
USER = """\
subject = "common : use the hook"
reason = "It is there."

[[edit]]
file = "common/arg.cpp"
after = "// hook"
text = "// used"
"""


@pytest.fixture
def hooked(mini):
    """The later template, whose name sorts first, anchors on a line of the earlier one. b101 has that line."""
    for name, spec in {"hook": HOOK, "a-user": USER}.items():
        write(mini.root, {f"templates/{name}/patch.toml": spec})
        generate(mini.project, None)
    replace_in(
        mini.root / "patches/series", "0004-common-add-the-hook.patch", "# a\n0004-common-add-the-hook.patch # b"
    )
    replace_in(mini.root / "patches/groups.toml", 'index"]', f'index", "{SUBJECT}"]')
    mini.release("b101", "add a hook", {"common/arg.cpp": "// flags\n// hook\n"})
    return mini


def move(mini, tag):
    return rebase.start(mini.project, tag, None)


def test_it_retires_and_comes_back_in_its_place(hooked, cli):
    before = snapshot(hooked.root)
    assert f"where one does:\n  {SUBJECT}\n" in cli(hooked.root, "rebase", "--onto", "b101").stdout
    assert [path.name[:4] for path in hooked.patches] == ["0001", "0002", "0003", "0005"]
    assert find_drift(hooked.project, None) == []
    assert generate(hooked.project, None) == export(hooked.project) == []
    assert_plain_git_am_agrees(hooked)
    report = move(hooked, "b100")
    assert (report.returned, report.retired, report.dropped) == ([SUBJECT], [], [])
    assert snapshot(hooked.root) == before


def test_its_place_outlives_other_work_on_the_series(hooked, tmp_path, monkeypatch):
    write_atomic(hooked.root / releases.RECORD, releases.record_of(releases.files_under(hooked.root)))
    newer = hooked.copy_to(tmp_path / "newer")
    replace_in(newer.root / "templates/hook/patch.toml", 'text = "// hook"', 'text = "// hook, improved"')
    generate(newer.project, None)
    monkeypatch.setattr(releases, "installed", lambda: releases.files_under(newer.root))

    assert move(hooked, "b101").retired == [SUBJECT]
    commit(hooked.tree, "mine\n\nWhy.", {"mine.txt": "x\n"})
    export(hooked.project)
    carry_branch(hooked)
    upgrade.start(hooked.project, lambda plan: None, check=False)
    assert move(hooked, "b100").returned == [SUBJECT]
    assert (hooked.tree / "common/arg.cpp").read_text() == "// flags\n// hook, improved\n// used\n"


def test_a_template_that_the_pin_does_not_need_gets_a_place_too(mini):
    write(mini.root, {"templates/hook/patch.toml": HOOK.replace("not facts", "facts")})
    generate(mini.project, None)
    assert (len(mini.patches), find_drift(mini.project, None)) == (3, [])
    mini.release("b101", "add a hook", {"common/arg.cpp": "// flags\n// hook\n"})
    assert (move(mini, "b101").returned, len(mini.patches)) == ([SUBJECT], 4)


def test_a_patch_that_export_drops_is_backed_up_although_another_has_retired(hooked):
    move(hooked, "b101")
    commit(hooked.tree, "mine\n\nWhy.", {"mine.txt": "x\n"})
    export(hooked.project)
    git(hooked.tree, "reset", "--hard", "HEAD^")
    export(hooked.project)
    assert list(hooked.project.workspace.backups.rglob("*-mine.patch"))


def test_its_place_outlives_adopting_a_branch_made_by_git_am(hooked):
    before = snapshot(hooked.root)
    move(hooked, "b101")
    git(hooked.upstream, "checkout", "--quiet", "-b", "mine", "b101")
    git(hooked.upstream, "am", *hooked.patches)
    adopt(hooked.project, hooked.upstream, "mine", None)
    assert move(hooked, "b100").returned == [SUBJECT]
    assert snapshot(hooked.root) == before
