"""Commits that were not written for this tool: each survives export and apply, or is refused by name."""

import os
import random
import subprocess

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.core.git import Repo
from llama_suffix.series import mail
from llama_suffix.series.apply import apply
from llama_suffix.series.branch import read_branch
from llama_suffix.series.compose import Series, compose
from llama_suffix.series.patch_folder import read_patch
from llama_suffix.stack.export import adopt, export, find_drift, generate

from support.carrying import ALICE, BOB, KERNELS, branch, commit_as, kernels, log
from support.miniature import commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.thorough

# Ordinary values come first. Those after them are drawn more rarely, and are the only ones that may be refused.
SUBJECTS = (
    [
        "ggml : plain",
        "[DISPATCH] pick a kernel",
        "[SYCL] x",
        "[PATCH] twice",
        "Re: größer 中",
        "=?utf-8?q?x?=",
        "w " * 70,
    ],
    ["", "two\nlines", "tab\tand  spaces", "fixup! nothing", "x" * 200, "\udcff"],
)
LINES = (
    [
        "Why.",
        "",
        "Subject: no",
        "From: a <a@b>",
        "Date: never",
        "[PATCH] x",
        ">From x",
        "  indented",
        "é",
        "# 1",
        "-- ",
    ],
    ["---", "diff --git a/x b/x", "Index: x", f"From {'1' * 40} Mon Sep 17 00:00:00 2001", "cr\r", "a\rb", "-- >8 --"],
)
AUTHORS = (
    ["Bob <b@x.y>", "Ärger 中 <a@x.y>", "Smith, J. Jr. <j@x.y>", 'A "B" (C) D <d@x.y>', "O'N \\ x <o+1@x.y>"],
    ["me@home <m@x.y>", f"{'n' * 70} <n@x.y>", "Nobody <>", "root <root>", "two  spaces <t@x.y>"],
)
DATES = (["1700000000 +0530", "1000000000 -0800"], ["0 +0000", "5000000000 +0000"])
NAMES = ["old.txt", "crlf.txt", "sp ace.txt", "é中.txt", "d/e/f", "-dash", "[x].txt", "old.txt/in", "d"]
ODD_NAMES = ['q"uote', "t\tab", "new\nline", "back\\slash", "\udcffbytes", "*"]  # which Windows cannot hold
CONTENTS = [b"", b"a\nb\n", b"no newline", b"a\r\nb\r\n", b"lone\rcr\n", b"\0\1\2", b"latin \xe9\n", b"-- \n---\n \n"]
CONTENTS += [b"From " + b"1" * 40 + b" Mon Sep 17 00:00:00 2001\n", b"x\n" * 5000 + b"\0\n", b"diff --git a/x b/x\n"]


