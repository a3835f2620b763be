"""Measuring a cost profile: exactly on a stand-in whose times are known, and for its form on a real server."""

import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.llama.client import KEY_VARIABLE
from llama_suffix.llama.server import serve
from llama_suffix.llama.tiny_model import Shape, write_model
from llama_suffix.replay import cost_probe
from llama_suffix.replay.cost_probe import BATCH_SIZES, measure_profile
from llama_suffix.replay.cost_profiles import choose_profile, store_profile

from support.drafting import SUFFIX, WITH_MTP, statistics
from support.tiny_variants import write_counter

SWITCH_MS, CHECKPOINT_MS, MTP_MS = 2, 30, 9
GENERATED = 7


def jumping_ms(size):
    return 60 + 5 * size if size <= 8 else 500 + size


@dataclass
class Machine:
    is_hybrid: bool = True
    drafters: str = "draft-mtp"
    suffix_statistics: dict = field(default_factory=dict)
    failing: range = range(0)  # the requests that a proxy answers with 502

    requests: int = 0
    cached: list = field(default_factory=list)
    last_size: int = 0

    def decode(self, size):
        is_switch, self.last_size = size != self.last_size, size
        return jumping_ms(size) + is_switch * SWITCH_MS

    def complete(self, prompt, count):
        new = len(prompt) - (len(self.cached) if prompt[: len(self.cached)] == self.cached else 0) or len(prompt)
        self.cached = [*prompt, *[GENERATED] * (count - 1)]
        batches = [new - 4, 4] if new > 4 and self.is_hybrid else [new]
        prompt_ms = 0
        for size in batches:
            self.last_size *= len(batches) == 1  # the first part has no output, which makes it another shape
            prompt_ms += self.is_hybrid * CHECKPOINT_MS + self.decode(size)
        timings = {"prompt_n": new, "prompt_ms": prompt_ms, "predicted_n": count}
        if count == 2:
            timings |= {"predicted_ms": self.decode(1)}
        if count == 64:
            timings |= {"draft_n": 63, "draft_n_accepted": 42, "predicted_ms": 21 * (MTP_MS + jumping_ms(4))}
        marks = [len(prompt) - sum(batches[done:]) for done in range(len(batches) + 1)]
        return [
            *({"prompt_progress": {"processed": mark}, "tokens": [0]} for mark in marks),
            *[{"tokens": [GENERATED]}] * count,
            {"timings": timings, "generation_settings": {"speculative.types": self.drafters}},
        ]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps([{"speculative_suffix": self.server.machine.suffix_statistics}]))

    def do_POST(self):
        machine, body = self.server.machine, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        machine.requests += 1
        if self.headers["Authorization"] != "Bearer key":
            self.answer(401)
        elif machine.requests in machine.failing:
            self.answer(502)
        else:
            is_text = self.path == "/tokenize"
            events = [{"tokens": [1, 2, 3]}] if is_text else machine.complete(body["prompt"], body["n_predict"])
            self.answer(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events))

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(cost_probe, "_PAUSES", (0, 0))

    def measure(key="key", **traits):
        monkeypatch.setenv(KEY_VARIABLE, key)
        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            server.machine = Machine(**traits)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                return measure_profile(f"http://127.0.0.1:{server.server_port}/v1/", 128)
            finally:
                server.shutdown()

    return measure


@pytest.mark.parametrize("is_hybrid", [True, False])
def test_batches_are_told_from_checkpoints_and_from_changes_of_size(measured, is_hybrid):
    profile = measured(is_hybrid=is_hybrid)
    assert profile.verify_ms == {size: jumping_ms(size) for size in BATCH_SIZES}
    assert (profile.switch_ms, profile.mtp_tokens, profile.mtp_draft_ms) == (SWITCH_MS, 3, MTP_MS)
    assert (profile.rollback_window, profile.checkpoint_ms) == ((3, CHECKPOINT_MS) if is_hybrid else (None, 0))


@pytest.mark.parametrize(("drafters", "is_steered"), [("draft-mtp", True), ("draft-dflash", False), ("none", False)])
@pytest.mark.thorough
def test_only_a_drafter_that_suffix_steers_is_given_a_confidence(measured, tmp_path, drafters, is_steered):
    profile = measured(drafters=drafters)
    assert (profile.has_confidence, "assumed" in profile.what, profile.has_short_head) == (
        is_steered,
        is_steered,
        False,
    )
    store_profile(tmp_path / "costs.json", "mine", profile)
    assert choose_profile(tmp_path / "costs.json", None) == ("mine", profile)


@pytest.mark.parametrize(
    ("other_call_ms", "one_part_ms", "all_parts_ms", "expected"),
    [
        (2, 1.8, 3, (4, 0.75, 0.5)),  # 1 ms for the layer, 3 for the matrix and 0.5 for the trip
        (6, 1.8, 3, (6, 0.5, 0.5)),  # the same, where a long context makes the layer slower
        (None, 2.7, 2.5, (4, 0.5, 0)),  # noise has made the larger head the faster one
        (None, 0.8, 4.8, (4, 1, 1.6)),  # noise has made the rows dearer than the whole call
    ],
)
@pytest.mark.thorough
def test_the_short_heads_timings_give_its_share_and_its_trip(
    measured, other_call_ms, one_part_ms, all_parts_ms, expected
):
    head = {"one_part_ms": one_part_ms, "all_parts_ms": all_parts_ms, "whole_ms": 4}
    head |= {"one_part_share": 0.1, "all_parts_share": 0.5}
    profile = measured(
        drafters="suffix,draft-mtp", suffix_statistics={"other_call_ms": other_call_ms, "short_head": head}
    )
    assert (profile.mtp_draft_ms / 3, profile.mtp_head_share, profile.head_trip_ms) == pytest.approx(expected)


