"""Invoke accepts --dry after every command, so every command must change nothing or refuse it."""

import pytest

from llama_suffix.tasks import collection

from support.miniature import everything_under, write

RUNS_AS_USUAL = {"status", "doctor", "runs", "report", "clean"}
ARGUMENTS = {
    "apply": ["--force"],
    "clean": ["--all", "--cache"],
    "compare": ["1", "2"],
    "corpus": ["--from", "fork.toml"],
    "doctor": ["--profile", "graft"],
    "init": ["--folder", "new"],
    "rebase": ["--onto", "b100"],
    "report": ["1"],
}


@pytest.mark.parametrize("name", sorted(collection().task_names))
def test_dry_changes_nothing(mini, cli, tmp_path, name):
    write(mini.root, {".work/logs/build-cpu.log": ""})
    before = everything_under(tmp_path)
    done = cli(mini.root, name, *ARGUMENTS.get(name, []), "--dry", expect=None)
    assert everything_under(tmp_path) == before
    assert ("cannot be run with --dry" in done.stderr) == (name not in RUNS_AS_USUAL)


def test_a_dry_clean_lists_what_the_real_one_removes(mini, cli):
    listed = cli(mini.root, "--dry", "clean", "--all").stdout
    assert f"would remove {mini.tree}" in listed
    assert cli(mini.root, "clean", "--all").stdout == listed.replace("would remove", "removed")