def raw_git(folder, *args, stdin=b""):
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_COMMITTER_NAME": "c", "GIT_COMMITTER_EMAIL": "c@x.y"}
    done = subprocess.run(["git", *map(str, args)], cwd=folder, env=env, input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def random_commit(rng, repo, base):
    """A commit object that is written directly, so that git tidies nothing; and whether it is an ordinary one."""
    odd = []

    def draw(values):
        odd.append(rng.random() < 0.12)
        return rng.choice(values[odd[-1]])

    names = NAMES + ODD_NAMES * (os.name == "posix")
    modes = ["100644", "100644", "100755", "0", "160000", *["120000"] * (os.name == "posix")]
    with repo.scratch_index(base) as index:
        for name in ["always", *rng.sample(names, rng.randint(0, 3))]:
            mode = "100644" if name == "always" else rng.choice(modes)
            content = b"old.txt" if mode == "120000" else rng.choice(CONTENTS)
            target = base if mode == "160000" else index.text("hash-object", "-w", "--stdin", stdin=content)
            index.run("update-index", "-z", "--index-info", stdin=os.fsencode(f"{mode} {target}\t{name}\0"))
        tree = draw(([index.text("write-tree")], [repo.tree_of(base)]))
    person, body = f"{draw(AUTHORS)} {draw(DATES)}", "\n".join(draw(LINES) for _ in range(rng.randint(0, 3)))
    message = f"{draw(SUBJECTS)}\n\n{body}\n"
    text = f"tree {tree}\nparent {base}\nauthor {person}\ncommitter {person}\n\n{message}"
    made = repo.text(
        "hash-object", "-t", "commit", "-w", "--literally", "--stdin", stdin=text.encode(errors="surrogateescape")
    )
    return made, not any(odd)


def as_git_shows(folder, revision):
    """The tree, the author and the body, and then the subject. White space is as `git am` leaves it."""
    shown = raw_git(folder, "log", "-1", "--date=raw", "--format=%T%n%an%n%ae%n%ad%n%b%x00%s", revision)
    rest, subject = shown.split(b"\0")
    return raw_git(folder, "stripspace", stdin=rest), b" ".join(subject.split())


@pytest.mark.parametrize("seed", range(int(os.environ.get("LLAMA_TEST_FUZZ_FACTOR", "1")) * 2))
def test_any_commit_survives_as_with_git_am_or_is_refused_by_name(tmp_path, seed):
    rng, repo = random.Random(seed), Repo.create(tmp_path / "repo")
    base = commit(repo.path, "base", {"old.txt": "a\nc\n", "crlf.txt": "a\r\nc\r\n"})
    refused = []
    for _ in range(30):
        made, is_ordinary = random_commit(rng, repo, base)
        try:
            exported = compose(repo, base, Series(read_branch(repo, base, made), None))
        except Failure as refusal:
            assert made[:9] in refusal.cause and not is_ordinary, refusal.cause
            refused.append(made)
            continue
        (tmp_path / "x.patch").write_bytes(mail.format_commit(repo, exported))
        applied = compose(repo, base, Series(mail.parse_patches(repo, "x", read_patch(tmp_path / "x.patch")), None))
        rest, subject = as_git_shows(repo.path, made)
        assert (applied, as_git_shows(repo.path, applied)) == (exported, (rest, subject))
        raw_git(repo.path, "checkout", "--force", "--detach", base)
        raw_git(repo.path, "clean", "-dff")
        raw_git(repo.path, "am", "--keep", tmp_path / "x.patch")
        by_git_am = as_git_shows(repo.path, "HEAD")
        assert by_git_am[1] == b"[PATCH] " + subject
        assert by_git_am[0] in (rest, rest.replace(b"Jr.", b"Jr"))  # an older git trims the name
    assert 0 < len(refused) < 20


def test_only_the_file_with_crs_travels_as_a_binary_patch(tmp_path, capsys):
    repo = Repo.create(tmp_path / "repo")
    commit(repo.path, "base", {"a.txt": "1\n"})
    commit(repo.path, "both", {"a.txt": "2\n", "b c.bat": "1\n2\r\n", "d.txt": "3\n"})
    patch = mail.format_commit(repo, "HEAD")
    assert (patch.count(b"GIT binary patch"), b"\n+2\n" in patch, b"\n+3\n" in patch) == (1, True, True)
    assert capsys.readouterr().err.count("The new file b c.bat has CRLF") == 1


def test_a_bracket_in_a_subject_and_headers_in_a_body_are_kept(mini):
    messages = ["[DISPATCH] pick a kernel\n\nSubject: speed\nFrom: the lab", "ggml : b\n\nDate: last Tuesday"]
    for number, message in enumerate(messages):
        commit(mini.tree, message, {f"{number}.txt": "x\n"})
    export(mini.project)
    remove(mini.project.workspace.root)
    apply(mini.project)
    assert [git(mini.tree, "log", "-1", "--format=%B", each) for each in ("HEAD^", "HEAD")] == messages
    assert find_drift(mini.project, None) == []


def test_a_reworded_patch_keeps_its_new_message(mini):
    commit(mini.tree, "amend! docs : describe the cache\n\ndocs : describe the cache\n\nA better reason.", {})
    assert export(mini.project) == [mini.patches[1]]
    assert b"A better reason." in mini.patches[1].read_bytes()


def test_a_file_of_several_commits_in_the_series_gives_what_git_am_gives(mini):
    moved = {KERNELS: None, "moved.txt": kernels(k3="edited")[KERNELS]}
    commits = [(ALICE, "add", {"x.txt": "x\n"}), (BOB, "delete", {"x.txt": None})]
    branch(mini.upstream, "topic", *commits, (ALICE, "edit", kernels(k3="edited")), (BOB, "rename", moved))
    write(mini.root, {"patches/0004-pr.patch": git(mini.upstream, "format-patch", "--stdout", "b100..topic") + "\n"})
    with (mini.root / "patches/series").open("a") as order:
        order.write("0004-pr.patch\n")
    clone = mini.clone("clone")
    git(clone, "am", *mini.patches)
    for step in (apply, generate):
        step(mini.project, None)
        assert git(mini.tree, "rev-parse", "HEAD^{tree}") == git(clone, "rev-parse", "HEAD^{tree}")
        assert log(mini.tree, "-4") == log(clone, "-4")
    assert len(mini.patches) == 7


def test_only_our_own_patches_need_a_reason(mini):
    commit_as(mini.tree, ALICE, "ggml : faster", kernels(k3="fast"))
    export(mini.project)
    assert find_drift(mini.project, None) == []
    replace_in(mini.patches[0], "Drafts come from it.\n", "")
    generate(mini.project, None)
    assert find_drift(mini.project, None) == [
        f"{mini.patches[0].name} does not say why it exists: give its commit a body"
    ]


def test_comments_in_the_order_file_stay_with_their_patches(mini):
    first, second, third = (path.name for path in mini.patches)
    order = f"# series format 1\n# the index\n{first}  # keep first\n\n# notes\n{second}\n# wiring\n{third}\n# end\n"
    write(mini.root, {"patches/series": order})
    assert export(mini.project) == []
    git(mini.tree, "rebase", "--onto", "HEAD~2", "HEAD~1")
    export(mini.project)
    expected = order.replace(f"{second}\n", "").replace("0003-", "0002-")
    assert (mini.root / "patches/series").read_text() == expected


def test_adopting_a_branch_without_the_series_points_to_carry(mini, cli):
    before, clone = snapshot(mini.root), mini.clone("clone")
    branch(clone, "myfork", (BOB, "ggml : mine", kernels(k3="mine")))
    said = cli(mini.root, "export", "--from", clone, "--branch", "myfork", expect=1).stderr
    assert ("remove the whole series" in said, "llama-suffix carry --from" in said) == (True, True)
    assert snapshot(mini.root) == before
    adopt(mini.project, clone, "myfork", None, force=True)
    assert [path.name for path in mini.patches] == ["0001-ggml-mine.patch"]
