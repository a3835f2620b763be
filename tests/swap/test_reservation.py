import errno
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.llama.server import Displaced, serve
from llama_suffix.measure.commands.gate import gate
from llama_suffix.measure.records import runs
from llama_suffix.swap.reservation import cards_reserved, restore_after_kill

from support import ctrl_c
from support.lab import is_alive, lab_fixture, wait_for  # noqa: F401


def reserve(lab, yes=True):
    with cards_reserved(lab.project, yes=yes):
        return dict(lab.swaps[0].states)


def test_nothing_happens_without_a_configured_llama_swap(lab):
    with cards_reserved(lab.project, yes=False) as cards:
        assert cards.undisturbed(lambda: "done", pytest.fail) == "done"


@pytest.mark.parametrize("command", [["gate"], ["bench", "--skip-gate"], ["tune", "--sweep", "kv"], ["alias", "--add"]])
def test_nothing_is_touched_without_consent(lab, cli, command):
    swap = lab.swap()
    config = swap.config.read_bytes()
    done = cli(lab.root, *command, "--from-swap", "prod", "--candidate", lab.server("ours"), expect=None)
    assert done.returncode != 0
    assert "--yes" in done.stderr
    assert (swap.history, lab.calls(), swap.config.read_bytes()) == ([], [], config)


def test_measuring_costs_through_llama_swap_needs_consent(lab, cli):
    swap = lab.swap()
    done = cli(lab.root, "costs", "--url", f"{lab.project.config.swap.url}/upstream/prod", expect=1)
    assert ("--yes" in done.stderr, swap.history) == (True, [])


@pytest.mark.parametrize(("answer", "history"), [("y", ["unload prod", "load prod"]), ("", [])])
def test_the_prompt_asks_and_the_default_is_no(lab, monkeypatch, answer, history):
    swap = lab.swap()
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    monkeypatch.setattr("builtins.input", lambda: answer)
    if history:
        reserve(lab, yes=False)
    else:
        with pytest.raises(Failure, match="consent"):
            reserve(lab, yes=False)
    assert swap.history == history


@pytest.mark.parametrize("dialect", ["changes", "total"])
def test_a_request_in_flight_is_never_cut_off(lab, dialect):
    swap = lab.swap(dialect=dialect, key="hush")
    swap.begin_request("1")
    with ThreadPoolExecutor() as pool:
        loaded_meanwhile = pool.submit(reserve, lab)
        wait_for(lambda: len(swap.listeners) >= 2 or loaded_meanwhile.done())
        assert swap.history == []
        swap.end_request("1")
        assert loaded_meanwhile.result() == {}
    assert (swap.history, swap.cut_off) == (["unload prod", "load prod"], 0)


def test_a_llama_swap_that_stays_busy_is_left_alone(lab):
    swap = lab.swap(wait_seconds=0.3)
    swap.begin_request("1")
    with pytest.raises(Failure, match="did not become idle"):
        reserve(lab)
    assert swap.history == []


def test_a_llama_swap_that_hides_its_traffic_is_left_alone(lab):
    swap = lab.swap(dialect=None)
    with pytest.raises(Failure, match="does not report requests in flight"):
        reserve(lab)
    assert swap.history == []


def test_a_wrong_key_is_named_but_not_shown(lab, monkeypatch):
    lab.swap(key="hush")
    monkeypatch.setenv("LLAMA_SWAP_API_KEY", "wrong-secret")
    with pytest.raises(Failure, match="refused the key") as raised:
        reserve(lab)
    assert "secret" not in raised.value.cause + raised.value.next_step


def test_silence_is_not_taken_for_free_cards_unless_allowed(lab):
    lab.swap().close()
    with pytest.raises(Failure, match="Nothing answers"):
        reserve(lab)
    lab.configure(swap={"allow_stopped": True})
    assert reserve(lab) == {}


def test_a_config_without_an_address_is_refused(lab):
    lab.configure(swap={"config": "swap.yaml"})
    with pytest.raises(Failure, match="not its address"):
        reserve(lab)


