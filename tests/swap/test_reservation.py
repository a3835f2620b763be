import errno
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.reaper import identify, kill_tree
from llama_suffix.llama.server import Displaced, interlock, serve
from llama_suffix.measure import runs
from llama_suffix.measure.gate import gate
from llama_suffix.swap.reservation import cards_reserved, restore_after_kill, undisturbed
from llama_suffix.swap.restoring import owed_file

from support import ctrl_c
from support.lab import claimed_ports, is_alive, lab_fixture, wait_for  # noqa: F401

pytestmark = pytest.mark.thorough

BESIDE = {"entries": {"embed": ""}, "more": "groups: {side: {exclusive: false, members: [embed]}}"}


def reserve(lab, yes=True):
    with cards_reserved(lab.project, yes=yes):
        return dict(lab.swaps[0].states)


@pytest.mark.quick
def test_nothing_happens_without_a_configured_llama_swap(lab):
    with cards_reserved(lab.project, yes=False) as cards:
        assert undisturbed(cards, lambda: "done", pytest.fail) == "done"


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
@pytest.mark.quick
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


@pytest.mark.parametrize(
    ("dialect", "route"), [(None, "/completion"), ("total", "/completion"), ("list", "/completion"), (None, "/own")]
)
@pytest.mark.quick
def test_a_request_in_flight_is_never_cut_off(lab, dialect, route):
    swap = lab.swap(dialect=dialect, key="hush")
    if route != "/own":  # else llama-swap does not count it, and only the server's slots tell
        swap.request("POST", "/api/models/unload/prod")
        lab.server("production", calls=lab.root / "production-calls.jsonl", lacks_routes=["/slots"])
        swap.load("prod")
        swap.history.clear()
    with ThreadPoolExecutor() as pool:
        with lab.request_in_flight(swap, route=route):
            loaded_meanwhile = pool.submit(reserve, lab)
            time.sleep(1)
            assert swap.history == []
        assert loaded_meanwhile.result() == {}
    assert swap.history == ["unload prod", "load prod"]


@pytest.mark.quick
@pytest.mark.parametrize("lacks_routes", [[], ["/slots"]])
def test_a_llama_swap_that_stays_busy_is_left_alone(lab, lacks_routes):
    swap = lab.swap(lab.server("stock", lacks_routes=lacks_routes), wait_seconds=0.3)
    with lab.request_in_flight(swap), pytest.raises(Failure, match="did not become idle"):
        reserve(lab)
    assert swap.history == []


@pytest.mark.quick
def test_a_llama_swap_that_hides_its_traffic_is_left_alone(lab):
    swap = lab.swap(dialect="none", wait_seconds=1)
    with pytest.raises(Failure, match="does not report requests in flight"):
        reserve(lab)
    assert swap.history == []


def test_watching_does_not_fill_llama_swaps_log(lab):
    swap = lab.swap()
    with cards_reserved(lab.project, yes=True):
        time.sleep(0.5)
        before = swap.log.read_text()
        time.sleep(1)
        assert swap.log.read_text() == before
    assert "GET /running" in before


@pytest.mark.quick
def test_a_wrong_key_is_named_but_not_shown(lab, monkeypatch):
    lab.swap(key="hush")
    monkeypatch.setenv("LLAMA_SWAP_API_KEY", "wrong-secret")
    with pytest.raises(Failure, match="refused the key") as raised:
        reserve(lab)
    assert "secret" not in raised.value.cause + raised.value.next_step


@pytest.mark.quick
def test_silence_is_not_taken_for_free_cards_unless_allowed(lab):
    lab.swap().close()
    with pytest.raises(Failure, match="Nothing answers"):
        reserve(lab)
    lab.configure(swap={"allow_stopped": True})
    with cards_reserved(lab.project, yes=True) as cards:
        assert undisturbed(cards, lambda: "done", pytest.fail) == "done"


@pytest.mark.quick
def test_a_config_without_an_address_is_refused(lab):
    lab.configure(swap={"config": "swap.yaml"})
    with pytest.raises(Failure, match="not its address"):
        reserve(lab)


def test_models_on_other_devices_can_stay_and_be_used(lab):
    swap = lab.swap(**BESIDE, loaded=["prod", "embed"], keep_loaded=["embed"])
    with lab.request_in_flight(swap, "embed"), cards_reserved(lab.project, yes=True):
        assert swap.states == {"embed": "ready"}
        (lab.root / "held").unlink()  # production's group is exclusive
    assert swap.states == {"embed": "ready", "prod": "ready"}


def test_a_model_beside_production_is_loaded_after_it(lab):
    swap = lab.swap(**BESIDE, loaded=["prod", "embed"])
    assert reserve(lab) == {}
    assert swap.history[2:] == ["load prod", "load embed"]
    assert swap.states == {"embed": "ready", "prod": "ready"}


@pytest.mark.parametrize(("side", "at_the_end"), [("embed", ["embed", "prod"]), ("org/sandbox", ["prod"])])
def test_a_model_that_traffic_loaded_does_not_keep_production_away(lab, side, at_the_end):
    swap = lab.swap(**BESIDE)
    with cards_reserved(lab.project, yes=True):
        swap.load(side)
    assert swap.states == dict.fromkeys(at_the_end, "ready")


@pytest.mark.parametrize("more", ["", "upstream: {ignorePaths: ['^/health$']}"])
def test_a_model_is_restored_whatever_it_answers_at_health(lab, more):
    cmd = lab.production_cmd(lacks_routes=["/health"])
    swap = lab.swap(entries={"prod": f"checkEndpoint: /props\ncmd: |\n  {cmd}"}, more=more)
    reserve(lab)
    assert swap.states == {"prod": "ready"}


