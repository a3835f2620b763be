import re
import subprocess

import pytest

from support.tools import tool

# The first major version of each action that runs on Node 24. GitHub's runners have dropped Node 20.
FIRST_ON_NODE_24 = {"actions/cache": 5, "actions/checkout": 5, "actions/setup-python": 6, "actions/upload-artifact": 6}


@pytest.fixture
def workflows(checkout):
    found = sorted(checkout.root.glob(".github/workflows/*.yml"))
    assert found
    return found


def test_actionlint_accepts_every_workflow(checkout, workflows):
    done = subprocess.run([tool("actionlint"), *workflows], cwd=checkout.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_action_runs_on_node_24(workflows):
    used = {pair for path in workflows for pair in re.findall(r"uses: *(\S+)@v?(\w+)", path.read_text())}
    assert {action for action, _ in used} == FIRST_ON_NODE_24.keys()
    assert [(action, major) for action, major in used if int(major) < FIRST_ON_NODE_24[action]] == []