def test_the_guess_of_n_max_is_owned_up_to(measured, capsys):
    measured(drafters="ngram-mod,draft-mtp")
    assert "length of a draft was 3. That is taken for n-max" in " ".join(capsys.readouterr().err.split())


def test_a_wrong_key_is_named(measured):
    with pytest.raises(Failure, match="API key"):
        measured(key="wrong")


def test_one_502_changes_nothing_and_many_are_blamed_on_the_proxy(measured):
    assert measured(failing=range(20, 21)) == measured()
    with pytest.raises(Failure, match="proxy keeps answering"):
        measured(failing=range(20, 1000))


@pytest.fixture
def start(either_server, tmp_path):
    def started(model, *flags):
        flags = [*map(str, flags), "-c", "1024", "-np", "1", "-t", "1", "-lv", "4", "--cache-ram", "0"]
        return serve(either_server, model, flags, tmp_path / "server.log")

    return started


@pytest.mark.real
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_real_server(start, tiny_model, tmp_path, is_hybrid):
    setup = (tiny_model, "--spec-type", "draft-mtp") if is_hybrid else (write_counter(tmp_path / "counter.gguf"),)
    with start(*setup) as server:
        profile = measure_profile(server.url, 128)
    assert tuple(profile.verify_ms) == BATCH_SIZES
    assert (profile.mtp_tokens, profile.rollback_window) == ((3, 3) if is_hybrid else (0, None))
    assert (profile.has_confidence, profile.has_short_head) == (is_hybrid, False)

    # A switch is the difference between two kinds of request. One must build both its graphs, and the other neither.
    totals = [int(count) for count in re.findall(r"graphs reused = +(\d+)", server.log_text())]
    reused = [after - before for before, after in itertools.pairwise(totals)]
    assert "02" * 10 in "".join(map(str, reused))


@pytest.mark.real
def test_the_hint_of_costs_replays_with_the_new_profile(staged_server, tiny_model, checkout, cli, follow, tmp_path):
    with serve(staged_server, tiny_model, ["-c", "1024", "-np", "1", "-t", "1"], tmp_path / "server.log") as server:
        done = cli(tmp_path, "costs", "--url", server.url, "--context", 128, "--out", tmp_path / "my costs.json")
    assert "under measured" in follow(checkout.root, done).stdout


@pytest.mark.real
def test_a_server_with_suffix_is_given_no_mtp_and_taught_no_reply(start, tmp_path):
    with start(write_counter(tmp_path / "counter.gguf"), *SUFFIX) as server:
        profile = measure_profile(server.url, 128)
        assert (profile.mtp_tokens, statistics(server)["cache_tokens"]) == (0, 0)


@pytest.mark.real
def test_a_new_server_that_steers_mtp_with_no_short_head_gives_its_own_timing(start, tiny_model):
    with start(tiny_model, *WITH_MTP, "--spec-draft-head-percent", 100) as server:
        profile = measure_profile(server.url, 128)
        assert profile.mtp_draft_ms == pytest.approx(3 * statistics(server)["other_call_ms"], abs=0.01)
    assert (profile.has_confidence, profile.has_short_head) == (True, False)


@pytest.mark.real
def test_a_server_with_the_fixed_rule_is_measured_like_stock(start, tiny_model):
    with start(tiny_model, *WITH_MTP, "--spec-suffix-policy", "fixed", "--spec-draft-n-max", 5) as server:
        profile = measure_profile(server.url, 128)
    assert (profile.mtp_tokens, profile.rollback_window) == (5, 5)


@pytest.mark.real
def test_a_server_that_hides_its_slots_is_refused_at_once(start, tiny_model):
    with start(tiny_model, *WITH_MTP, "--no-slots") as server, pytest.raises(Failure, match="/slots, which answers"):
        measure_profile(server.url, 128)
    assert server.log_text().count("graphs reused") == 1


@pytest.mark.real
def test_a_server_with_a_short_head_gives_its_timings(start, tmp_path):
    write_model(tmp_path / "wide.gguf", "Q8_0", Shape(vocabulary=60_000))
    with start(tmp_path / "wide.gguf", *WITH_MTP) as server:
        profile = measure_profile(server.url, 128)
        head = statistics(server)["short_head"]
    assert 0 < head["one_part_share"] < head["all_parts_share"] < 0.45
    assert profile.has_short_head

    # At the middle of the two sizes, replay saves what the server saved.
    missing = 1 - (head["one_part_share"] + head["all_parts_share"]) / 2
    saved_ms = profile.mtp_draft_ms / profile.mtp_tokens * profile.mtp_head_share * missing - profile.head_trip_ms
    measured_ms = head["whole_ms"] - (head["one_part_ms"] + head["all_parts_ms"]) / 2
    assert saved_ms == pytest.approx(min(measured_ms, head["whole_ms"] * missing), abs=0.01 * profile.mtp_draft_ms)
