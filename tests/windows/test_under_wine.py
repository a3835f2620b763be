"""The tests marked `windows`, run by a real Windows Python with Windows's git, CMake and Ninja."""

import sys
from xml.etree import ElementTree

import pytest

from support.wine.machine import started

pytestmark = [pytest.mark.wine, pytest.mark.skipif(sys.platform != "linux", reason="needs Wine")]


def test_the_windows_branches_run_and_pass(checkout):
    with started(checkout.root, "tests") as machine:
        words = ("-m", "pytest", "-m", "windows", "--junitxml", "report.xml", "--tb", "short")
        assert machine.run(machine.venv_python, *words).returncode == 0
        cases = list(ElementTree.parse(machine.root / "report.xml").iter("testcase"))
    assert [case.get("name") for case in cases if case.find("skipped") is not None] == []
    # These files run nowhere else, so a lost marker would leave them out unseen.
    only_there = {path.stem for path in checkout.root.glob("tests/windows/native/test_*.py")}
    assert only_there
    assert only_there <= {case.get("classname").rpartition(".")[2] for case in cases}
