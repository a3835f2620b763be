"""Random runs of commands on real git, with a user who edits, and kills the tool, between them and during them.

Each edit writes a new word. Each command runs in a fork of this process, which counts its calls of git and its renames
and removals. At one of those the user saves a file, or the process is killed.
"""

import os
import random
import re
import shlex
import shutil
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import pytest
from invoke import Program

from llama_suffix.core.files import write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.series.patch_folder import inputs_hash
from llama_suffix.series.worktree import WorkTree
from llama_suffix.stack import bisection, carry, releases, undo, upgrade  # noqa: F401 (loaded once, before the forks)
from llama_suffix.stack.export import export, generate
from llama_suffix.tasks import collection

from support.carrying import assert_plain_git_am_agrees, rebase_tree, stored
from support.miniature import NUMBERED, commit, git, replace_in, snapshot, write

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it kills a fork of the test's process")

COMMANDS_IN_A_RUN = 20
SEEDS = 8 * int(os.environ.get("LLAMA_TEST_FUZZ_FACTOR", "1"))
LIKE = "a\nb\nc\n"  # each function of like.txt has this twice, so a hunk fits any of them
WORD = re.compile(r"word\d+x")


def run(root, arguments, moment=None, event=None):
    """Returns the exit code and the output. `event` happens just before that step of the command, if it has so many."""
    log = root.parent / "output.txt"
    if (child := os.fork()) == 0:
        sys.stdout = sys.stderr = log.open("w", buffering=1, encoding="utf-8")
        steps, code = Counter(), 0

        def counted(real, kind):
            def step(*args, **options):
                steps[kind] += 1
                if moment == (kind, steps[kind]):
                    event(args[-1])
                return real(*args, **options)

            return step

        Repo.run, os.replace, os.unlink = (
            counted(Repo.run, "git"),
            counted(os.replace, "file"),
            counted(os.unlink, "file"),
        )
        try:
            os.chdir(root)
            Program(namespace=collection()).run(["invoke", *arguments])
        except SystemExit as stop:
            code = stop.code
        except BaseException:
            traceback.print_exc()
        os._exit(code)
    code, said = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), log.read_text(encoding="utf-8")
    assert "Traceback" not in said, said
    return code, said


def append(path, text, busy):
    """An edit in the instant between the tool's last look at a file and its rename is beyond any program."""
    if path.parent.exists() and str(path) != str(busy):
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
        return True
    return False


