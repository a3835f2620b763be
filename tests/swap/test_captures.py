import json
import sys
from pathlib import Path

import pytest

from llama_suffix.chats import records
from llama_suffix.chats.conversations import read_conversations

from support.chat_logs import user
from support.lab import lab_fixture  # noqa: F401

pytestmark = pytest.mark.thorough


def ask(swap, model, text):
    assert swap.request("POST", "/v1/chat/completions", json={"model": model, "messages": [user(text)]}).ok


def test_the_chats_of_an_entry_are_saved_once_with_no_header(lab, cli):
    swap = lab.swap(key="hush", entries={"prod": "aliases: [main]"})
    ask(swap, "org/sandbox", "For another model.")
    ask(swap, "prod", "First.")
    first = json.loads(cli(lab.root, "captures", "--from-swap", "main", "--json").stdout)
    ask(swap, "main", "Second.")
    second = json.loads(cli(lab.root, "captures", "--from-swap", "prod", "--json").stdout)
    assert (first["new"], second) == (1, {"folder": first["folder"], "new": 1, "files": 2})

    folder = Path(first["folder"])
    chats = list(read_conversations(folder))
    assert [(chat.messages[0].content, chat.replies) for chat in chats] == [("First.", [1]), ("Second.", [1])]
    for file in next(folder.iterdir()).iterdir():
        assert list(json.loads(file.read_text())) == ["req_body", "resp_body"]
        assert sys.platform == "win32" or file.stat().st_mode & 0o777 == 0o600
    made = json.loads(cli(lab.root, "corpus", "--from", folder, "--json").stdout)
    assert [log["records"] for log in made["logs"]] == [2]
    assert "now holds 3" in " ".join(cli(lab.root, "captures", "--out", "all").stdout.split())


def test_a_capture_is_read_though_its_body_passes_the_limit_of_a_record(lab, cli, monkeypatch):
    ask(lab.swap(), "prod", text := "Again. " * 100)
    cli(lab.root, "captures", "--out", "saved")
    monkeypatch.setattr(records, "_PART", 16)
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 900)
    assert next(read_conversations(lab.root / "saved")).messages[0].content == text


@pytest.mark.real
def test_the_hint_of_captures_replays_them(lab, cli, follow, checkout):
    ask(lab.swap(), "prod", "Hello.")
    assert "Read 1 reply" in follow(checkout.root, cli(lab.root, "captures")).stderr


def test_captures_that_are_turned_off_are_named(lab, cli):
    ask(lab.swap(more="captureBuffer: 0"), "prod", "Hello.")
    assert "captureBuffer" in cli(lab.root, "captures", expect=1).stderr
