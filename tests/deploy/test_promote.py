import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llama_suffix.clean import clean
from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove
from llama_suffix.core.reading import read_text
from llama_suffix.deploy.alias import alias, remove_alias
from llama_suffix.deploy.checks import check_reply
from llama_suffix.deploy.promote import promote, rollback
from llama_suffix.llama.flags import Flags
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.gate import gate
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.swap.api import Swap
from llama_suffix.swap.config import SwapConfig, parse
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.promotions import all_promotions
from llama_suffix.swap.reservation import reserved
from llama_suffix.swap.restoring import owed_file

from support import ctrl_c
from support.lab import lab_fixture, wait_for  # noqa: F401
from support.stages import staged

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr("llama_suffix.swap.control._RETRY_SECONDS", ())


def run_promote(lab, name="ours", script=None, skip_gate=True, soak=0, **options):
    options = {"from_swap": "prod", "yes": True, "workloads": "json"} | options
    request = MeasureRequest(candidate=lab.server(name, **script or {}), **options)
    return promote(lab.project, request, skip_gate=skip_gate, soak_minutes=soak)


def answers(swap):
    """The name of the scripted server that a client reaches."""
    reply = swap.request("POST", "/v1/chat/completions", json={"model": "prod", "messages": []})
    return reply.json()["choices"][0]["message"]["content"]


def test_several_keys_are_kept_apart_by_a_build_that_can(lab, capsys):
    def modes():
        return Flags.parse(lab.calls()[-1]["argv"]).values("--spec-suffix-keys")

    lab.swap(key="a", more="apiKeys: [a, b]", watches_config=True)
    older = {"help": "--spec-suffix-cache-file FNAME"}
    assert [run_promote(lab, "older", older).action for _ in range(2)] == ["promoted", "unchanged"]
    assert (modes(), capsys.readouterr().err.count("from before --spec-suffix-keys")) == ([], 2)

    newer = {"help": "--spec-suffix-cache-file FNAME\n--spec-suffix-keys MODE"}
    assert [run_promote(lab, "ours", newer).action for _ in range(2)] == ["promoted", "unchanged"]
    assert modes() == ["proxy"]
    with pytest.raises(Failure, match="from before --spec-suffix-keys"):
        run_promote(lab, "older", older)

    # Measured requests have no key, so with the flag the drafter would remember nothing.
    assert "--spec-suffix-keys" not in resolve_setup(lab.project, SetupChoice(from_swap="prod")).flags.names
    assert run_promote(lab, "ours", newer, flags="--spec-suffix-keys shared").action == "promoted"
    assert modes() == ["shared"]


def test_from_a_gate_to_production_and_back(lab, cli):
    swap = lab.swap(flags="-c 4096 --api-key hush --spec-type draft-mtp", key="hush", watches_config=True)
    original, ours = swap.config.read_bytes(), lab.server("ours")
    command = ["promote", "--from-swap", "prod", "--candidate", ours]
    assert "never gated" in cli(lab.root, *command, "--yes", expect=1).stderr
    gate(lab.project, lab.request(ours, from_swap="prod", yes=True))
    swap.history.clear()
    refused = cli(lab.root, *command, expect=1).stderr
    assert ("suffix,draft-mtp --host" in refused, "--yes" in refused, "hush" in refused) == (
        True,
        True,
        False,
    )
    assert "--spec-type draft-mtp --host" in cli(lab.root, "--dry", *command).stdout
    assert (swap.history, swap.config.read_bytes(), all_promotions(lab.project)) == ([], original, [])

    result = json.loads(cli(lab.root, *command, "--yes", "--json").stdout)
    assert (answers(swap), swap.history) == ("ours", ["unload prod", "reload", "load prod"])
    assert Path(*result["backups"]).read_bytes() == original
    text = Path(result["record"]).read_text()
    record = json.loads(text)
    assert "hush" not in text
    assert (record["config_sha256_after"], record["server_sha256"]) == tuple(
        map(fingerprints.of_file, (swap.config, Path(ours)))
    )
    assert record["evidence"]["gate"].startswith("pass in run 0001-gate")
    assert record["evidence"]["reply"] == "a reply of 32 tokens, of which the first 32 are the old server's"
    assert Flags.parse(lab.calls()[-1]["argv"]).values("--spec-suffix-cache-file")
    assert (
        "prod runs a binary named by the user (0001-"
        in json.loads(cli(lab.root, "status", "--json").stdout)["serving"][0]
    )
    assert "already runs this build" in cli(lab.root, *command, "--yes").stdout

    cli(lab.root, "rollback")
    assert (answers(swap), swap.config.read_bytes(), lab.most_at_once()) == ("production", original, 1)
    assert "nothing to roll back" in cli(lab.root, "rollback", expect=1).stderr