class User:
    def __init__(self, mini, seed):
        self.mini, self.random = mini, random.Random(seed)
        self.said, self.count, self.regained = "", 0, set()
        self.diary = mini.root.parent / "words.txt"  # a file, since the edits during a command are made in its process
        self.diary.touch()

    def word(self):
        self.count += 1
        return f"word{self.count}x"

    def an_edit(self):
        word, mini = self.word(), self.mini
        kind = self.random.choice(
            ["new", "saved", "committed", "fixup", "patch", "patch", "patch", "comment", "merge tree"]
        )
        commented = mini.root / self.random.choice(["fork.toml", "templates/options.toml", "patches/series"])
        patch = self.random.choice([path for path in stored(mini) if b"\n+word" in path.read_bytes()] or [None])

        function = self.random.randrange(6)

        def edit(busy=None):
            if kind == "patch":
                if done := patch and patch.exists() and str(patch) != str(busy) and b"\n+word" in patch.read_bytes():
                    patch.write_bytes(patch.read_bytes().replace(b"\n+word", f"\n+{word} word".encode(), 1))
            elif kind == "fixup":
                if done := (mini.tree / "like.txt").exists() and git(mini.tree, "log", "--grep=^alike$", "--format=%h"):
                    replace_in(mini.tree / "like.txt", f"f{function}\n" + LIKE, f"f{function}\n{LIKE}{word}\n")
                    git(mini.tree, "commit", "--message=fixup! alike", "like.txt")
            elif kind == "comment":
                done = append(commented, f"# {word}\n", busy)
            elif kind == "merge tree":
                done = (rebase_tree(mini) / "notes.txt").exists() and append(
                    rebase_tree(mini) / "notes.txt", word, busy
                )
            else:
                done = append(mini.tree / ("ggml/kernels.txt" if kind == "saved" else f"{word}.txt"), f"{word}\n", busy)
                if kind == "committed":
                    commit(mini.tree, f"add file {word[4:-1]}", {})
            if done:
                append(self.diary, f"{word} {kind}\n", None)

        return edit

    def a_command(self):
        mini, pick = self.mini, self.random.choice
        if stopped := mini.project.workspace.stopped_command():
            how = pick(["--continue", "--continue", "--continue", "--skip", "--abort"])
            self.resolve()
            return [stopped, how, "--no-check"]
        tree = WorkTree(mini.tree)
        if tree.pending_work() and self.random.random() < 0.8:
            if self.random.random() < 0.3:
                return pick([["apply", "--force"], ["export", "--force"]])
            if tree.contents().edited:
                commit(mini.tree, f"save {self.word()[4:-1]}", {})
            return ["export"]
        word = self.word()
        write(mini.root.parent, {"fix.diff": f"--- /dev/null\n+++ b/{word}.txt\n@@ -0,0 +1 @@\n+word of theirs\n"})
        items = [path.name[5:] for path in sorted(mini.root.glob("carried/*"))]
        rebases = [["rebase", "--onto", tag] for tag in ("b100", "b101", "b102", "b102")]
        carries = [["carry", "--patch", "../fix.diff", "--name", f"fix{self.count}"]]
        carries += [["carry", action, pick(items)] for action in ("--update", "--drop") if items]
        merging = [[*each, "--no-check"] for each in (*rebases, *carries, ["upgrade", "--yes"])]
        return pick([*merging, ["export", "--force"], ["generate"], ["undo"], ["undo", "--force"], ["undo", "--force"]])

    def resolve(self):
        notes = rebase_tree(self.mini) / "notes.txt"
        if notes.exists() and "<<<<<<<" in notes.read_text() and self.random.random() < 0.8:
            word = self.word()
            notes.write_text(re.sub(r"<{7} .*\n|={7}\n|>{7} .*\n", "", notes.read_text()) + f"{word}\n")
            append(self.diary, f"{word} resolution\n", None)

    def take_a_turn(self):
        while self.random.random() < 0.4:
            self.an_edit()()
        arguments = self.a_command()
        moment = self.random.choice([("git", self.random.randint(1, 130)), ("file", self.random.randint(1, 25))])
        event = self.random.choice([None, None, self.an_edit(), lambda _: os.kill(os.getpid(), signal.SIGKILL)])
        words_before, tree_before = self.diary.read_text(), git(self.mini.tree, "rev-parse", "HEAD^{tree}")
        code, said = run(self.mini.root, arguments, event and moment, event)
        self.said += said
        print(f"$ {' '.join(arguments)} -> {code} at {moment}\n{said}")
        is_undisturbed = code == 0 and self.diary.read_text() == words_before
        if is_undisturbed and arguments[0] == "export" and not re.search("Finishing|is kept", said):
            assert (
                git(self.mini.tree, "diff", tree_before, "HEAD", "--", ":!common/engine.cpp") == ""
            )  # which is generated
        has_written = "takes this back" in said and "--abort" not in arguments
        self.check_the_tree(
            must_follow=is_undisturbed and has_written and not re.search("stays behind|Finishing", said)
        )
        if not self.mini.project.journal.is_unfinished:
            self.check_the_words()

    def check_the_tree(self, *, must_follow):
        """Whenever the tool takes the work tree for up to date, plain `git am` agrees."""
        project, applied = self.mini.project, WorkTree(self.mini.tree).applied()
        follows = not project.journal.is_unfinished and applied.complete and applied.inputs_hash == inputs_hash(project)
        follows = follows and applied.source.satisfies(project.pin, None)
        if follows and applied.tip == git(self.mini.tree, "rev-parse", "HEAD"):
            assert_plain_git_am_agrees(self.mini)
        else:
            assert not must_follow

    def check_the_words(self):
        lost = set(WORD.findall(self.diary.read_text())) - self.in_the_project(self.mini) - self.regained
        for words in self.by_named_commands() if lost else []:
            self.regained |= words
            if not (lost := lost - words):
                break
        assert not lost, self.diary.read_text()

    def in_the_project(self, mini):
        texts = [*snapshot(mini.root).values()]
        trees = [mini.tree, rebase_tree(mini)] if (rebase_tree(mini) / ".git/HEAD").exists() else [mini.tree]
        for tree in trees:
            texts += [data for name, data in snapshot(tree).items() if not name.startswith(".git/")]
        if mini.project.workspace.stopped_command():
            texts.append((Repo(rebase_tree(mini)).attempt("log", "-p") or "").encode())
        return set(WORD.findall(b"\n".join(texts).decode(errors="replace") + git(mini.tree, "log", "-p")))

    def by_named_commands(self):
        """The words that each command in the output gives back. An undo is tried on a copy."""
        for command in reversed(re.findall(r"is kept: git (.*)", self.said)):
            _, tree, *arguments = shlex.split(command)
            yield set(WORD.findall(Repo(Path(tree)).attempt(*arguments) or ""))
        for command in reversed(re.findall(r"`invoke (undo --change \d+)`", self.said)):
            copy = self.mini.copy_to(self.mini.root.parent.with_name("copy"))
            if stopped := copy.project.workspace.stopped_command():
                run(copy.root, [stopped, "--abort"])
            assert run(copy.root, [*command.split(), "--force"])[0] == 0
            words = set(WORD.findall(b"\n".join(snapshot(copy.root).values()).decode(errors="replace")))
            shutil.rmtree(copy.root.parent)
            yield words


