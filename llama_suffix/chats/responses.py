"""The reply in a server's response, which came whole or as a stream of events."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from llama_suffix.chats.messages import ASSISTANT
from llama_suffix.chats.parts import LeaveOut, TextMissing, member, parsed

ENDS_EARLY = "a stream that ends before its reply does"
FAILED = "a request that failed, or whose response has no reply"

_STREAM = re.compile(r"\s*+((event|id|retry)?:.*+\s++)*+((data|error): ?[\[{]|(?<=:\n\n)\Z)")  # or only pings
_DATA = re.compile(r"^data:(.*)", re.MULTILINE)
_STARTS_AS_A_BODY = re.compile(r'\s*\{\s*"(id|model|object|messages|choices|input|created|created_at|completed_at)"')
_TEXTS = ("content", "text", "reasoning_content", "reasoning", "thinking")
_REPLY_KEYS = ("content", "output", "tool_calls", "function_call", "reasoning_content", "reasoning")


def body(value: Any) -> Any:
    """A proxy may keep a body as its text, and beside its headers."""
    value = member(value, "body") or value
    if isinstance(whole := parsed(value), dict):
        return whole
    if isinstance(value, str) and _STARTS_AS_A_BODY.match(value):
        raise TextMissing("only the start of a request or a response was logged")
    return value


def reply_in(response: Any, leave_out: LeaveOut) -> dict[str, Any] | None:
    """As a message, with the response's `id` and `usage`."""
    is_stream = isinstance(response, str) and _STREAM.match(response)
    if is_stream or (isinstance(response, list) and not any(member(each, "role") for each in response)):
        events = (parsed(line[1].strip()) for line in _DATA.finditer(response)) if is_stream else response
        if (response := _joined(events)) is None:
            leave_out(ENDS_EARLY)
            return None
    elif isinstance(response, str | list):
        return {"role": ASSISTANT, "content": response}
    choices = member(response, "choices") or [response]
    message = member(choices[0], "message") or choices[0]
    if member(response, "error") or not any(member(message, key) is not None for key in _REPLY_KEYS):
        leave_out(FAILED)
        return None
    if len(choices) > 1:
        leave_out("the choices of a response after its first")
    usage = response.get("usage") or response.get("timings") or response if len(choices) == 1 else None
    return {"content": message.get("output"), **message, "role": ASSISTANT, "id": response.get("id"), "usage": usage}


def _joined(events: Iterable[Any]) -> dict[str, Any] | None:
    """The response that a stream adds up to, if it is whole."""
    response: dict[str, Any] = {}
    texts, arguments = defaultdict[str, list[str]](list), defaultdict[Any, list[str]](list)
    calls: dict[Any, dict[str, Any]] = {}
    others: list[Any] = []  # choices
    has_ended = False
    for event in events:
        if event == "[DONE]":
            has_ended = True
            break
        if not isinstance(event, dict) or event.get("error"):
            return None
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            return dict(event["response"])
        facts = event.get("message") or event
        response |= {key: facts[key] for key in filter(facts.get, ("id", "usage", "timings"))}
        choice = next(iter(event.get("choices") or ()), event)
        if choice is not event and choice.get("index"):
            others = [choice]
            continue
        block = event.get("content_block") or {}
        delta = choice["delta"] if isinstance(choice.get("delta"), dict) else block
        has_ended |= bool(choice.get("finish_reason")) or event.get("type") in ("message_delta", "message_stop")
        for key in filter(delta.get, _TEXTS):
            texts["content" if key == "text" else key].append(delta[key])
        if block.get("type") in ("tool_use", "redacted_thinking"):
            calls[event["index"]] = block
        arguments[event.get("index")] += [delta["partial_json"]] if "partial_json" in delta else []
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            calls.setdefault(call.get("index"), {"type": "tool_use", "id": call.get("id"), **function})
            arguments[call.get("index")].append(function.get("arguments") or "")
    if not (has_ended and (texts or calls or response)):
        return None
    message = {key: "".join(pieces) for key, pieces in texts.items()}
    parts = [message.get("content"), *(call | {"arguments": "".join(arguments[at])} for at, call in calls.items())]
    return response | {"choices": [message | {"content": parts}, *others]}