def test_promotions_are_undone_one_by_one_and_clean_leaves_what_they_need(lab):
    swap = lab.swap(watches_config=True)
    for name in ("first", "second"):
        run_promote(lab, name)
        remove(lab.root / name)
    assert all_promotions(lab.project)[0].evidence.gate_skipped
    assert clean(lab.project, everything=True, cache=True) == []
    rollback(lab.project)
    assert [path.parent.name[:4] for path in clean(lab.project, everything=True, cache=True)] == ["0002"] * 2
    assert answers(swap) == "first"
    rollback(lab.project)
    assert answers(swap) == "production"


@pytest.mark.quick
def test_a_rollback_keeps_other_edits_and_asks_before_it_drops_one(lab):
    swap = lab.swap(watches_config=True)

    def edited(text):
        return text.replace("  org/sandbox:\n", "  org/sandbox:  # mine\n    ttl: 9\n").replace(
            "  prod:\n", "  prod:\n    ttl: 99\n"
        )

    original = swap.config.read_text()
    run_promote(lab)
    swap.history.clear()
    swap.config.write_text(edited(swap.config.read_text()).replace("-c 4096 ", "-c 2048 ", 1))
    wait_for(lambda: "reload" in swap.history)
    with pytest.raises(Failure, match="was edited after the promotion"):
        rollback(lab.project)
    rollback(lab.project, yes=True)
    assert (swap.config.read_text(), answers(swap)) == (edited(original), "production")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"dies_with": "out of memory"}, "The server did not start"),
        ({"fault": "crash", "at_request": 1}, "no proper answer to /completion"),
        ({"garbage_from": 0}, "implausible"),
        ({"longest_reply": 0}, "is empty"),
        ({"chat": ""}, "no text"),
    ],
)
@pytest.mark.quick
def test_any_failure_puts_the_old_entry_back_and_loads_it(lab, script, cause):
    swap = lab.swap(watches_config=True, more="profiles: {work: {pins: {code: prod}}}")
    swap.activate("work")
    original = swap.config.read_bytes()
    with pytest.raises(Failure, match=f"was not promoted.*{cause}"):
        run_promote(lab, script=script)
    assert (swap.states, swap.profile, swap.config.read_bytes()) == ({"prod": "ready"}, "work", original)
    assert (answers(swap), lab.most_at_once()) == ("production", 1)
    assert all_promotions(lab.project)[0].failure


@pytest.mark.parametrize("allow_stopped", [False, True])
def test_a_llama_swap_that_ends_during_a_promotion_is_said_to_leave_production_down(lab, monkeypatch, allow_stopped):
    swap = lab.swap(watches_config=True, allow_stopped=allow_stopped, reload_seconds=4)
    original = swap.config.read_bytes()
    monkeypatch.setattr("llama_suffix.deploy.promote.check_reply", lambda *a: swap.close() or check_reply(*a))
    with pytest.raises(Failure, match="was not promoted") as raised:
        run_promote(lab)
    assert ("prod is not loaded" in raised.value.__notes__[-1], swap.config.read_bytes()) == (True, original)


def test_an_old_entry_that_no_longer_works_does_not_replace_one_that_does(lab):
    swap = lab.swap(watches_config=True)
    run_promote(lab)
    remove(lab.root / "production")
    with pytest.raises(Failure, match="does not work any more"):
        rollback(lab.project)
    assert (swap.states, answers(swap)) == ({"prod": "ready"}, "ours")


def test_both_wait_for_a_request_and_leave_another_model_loaded(lab):
    swap = lab.swap(watches_config=True, loaded=["org/sandbox"])
    for command in (lambda: run_promote(lab), lambda: rollback(lab.project)):
        before = swap.config.read_bytes()
        with ThreadPoolExecutor() as pool:
            with lab.request_in_flight(swap, "org/sandbox"):
                done = pool.submit(command)
                time.sleep(1)
                assert swap.config.read_bytes() == before
            done.result()
        assert (swap.states, swap.config.read_bytes() == before) == ({"org/sandbox": "ready"}, False)


