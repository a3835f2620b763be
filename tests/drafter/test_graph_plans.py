"""The model's graph has one topology, so the plan that is made at start serves every batch."""

import random
import re
import sys
from pathlib import Path

import pytest

import support
from support.drafting import EAGER, WITH_MTP, complete
from support.tiny_variants import FIRST_WORD, LAST_WORD
from support.windows_programs import compile_source

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="the counter is an ELF library")]

DRAFTERS = pytest.mark.parametrize("flags", [("--spec-type", "draft-mtp"), (*WITH_MTP, *EAGER)], ids=["mtp", "suffix"])


@pytest.fixture
def counted(served_project, start, tmp_path, monkeypatch):
    source = Path(support.__file__).with_name("plan_counter.cpp").read_text()
    include = f"-I{served_project.workspace.tree}/ggml/include"
    monkeypatch.setenv(
        "LD_PRELOAD", str(compile_source("c++", tmp_path / "counter.so", source, "-shared", "-fPIC", include))
    )
    return start


def plans(server):
    """The number of nodes in each plan for the model's own context, which is the first to be made."""
    found = re.findall(r"planned (\d+) nodes for (\w+)", server.log_text())
    return [int(nodes) for nodes, allocator in found if allocator == found[0][1]]


def plans_at_start(server):
    complete(server, [FIRST_WORD], 1)  # f5e6915c2 makes its last plans at the first request
    return plans(server)


def words(chance, count):
    return [chance.randrange(FIRST_WORD, LAST_WORD) for _ in range(count)]


@DRAFTERS
def test_prompts_and_drafts_need_no_new_plan(counted, flags):
    chance = random.Random(1)
    with counted(*flags, "--fit", "off", "-ub", 128) as server:
        at_start = plans_at_start(server)
        for length in (3, 1100, 1100):
            assert complete(server, words(chance, length), 30)["drafted"] > 0
    assert plans(server) == at_start != []


@DRAFTERS
def test_slots_that_displace_each_other_keep_the_topology(served_project, counted, flags):
    chance = random.Random(2)
    body = {"prompt": [words(chance, chance.choice([3, 20, 60])) for _ in range(24)], "n_predict": 40, "temperature": 0}
    with counted(*flags, "--fit", "off", "-np", 4, "-kvu") as server:
        at_start = plans_at_start(server)
        assert server.session.post(f"{server.url}/completion", json=body | {"stop": ["77", "31 "]}, timeout=120).ok
    assert set(plans(server)[len(at_start) - 1 :]) == {at_start[-1]}
    # Stock b10488 reserves too little for the states that it moves itself, and so plans again as they grow.
    if "s_copy_extra" not in (served_project.workspace.tree / "src/llama-graph.h").read_text():
        assert plans(server) == at_start
