"""Diffs as people's tools write them. Each is taken whole, with its author and message, or refused by its line."""

import base64
import json
import os
import shutil
import subprocess

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.series.diffs import read_file

from support.carrying import ALICE, BOB, FASTER, KERNELS, assert_plain_git_am_agrees, branch, kernels, log
from support.miniature import FILES, git, snapshot, write

ME = "Me <me@example.invalid>"
MESSAGE = "ggml : speed up kernel 3\n\nIt was slow:\n\n- on cards\n+ on CPUs"
FAST = kernels(k3="fast")
HUNK = "@@ -2,3 +2,3 @@\n kernel 2\n-kernel 3\n+fast\n kernel 4\n"
PLAIN = f"--- a/{KERNELS}\n+++ b/{KERNELS}\n{HUNK}"
ADDED = "--- /dev/null\n+++ {}\n@@ -0,0 +1 @@\n+new\n"
HEADERS = f"From {'1' * 40} Mon Sep 17 00:00:00 2001\nFrom: {BOB}\nSubject: [PATCH] by hand\n\nWhy.\n"
EVERY_KIND = FAST | {"ggml/né w.txt": "new\n", "notes.txt": None, "windows.bat": "one\r\n2\r\nthree\r\n"}


def output_of(folder, program, *args):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    env = os.environ | {"LC_ALL": "C.UTF-8", "HGENCODING": "utf-8"}
    done = subprocess.run([program, *map(str, args)], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0 or (done.returncode == 1 and done.stdout), done.stderr
    return done.stdout


def change(folder, files):
    write(folder, {name: text for name, text in files.items() if text is not None})
    for name in (name for name, text in files.items() if text is None):
        (folder / name).unlink()


def two_folders(folder, files, old="old", new="new"):
    write(folder / old, FILES)
    write(folder / new, FILES)
    change(folder / new, files)


@pytest.fixture
def taken(mini, tmp_path):
    """Reads a diff, and commits it with plain `git apply`. Gives the changes, and the files that then differ."""

    def take(content):
        path, repo = tmp_path / "x.diff", Repo(mini.upstream)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        changes, _ = read_file(repo, "b100", path, "x", ("Me", "me@example.invalid"))
        tip = repo.resolve("b100")
        with repo.scratch_index(tip) as index:
            for each in changes:
                index.run("apply", "--cached", stdin=each.diffs[0])
                tip = each.commit(index, index.text("write-tree"), tip)
        repo.run("update-ref", "refs/heads/taken", tip)
        files = {name: repo.file_at(tip, name) for name in repo.changed_files("b100", tip)}
        told = [(f"{each.author} <{each.email}>", f"{each.subject}\n\n{each.body}".strip()) for each in changes]
        return told, {name: text if text is None else text.decode() for name, text in files.items()}

    return take


def time_of(mini, revision):
    return git(mini.upstream, "log", "-1", "--format=%aI", revision)


@pytest.mark.windows
def test_a_log_is_carried_with_its_authors(mini, cli, tmp_path):
    tip = branch(mini.upstream, "topic", *FASTER)
    (tmp_path / "x.diff").write_bytes(output_of(mini.upstream, "git", "log", "-p", "b100..topic"))
    [item] = json.loads(cli(mini.root, "carry", "--patch", tmp_path / "x.diff", "--no-check", "--json").stdout)["items"]
    assert log(mini.tree, "base..HEAD~3") == [f"{ALICE}: [SYCL] ggml : speed up kernel 3", f"{BOB}: fix"]
    assert git(mini.tree, "rev-parse", "HEAD~3^{tree}") == git(mini.upstream, "rev-parse", "topic^{tree}")
    assert item["commit"] == tip
    assert_plain_git_am_agrees(mini)


@pytest.mark.thorough
def test_a_patch_as_llamafile_has_them_is_carried_with_an_author_who_has_no_address(mini, cli, tmp_path):
    names = f"diff --git a/{KERNELS} b/{KERNELS}\n--- a/llama.cpp/{KERNELS}\n+++ b/llama.cpp/{KERNELS}\n"
    write(tmp_path, {"x.patch": f"Author: Bob\n\nBe fast\n{names}{HUNK}"})
    cli(mini.root, "carry", "--patch", tmp_path / "x.patch", "--no-check")
    assert (mini.tree / KERNELS).read_text() == FAST[KERNELS]
    assert log(mini.tree, "base..HEAD~3") == ["Bob <unknown@example.invalid>: Be fast"]
    assert_plain_git_am_agrees(mini)


@pytest.mark.parametrize(
    "command",
    [
        "show",
        "show --format=fuller --stat -p --summary --decorate",
        "show --format=raw",
        "show --color=always --decorate --abbrev-commit --date=iso",
        "show --no-prefix",
        "show --src-prefix=old/ --dst-prefix=new/",
        "show --src-prefix=a/third_party/engine/ --dst-prefix=b/third_party/engine/",
        "format-patch -1 --stdout --notes --base=b100",
        "format-patch -1 --stdout --attach",
    ],
)
def test_gits_own_forms_keep_the_author_the_message_and_the_date(mini, taken, command):
    branch(mini.upstream, "topic", (ALICE, MESSAGE, EVERY_KIND))
    git(mini.upstream, "notes", "add", "-m", "Not the message.", "topic")
    assert taken(output_of(mini.upstream, "git", *command.split(), "topic")) == ([(ALICE, MESSAGE)], EVERY_KIND)
    assert time_of(mini, "taken") == time_of(mini, "topic")


@pytest.mark.parametrize("options", [(), ("--reverse",), ("--stat", "--date=relative", "--color=always")])
def test_a_log_is_taken_oldest_first(mini, taken, options):
    commits = [(ALICE, "try", FAST), (BOB, "undo", kernels()), (BOB, "empty", {}), (BOB, "add", {"x/new.txt": "1\n"})]
    branch(mini.upstream, "topic", *commits)
    told, files = taken(output_of(mini.upstream, "git", "log", "-p", *options, "b100..topic"))
    assert (told, files) == ([(ALICE, "try"), (BOB, "undo"), (BOB, "add")], {"x/new.txt": "1\n"})


def test_renames_modes_and_binary_files_below_a_folder(mini, taken, tmp_path):
    outer = tmp_path / "outer"
    write(outer / "vendor/llama.cpp", FILES)
    git(outer, "init")
    git(outer, "add", ".")
    git(outer, "commit", "-m", "vendor")
    files = {"notes.txt": None, "a b/notés.txt": FILES["notes.txt"], "blob": "\0\1", "empty file": ""}
    change(outer / "vendor/llama.cpp", files)
    git(outer, "add", ".")
    git(outer, "update-index", "--chmod=+x", "vendor/llama.cpp/windows.bat")
    assert taken(git(outer, "diff", "--cached", "--binary"))[1] == files | {"windows.bat": FILES["windows.bat"]}
    assert git(mini.upstream, "ls-tree", "taken", "windows.bat").startswith("100755")


@pytest.mark.parametrize(
    ("old", "new", "command"),
    [
        ("old", "new", "diff -ruN"),
        ("llama.cpp.orig", "llama.cpp", "diff -Naur"),
        ("x/y/stock", "mine", "diff -ruN --color=always"),
        ("old", "new", "git diff --no-index"),
    ],
)
def test_a_diff_of_two_folders(taken, tmp_path, old, new, command):
    two_folders(tmp_path, EVERY_KIND, old, new)
    assert taken(output_of(tmp_path, *command.split(), old, new)) == ([(ME, "x")], EVERY_KIND)


@pytest.mark.parametrize("options", [(), ("--git",)])
@pytest.mark.thorough
def test_mercurials_export(mini, taken, tmp_path, options):
    write(folder := tmp_path / "hg", FILES)
    output_of(folder, "hg", "init")
    for person, message, files in ((BOB, "start", {}), (ALICE, MESSAGE, EVERY_KIND), (BOB, "more", {"more": "1\n"})):
        change(folder, files)
        output_of(folder, "hg", "commit", "-A", "-u", person, "-m", message, "-d", "2024-05-06 07:08:09 +0200")
    exported = output_of(folder, "hg", "export", *options, "1:2")
    assert taken(exported) == ([(ALICE, MESSAGE), (BOB, "more")], EVERY_KIND | {"more": "1\n"})
    assert time_of(mini, "taken") == "2024-05-06T07:08:09+02:00"


@pytest.mark.thorough
def test_jujutsus_show(mini, taken):
    branch(mini.upstream, "topic", (ALICE, MESSAGE, EVERY_KIND))
    output_of(mini.upstream.parent, "jj", "git", "init", "--git-repo", mini.upstream, "jj")
    assert taken(output_of(mini.upstream.parent / "jj", "jj", "show", "--git", "topic")) == (
        [(ALICE, MESSAGE)],
        EVERY_KIND,
    )
    assert time_of(mini, "taken") == time_of(mini, "topic")


@pytest.mark.parametrize("options", [(), ("--git",)])
@pytest.mark.thorough
def test_subversions_diff(taken, tmp_path, options):
    output_of(tmp_path, "svnadmin", "create", "store")
    output_of(tmp_path, "svn", "checkout", (tmp_path / "store").as_uri(), "svn")
    write(folder := tmp_path / "svn", FILES)
    output_of(folder, "svn", "add", "--force", ".")
    output_of(folder, "svn", "commit", "-m", "start")
    files = {name.replace("é", "e"): text for name, text in EVERY_KIND.items()}  # svn needs a locale for that
    change(folder, files)
    output_of(folder, "svn", "add", "--force", ".")
    output_of(folder, "svn", "delete", "notes.txt")
    assert taken(output_of(folder, "svn", "diff", *options)) == ([(ME, "x")], files)


@pytest.mark.thorough
def test_quilts_patch_with_a_dep3_header(taken, tmp_path):
    header = f"Description: Be fast\n It was slow.\n .\n Very.\nAuthor: {ALICE}\nForwarded: no\n"
    write(folder := tmp_path / "source", FILES)
    output_of(folder, "quilt", "new", "x.patch")
    output_of(folder, "quilt", "add", *EVERY_KIND)
    change(folder, EVERY_KIND)
    write(folder, {"patches/x.patch": header})
    output_of(folder, "quilt", "refresh", *["--diffstat"] * bool(shutil.which("diffstat")))
    told = [(ALICE, "Be fast\n\nIt was slow.\n\nVery.\n\nForwarded: no")]
    assert taken((folder / "patches/x.patch").read_bytes()) == (told, EVERY_KIND)


@pytest.mark.parametrize(
    ("text", "author", "message"),
    [
        (f"{MESSAGE}\n\n{PLAIN}\n\n", ME, MESSAGE),
        (f"From the forum: be fast\n```diff\n{PLAIN}```\nThanks!\n", ME, "From the forum: be fast"),
        (f"Subject: Be fast\nAuthor: {BOB}\nOrigin: a blog\n\n{PLAIN}", BOB, "Be fast\n\nOrigin: a blog"),
        (f"# Description: Be fast\n# Author: {BOB}\n{PLAIN}", BOB, "Be fast"),
        (f"From: {BOB}\n\nBe fast\n---\n{PLAIN}", BOB, "Be fast"),
        (f"To: x@y.z\nSubject: [PATCH v2] Be\n fast\nFrom: {BOB}\n\nHi.\n{PLAIN}\nBye,\nBob\n", BOB, "Be fast\n\nHi."),
        (f"Status: sent\n\n{HEADERS}---\nv2:\n- faster\n\n{PLAIN}-- \n2.39.5\n\n", BOB, "by hand\n\nWhy."),
        (f"$ git show\ncommit abcdef1\nAuthor: {BOB}\n\n    Be\n    fast\n\n{PLAIN}", BOB, "Be fast"),
        (
            f"From: =?utf-8?q?Alice_=C3=84rger?= <alice@example.invalid>\nSubject: Be fast\n"
            f"Content-Transfer-Encoding: base64\n\n{base64.encodebytes(PLAIN.encode()).decode()}",
            ALICE,
            "Be fast",
        ),
    ],
    ids=range(9),
)
def test_text_around_a_diff(taken, text, author, message):
    assert taken(text) == ([(author, message)], FAST)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (KERNELS, KERNELS),
        (f"./{KERNELS}.orig", f"./{KERNELS}"),
        (KERNELS, f"{KERNELS}.new"),
        (f"llama.cpp/{KERNELS}", f"llama.cpp/{KERNELS}"),
        ("/tmp/kernels.txt", f"/home/me/common/engine/{KERNELS}"),
        ("backup/kernels.txt", KERNELS),
        (f"a/{KERNELS}    2024-01-02 03:04:05 +0000", f"b/{KERNELS}    2024-01-02 03:04:06 +0000"),
        (r"old\ggml\kernels.txt", r"new\ggml\kernels.txt"),
    ],
)
def test_paths_as_patch_takes_them(taken, old, new):
    assert taken(f"--- {old}\n+++ {new}\n{HUNK}")[1] == FAST


