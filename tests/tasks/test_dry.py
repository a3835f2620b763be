"""Invoke accepts --dry after every command, so every command must change nothing or refuse it."""

import shutil

import pytest

from llama_suffix.tasks import collection

from support.first_release import first_release
from support.miniature import everything_under, write

RUNS_AS_USUAL = {"status", "doctor", "runs", "report", "clean", "upgrade"}
FAILS_AS_USUAL = {"live", "promote", "undo"}  # there is no llama-swap here, and no change
ARGUMENTS = {
    "apply": ["--force"],
    "carry": ["--patch", "fork.toml"],
    "clean": ["--all", "--cache"],
    "compare": ["1", "2"],
    "corpus": ["--from", "fork.toml"],
    "doctor": ["--profile", "cpu"],
    "init": ["--folder", "new"],
    "rebase": ["--onto", "b100"],
    "report": ["1"],
    "status": ["--behind", "--source", "git"],
}
QUICK = {"apply", "clean", "promote", "rebase", "undo", "upgrade"}
COMMANDS = [
    pytest.param(name, marks=[pytest.mark.thorough] * (name not in QUICK)) for name in sorted(collection().task_names)
]


@pytest.mark.parametrize("name", COMMANDS)
def test_dry_changes_nothing(mini, cli, tmp_path, name):
    write(mini.root, {".work/logs/build-cpu.log": ""})
    shutil.copytree(first_release(tmp_path) / ".work" / "runs", mini.project.workspace.root / "runs")
    before = everything_under(tmp_path)
    done = cli(mini.root, name, *ARGUMENTS.get(name, []), "--dry", expect=0 if name in RUNS_AS_USUAL else 1)
    assert everything_under(tmp_path) == before
    assert ("cannot be run with --dry" in done.stderr) == (name not in RUNS_AS_USUAL | FAILS_AS_USUAL)


def test_a_dry_clean_lists_what_the_real_one_removes(mini, cli):
    listed = cli(mini.root, "--dry", "clean", "--all").stdout
    assert f"would remove {mini.tree}" in listed
    assert cli(mini.root, "clean", "--all").stdout == listed.replace("would remove", "removed")