def test_models_on_other_devices_can_stay(lab):
    swap = lab.swap(keep_loaded=["prod"])
    swap.load("org/sandbox", together=True)
    assert reserve(lab) == {"prod": "ready"}
    assert swap.history == ["load org/sandbox", "unload org/sandbox", "load org/sandbox"]


def test_production_comes_back_after_a_failure(lab):
    swap = lab.swap()
    with pytest.raises(Failure, match="exited with 139"):
        gate(lab.project, lab.request(lab.server("ours", fault="crash"), yes=True), lab.server("stock"))
    assert swap.history == ["unload prod", "load prod"]


def test_production_comes_back_when_the_terminal_is_gone(lab, monkeypatch):
    swap = lab.swap()
    with cards_reserved(lab.project, yes=True):
        monkeypatch.setattr(
            "llama_suffix.core.console.note", Mock(side_effect=OSError(errno.EIO, "Input/output error"))
        )
    assert swap.history == ["unload prod", "load prod"]


def test_a_restore_that_fails_is_reported_and_owed(lab, monkeypatch):
    monkeypatch.setattr("llama_suffix.swap.reservation._RETRY_SECONDS", ())
    swap = lab.swap()
    swap.refuses_to_load = True
    with pytest.raises(Failure, match="has not loaded prod again"):
        reserve(lab)
    swap.refuses_to_load = False
    assert restore_after_kill(lab.project)
    assert swap.states == {"prod": "ready"}
    assert not restore_after_kill(lab.project)


def test_traffic_stops_our_server_and_keeps_the_model_that_it_loaded(lab):
    swap = lab.swap()
    with (
        pytest.raises(Displaced, match="began to load org/sandbox"),
        cards_reserved(lab.project, yes=True),
        serve(lab.server("ours"), lab.root / "mtp.gguf", [], lab.root / "log") as server,
    ):
        swap.load("org/sandbox")
        server.child.wait(120)
        server.get("/props")
    assert swap.states == {"org/sandbox": "ready"}


def test_our_server_stops_when_llama_swap_can_no_longer_be_watched(lab):
    swap = lab.swap()
    with cards_reserved(lab.project, yes=True), serve(lab.server("ours"), lab.root, [], lab.root / "log") as server:
        swap.key = "changed"
        server.child.wait(120)
        swap.key = None
        with pytest.raises(Displaced, match="no longer reports"):
            server.get("/props")
    assert swap.states == {"prod": "ready"}


@pytest.mark.parametrize("patience", [1, 0])
def test_a_launch_that_production_interrupts_is_void(lab, patience):
    swap = lab.swap(max_interruptions=patience)
    ours = lab.server("ours", fault="hang", at_launch=2, at_request=3)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(gate, lab.project, lab.request(ours, yes=True), lab.server("stock"))
        lab.hanging_server()
        swap.load("prod")
        error = running.exception()
    assert not lab.survivors()
    assert swap.states == {"prod": "ready"}
    attempts = runs.all_runs(lab.project)[0].attempts()
    assert "began to load prod" in attempts[1].void
    if patience:
        result = running.result()
        assert (result.verdict, result.launches, len(attempts)) == ("pass", 2, 5)
        assert "llama-swap needed the cards: 1" in result.notes[-1]
    else:
        assert isinstance(error, Displaced)
        assert swap.history == ["unload prod", "load prod"]


@pytest.mark.windows
@pytest.mark.parametrize("stop", ["Ctrl-C", "kill"])
def test_production_comes_back_after_ctrl_c_and_on_the_run_after_a_kill(lab, cli, cli_argv, stop):
    swap = lab.swap()
    sides = ["--baseline", lab.server("stock"), "--candidate", lab.server("ours", fault="hang")]
    with ctrl_c.start([*cli_argv, "gate", *sides, "--workloads", "json", "--yes"]) as command:
        server = lab.hanging_server()
        command.kill() if stop == "kill" else ctrl_c.press(command)
    wait_for(lambda: not is_alive(server))
    if stop == "kill":
        assert swap.states == {}
        cli(lab.root, "gate", *sides, expect=1)  # even a run that has no consent
    else:
        assert command.returncode == 130
    assert swap.history == ["unload prod", "load prod"]
