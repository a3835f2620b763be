"""ci/weekly.py, started as a scheduler starts it: in another folder, with no terminal."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from llama_suffix.measure.runs import all_runs

from support.chat_logs import user
from support.lab import Lab, wait_for
from support.miniature import NUMBERED, replace_in, snapshot
from support.weekly import SHIPPED, github_fixture, release, set_up_for_the_line  # noqa: F401

pytestmark = pytest.mark.thorough
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the servers are shell scripts here")

# The miniature has no server, so a scripted one takes the place of what would be compiled.
NO_COMPILER = """
import shutil
from llama_suffix.build import new_stage, pipeline
from support.stages import staged

def make_stage(plan):
    name = "ours" if plan.applied.series_hash else "unpatched"
    folder = plan.project.workspace.stages / f"{plan.project.pin.name}-{name}"
    shutil.copytree(plan.project.root / name, folder, dirs_exist_ok=True)
    smoke = {"drafters": {}}
    return staged(folder, tag=plan.project.pin.tag, series_hash=plan.applied.series_hash, smoke=smoke)

new_stage.make_stage, pipeline._check_machine = make_stage, lambda *_: None
"""


@pytest.fixture
def conflicting(mini):
    shutil.copytree(SHIPPED, mini.root / "ci")
    Lab(mini.root)  # which names a model
    mini.release("b101", "rewrite the notes", {"notes.txt": NUMBERED.replace("line 30\n", "line thirty\n")})
    return mini


def run_script(mini):
    """Returns the answer, after checking that nothing else has changed."""
    before, script = snapshot(mini.root), mini.root / "ci" / "weekly.py"
    done = subprocess.run([sys.executable, script], cwd=mini.upstream, stdin=subprocess.DEVNULL, capture_output=True)
    after = snapshot(mini.root)
    assert (done.returncode, after.pop("weekly-answer.txt"), after) == (1, done.stdout, before), done.stderr
    return done.stdout.decode()


def test_a_rebase_that_stops_is_taken_back(conflicting):
    answer = run_script(conflicting)
    assert ("the project is as it was" in answer, "notes.txt" in answer, "--continue" in answer) == (True, True, False)
    assert conflicting.project.workspace.stopped_command() is None


def test_the_owners_stopped_rebase_is_left_alone(conflicting, cli):
    cli(conflicting.root, "rebase", "--onto", "b101", expect=1)
    assert "Nothing was run." in run_script(conflicting)
    assert conflicting.project.workspace.stopped_command() == "rebase"


@pytest.fixture
def owner(mini, github, tmp_path, monkeypatch):
    """A miniature project beside a llama-swap, with a newer upstream that its patches fit."""
    lab = Lab(mini.root)
    shutil.copytree(SHIPPED.parent / "templates" / "reports", mini.root / "templates" / "reports")
    with lab.cleanup:
        set_up_for_the_line(lab)
        lab.configure(build={"profile": "cpu"})
        replace_in(mini.root / "ci" / "bench.toml", "n_max = [5]", "n_max = []")
        (mini.root / "ci" / "gate.toml").write_text("workloads = ['json']\nmax_tokens = 8\nlaunches = 2\n")
        lab.server("ours", factors={"suffix,": 1.5})
        lab.server("unpatched", speed=1.1)
        mini.release("b101", "add a kernel", {"ggml/new.txt": "new\n"})
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(NO_COMPILER)
        paths = [tmp_path / "site", SHIPPED.parent, SHIPPED.parent / "tests"]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
        yield lab


def started(owner):
    hears = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "start_new_session": True}
    argv = [sys.executable, owner.root / "ci" / "weekly.py"]
    return subprocess.Popen(argv, cwd=owner.root.parent, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, **hears)


def answer_of(owner, script):
    printed = script.communicate()[0].decode()
    assert printed == (owner.root / "weekly-answer.txt").read_text(encoding="utf-8")
    return printed


@on_linux
def test_it_moves_the_pin_goes_on_after_ctrl_c_and_answers(owner, mini, github):
    swap = owner.swaps[0]
    config = swap.config.read_bytes()
    release(owner, github, "b101", fault="hang")
    script = started(owner)
    wait_for(lambda: (owner.root / "hanging").exists() or script.poll() is not None)
    os.killpg(script.pid, signal.SIGINT)
    assert "The pin moved from b100 to b101.\nThere is no answer.\nInterrupted." in answer_of(owner, script)
    assert (script.returncode, swap.history[-1], owner.survivors()) == (1, "load prod", [])

    owner.server("b101", speed=1.2)
    mini.release("b102", "add another", {"ggml/newer.txt": "newer\n"})
    release(owner, github, "b102")
    answer = answer_of(owner, script := started(owner))
    for words in ("The official release b101 with", "The newest release is b102", "The fork wins.\n", " promote`"):
        assert words in answer
    assert [(run.kind, run.pin) for run in all_runs(owner.project)] == [(k, "b101") for k in ("bench", "tune", "gate")]
    assert (script.returncode, swap.history[-1], swap.config.read_bytes()) == (0, "load prod", config)
    assert not (owner.project.workspace.root / "unfinished-line.txt").exists()


@on_linux
def test_with_no_release_it_builds_the_pin_unpatched_and_saves_new_captures(owner, github):
    release(owner, github, "b101")
    del github.routes["/storage"]
    (captures := owner.project.workspace.root / "captures").mkdir()
    owner.swaps[0].request("POST", "/v1/chat/completions", json={"model": "prod", "messages": [user("Hello.")]})
    answer = answer_of(owner, started(owner))
    assert "Stock b101 (built here) with its best flags" in answer
    assert "The newest official release was not to be had" in answer
    assert (owner.project.workspace.nested("stock").tree / "ggml" / "new.txt").exists()
    assert len(list(captures.glob("prod/*/*"))) == 1
