"""The forms in which programs log a chat, each read into conversations."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llama_suffix.chats.messages import ASSISTANT, Conversation, Message, ToolCall

SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "dynatemp_range", "mirostat"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("xtc_probability", "xtc_threshold"),
)
_ROLES = {
    **dict.fromkeys(("ai", "gpt", "model", "chatgpt", "bot", "function_call"), ASSISTANT),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
    "human": "user",
    "developer": "system",
}
_SETTINGS = ("optional_params", "model_parameters", "options", "params", "extra_body")
_RESPONSES = ("response", "response_body", "output")
_REASONING = ("reasoning_content", "reasoningContent", "reasoning", "thinking")
_STATUSES = ("status", "status_code")
_STREAM = re.compile(r"\s*(: ?\w*\s+)?(data|event):")
_DETAILS = re.compile(
    r'<details type="(\w+)"[^>]*>\s*(?:<summary>[^<]*</summary>)?(.*?)(?:</details>\s*|\Z)', re.DOTALL
)

LeaveOut = Callable[[str], None]


class NoChat(Exception):
    """A record that holds no conversation, with the reason."""


def chats_in(record: Any, leave_out: LeaveOut) -> list[Conversation]:
    try:
        chat = _member(record, "chat") or record
        if isinstance(tree := _member(_member(chat, "history"), "messages"), dict) and tree:
            return [_conversation("Open WebUI", chat, each, leave_out) for each in _branches(tree)]
        return [_one_chat({"messages": record} if isinstance(record, list) else record, leave_out)]
    except KeyError as error:
        raise NoChat(f"the key {error} is missing") from None
    except (TypeError, AttributeError, RecursionError):
        raise NoChat("this is not a list of chat messages") from None


def _one_chat(record: dict[str, Any], leave_out: LeaveOut) -> Conversation:
    if "conversations" in record:
        return _conversation("ShareGPT", record, record["conversations"], leave_out)
    inner = (_body(record.get(key)) for key in ("request", "request_body", "body", "chat"))
    request = record | next((each for each in inner if isinstance(each, dict) and "messages" in each), {})
    logged = next(filter(None, map(record.get, _RESPONSES)), record if "choices" in record else None)
    has_failed = any(re.match(r"[45]\d\d", str(_member(each, key))) for each in (record, logged) for key in _STATUSES)
    response = _body(logged)
    if not (response and (reply := _reply({} if has_failed else response, leave_out))):
        return _conversation("chat messages", request, request["messages"], leave_out)
    answered = _conversation("requests with responses", request, request["messages"] + [reply], leave_out)
    return replace(answered, response_id=str(_member(response, "id") or ""))


def _body(value: Any) -> Any:
    """A proxy may keep a body as its text, and beside its headers."""
    value = _member(value, "body") or value
    with suppress(ValueError):
        if isinstance(value, str) and isinstance(parsed := json.loads(value), dict):
            return parsed
    return value


def _reply(response: Any, leave_out: LeaveOut) -> dict[str, Any] | None:
    if isinstance(response, str) and not _STREAM.match(response):
        return {"role": ASSISTANT, "content": response}
    choices = _member(response, "choices") or [response]
    message = _member(choices[0], "message") or choices[0]
    if not any(_member(message, key) for key in ("content", "tool_calls", "reasoning_content", "reasoning")):
        leave_out("a response that is an error, is empty or was kept as a stream")
        return None
    if len(choices) > 1:
        leave_out("the choices of a response after its first")
    return {"content": "", **message, "role": ASSISTANT}


def _branches(tree: dict[str, Any]) -> Iterator[list[Any]]:
    """Open WebUI keeps a tree, in which each edit and each regenerated reply starts a branch."""
    parents = {each.get("parentId") for each in tree.values()}
    for leaf in (id for id in tree if id not in parents):
        branch: dict[str, Any] = {}
        id = leaf
        while id in tree and id not in branch:
            branch[id], id = tree[id], tree[id].get("parentId")
        yield list(reversed(branch.values()))


def _conversation(form: str, request: dict[str, Any], written: Any, leave_out: LeaveOut) -> Conversation:
    settings = request.copy()
    for key in _SETTINGS:
        settings = (request[key] if isinstance(request.get(key), dict) else {}) | settings
    system = [{"role": "system", "content": settings["system"]}] if settings.get("system") else []
    messages = [message for each in system + written for message in _messages(each, leave_out)]
    if not messages:
        raise NoChat("it has no messages")
    tools = settings.get("tools") or ""
    with suppress(ValueError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    definitions = json.dumps(tools, ensure_ascii=False) if tools and isinstance(tools, list) else ""
    return Conversation(messages, sampling=sampling_in(settings), tools=definitions, form=form)


def sampling_in(settings: dict[str, Any]) -> dict[str, float]:
    """Loggers write many things here, and whatever is no number counts as not set."""
    sampling: dict[str, float] = {}
    for name in filter(settings.__contains__, SAMPLING):
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value := float(settings[name])):
                sampling[name] = int(value) if value.is_integer() else value
    return sampling


def _messages(written: dict[str, Any], leave_out: LeaveOut) -> Iterator[Message]:
    """One message, behind the results of tools that Anthropic's API keeps inside it."""
    if "from" in written and "role" not in written:
        written = {"role": written["from"], "content": written["value"], **written}
    role = _string(written["role"]).strip().lower()
    listed = written.get("tool_calls") or ([written["function_call"]] if written.get("function_call") else [])
    reasoning = next(filter(None, map(written.get, _REASONING)), "")
    content = (written.get("content") if listed or reasoning else written["content"]) or ""
    if role == "function_call" and isinstance(call := _body(content), dict):
        listed, content = [call], ""
    role, calls, texts = _ROLES.get(role, role), list(map(_call, listed)), []
    has_results = False
    parts: list[Any] = content if isinstance(content, list) else [content]
    for part in parts:
        kind = _member(part, "type")
        if kind == "tool_use":
            calls.append(_call(part))
        elif kind == "tool_result":
            has_results = True
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            yield from _messages(result, leave_out)
        elif kind == "thinking":
            reasoning += part["thinking"]
        elif isinstance(part, str) or "text" in part:
            texts.append(part if isinstance(part, str) else _string(part["text"]))
        else:
            leave_out("an image, or another part of a message that is not text")
    text = _string("".join(texts))
    if role == ASSISTANT and "<details type=" in text:
        text, reasoning = _without_details(text, reasoning, leave_out)
    if role == ASSISTANT and not (text or reasoning or calls):
        # Counted, it would be a reply that costs the model nothing. Open WebUI from 0.10 keeps the text in `output`.
        if written.get("output"):
            raise NoChat("its replies are in `output`, which this release cannot read")
        leave_out("a reply with no text")
    if text or not has_results:
        yield Message(role, text, _string(reasoning), tuple(calls), str(written.get("tool_call_id") or ""))


def _without_details(text: str, reasoning: str, leave_out: LeaveOut) -> tuple[str, str]:
    """Open WebUI puts reasoning and what tools did into the reply, as HTML that the model never wrote."""
    for kind, body in _DETAILS.findall(text):
        if kind == "reasoning":
            reasoning += re.sub(r"(?m)^(>|&gt;) ?", "", body)
        else:
            leave_out("Open WebUI's display of a tool call")
    return _DETAILS.sub("", text), reasoning


def _call(written: dict[str, Any]) -> ToolCall:
    function = written.get("function", written)
    arguments = function.get("arguments", function.get("input")) or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(_string(function["name"]), _string(text), str(written.get("id") or ""))


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _string(value: object) -> str:
    """A client that cuts text can leave half of an emoji, which a server refuses."""
    if not isinstance(value, str):
        raise TypeError(value)
    return value.encode(errors="replace").decode()