def promoting(lab, cli_argv, *more, **script):
    options = ["--from-swap", "prod", "--candidate", lab.server("ours", **script), "--skip-gate", "--yes", *more]
    return ctrl_c.start([*cli_argv, "promote", *options], cwd=lab.root, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("moment", ["Loading prod", "Putting the config back"])
def test_ctrl_c_leaves_the_old_entry_serving_and_nothing_for_ever(lab, cli_argv, moment):
    swap = lab.swap(watches_config=True, reload_seconds=4)
    original = swap.config.read_bytes()
    with promoting(lab, cli_argv, garbage_from=0, starts_after=1) as command:
        next(line for line in command.stderr if moment in line)
        ctrl_c.press(command)
        command.communicate()
    wait_for(lambda: not owed_file(swap.url).exists())
    assert (swap.states, swap.config.read_bytes(), answers(swap)) == ({"prod": "ready"}, original, "production")
    assert "server" in [path.name for path in clean(lab.project, everything=False, cache=False)]


def test_an_edit_during_the_check_is_kept_and_the_failed_build_is_not(lab, cli_argv):
    swap = lab.swap(watches_config=True)
    original = swap.config.read_bytes()
    with promoting(lab, cli_argv, garbage_from=0, starts_after=1) as command:
        next(line for line in command.stderr if "Loading prod" in line)
        swap.config.write_bytes(swap.config.read_bytes() + b"# mine\n")
        command.communicate()
    assert (command.returncode, swap.config.read_bytes(), answers(swap)) == (1, original + b"# mine\n", "production")


def test_traffic_for_another_model_does_not_keep_a_promotion_in_place(lab, monkeypatch):
    swap = lab.swap(watches_config=True, loaded=["org/sandbox"])
    original, load = swap.config.read_bytes(), Swap.load
    run_promote(lab)
    monkeypatch.setattr(Swap, "load", lambda *arguments: (load(*arguments), swap.load("org/sandbox"))[0])
    rollback(lab.project)
    assert (swap.config.read_bytes(), answers(swap)) == (original, "production")


@pytest.mark.quick
def test_a_key_that_only_the_server_wants_is_sent_and_no_secret_is_shown(lab):
    cmd = lab.production_cmd(
        "production", flags="--api-key hush --model-url https://me:hush@example.org/m", wants_key=1
    )
    env = "env: ['https_proxy=http://me:hush@127.0.0.1:9', 'LAB_NOTE=hush']"
    lab.swap(watches_config=True, entries={"prod": f"{env}\ncmd: |\n  {cmd}"})
    result = run_promote(lab, script={"wants_key": True})
    assert "hush" not in result.change + result.record.read_text()
    assert rollback(lab.project).action == "rolled back"


@pytest.mark.quick
def test_a_failed_rollback_is_never_taken_for_a_finished_one(lab):
    swap = lab.swap(watches_config=True)
    name = run_promote(lab).record.parent.name
    all_promotions(lab.project)[0].update(rollback_started=all_promotions(lab.project)[0].started)
    swap.config.write_text(swap.config.read_text().replace(name, "by-hand"))
    with pytest.raises(Failure, match="nothing to roll back"):
        rollback(lab.project)


def test_a_loaded_copy_is_not_removed_until_its_successor_is_known(lab):
    swap = lab.swap(watches_config=True)
    alias(lab.project, SetupChoice(from_swap="prod", candidate=lab.server("ours"), yes=True), "trial", add=True)
    swap.load("trial")
    with pytest.raises(Failure, match="to load in its place is unknown"):
        remove_alias(lab.project, SetupChoice(yes=True), "trial")
    remove_alias(lab.project, SetupChoice(from_swap="prod", yes=True), "trial")
    assert swap.states == {"prod": "ready"}


@pytest.mark.quick
def test_a_llama_swap_that_would_not_reload_is_refused(lab):
    swap = lab.swap()
    with pytest.raises(Failure, match="without -watch-config"):
        run_promote(lab)
    assert swap.history == []


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"fault": "crash", "at_request": 3}, "exited with 139"),
        ({"garbage_at_request": 3}, "wrote garbage on json"),
        ({"slows_by": 0.4}, "slowed down to"),
        ({"leaks_mib": 140}, "memory grew by"),
        ({}, None),
    ],
)
def test_a_soak_finds_what_goes_wrong_with_time(lab, script, cause):
    swap = lab.swap(watches_config=True)
    if cause:
        with pytest.raises(Failure, match=cause):
            run_promote(lab, script=script, soak=1e-6)
        assert (swap.history, answers(swap)) == (["unload prod", "load prod"], "production")
    else:
        run_promote(lab, soak=0.02)
        soak = all_promotions(lab.project)[0].evidence.soak
        assert (soak["minutes"] >= 0.02, soak["speed_kept"], answers(swap)) == (True, 1, "ours")
    assert lab.most_at_once() == 1


