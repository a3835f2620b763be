import subprocess

import pytest

from support.lab import lab_fixture  # noqa: F401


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