@pytest.mark.parametrize(
    ("named", "meant"),
    [
        ("b/tool/common/new.txt", "tool/common/new.txt"),
        ("b/llama.cpp/new.txt", "new.txt"),
        ("common/new.txt", "common/new.txt"),
        ("new.txt", "new.txt"),
    ],
)
def test_the_place_of_a_new_file(taken, named, meant):
    assert taken(ADDED.format(named))[1] == {meant: "new\n"}
    assert taken(ADDED.format(named).replace("/dev/null", named))[1] == {meant: "new\n"}


@pytest.mark.thorough
def test_a_file_of_an_earlier_item_is_not_taken_for_its_namesake(mini, cli, tmp_path):
    later = "--- a/tool/CMakeLists.txt\n+++ b/tool/CMakeLists.txt\n@@ -1 +1 @@\n-new\n+newer\n"
    write(tmp_path, {"first.diff": ADDED.format("b/tool/CMakeLists.txt"), "later.diff": later})
    for name in ("first.diff", "later.diff"):
        cli(mini.root, "carry", "--patch", tmp_path / name, "--no-check")
    assert (mini.tree / "tool/CMakeLists.txt").read_text() == "newer\n"


NO_CONTEXT = f"--- a/{KERNELS}\n+++ b/{KERNELS}\n@@ -3,0 +4 @@\n+after 3\n"
LOSSY = {
    "-U0": (NO_CONTEXT, "@@ -3,0 +4 @@"),
    "extended": (f"{PLAIN}+one more\n", "+one more"),
    "only in": (f"Only in b: new.txt\n{PLAIN}", "Only in b: new.txt"),
}
REFUSED = LOSSY | {
    "-U0 on a line that the file ends with": (PLAIN.replace(HUNK, "@@ -3 +3 @@\n-kernel 40\n+x\n"), "@@ -3 +3 @@"),
    "-U0 above the first line": (PLAIN.replace(HUNK, "@@ -0,0 +1 @@\n+first\n"), "@@ -0,0 +1 @@"),
    "no end before the next hunk": (PLAIN.replace(HUNK, f"@@ -1 +1,2 @@\n kernel 1\n+x\n{HUNK}"), "@@ -1 +1,2 @@"),
    "a hunk with no numbers": (f"--- a/x\n+++ b/x\n@@\n+x\n{PLAIN}", "+++ b/x"),
    "extended after a blank line": (f"{PLAIN}\n-kernel 6\n", "-kernel 6"),
    "extended with no sign": (f"{PLAIN}one more\n", "one more"),
    "extended inside": (PLAIN.replace("+fast\n", "+fast\n+faster\n"), "@@ -2,3 +2,3 @@"),
    "a hunk after a signature": (f"{PLAIN}-- \n2.39.5\n{HUNK.replace('2,3', '9,3')}", "@@ -9,3 +9,3 @@"),
    "text between files": (f"{PLAIN}\nabc1234 another commit\n{ADDED.format('b/x')}", "abc1234 another commit"),
    "an empty file of svn's": (f"Index: empty\n====\nIndex: {KERNELS}\n====\n{PLAIN}", "Index: empty"),
    "a merge": (f"diff --cc notes.txt\nindex 1,2..3\n{PLAIN}", "diff --cc notes.txt"),
    "binary": (f"{PLAIN}diff -r 1 -r 2 x\nBinary file x has changed\n", "Binary file x has changed"),
    "outside": (PLAIN.replace("/ggml", "/llama.cpp/ggml") + ADDED.format("b/other/x"), "--- /dev/null"),
    "above": (ADDED.format("b/../x"), "--- /dev/null"),
    "-p0 or -p1": (ADDED.format("engine/common/new.txt"), "--- /dev/null"),
    "two files": (f"--- notes.txt\n+++ {KERNELS}\n{HUNK}", "--- notes.txt"),
}


