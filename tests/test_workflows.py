import shutil
import subprocess

import pytest


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_every_workflow(checkout):
    workflows = sorted(checkout.root.glob(".github/workflows/*.yml"))
    assert workflows
    done = subprocess.run(["actionlint", *workflows], cwd=checkout.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