@pytest.mark.parametrize("end", [ctrl_c.press, subprocess.Popen.kill], ids=["ctrl-c", "kill"])
def test_a_soak_that_is_ended_gives_the_cards_back(lab, cli_argv, end):
    swap = lab.swap(watches_config=True)
    original = swap.config.read_bytes()
    with promoting(lab, cli_argv, "--soak", "10", "--workloads", "json", fault="hang") as command:
        lab.hanging_server()
        assert swap.states == {}
        end(command)
        command.communicate()
    wait_for(lambda: not owed_file(swap.url).exists())
    assert (swap.states, swap.config.read_bytes(), lab.survivors()) == ({"prod": "ready"}, original, [])
    assert (answers(swap), lab.most_at_once()) == ("production", 1)


def test_a_client_is_served_during_a_soak_which_then_starts_again(lab):
    swap = lab.swap(watches_config=True)
    with ThreadPoolExecutor() as pool:
        done = pool.submit(run_promote, lab, script={"fault": "hang", "at_launch": 1}, soak=1e-6)
        lab.hanging_server()
        assert answers(swap) == "production"
        assert (done.result().action, answers(swap)) == ("promoted", "ours")


def test_a_model_that_a_client_starts_just_before_the_reload_is_unloaded(lab, monkeypatch):
    swap, write = lab.swap(watches_config=True), ConfigFile.write

    def with_a_client(file, content, to=None):
        if not to:
            swap.load("org/sandbox")
        write(file, content, to)

    monkeypatch.setattr(ConfigFile, "write", with_a_client)
    run_promote(lab)
    assert swap.history == ["unload prod", "load org/sandbox", "unload org/sandbox", "reload", "load prod"]
    assert (answers(swap), lab.most_at_once()) == ("ours", 1)


@pytest.mark.skipif(sys.platform == "win32", reason="This wrapper is a POSIX shell.")
def test_a_script_that_is_promoted_twice_runs_on_the_latest_libraries_and_comes_back(lab):
    script = f"export LD_LIBRARY_PATH=/stock && exec {lab.production_cmd('production')}"
    swap = lab.swap(watches_config=True, entries={"prod": f'cmd: |\n  bash -c "{script}"'})
    original = swap.config.read_bytes()
    for name in ("first", "second"):
        before, result = SwapConfig.of(lab.project).entry("prod").fields["cmd"], run_promote(lab, name)
        (removed,) = (line for line in result.change.splitlines() if line.startswith("- "))
        assert removed.count("/server") == before.count("/server")
        assert removed.count("LD_LIBRARY_PATH") == before.count("LD_LIBRARY_PATH")
        first, *_, last = lab.calls()[-1]["env"]["LD_LIBRARY_PATH"].split(":")
        assert (answers(swap), Path(first), last) == (name, result.record.with_name("server"), "/stock")
    for name in ("first", "production"):
        rollback(lab.project)
        assert answers(swap) == name
    assert swap.config.read_bytes() == original


@pytest.mark.windows
@pytest.mark.skipif(sys.platform != "win32", reason="This wrapper is cmd.exe.")
def test_an_entry_behind_cmd_exe_is_gated_promoted_and_rolled_back(lab):
    (lab.root / "vars.bat").write_text("@set LAB_CARD=7\n")
    lab.server("production", calls=lab.root / "production-calls.jsonl")
    inner = r"call ..\vars.bat && ..\production\llama-server.cmd -m ..\mtp.gguf --host 127.0.0.1 --port ${PORT}"
    entries = {"prod": f'cmd: |\n  cmd /c "{inner}"'}
    swap = lab.swap(watches_config=True, entries=entries, working_dir="service")  # Wine names no owner of a port
    original = swap.config.read_bytes()
    gate(lab.project, lab.request(lab.server("ours"), from_swap="prod", workloads="json", yes=True))
    run_promote(lab, skip_gate=False)
    assert (answers(swap), {call["env"]["LAB_CARD"] for call in lab.calls()}) == ("ours", {"7"})
    rollback(lab.project)
    assert (answers(swap), swap.config.read_bytes(), lab.most_at_once()) == ("production", original, 1)