def naming(text, line):
    return f"line {text.split(chr(10)).index(line) + 1}, ", f":\n  {line}"


@pytest.mark.parametrize("above", ["\n", HEADERS], ids=["plain", "mail"])
@pytest.mark.parametrize(("diff", "line"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_line(taken, above, diff, line):
    with pytest.raises(Failure) as refusal:
        taken(above + diff)
    assert all(part in refusal.value.cause for part in naming(above + diff, line)), refusal.value.cause


def test_a_hunk_that_was_cut_short_does_not_slip_to_the_end_of_the_file(mini, taken):
    branch(mini.upstream, "braces", (BOB, "add", {"x.c": "a {\n}\nb {\n}\n"}))
    git(mini.upstream, "tag", "--force", "b100", "braces")
    diff = "--- a/x.c\n+++ b/x.c\n@@ -{0} +{0},2 @@\n }}\n+c\n"
    assert taken(diff.format(4))[1] == {"x.c": "a {\n}\nb {\n}\nc\n"}
    with pytest.raises(Failure, match=r"line 3, .* at the end of the file"):
        taken(diff.format(2))


def test_only_in_is_known_in_another_language(taken):
    with pytest.raises(Failure, match=r"(?s)line 1, .*Nur in b/ggml"):
        taken(f"Nur in b/ggml: a.txt.\ndiff -ru a/{KERNELS} b/{KERNELS}\n{PLAIN}")


@pytest.mark.parametrize(
    ("option", "files", "line"),
    [
        ("-ru", {"a.txt": "first\n"}, "Only in new: a.txt"),
        ("-ru", {"windows.bat": None}, "Only in old: windows.bat"),
        ("-ruN", {"a.bin": "\0"}, "Binary files old/a.bin and new/a.bin differ"),
        ("-rc", {}, f"diff -rc old/{KERNELS} new/{KERNELS}"),
        ("-rU0", {}, "@@ -3 +3 @@"),
    ],
)
@pytest.mark.thorough
def test_what_diff_leaves_out_is_refused_and_nothing_changes(mini, cli, tmp_path, option, files, line):
    two_folders(tmp_path, FAST | files)
    write(tmp_path, {"x.diff": (text := output_of(tmp_path, "diff", option, "old", "new").decode())})
    before = snapshot(mini.root)
    said = cli(mini.root, "carry", "--patch", tmp_path / "x.diff", "--no-check", "--json", expect=1).stdout
    assert all(part in json.loads(said)["error"] for part in naming(text, line)), said
    assert snapshot(mini.root) == before


@pytest.mark.parametrize("command", [["apply"], ["carry", "--refit", "--no-check"]], ids=["apply", "refit"])
@pytest.mark.parametrize(("diff", "line"), LOSSY.values(), ids=LOSSY)
@pytest.mark.thorough
def test_a_stored_patch_that_git_am_would_misread_is_refused(mini, cli, command, diff, line):
    write(mini.root, {"carried/0010-mine/0001-mine.patch": HEADERS + diff})
    said = cli(mini.root, *command, expect=1).stderr
    assert all(part in said for part in ("0001-mine.patch", *naming(HEADERS + diff, line))), said


@pytest.mark.thorough
def test_a_stored_patch_may_have_a_diffstat_and_a_signature(mini, cli):
    branch(mini.upstream, "topic", (ALICE, "fast\n\nOnly in debug: asserts", FAST))
    patch = git(mini.upstream, "format-patch", "--stdout", "--base=b100", "b100..topic")
    write(mini.root, {"carried/0010-mine/0001-mine.patch": f"{patch}\n\n\n"})
    cli(mini.root, "apply")
    assert (mini.tree / KERNELS).read_text() == FAST[KERNELS]
