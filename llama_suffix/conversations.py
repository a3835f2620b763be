"""Chat logs: JSONL with one conversation a line, in the form of OpenAI's chat API."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_suffix.errors import Failure
from llama_suffix.files import read_text

MAX_LOG_BYTES = 1 << 30
_FORM = 'Each line must be {"messages": [{"role": "user", "content": "..."}, ...]}.'


@dataclass(frozen=True)
class Message:
    role: str
    content: str


Conversation = list[Message]


def read_conversations(path: Path) -> Iterator[Conversation]:
    if path.is_file() and path.stat().st_size > MAX_LOG_BYTES:
        raise Failure(f"{path} is larger than the limit of 1 GiB.", "Split it, or use a part of it.")
    # Not splitlines(): JSON strings may hold U+2028 and its kin unescaped.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            messages = record["messages"] if isinstance(record, dict) else record
            yield [Message(_string(each["role"]).strip().lower(), _text_of(each)) for each in messages]
        except json.JSONDecodeError as error:
            raise Failure(f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}).", _FORM) from None
        except KeyError as error:
            raise Failure(f"{path}, line {number}: the key {error} is missing.", _FORM) from None
        except (TypeError, AttributeError):
            raise Failure(f"{path}, line {number}: not a list of chat messages.", _FORM) from None


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _text_of(message: dict[str, Any]) -> str:
    """The text of a message, followed by its tool calls as JSON; images are left out."""
    calls = message.get("tool_calls") or []
    content = (message.get("content") if calls else message["content"]) or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    written_calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in calls]
    return "\n".join(filter(None, [_string(content), *written_calls]))
