import subprocess
import sys
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pytest

from llama_suffix.core import command_line
from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import Flags
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.swap.command import parse_command

from support.lab import lab_fixture  # noqa: F401
from support.swap_configs import WINDOWS_CONFIG, config_of


def test_an_entry_is_read_with_macros_comments_and_windows_quoting(lab, monkeypatch):
    monkeypatch.setenv("MODELS", r"D:\my models")
    entry = config_of(lab, "\ufeff" + WINDOWS_CONFIG.replace("\n", "\r\n")).entry("default")
    command = replace(entry, windows=True).command(filled=True)
    assert [command.program, *command.arguments[:10]] == [
        r"C:\Program Files (x86)\llama\b10488\llama-server.exe",
        *("--port", "${PORT}", "-m", r"D:\my models\Bob's\new #1.gguf", "--alias", "qwen", "-c", "131072"),
        *("--chat-template-kwargs", '{"effort": "low"}'),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:\n  prod:\n    cmd: [hush\n", "not valid YAML at line 4"),
        ("models:\n  prod: {cmd: hush}\n  prod: {cmd: x}\n", "repeats a key at line 3"),
        ("- hush", "not a llama-swap config"),
        ("models: {other: {cmd: hush}}", "no model 'prod'"),
        ("models: {prod: {ttl: 1}}", "has no cmd"),
        ("models: {prod: {cmd: 'llama-server ${nope} hush'}}", r"unknown macro \${nope}"),
        ("models: {prod: {cmd: 'llama-server -m ${env.LAB_UNSET}'}}", "LAB_UNSET, which is not set"),
        ("models: {prod: {cmd: 'llama-server -m \"hush'}}", "never closed"),
        ("models: {prod: {cmd: 'docker run image -m hush'}}", "does not start a program named llama-server"),
        ("models: {prod: {cmd: 'whisper-server -m hush'}}", "does not start a program named llama-server"),
        ("models: {prod: {cmd: 'nice docker run x llama-server -m hush'}}", "does not start a program named"),
        ("models: {prod: {cmd: 'bash start.sh -m hush'}}", "runs a script"),
        ("models: {prod: {cmd: 'sh -c \"M=hush; llama-server -m $M\"'}}", "only its shell knows"),
        ("models: {prod: {cmd: 'sh -c \"LLAMA_ARG_MODEL=hush llama-server\"'}}", "not under env"),
        ("models: {prod: {cmd: 'llama-server -hf org/hush'}}", "no local model file"),
    ],
)
def test_a_bad_config_is_named_without_quoting_it(lab, text, message):
    (lab.root / "config.yaml").write_text(text)
    lab.configure(swap={"config": "config.yaml"})
    with pytest.raises(Failure, match=message) as raised:
        resolve_setup(lab.project, SetupChoice(from_swap="prod"))
    assert "hush" not in raised.value.cause


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_windows_command_that_calls_setvars_first_gets_another_server(quote):
    inner = r"call C:\oneAPI\setvars.bat && cd /d D:\llama && llama-server.exe -m m.gguf > prod.log"
    command = parse_command(f"cmd /c {quote}{inner}{quote}", windows=True)
    assert (command.program, command.arguments, command.folder) == ("llama-server.exe", ["-m", "m.gguf"], r"D:\llama")
    text = command.text(Path("my stage"), Flags.parse(command.arguments))
    assert " ".join(text.split()) == "cmd /c " + inner.replace("llama-server.exe", '"my stage"')
    with pytest.raises(Failure, match="holds &"):
        command.text(Path("a&b"), Flags())


def test_a_script_keeps_its_variables_and_cannot_lend_stocks_libraries(monkeypatch):
    monkeypatch.setenv("MODELS", "/my models")
    script = """export LD_LIBRARY_PATH=/stock\nexec /stock/llama-server -m "$MODELS/m.gguf" -a '$5' | tee log"""
    command = parse_command(command_line.join(["bash", "-lc", script], windows=False), windows=False)
    assert command.expanded().arguments == ["-m", "/my models/m.gguf", "-a", "$5"]
    text = command.text(PurePosixPath("/ours/llama-server"), Flags.parse(command.arguments))
    assert command_line.split(text, windows=False)[2].splitlines()[1] == (
        'exec env LD_LIBRARY_PATH=/ours"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" '
        """/ours/llama-server -m "$MODELS/m.gguf" -a '$5' | tee log"""
    )


@pytest.mark.skipif(sys.platform == "win32", reason="This wrapper is a POSIX shell.")
@pytest.mark.parametrize(
    ("before", "libraries"),
    [
        ("export LD_LIBRARY_PATH=/kit;", "{ours}:/kit"),
        ("export LD_LIBRARY_PATH=;", "{ours}"),
        ("unset LD_LIBRARY_PATH;", "{ours}"),
        ('LD_LIBRARY_PATH=""', ""),
        ("LD_LIBRARY_PATH=''", ""),
    ],
)
def test_an_empty_library_path_does_not_come_to_name_the_working_folder(tmp_path, before, libraries):
    server = tmp_path / "llama-server"
    server.write_text('#!/bin/sh\nprintf %s "$LD_LIBRARY_PATH"\n')
    server.chmod(0o755)
    command = parse_command(command_line.join(["sh", "-c", f"{before} exec /stock/llama-server"]))
    assert subprocess.check_output(command.wrapper.around(server, []), text=True) == libraries.format(ours=tmp_path)


@pytest.mark.parametrize(
    ("cmd", "ours"),
    [
        ("bash -c 'LD_LIBRARY_PATH=/kit exec llama-server'", "bash -c LD_LIBRARY_PATH=/ours:/kit exec /ours/x"),
        ("nice env LD_LIBRARY_PATH=/stock llama-server", "nice env LD_LIBRARY_PATH=/ours:/stock /ours/x"),
        ("nice env LD_LIBRARY_PATH=/kit sh -c llama-server", "nice env LD_LIBRARY_PATH=/ours:/kit sh -c /ours/x"),
        ("nice env LD_LIBRARY_PATH= llama-server", "nice env LD_LIBRARY_PATH= /ours/x"),
        ("bash -c 'LD_LIBRARY_PATH= llama-server'", "bash -c LD_LIBRARY_PATH= /ours/x"),
    ],
)
def test_a_library_path_for_the_server_alone_is_kept_behind_ours(cmd, ours):
    command, server = parse_command(cmd, windows=False), PurePosixPath("/ours/x")
    assert " ".join(command_line.split(command.text(server, Flags()), windows=False)) == ours
    assert " ".join(command.wrapper.around(server, [])).strip() == ours


def test_productions_own_server_keeps_its_library_path():
    words = ["nice", "env", "LD_LIBRARY_PATH=/kit", str(Path("/stock/llama-server"))]
    command = parse_command(command_line.join(words))
    assert command.wrapper.around(Path(command.program), []) == words


def test_productions_own_server_keeps_a_library_path_that_is_set_before_a_shell():
    command = parse_command("nice env LD_LIBRARY_PATH=/kit sh -c /stock/llama-server", windows=False)
    assert "LD_LIBRARY_PATH=/kit" in command.wrapper.around(Path(command.program), [])


def test_a_quoted_server_never_opens_the_command_of_cmd_exe():
    command = parse_command(r"cmd /c C:\llama\llama-server.exe", windows=True)
    assert command.text(Path("my stage"), Flags()).split() == ["cmd", "/c", "call", '"my', 'stage"']
