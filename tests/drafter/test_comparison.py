"""--spec-suffix-compare in the real server."""

import os
import re
import shutil

import pytest

from llama_suffix.llama.server import ServerFailure, serve
from llama_suffix.measure.live import live_at

from support.drafting import EAGER, PROMPTS, SUFFIX, WITH_MTP, complete, complete_all, statistics
from support.lab import wait_for
from support.tiny_variants import CYCLE, ring

pytestmark = pytest.mark.real

COMPARE = "--spec-suffix-compare"


def drafts(server):
    replies = [complete(server, prompt, 150) for prompt in PROMPTS * 2]
    return [(reply["tokens"], reply["drafted"], reply["accepted"]) for reply in replies]


def stock_requests_after_one_more(server, saved):
    """Waits until the counts are in the file `saved`, so that the next server finds them."""
    before = saved.exists() and saved.read_bytes()
    complete(server, PROMPTS[0], 20)
    wait_for(lambda: saved.exists() and saved.read_bytes() != before)
    return live_at(server.url).stock["requests"]


@pytest.mark.parametrize(
    ("stock", "ours"),
    [
        ((), ()),
        (("--spec-draft-n-max", 2), ("--spec-draft-n-max", 2)),
        (
            ("--spec-draft-n-max", 9, "--spec-draft-p-min", 0.01),
            (f"{COMPARE}-n-max", 9, f"{COMPARE}-p-min", 0.01),
        ),
    ],
    ids=["default", "shared flags", "its own flags"],
)
def test_the_stock_group_drafts_as_a_server_without_suffix(start, stock, ours):
    with start("--spec-type", "draft-mtp", *stock) as server:
        expected = drafts(server)
    with start(*WITH_MTP, COMPARE, 1, *ours) as server:
        assert drafts(server) == expected
        assert statistics(server)["suffix"]["drafted"] == 0


def test_beside_a_draft_model_the_stock_group_drafts_as_stock_and_no_token_changes(start, plain, tiny_model):
    ours = ("--spec-type", "suffix,draft-simple", "-md", tiny_model, f"{COMPARE}-n-max", 5)
    with start("--spec-type", "draft-simple", "-md", tiny_model, "--spec-draft-n-max", 5) as server:
        expected = drafts(server)
    with start(*ours, COMPARE, 1) as server:
        assert drafts(server) == expected
    with start(*ours, COMPARE, 0.5) as server:
        for _ in range(8):
            assert [complete(server, prompt, 40)["tokens"] for prompt in PROMPTS] == [each[:40] for each in plain]
        result = live_at(server.url)
    assert min(result.suffix["requests"], result.stock["requests"]) > 0


@pytest.mark.parametrize("n_slots", [1, 3])
def test_changing_groups_changes_no_token(start, plain, n_slots):
    with start(*WITH_MTP, COMPARE, 0.5, "-np", n_slots) as server:
        for _ in range(24):
            assert [reply["tokens"] for reply in complete_all(server, PROMPTS, 40)] == [each[:40] for each in plain]
        result = live_at(server.url)
    assert min(result.suffix["requests"], result.stock["requests"]) > 0
    assert (result.suffix["requests"] + result.stock["requests"], result.suffix["tokens"] + result.stock["tokens"]) == (
        72,
        72 * 39,
    )


def test_the_counts_are_the_servers_own_timings_by_group(start, counter):
    with start(*SUFFIX, *EAGER, COMPARE, 0.5, model=counter) as server:
        replies = [complete(server, ring(0, CYCLE + 10), 100) for _ in range(30)]
        result = live_at(server.url)
    undrafted = [reply for reply in replies if not reply["drafted"]]
    assert (result.stock["requests"], result.stock["tokens"]) == (len(undrafted), 99 * len(undrafted))
    assert 0 < result.stock["seconds"] < 1.5 * sum(reply["timings"]["predicted_ms"] for reply in undrafted) / 1000


def test_the_counts_go_on_after_a_restart_with_the_same_flags(start, tmp_path):
    saved = tmp_path / "cache.bin.compare"

    def served(*flags):
        with start(*SUFFIX, COMPARE, 1, "--spec-suffix-cache-file", tmp_path / "cache.bin", *flags) as server:
            return stock_requests_after_one_more(server, saved)

    assert [served(), served(), served("--spec-suffix-window", 3), served()] == [1, 2, 1, 3]


def test_another_build_gets_counts_of_its_own(staged_server, tiny_model, tmp_path):
    binary = shutil.copytree(staged_server.parent, tmp_path / "stage") / staged_server.name
    flags = [*SUFFIX, COMPARE, "1", "-c", "512", "--spec-suffix-cache-file", str(tmp_path / "cache.bin")]
    saved, counted = tmp_path / "cache.bin.compare", []
    for written in (1e9, 1e9, 1.5e9):
        os.utime(binary, (written, written))
        with serve(binary, tiny_model, flags, tmp_path / "server.log") as server:
            counted.append(stock_requests_after_one_more(server, saved))
    assert counted == [1, 2, 1]


def test_it_is_off_by_default(start):
    with start(*SUFFIX) as server:
        complete(server, PROMPTS[0], 20)
        assert "compare" not in statistics(server)


def test_limits_for_a_drafter_that_is_not_there_are_refused(start):
    cause = re.escape("need draft-mtp or draft-simple")
    with pytest.raises(ServerFailure, match=cause), start(*SUFFIX, COMPARE, 0.5, f"{COMPARE}-n-max", 2):
        pass
