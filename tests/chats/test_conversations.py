import json

import pytest

from llama_suffix.chats.conversations import Message, read_conversations
from llama_suffix.core.errors import Failure


def test_chat_logs_read_with_parts_tool_calls_and_windows_habits(tmp_path):
    parts = {"role": "user", "content": [{"type": "text", "text": "a\u2028b"}, {"type": "image_url"}]}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "ls"}}]}
    line = json.dumps({"messages": [parts, call]}, ensure_ascii=False)
    log = tmp_path / "log.jsonl"
    log.write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    assert list(read_conversations(log)) == [[Message("user", "a\u2028b"), Message("assistant", '{"name": "ls"}')]]
    log.write_text('\n{"messages": [{"role": "user"}]}')
    with pytest.raises(Failure, match="line 2: the key 'content' is missing"):
        list(read_conversations(log))


def test_a_conversations_temperature_is_read(tmp_path):
    log, messages = tmp_path / "log.jsonl", [{"role": "user", "content": "a"}]
    log.write_text(
        "\n".join(json.dumps({"messages": messages, "temperature": each}) for each in (0.7, "0.5", None, "default"))
    )
    assert [message.temperature for [message] in read_conversations(log)] == [0.7, 0.5, 0, 0]
