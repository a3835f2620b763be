"""Long drafts on a stand-in for a SYCL card, which ends the server where the real back end would."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server import serve
from llama_suffix.llama.tiny_model import Shape, write_model

from support import card_stand_in
from support.drafting import EAGER, PROMPTS, WITH_MTP, complete, complete_all, statistics, token_file

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is an ELF library")]

FULL = {"STAND_IN_FREE_MIB": "900"}
TAKEN = "the stand-in takes scratch memory"


@pytest.fixture(scope="module")
def on_a_card(served_project, staged_server, tiny_model, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("card")
    stage = Path(shutil.copytree(staged_server.parent, folder / "stage"))
    card_stand_in.install(served_project, stage)
    corpus = token_file(
        folder / "corpus.bin", [token for each in zip(PROMPTS, plain, strict=True) for token in each[0] + each[1]]
    )
    common = ["-c", 2048, "-t", 1, "-ngl", 99, "--fit", "off", "-lv", 5, *WITH_MTP, "--spec-suffix-corpus", corpus]

    def started(env, *flags, model=tiny_model):
        argv = [str(each) for each in (*common, *flags)]
        return serve(stage / staged_server.name, model, argv, folder / "server.log", env=bare_environment(env))

    return started


def longest_draft(server):
    return max(map(int, re.findall(r"accepted +\d+/ *(\d+) draft tokens", server.log_text())))


def test_with_room_the_memory_is_taken_at_start_and_drafts_are_long(on_a_card):
    with on_a_card({}, "-np", 1, *EAGER) as server:
        assert TAKEN in server.log_text()
        complete(server, PROMPTS[0], 100)
        own = statistics(server)["suffix"]
    assert own["accepted"] > 7 * own["drafts"]
    assert "drafts are limited" not in server.log_text()


def test_short_drafts_of_several_slots_need_the_memory_too(on_a_card):
    with on_a_card({}, "-np", 4, "--spec-suffix-n-max", 3, "--backend-sampling") as server:
        assert TAKEN in server.log_text()


def test_without_room_the_server_warns_and_a_lone_request_gets_all_outputs(on_a_card):
    with on_a_card(FULL, "-np", 8, *EAGER) as server:
        assert len(complete(server, PROMPTS[0], 150)["tokens"]) == 150
    assert re.search(r"drafts are limited to 7 tokens.* 1025 MiB free on SYCL0", server.log_text())
    assert longest_draft(server) == 7


@pytest.mark.parametrize("n_direct", [24, 80])
def test_without_room_drafts_are_as_long_as_the_cards_kernels_allow(on_a_card, n_direct):
    with on_a_card(FULL | {"STAND_IN_DIRECT": str(n_direct)}, "-np", 1, *EAGER) as server:
        assert len(complete(server, PROMPTS[0], 150)["tokens"]) == 150
    assert f"drafts are limited to {n_direct - 1} tokens" in server.log_text()
    assert longest_draft(server) == n_direct - 1


def test_drafts_that_the_kernels_take_need_no_room(on_a_card):
    with on_a_card(FULL | {"STAND_IN_DIRECT": "80"}, "-np", 1, *EAGER, "--spec-suffix-n-max", 31) as server:
        complete(server, PROMPTS[0], 150)
    assert "drafts are limited" not in server.log_text()
    assert longest_draft(server) == 31


def test_with_room_the_memory_is_taken_at_start_whatever_the_kernels_allow(on_a_card):
    with on_a_card({"STAND_IN_DIRECT": "80"}, "-np", 1) as server:
        assert TAKEN in server.log_text()


@pytest.mark.parametrize(
    "flags",
    [(), ("--spec-suffix-policy", "fixed"), ("--spec-suffix-window", 0, *EAGER)],
    ids=["cost", "fixed", "window"],
)
def test_busy_slots_share_the_outputs(on_a_card, flags):
    with on_a_card(FULL, "-np", 3, *flags) as server:
        replies = complete_all(server, PROMPTS, 100)
    assert all(len(each["tokens"]) == 100 and each["accepted"] > 0 for each in replies)


@pytest.mark.parametrize(("env", "line"), [({}, r"\d+ MiB on SYCL0"), (FULL, "off, as SYCL0 has no room")])
def test_the_short_head_goes_to_the_card_only_if_there_is_room(on_a_card, tmp_path, env, line):
    write_model(tmp_path / "wide.gguf", "Q8_0", Shape(vocabulary=60_000))
    with on_a_card(env, "-np", 1, model=tmp_path / "wide.gguf") as server:
        assert complete(server, PROMPTS[0], 60)["accepted"] > 5
    assert re.search(f"short draft head: {line}", server.log_text())


SPLIT = ("-sm", "tensor", "-fa", "on")
TWO_CARDS = {"STAND_IN_CARDS": "2"}


@pytest.mark.parametrize(("flags", "card"), [((), "SYCL[01]"), (("-dev", "SYCL0"), "SYCL0")], ids=["both", "one"])
def test_the_short_head_goes_to_a_card_of_a_tensor_split(on_a_card, tmp_path, flags, card):
    write_model(tmp_path / "wide.gguf", "Q8_0", Shape(vocabulary=60_000))
    slow = TWO_CARDS | {"STAND_IN_OUTPUT_MS": "50"}
    with on_a_card(slow, *SPLIT, *flags, "-np", 1, model=tmp_path / "wide.gguf") as server:
        complete(server, [1, 777, 888], 60)  # the corpus does not have its reply, so MTP is needed
        assert statistics(server)["other"]["accepted"] > 5
    assert re.search(rf"short draft head: \d+ MiB on {card}", server.log_text())
    assert re.search(r"short draft head: \d+ of 60000 rows", server.log_text())


def test_only_the_cards_of_a_tensor_split_need_room(on_a_card):
    with on_a_card(TWO_CARDS | FULL, *SPLIT, "-dev", "SYCL1", "-np", 1) as server:
        assert re.findall(r"drafts are limited .* on (\w+)", server.log_text()) == ["SYCL1"]


def test_busy_slots_on_a_tensor_split_answer_as_with_no_drafter(on_a_card, tmp_path):
    # The tiny model's recurrent layers are too narrow for llama.cpp to divide them.
    write_model(model := tmp_path / "divisible.gguf", "F32", Shape(state=128))
    # The stand-in rounds nothing while it is slowed down.
    exact, replies = TWO_CARDS | {"STAND_IN_STEP_MS": "1"}, []
    prompts = [[*prompt, *[400] * number] for number in (0, 9, 2) for prompt in PROMPTS]
    for flags in (("--spec-suffix-n-min", 255, "--spec-draft-p-min", 1.1), EAGER):
        with on_a_card(exact, *SPLIT, "-np", 4, "-kvu", "-ctk", "f32", "-ctv", "f32", *flags, model=model) as server:
            replies.append(complete_all(server, prompts, 40))
    assert [each["tokens"] for each in replies[1]] == [each["tokens"] for each in replies[0]]
    assert sum(each["drafted"] for each in replies[0]) == 0 < min(each["accepted"] for each in replies[1])
