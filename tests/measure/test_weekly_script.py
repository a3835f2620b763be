"""ci/weekly.py, started as a scheduler starts it: in another folder, with no terminal."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.miniature import NUMBERED, snapshot

pytestmark = pytest.mark.thorough


@pytest.fixture
def conflicting(mini):
    (mini.root / "ci").mkdir()
    shutil.copy(Path(__file__).parents[2] / "ci" / "weekly.py", mini.root / "ci")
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
