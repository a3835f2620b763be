import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import pytest
from ruamel.yaml import YAML

from llama_suffix.core import command_line
from llama_suffix.core.errors import Failure
from llama_suffix.deploy.alias import alias, entry_text, fields_of, remove_alias, sibling_of
from llama_suffix.deploy.entry_text import without_keys
from llama_suffix.deploy.promote import promote
from llama_suffix.llama.flags import Flags
from llama_suffix.llama.server import free_port
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.gate import gate
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.swap.config import SwapConfig
from llama_suffix.swap.reservation import restore_after_kill

from support.lab import lab_fixture, wait_for  # noqa: F401
from support.swap_configs import WINDOWS_CONFIG, config_of

OURS = Path("ours/llama-server")
LAYOUTS = {
    "block group": "# mine\nmodels:  # all\n  # the big one\n  prod:\n    cmd: |+\n      {cmd}\n\n"
    "groups:\n  gpu:\n    members:\n    - other\n    - prod  # keep\n",
    "flow group, four spaces": "groups: {{gpu: {{members: [ 'prod',other ]}}}}\n"
    "models:\n    prod:\n        cmd: >\n            {cmd}\n",
    "routing, no last newline": "models:\n  prod:\n    cmd: |\n      {cmd}\n"
    "routing:\n  router:\n    settings:\n      groups:\n        gpu:\n          members:\n            - prod",
    "anchors, no group": "x: &x\n  ttl: 60\nmodels:\n  prod:\n    <<: *x\n    cmd: |\n      {cmd}\n",
}


def with_config(lab, text):
    """A llama-swap that does not watch its config."""
    swap = lab.swap(reload_seconds=0.01)
    swap.config.write_bytes(text.format(cmd="stock/llama-server -m m.gguf --port ${PORT}").encode())
    return swap


def request(lab, **options):
    return SetupChoice(**{"from_swap": "prod", "candidate": lab.server("ours"), "yes": True} | options)


@pytest.mark.windows
def test_a_sibling_keeps_quoting_and_leaves_out_what_is_productions_alone(lab):
    entry = replace(config_of(lab, WINDOWS_CONFIG).entry("qwen"), windows=True)
    command = sibling_of(
        lab.project, entry, "qwen-suffix", PurePosixPath("my stage/llama-server"), Flags.parse("--ctx-size 8192")
    )
    fields = fields_of(command)
    kept, _, cache = fields["cmd"].partition(" --spec-suffix-cache-file ")
    assert cache.strip('"').startswith(str(lab.project.workspace.drafter_caches / "qwen-suffix"))
    assert kept.splitlines() == [
        "# ${retired} --split-mode row",
        '"my stage/llama-server" --port ${PORT} \\',
        r"""-m "${env.MODELS}\Bob's\new #1.gguf" --alias ${MODEL_ID}""",
        r'-c 8192 --chat-template-kwargs "{\"effort\": \"low\"}"',
        "--api-key hush --spec-type suffix,draft-mtp --host 127.0.0.1",
    ]
    assert "aliases" not in fields
    assert list(fields["filters"]["setParamsByID"]) == ["${MODEL_ID}:low"]
    assert fields["macros"] == {"ctx": 131072}
    assert YAML(typ="safe").load(entry_text(lab.project, "qwen-suffix", fields)) == {"qwen-suffix": fields}
    assert "hush" not in without_keys(entry_text(lab.project, "qwen-suffix", fields), command)


