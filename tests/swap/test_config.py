import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.setups.resolution import SetupChoice, resolve_setup

from support.lab import lab_fixture  # noqa: F401
from support.swap_configs import WINDOWS_CONFIG, config_of


def test_an_entry_is_read_with_macros_comments_and_windows_quoting(lab, monkeypatch):
    monkeypatch.setenv("MODELS", r"D:\my models")
    entry = config_of(lab, "\ufeff" + WINDOWS_CONFIG.replace("\n", "\r\n")).entry("default")
    assert entry.words(filled=True, windows=True)[:11] == [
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
        ("models: {prod: {cmd: 'docker run image -m hush'}}", "does not start llama-server directly"),
        ("models: {prod: {cmd: 'numactl -l llama-server -m hush'}}", "does not start llama-server directly"),
        ("models: {prod: {cmd: 'llama-server -hf org/hush'}}", "no local model file"),
    ],
)
def test_a_bad_config_is_named_without_quoting_it(lab, text, message):
    (lab.root / "config.yaml").write_text(text)
    lab.configure(swap={"config": "config.yaml"})
    with pytest.raises(Failure, match=message) as raised:
        resolve_setup(lab.project, SetupChoice(from_swap="prod"))
    assert "hush" not in raised.value.cause
