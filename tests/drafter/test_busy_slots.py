"""On a hybrid model, drafts of unequal length split a step into passes that each read all the weights."""

import sys
from pathlib import Path
from statistics import fmean

import pytest

import support
from support.drafting import WITH_MTP
from support.passes import steps_of
from support.windows_programs import compile_source

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="the clock is an ELF library")]


@pytest.fixture(autouse=True)
def card_clock(served_project, staged_server, tmp_path, monkeypatch):
    source = Path(support.__file__).with_name("card_clock.cpp").read_text()
    flags = ("-shared", "-fPIC", f"-I{served_project.workspace.tree}/ggml/include")
    monkeypatch.setenv("LD_PRELOAD", str(compile_source("c++", tmp_path / "clock.so", source, *flags)))


@pytest.mark.parametrize("busy", [2, 4, 8])
def test_suffix_makes_as_few_passes_as_mtp_alone(staged_server, tiny_model, tmp_path, busy):
    def passes_a_step(*flags):
        steps = steps_of(staged_server, tiny_model, flags, tmp_path / "server.log", busy)
        full = [step for step in steps if len(step.slots) == busy]
        assert len(full) >= 20
        assert fmean(min(step.slots) for step in full) > 1.5  # with no drafts there would be nothing to split
        return fmean(len(step.passes) for step in full)

    limit = passes_a_step("--spec-type", "draft-mtp") + 0.1
    ours = {policy: passes_a_step(*WITH_MTP, "--spec-suffix-policy", policy) for policy in ("cost", "fixed")}
    assert {policy: passes for policy, passes in ours.items() if passes > limit} == {}