@pytest.mark.parametrize("saved_on_windows", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_add_update_and_remove_leave_every_other_byte(lab, layout, saved_on_windows):
    swap = with_config(lab, "\ufeff" + LAYOUTS[layout].replace("\n", "\r\n") if saved_on_windows else LAYOUTS[layout])
    swap.config.chmod(0o640)
    original, mode = swap.config.read_bytes(), swap.config.stat().st_mode

    added = alias(lab.project, request(lab), add=True)
    text = swap.config.read_bytes()
    assert (added.action, added.group) == ("added", None if "no group" in layout else "gpu")
    assert text.count(b'"prod-suffix"') == 1 + bool(added.group)
    remaining = iter(text)
    assert all(byte in remaining for byte in original)
    assert text.count(b"\r\n") == (text.count(b"\n") if saved_on_windows else 0)
    (backup,) = map(Path, added.backups)
    assert (backup.read_bytes(), backup.stat().st_mode, swap.config.stat().st_mode) == (original, mode, mode)

    assert alias(lab.project, request(lab, yes=False), add=True).action == "unchanged"
    assert alias(lab.project, request(lab, flags="-t 3"), add=True).action == "updated"
    assert "-t 3" in SwapConfig.of(lab.project).entry("prod-suffix").cmd
    remove_alias(lab.project, request(lab))
    assert swap.config.read_bytes() == original
    assert swap.history == []


@pytest.mark.parametrize(
    ("text", "id", "message"),
    [
        (LAYOUTS["block group"], "prod", "already a name"),
        ("models:\n  prod:\n    aliases: [fast]\n    cmd: {cmd}\n", "fast", "already a name of 'prod'"),
        ("models:\n  prod:\n    cmd: {cmd}\n  prod-suffix:\n    cmd: mine\n", None, "did not write"),
        (LAYOUTS["block group"] + "    swap: false\n", None, "both models would be loaded"),
        (LAYOUTS["block group"] + "    swap: off\n", None, "both models would be loaded"),
        ("routing: {{router: {{use: newer}}}}\n" + LAYOUTS["block group"], None, "both models might be loaded"),
        ("models: {{prod: {{cmd: '{cmd}'}}}}", None, "cannot be edited safely"),
        ("selectors: {{best: {{targets: [prod]}}}}\n" + LAYOUTS["block group"], "best", "name of a selector"),
        (
            "models:\n  prod:\n    filters: {{setParamsByID: {{'${{MODEL_ID}}:hi': {{}}}}}}\n    cmd: {cmd}\n",
            "prod:hi",
            "already a name of 'prod'",
        ),
        (LAYOUTS["block group"], "x\nhooks: y", "cannot be an id"),
    ],
)
def test_what_alias_refuses_to_write(lab, text, id, message):
    swap = with_config(lab, text)
    before = swap.config.read_bytes()
    with pytest.raises(Failure, match=message):
        alias(lab.project, request(lab), id, add=True)
    assert swap.config.read_bytes() == before


@pytest.mark.windows
def test_an_entry_that_the_user_edited_is_theirs(lab):
    swap = with_config(lab, LAYOUTS["block group"])
    alias(lab.project, request(lab), add=True)
    swap.config.write_text(swap.config.read_text().replace("ttl: 600", "ttl: 5"))
    with pytest.raises(Failure, match="edited since"):
        alias(lab.project, request(lab), add=True)
    with pytest.raises(Failure, match="edited since"):
        remove_alias(lab.project, request(lab))


def test_the_group_may_be_in_another_file_of_a_config_folder(lab):
    with_config(lab, LAYOUTS["anchors, no group"])
    (lab.root / "more").mkdir()
    (lab.root / "more" / "groups.yml").write_text("groups:\n  gpu:\n    members: [prod]\n")
    lab.configure(swap={"config_dir": "more"})
    assert len(alias(lab.project, request(lab), add=True).backups) == 2
    assert SwapConfig.of(lab.project).merged("groups", "gpu") == {"members": ["prod", "prod-suffix"]}


@pytest.mark.thorough
def test_printing_changes_nothing_and_a_reload_is_followed_by_the_restore(lab, cli):
    swap = lab.swap(flags="--api-key hush", watches_config=True)
    options = ["alias", "--from-swap", "prod", "--candidate", lab.server("ours")]
    printed = cli(lab.root, *options)
    assert list(YAML(typ="safe").load(printed.stdout)["models"]) == ["prod-suffix"]
    assert "hush" not in printed.stdout + printed.stderr
    assert swap.history == []

    assert json.loads(cli(lab.root, *options, "--add", "--yes", "--json").stdout)["reloaded"]
    assert swap.history == ["unload prod", "reload", "load prod"]


@pytest.mark.parametrize("port", ["${PORT}", "fixed"])
@pytest.mark.thorough
def test_a_model_that_is_slow_to_exit_never_runs_twice(lab, port):
    port = port if "$" in port else free_port()
    cmd = lab.production_cmd(exits_after=3).replace("${PORT}", str(port))
    swap = lab.swap(entries={"prod": f"proxy: http://127.0.0.1:{port}\ncmd: |\n  {cmd}"}, watches_config=True)
    assert alias(lab.project, request(lab), add=True).reloaded
    assert (swap.states, lab.most_at_once()) == ({"prod": "ready"}, 1)


@pytest.mark.thorough
def test_removing_the_loaded_sibling_loads_production(lab):
    swap = lab.swap(watches_config=True)
    alias(lab.project, request(lab), add=True)
    swap.load("prod-suffix")
    assert swap.states == {"prod-suffix": "ready"}
    remove_alias(lab.project, SetupChoice(yes=True), "prod-suffix")
    assert (swap.states, lab.most_at_once(), restore_after_kill(lab.project)) == ({"prod": "ready"}, 1, False)


@pytest.mark.thorough
def test_the_preload_hook_and_the_active_profile_do_not_change_what_runs(lab):
    more = "hooks: {on_startup: {preload: [org/sandbox]}}\nprofiles: {work: {pins: {code: prod}}}"
    swap = lab.swap(more=more, watches_config=True, loaded=[])
    wait_for(lambda: swap.states == {"org/sandbox": "ready"})
    swap.load("prod")
    swap.activate("work")
    alias(lab.project, request(lab), add=True)
    assert (swap.states, swap.profile, lab.most_at_once()) == ({"prod": "ready"}, "work", 1)


@pytest.mark.parametrize(
    ("more", "place"),
    [
        ("profiles: {trial: {pins: {prod: prod-suffix}}}", "the profile 'trial'"),
        ("selectors: {any: {targets: [prod, prod-suffix]}}", "the selector 'any'"),
        ("matrix: {sets: {both: '(prod-suffix | prod) & x'}}", "the matrix"),
    ],
)
def test_a_sibling_that_the_config_needs_is_not_removed(lab, more, place):
    swap = with_config(lab, LAYOUTS["anchors, no group"])
    alias(lab.project, request(lab), add=True)
    swap.config.write_text(text := f"{more}\n{swap.config.read_text()}")
    with pytest.raises(Failure, match=f"could not start without 'prod-suffix', since {place}"):
        remove_alias(lab.project, request(lab))
    assert swap.config.read_text() == text


@pytest.mark.thorough
def test_a_config_that_llama_swap_refuses_is_put_back(lab):
    swap = lab.swap(watches_config=True, reload_seconds=3)
    swap.config.write_text(text := swap.config.read_text() + "profiles: {bad: {pins: {a: nowhere}}}\n")
    with pytest.raises(Failure, match="did not take the new config"):
        alias(lab.project, request(lab), add=True)
    assert (swap.config.read_text(), swap.states) == (text, {"prod": "ready"})


@pytest.mark.parametrize(
    ("keys", "flags", "env", "modes"),
    [
        ("[a, b]", "", "[]", ["proxy"]),
        ("[a, a]", "", "[]", []),
        ("[a, b]", "--api-key-file keys.txt", "[]", []),
        ("[a, b]", "--spec-suffix-keys shared", "[]", ["shared"]),
        ("[a, b]", "", "['LLAMA_API_KEY=a,b']", []),
        ("[a, b]", "", "[LLAMA_ARG_SPEC_SUFFIX_KEYS=shared]", []),
    ],
)
def test_a_sibling_keeps_several_keys_apart_unless_the_entry_has_settled_that(lab, keys, flags, env, modes):
    text = f"apiKeys: {keys}\nmodels:\n  prod:\n    cmd: llama-server -m m.gguf {flags}\n    env: {env}\n"
    fields = fields_of(sibling_of(lab.project, config_of(lab, text).entry("prod"), "new", OURS, Flags()))
    assert Flags.parse(command_line.split(fields["cmd"])[1:]).values("--spec-suffix-keys") == modes


def test_the_sibling_runs_the_same_files_with_the_same_drafter_and_lifetime(lab):
    (lab.root / "service").mkdir()
    lab.model("service/prod.gguf")
    cmd = (
        command_line.join([lab.server("stock")]) + " -m ${MODEL_ID}.gguf -md prod.gguf --port ${PORT} --host 127.0.0.1"
    )
    more = "globalTTL: 77\nmacros: {key: hush}\napiKeys: ['${key}']"
    swap = lab.swap(key="hush", entries={"prod": f"cmd: |\n  {cmd}"}, more=more, watches_config=True)
    assert resolve_setup(lab.project, SetupChoice(from_swap="prod")).model == lab.root / "service" / "prod.gguf"
    alias(lab.project, request(lab), add=True)
    swap.load("prod-suffix")
    flags = Flags.parse(lab.calls()[-1]["argv"])
    assert (flags.values("--model"), flags.drafters) == (["prod.gguf"], ["suffix", "draft-mtp"])
    assert Path(*flags.values("--spec-suffix-cache-file")).parent.is_dir()
    assert SwapConfig.of(lab.project).entry("prod-suffix").ttl == 77


@pytest.mark.skipif(sys.platform == "win32", reason="These wrappers are POSIX programs.")
@pytest.mark.parametrize(
    "wrapped",
    ["env LAB_CARD=7 {}", "env LAB_CARD=7 taskset -c 0 {}", 'bash -c "source ../vars.sh && exec {} 2>&1"'],
)
@pytest.mark.thorough
def test_a_wrapper_also_wraps_the_sibling_and_the_measured_servers(lab, wrapped):
    (lab.root / "vars.sh").write_text("export LAB_CARD=7\n")
    swap = lab.swap(entries={"prod": f"cmd: |\n  {wrapped.format(lab.production_cmd())}"}, watches_config=True)
    text = 'it\'s $(not) `run`; "here"'
    flags = command_line.join(["--chat-template-kwargs", text])
    gate(lab.project, lab.request(lab.server("ours"), from_swap="prod", flags=flags, yes=True))
    alias(lab.project, request(lab, flags=flags), add=True)
    swap.load("prod-suffix")
    assert (swap.states, lab.most_at_once()) == ({"prod-suffix": "ready"}, 1)
    assert {(call["env"]["LAB_CARD"], text in call["argv"]) for call in lab.calls()} == {("7", True)}


def test_an_edit_while_the_command_waits_is_never_written_over(lab, monkeypatch):
    swap = with_config(lab, LAYOUTS["block group"])
    edited = swap.config.read_bytes() + b"# saved while the question was open\n"
    monkeypatch.setattr("llama_suffix.core.console.confirmed", lambda _: swap.config.write_bytes(edited))
    with pytest.raises(Failure, match="changed while the command was waiting"):
        alias(lab.project, request(lab, yes=False), add=True)
    assert swap.config.read_bytes() == edited


def test_a_read_only_config_is_not_replaced(lab, monkeypatch):
    swap, access = with_config(lab, LAYOUTS["block group"]), os.access
    before = swap.config.read_bytes()
    # Root may write any file, whatever its mode.
    monkeypatch.setattr(os, "access", lambda path, mode, **more: path != swap.config and access(path, mode, **more))
    with pytest.raises(Failure, match="is read-only"):
        alias(lab.project, request(lab), add=True)
    assert swap.config.read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="Making a link needs a privilege there.")
