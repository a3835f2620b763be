import os
import subprocess
import sys

import pytest

from support.lab import lab_fixture  # noqa: F401
from support.miniature import replace_in, write
from support.stages import staged

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("second", [["clean", "--all"], ["build"]], ids=["clean", "build"])
@pytest.mark.parametrize("first", [["gate", "--baseline", "stock"], ["bench", "--skip-gate"]], ids=["gate", "bench"])
def test_a_command_waits_for_a_measurement(lab, cli_argv, first, second):
    lab.server("stock", fault="hang")
    ours = lab.server("ours", fault="hang")
    with subprocess.Popen([*cli_argv, *first, "--candidate", ours, "--workloads", "json"], cwd=lab.root) as measuring:
        try:
            lab.hanging_server()
            with subprocess.Popen([*cli_argv, *second], cwd=lab.root, stderr=subprocess.PIPE, text=True) as waiting:
                first_line = waiting.stderr.readline()
                waiting.kill()
        finally:
            measuring.kill()
    assert first_line.startswith("Waiting for another command")


def run_after_waiting(mini, argv, meanwhile):
    """The output of a process that began while this one held the lock."""
    start = {"cwd": mini.root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with mini.project.workspace.lock():
        waiting = subprocess.Popen(argv, env=os.environ | {"PYTHONUTF8": "1"}, **start)
        assert waiting.stdout.readline().startswith("Waiting for another command")
        meanwhile()
    with waiting:
        return waiting.stdout.read()


def move_the_pin(mini):
    old, new = mini.project.pin.commit, mini.release("b101", "newer", {"new.txt": "new"})
    replace_in(mini.root / "fork.toml", f'"b100"\ncommit = "{old}"', f'"b101"\ncommit = "{new}"')


def test_a_build_that_waited_works_on_the_new_pin(mini, cli_argv):
    run_after_waiting(mini, [*cli_argv, "build", "--profile", "cpu"], lambda: move_the_pin(mini))
    assert (mini.tree / "new.txt").exists()  # the miniature has no server, so the build ends after that


def test_a_pr_that_waited_works_on_the_new_pin(mini, cli_argv):
    argv = [*cli_argv, "pr", "--clone", mini.clone("behind"), "--author", "A <a@example.invalid>"]
    assert "has no b101" in run_after_waiting(mini, argv, lambda: move_the_pin(mini))


@pytest.mark.quick
def test_a_clean_that_waited_knows_the_new_settings(mini, cli_argv):
    folder = mini.project.workspace.stages / "b100-cpu-1"
    folder.mkdir(parents=True)
    staged(folder)
    settings = {"fork.local.toml": f"[gate]\nbaseline = '{folder}'\n"}
    assert "gate.baseline names it" in run_after_waiting(mini, [*cli_argv, "clean"], lambda: write(mini.root, settings))


@pytest.mark.parametrize("command", ["smoke", "build_stock"])
def test_the_others_that_waited_read_the_settings_again(mini, cli_argv, command):
    script = "from llama_suffix.build.pipeline import *; p = Project.find(); build_stock(p, p.pin, 'cpu')"
    argv = [*cli_argv, command] if command == "smoke" else [sys.executable, "-c", script]
    said = run_after_waiting(mini, argv, lambda: write(mini.root, {"fork.local.toml": "written_meanwhile = 1"}))
    assert "written_meanwhile: unknown key" in said