LAYOUTS = [
    "models:\n  prod:\n    cmd: |+\n      old\n      # its own\n\n    # about ttl\n    ttl: 5\n  b: {cmd: x}\n",
    "models:\n    prod:   # big\n        env:\n        - A=1\n        # two\n        - B=2\n"
    "        cmd: >-\n            old\n\n            more",
    "x: &x\n  cmd: old\n  env: &e [A=1]\nmodels:\n  prod:\n    <<: *x\n  b:\n    env: *e\n",
    "e: &e [A=1]\nmodels:\n  'prod':\n    env: *e\n    cmd: \"old\n      more\"  # why\n",
]


@pytest.mark.parametrize("saved_on_windows", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick
def test_only_the_entrys_own_lines_change_and_they_come_back_to_the_byte(tmp_path, layout, saved_on_windows):
    path, fields = tmp_path / "config.yaml", {"cmd": 'new\n-m "a #b: c"\n', "env": ["C=3"]}
    path.write_bytes(("\ufeff" + layout.replace("\n", "\r\n") if saved_on_windows else layout).encode())
    before, file = ConfigFile.read(path), ConfigFile.read(path)
    file.set_fields("prod", fields)
    file.write(file.content)
    assert SwapConfig({path: parse(read_text(path), path)}).entry("prod").fields.items() >= fields.items()
    assert ("# about ttl" in file.text) == ("# about ttl" in layout)
    file.take_fields("prod", list(fields), before)
    assert file.content == before.original


@pytest.mark.quick
def test_an_edit_that_would_reach_another_entry_through_an_anchor_is_refused(tmp_path):
    (path := tmp_path / "config.yaml").write_text("models:\n  prod: &prod\n    cmd: old\n  other:\n    <<: *prod\n")
    with pytest.raises(Failure, match="cannot be edited safely"):
        ConfigFile.read(path).set_fields("prod", {"cmd": "new"})


def test_a_failed_change_stays_if_the_user_has_edited_that_very_field(lab, capsys):
    swap = lab.swap(reload_seconds=0.01)
    file = ConfigFile.read(swap.config)
    file.set_fields("prod", {"ttl": 99})
    with reserved(lab.project, "", yes=True, stops_all=True) as reservation:
        reservation.change_config([file])
        swap.config.write_bytes(edited := file.content.replace(b"ttl: 99", b"ttl: 77"))
    assert (swap.config.read_bytes(), "was edited meanwhile" in capsys.readouterr().err) == (edited, True)


def test_a_promotion_cannot_move_the_server_away_from_llama_swap(lab):
    swap = lab.swap(watches_config=True, loaded=())
    with pytest.raises(Failure, match="With another --port"):
        run_promote(lab, flags="--port 9000")
    assert swap.history == []


@pytest.mark.parametrize("is_stage", [True, False])
def test_only_what_was_built_and_gated_is_promoted(lab, monkeypatch, is_stage):
    swap, folder = lab.swap(watches_config=True), Path(lab.server("ours")).parent
    if is_stage:
        staged(folder, files={"libggml.so": "what was built"})
    monkeypatch.setattr("llama_suffix.core.console.confirmed", lambda _: (folder / "libggml.so").write_text("other"))
    with pytest.raises(Failure, match="changed since it was built" if is_stage else "differs from what was measured"):
        run_promote(lab, yes=False)
    assert swap.history == []


def test_what_the_user_put_beside_a_stage_is_not_copied(lab):
    lab.swap(watches_config=True)
    server = Path(lab.server("ours"))
    staged(server.parent, files={server.name: fingerprints.of_file(server)})
    lab.model("ours/big.gguf")
    copied = run_promote(lab).record.with_name("server")
    assert {path.name for path in copied.iterdir()} == {server.name, "manifest.json"}


def test_a_key_that_is_rotated_after_a_promotion_reaches_the_server(lab):
    cmd = lab.production_cmd(flags="--api-key ${key} --spec-type mtp:n_max=3")
    entries = {"prod": f"cmd: |\n  # the big one\n  {cmd}"}
    swap = lab.swap(watches_config=True, entries=entries, more="macros: {key: hush}")
    assert "hush" not in run_promote(lab).change
    swap.history.clear()
    swap.config.write_text(swap.config.read_text().replace("{key: hush}", "{key: newer}"))
    wait_for(lambda: "reload" in swap.history)
    assert (answers(swap), "# the big one" in swap.config.read_text()) == ("ours", True)
    flags = Flags.parse(lab.calls()[-1]["argv"])
    assert (flags.values("--api-key"), flags.values("--spec-type")) == (["newer"], ["suffix,draft-mtp"])


def test_flags_that_the_server_refuses_are_all_named_before_anything_is_done(lab):
    swap = lab.swap(flags="--merge-qkv -c 4096 -fmoe", watches_config=True)
    original, script = swap.config.read_bytes(), {"refuses": ["--merge-qkv", "-fmoe"]}
    with pytest.raises(Failure, match=r"--merge-qkv \(it has no such flag\); -fmoe"):
        run_promote(lab, script=script)
    with pytest.raises(Failure, match="--merge-qkv"):
        alias(lab.project, SetupChoice(from_swap="prod", candidate=lab.server("ours", **script)), add=False)
    assert (swap.history, swap.config.read_bytes(), all_promotions(lab.project)) == ([], original, [])


def test_a_llama_swap_that_cannot_be_looked_at_and_kept_the_old_command_is_no_success(lab, monkeypatch):
    swap = lab.swap(reload_seconds=0.01)
    original = swap.config.read_bytes()
    monkeypatch.setattr("psutil.net_connections", lambda kind: [])  # as behind a proxy
    with pytest.raises(Failure, match="still runs the old command"):
        run_promote(lab)
    assert (swap.config.read_bytes(), swap.states) == (original, {"prod": "ready"})


def test_an_old_entry_whose_macro_is_gone_is_not_put_back(lab):
    entries = {"prod": f"cmd: |\n  {lab.production_cmd(flags='${limit}')}"}
    swap = lab.swap(watches_config=True, entries=entries, more="macros: {limit: --spec-draft-n-max 3}")
    run_promote(lab)
    swap.config.write_text(text := swap.config.read_text().replace("macros: {limit: --spec-draft-n-max 3}", ""))
    with pytest.raises(Failure, match="unknown macro"):
        rollback(lab.project)
    assert swap.config.read_text() == text


# Dies without cleaning up, just after its Nth write to a file or request that changes llama-swap.
KILLED_AT = """
import os, sys
from pathlib import Path
from llama_suffix.cli import main
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.swap.api import Swap
left = int(sys.argv.pop(1))
def counted(step):
    def run(*arguments):
        global left
        result = step(*arguments)
        left -= 1
        return result if left else os._exit(77)
    return run
for owner, name in (Path, "replace"), (Swap, "unload"), (Swap, "load"), (Swap, "activate"):
    setattr(owner, name, counted(getattr(owner, name)))
main()
"""


@pytest.mark.parametrize("command", ["promote", "rollback"])
def test_a_kill_at_any_step_leaves_one_whole_entry_serving(lab, cli, command):
    swap = lab.swap(watches_config=True, reload_seconds=4, more="profiles: {work: {pins: {code: prod}}}")
    swap.activate("work")
    original = swap.config.read_bytes()
    options = ["--from-swap", "prod", "--candidate", lab.server("ours"), "--skip-gate", "--yes"]
    run_promote(lab)  # so that no step is spent on filling a cache
    outcomes = []
    while not outcomes or outcomes[-1][0]:
        if (answers(swap) == "ours") == (command == "promote"):
            rollback(lab.project) if command == "promote" else run_promote(lab)
        argv = [sys.executable, "-c", KILLED_AT, str(len(outcomes) + 1), command, *options * (command == "promote")]
        code = subprocess.run(argv, cwd=lab.root, capture_output=True, check=False).returncode
        wait_for(lambda: not owed_file(swap.url).exists())
        assert (swap.states, swap.profile, lab.most_at_once()) == ({"prod": "ready"}, "work", 1)
        assert (answers(swap) == "production") == (swap.config.read_bytes() == original)
        outcomes.append((code, answers(swap)))
    before, after = ("production", "ours") if command == "promote" else ("ours", "production")
    assert list(dict.fromkeys(outcomes)) == [(77, before), (77, after), (0, after)]
    assert len(outcomes) > 10