def test_a_link_in_a_config_folder_stays_one(lab):
    swap = with_config(lab, LAYOUTS["block group"])
    (lab.root / "more").mkdir()
    (link := lab.root / "more" / "models.yaml").symlink_to(swap.config)
    lab.configure(swap={"config": "", "config_dir": "more"})
    alias(lab.project, request(lab), add=True)
    assert (link.is_symlink(), "prod-suffix" in swap.config.read_text()) == (True, True)


@pytest.mark.parametrize("cmd", ["nice env HF_TOKEN=hush llama-server", "sh -c 'export HF_TOKEN=hush; llama-server'"])
def test_a_key_in_a_wrapper_is_not_shown(lab, cmd):
    entry = replace(config_of(lab, f"models:\n  prod:\n    cmd: {cmd}\n").entry("prod"), windows=False)
    command = sibling_of(lab.project, entry, "new", OURS, Flags())
    real = fields_of(command)["cmd"]
    assert ("hush" in real, "hush" in without_keys(real, command)) == (True, False)


def test_a_key_in_the_entrys_own_macros_is_not_shown(lab):
    macros = "{key: hush, old-token: hushed, size: 4096}"
    text = f"models:\n  prod:\n    macros: {macros}\n    cmd: llama-server -m m --api-key sk-${{key}}\n"
    command = sibling_of(lab.project, config_of(lab, text).entry("prod"), "new", OURS, Flags())
    shown = without_keys(str(fields_of(command)), command)
    assert ("hush" in shown, "4096" in shown) == (False, True)


def test_a_sibling_keeps_the_connections_settings_and_stays_out_of_productions_log(lab):
    text = "models:\n  prod:\n    disableKeepAlives: true\n    cmd: sh -c 'llama-server -m m 2>&1 | tee prod.log'\n"
    entry = replace(config_of(lab, text).entry("prod"), windows=False)
    fields = fields_of(sibling_of(lab.project, entry, "new", OURS, Flags()))
    assert (fields["disableKeepAlives"], "tee" in fields["cmd"], "2>" in fields["cmd"]) == (True, False, False)


@pytest.mark.parametrize("flags", ["--models-dir models", "--models-preset models.ini --spec-default", ""])
def test_the_router_is_refused_with_what_to_do(lab, flags):
    config_of(lab, f"models:\n  prod:\n    cmd: llama-server {flags} --port ${{PORT}}\n")
    lab.configure(swap={"config": "config.yaml"})
    for attempt in (partial(alias, add=False), partial(promote, dry=True), resolve_setup):
        with pytest.raises(Failure, match="router") as raised:
            attempt(lab.project, MeasureRequest(from_swap="prod", candidate=lab.server("ours")))
        assert "an entry of its own" in raised.value.next_step