@pytest.fixture
def lively(mini, tmp_path, monkeypatch):
    """Upstream has a release that fits and one that conflicts, and a newer llama-suffix is installed."""
    write_atomic(mini.root / releases.RECORD, releases.record_of(releases.files_under(mini.root)))
    newer = mini.copy_to(tmp_path / "newer")
    replace_in(newer.root / "templates/options.toml", "default = 8", "default = 9")
    replace_in(newer.patches[1], "+a cache", "+a better cache")
    generate(newer.project, None)
    monkeypatch.setattr(releases, "installed", lambda: releases.files_under(newer.root))
    mini.release("b101", "nearby", {"notes.txt": NUMBERED.replace("line 7\n", "line seven\n")})
    mini.release("b102", "conflicting", {"notes.txt": NUMBERED.replace("line 30\n", "line thirty\n")})
    functions = "".join(f"f{number}\n{LIKE}{LIKE}" for number in range(6))
    commit(mini.tree, "alike", {"like.txt": functions})
    commit(mini.tree, "shift them", {"like.txt": "".join(f"header {number}\n" for number in range(7)) + functions})
    commit(mini.tree, "mine", {"mine.txt": "word of mine\n"})
    export(mini.project)
    return mini


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.thorough] * (n > 0)) for n in range(SEEDS)])
def test_every_word_is_in_the_project_or_a_named_command_gives_it_back(lively, seed):
    user = User(lively, seed)
    for _ in range(COMMANDS_IN_A_RUN):
        user.take_a_turn()
    if stopped := lively.project.workspace.stopped_command():
        user.said += run(lively.root, [stopped, "--abort"])[1]
    code, said = run(lively.root, ["apply", "--force"])
    user.said, user.regained = user.said + said, set()
    user.check_the_words()
    assert [name for name in snapshot(lively.root) if "partial" in name or "journal" in name] == []
    if code == 0:
        assert_plain_git_am_agrees(lively)
    else:  # a patch that was edited after a kill is kept, though it may not fit what the killed command wrote
        assert "keeps your version" in user.said, said