def test_a_profile_that_redirects_production_does_not_redirect_the_restore(lab):
    swap = lab.swap(more="profiles: {trial: {pins: {prod: org/sandbox}}}")
    swap.activate("trial")
    reserve(lab)
    assert (swap.history, swap.profile) == (["unload prod", "load prod"], "trial")


@pytest.mark.quick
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


@pytest.mark.quick
def test_a_restore_goes_on_past_a_failure_which_is_reported_and_owed(lab, monkeypatch):
    monkeypatch.setattr("llama_suffix.swap.control._RETRY_SECONDS", ())
    entries = {"prod": f"cmd: |\n  {lab.production_cmd('frail')}", "embed": ""}
    swap = lab.swap(**BESIDE | {"entries": entries}, loaded=["prod", "embed"])
    lab.production_cmd("frail", dies_with="out of memory")
    with pytest.raises(Failure, match="has not loaded embed, prod again"):
        reserve(lab)
    assert swap.states == {"embed": "ready"}
    lab.production_cmd("frail")
    assert restore_after_kill(lab.project)
    assert swap.states == {"embed": "ready", "prod": "ready"}
    assert not restore_after_kill(lab.project)


@pytest.mark.quick
def test_the_first_releases_list_is_restored_without_the_models_that_are_gone(lab):
    swap = lab.swap(loaded=[])
    owed_file(swap.url).parent.mkdir(parents=True)
    owed_file(swap.url).write_text(json.dumps({"version": 1, "models": ["deleted", "prod"]}))
    assert restore_after_kill(lab.project)
    assert (swap.states, owed_file(swap.url).exists()) == ({"prod": "ready"}, False)


@pytest.mark.quick
def test_traffic_stops_our_server(lab):
    swap = lab.swap()
    with (
        pytest.raises(Displaced, match="began to load org/sandbox"),
        cards_reserved(lab.project, yes=True),
        serve(lab.server("ours"), lab.root / "mtp.gguf", [], lab.root / "log") as server,
    ):
        swap.load("org/sandbox")
        server.child.wait(120)
        server.ask("/props")
    assert swap.states == {"prod": "ready"}


def test_our_server_stops_when_llama_swap_can_no_longer_be_watched(lab):
    swap = lab.swap(watches_config=True)
    text = swap.config.read_text()
    with cards_reserved(lab.project, yes=True), serve(lab.server("ours"), lab.root, [], lab.root / "log") as server:
        swap.config.write_text(f"apiKeys: [changed]\n{text}")
        server.child.wait(120)
        swap.config.write_text(text)
        wait_for(lambda: swap.request("GET", "/running").ok)
        with pytest.raises(Displaced, match="no longer reports"):
            server.ask("/props")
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
@pytest.mark.parametrize("stop", ["Ctrl-C", "kill", "kill with its children"])
def test_production_comes_back_after_ctrl_c_and_after_a_kill(lab, cli, cli_argv, stop):
    swap = lab.swap()
    sides = ["--baseline", lab.server("stock"), "--candidate", lab.server("ours", fault="hang")]
    with ctrl_c.start([*cli_argv, "gate", *sides, "--workloads", "json", "--yes"]) as command:
        server = lab.hanging_server()
        {"Ctrl-C": ctrl_c.press, "kill": lambda each: each.kill()}.get(stop, lambda each: kill_tree(each.pid))(command)
    wait_for(lambda: not is_alive(server))
    if stop == "kill with its children":
        assert swap.states == {}
        cli(lab.root, "gate", *sides, expect=1)  # even a run that has no consent
    assert stop != "Ctrl-C" or command.returncode == 130
    wait_for(lambda: not owed_file(swap.url).exists())
    assert (swap.history, lab.most_at_once()) == (["unload prod", "load prod"], 1)


def owe(swap, **owed):
    owed_file(swap.url).parent.mkdir(parents=True, exist_ok=True)
    owed_file(swap.url).write_text(json.dumps({"version": 1, "models": ["prod"]} | owed))


def test_what_is_owed_is_loaded_before_the_user_is_asked_for_more(lab):
    owe(swap := lab.swap(loaded=[]))
    with pytest.raises(Failure, match="consent"):
        reserve(lab, yes=False)
    assert swap.states == {"prod": "ready"}


def test_a_restore_ends_our_own_server_and_no_process_that_only_has_its_id(lab):
    swap = lab.swap()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as left_over:
        owe(swap, server=[str(left_over.pid), "1.0"])
        restore_after_kill(lab.project)
        assert left_over.poll() is None
        owe(swap, server=identify(left_over.pid))
        restore_after_kill(lab.project)
        assert not is_alive(left_over.pid)


def test_work_that_ends_well_is_void_if_a_model_was_loaded_meanwhile(lab):
    swap = lab.swap(max_interruptions=0)

    def is_noticed():
        with suppress(Displaced):
            interlock.check()
            return False
        return True

    with cards_reserved(lab.project, yes=True) as cards, pytest.raises(Displaced, match="org/sandbox"):
        undisturbed(cards, lambda: (swap.load("org/sandbox"), wait_for(is_noticed)))


@pytest.mark.quick
def test_the_ports_of_unloaded_models_go_to_no_other_test(lab):
    port = int(lab.swap(loaded=[]).url.rpartition(":")[2])
    lab.swaps[0].close()
    with claimed_ports() as other:
        assert abs(other - port) >= 16
