"""Every list of the commands leads with those of everyday use."""

import re
import subprocess
import sys

import pytest

from llama_suffix.tasks import collection

EVERYDAY = ["status", "captures", "rebase", "build", "gate", "bench", "promote", "rollback"]
SCRIPT = ["-c", "from llama_suffix.cli import main; main()"]
INSTALLED = "import sys, bootstrap as it; it.install = lambda extras: None; it.PYTHON = sys.executable; it.main()"
WAYS = {
    "llama-suffix": SCRIPT,
    "llama-suffix --help": [*SCRIPT, "--help"],
    "invoke --list": ["-m", "invoke", "--list"],
    "bootstrap.py": ["-c", INSTALLED],
    "bootstrap.py --help": ["-c", INSTALLED, "--help"],
}


@pytest.mark.parametrize("way", WAYS)
def test_the_everyday_commands_come_first_and_the_rest_follow(checkout, way):
    done = subprocess.run([sys.executable, *WAYS[way]], cwd=checkout.root, capture_output=True, text=True, check=True)
    others = sorted(set(collection().task_names) - set(EVERYDAY))
    listed = re.findall(r"(?m)^  (\S+)", done.stdout)
    assert listed[: len(EVERYDAY) + len(others)] == EVERYDAY + others


def test_the_readme_opens_with_the_same_commands(checkout):
    everyday = (checkout.root / "README.md").read_text(encoding="utf-8").split("```")[3]
    assert " ".join(re.findall(r"bootstrap\.py (.*?) +#", everyday)).replace(" --onto latest", "").split() == EVERYDAY
