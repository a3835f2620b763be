"""Chat logs: JSONL with one conversation a line, in the form of OpenAI's chat API."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import parse_json, reading

MAX_LOG_BYTES = 1 << 30
_FORM = 'Each line must be {"messages": [{"role": "user", "content": "..."}, ...]}.'


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    temperature: float = 0  # of its conversation


Conversation = list[Message]


def read_conversations(path: Path) -> Iterator[Conversation]:
    with reading(path, MAX_LOG_BYTES), path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _conversation(line, f"{path}, line {number}")


def _conversation(line: str, where: str) -> Conversation:
    record = parse_json(line, f"{where},", _FORM)
    temperature = _temperature(record)
    try:
        messages = record["messages"] if isinstance(record, dict) else record
        return [Message(_string(each["role"]).strip().lower(), _text_of(each), temperature) for each in messages]
    except KeyError as error:
        raise Failure(f"{where}: the key {error} is missing.", _FORM) from None
    except (TypeError, AttributeError, RecursionError):
        raise Failure(f"{where}: this is not a list of chat messages.", _FORM) from None


def _temperature(record: Any) -> float:
    """Loggers write many things here, and whatever is no number counts as greedy."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        return float(record["temperature"])
    return 0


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
