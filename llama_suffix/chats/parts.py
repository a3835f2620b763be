"""A message and its parts, as OpenAI's two APIs, Anthropic's API and ShareGPT write them."""

import html
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from llama_suffix.chats.messages import ASSISTANT, Message, ToolCall

_ROLES = {
    **dict.fromkeys(("ai", "gpt", "model", "chatgpt", "bot", "function_call"), ASSISTANT),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
    "human": "user",
    "developer": "system",
}
_REASONING = ("reasoning_content", "reasoningContent", "reasoning", "thinking")
_CALLS = ("tool_use", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
_COUNTS = ("completion_tokens", "output_tokens", "predicted_n", "eval_count")
_TAG_TOKENS = 8  # that a server may count around no reasoning
_DETAILS = re.compile(r'<details (type="\w+"[^<>]*)>\s*<summary>[^<]*</summary>(.*?)(?:</details>\s*|\Z)', re.DOTALL)
_THINKING = re.compile(r"\s*+(?:<think>)?+(.*?)(?<!`)</think>", re.DOTALL)  # some templates open it themselves
_LOADING_NOTICE = re.compile(r"\A\s*━+\s*llama-swap loading model:[^━]*━*")
_REDACTED = re.compile(
    r"(?i:[\[<]+(\w+ )?(redacted[^\]>]*|masked|filtered|hidden)[\]>]+)|\**(REDACTED|redacted)[\w*-]*"
)
_CUT_BY_LITELLM = re.compile(r"\(litellm_truncated (skipped )?\d+ chars|\.\.\.truncated by litellm")
_CUT_REPLY = re.compile(  # agents quote the like from their tools, which mostly count lines or tokens
    r"(?i)[\[(<](\d+ \w+ |[. ]*)truncated(,? \d+ \w+)?[\])>][.\s]*\Z"
    r"|\.\.\.\s?[\[(<](\d+ char\w* truncated|truncated,? \d+ char)"
)

LeaveOut = Callable[[str], None]


class NoChat(Exception):
    """A record that holds no conversation, with the reason."""


class TextMissing(NoChat):
    """A record of a conversation whose real text was not kept."""


def messages_in(written: dict[str, Any], leave_out: LeaveOut) -> list[Message]:
    """More than one where the results of tools are kept inside it."""
    if "from" in written and "role" not in written:
        written = {"role": written["from"], "content": written["value"], **written}
    role = _string(written["role"]).strip().lower()
    calls = written.get("tool_calls") or ([written["function_call"]] if written.get("function_call") else [])
    reasoning = next(filter(None, map(written.get, _REASONING)), "")
    content = written.get("content") if calls or reasoning else written["content"]
    if role == "function_call" and isinstance(call := parsed(content), dict):
        calls, content = [call], ""
    role = _ROLES.get(role, role)
    parts = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
    parts += [*_parts(content, role), *(each | {"type": "tool_use"} for each in calls)]
    messages = [] if parts or role == "system" else [_message(role, [], written, leave_out)]
    for is_result, group in groupby(parts, lambda part: part.get("type") in _RESULTS):
        if not is_result:
            messages.append(_message(role, list(group), written, leave_out))
        for part in group if is_result else ():
            result = {"role": "tool", "content": part.get("content", part.get("output"))}
            messages += messages_in(result | {"tool_call_id": part.get("tool_use_id", part.get("call_id"))}, leave_out)
    usage = written.get("usage") or written.get("timings")
    if usage and [each.role for each in messages].count(ASSISTANT) == 1:  # of several, it may count any or all
        return [_with_counts(each, usage) if each.role == ASSISTANT else each for each in messages]
    return messages


def _parts(content: Any, role: str) -> Iterator[dict[str, Any]]:
    for part in filter(None, content if isinstance(content, list) else [content]):
        if isinstance(part, str):
            yield from _without_details(part) if role == ASSISTANT and "<details type=" in part else [{"text": part}]
        elif isinstance(part, list) or "role" in part or part.get("type") == "message":
            yield from _parts(member(part, "content") if isinstance(part, dict) else part, role)
        elif part.get("text") != "":
            yield part


def _without_details(text: str) -> Iterator[dict[str, Any]]:
    """Open WebUI before 0.10 puts reasoning and what tools did into the reply, as HTML that the model never wrote."""
    done, results = 0, list[dict[str, Any]]()
    for found in _DETAILS.finditer(text):
        shown = {name: html.unescape(value) for name, value in re.findall(r'\b(\w+)="([^"]*)"', found[1])}
        before, done = text[done : found.start()].strip(), found.end()
        if before or shown["type"] != "tool_calls":  # calls that follow each other were made together
            yield from (*results, *_parts(before, ""))
            results = []
        if shown["type"] == "reasoning":
            thought = html.unescape(found[2]) if found[2].lstrip().startswith("&gt;") else found[2]
            yield {"type": "thinking", "thinking": re.sub(r"(?m)^> ?", "", thought)}
        elif "name" in shown:
            yield {"type": "tool_use", "name": shown["name"], "input": parsed(shown.get("arguments"))}
            results.append({"type": "tool_result", "content": str(parsed(shown.get("result", found[2].strip())))})
        else:
            yield {"type": shown["type"]}
    yield from (*results, *_parts(text[done:], ""))


def _message(role: str, parts: list[dict[str, Any]], written: dict[str, Any], leave_out: LeaveOut) -> Message:
    texts, thoughts, calls, hides = [], [], [], False
    for part in parts:
        if part.get("type") in _CALLS:
            calls.append(_call(part))
        elif part.get("type") in ("thinking", "reasoning", "redacted_thinking"):
            thought = part.get("thinking") or part.get("text") or part.get("content")
            thoughts += [_real(each["text"], role) for each in _parts(thought, "")]
            hides |= not thought and any(map(part.get, ("summary", "encrypted_content", "signature", "data")))
        elif "text" in part:
            texts.append(_real(part["text"], role))
        else:
            leave_out("an image, or another part of a message that is not text")
    text, reasoning = "".join(texts), "".join(thoughts)
    if role == ASSISTANT:
        if inline := _THINKING.match(text):
            text, reasoning = text[inline.end() :], reasoning + inline[1]
        reasoning = _LOADING_NOTICE.sub("", reasoning).strip()
        text = text.strip("\n") if reasoning or calls else text  # some forms keep the lines between the parts
    return Message(role, text, reasoning, tuple(calls), str(written.get("tool_call_id") or ""), hides_reasoning=hides)


def _with_counts(reply: Message, usage: Any) -> Message:
    """What the server counted gives away text that the log does not show."""
    tokens = next(filter(None, (count_in(usage, key) for key in _COUNTS)), 0)
    details = member(usage, "completion_tokens_details") or member(usage, "output_tokens_details")
    hides = count_in(details, "reasoning_tokens") > len(reply.reasoning.encode()) + _TAG_TOKENS
    return replace(reply, counted_tokens=tokens, hides_reasoning=reply.hides_reasoning or hides)


def _call(written: dict[str, Any]) -> ToolCall:
    function = written.get("function", written)
    arguments = function.get("arguments", function.get("input")) or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(_string(function["name"]), _real(text, ""), str(written.get("call_id") or written.get("id") or ""))


def _real(value: object, role: str) -> str:
    """Clients also shorten and hide what they send, but then that is what the model read."""
    text = _string(value)
    if role != "tool" and _REDACTED.fullmatch(text):
        raise TextMissing("its text was redacted")
    if "truncated" in text and _CUT_BY_LITELLM.search(text):
        raise TextMissing("litellm cut its text short; raise MAX_STRING_LENGTH_PROMPT_IN_DB there")
    if role == ASSISTANT and "truncated" in text.lower() and _CUT_REPLY.search(text):
        raise TextMissing("a reply is marked as truncated")
    return text


def parsed(value: Any) -> Any:
    """Many programs keep JSON as a string inside JSON."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def count_in(value: Any, key: str) -> int:
    """An export of a database may have it as text."""
    return int(count) if (count := str(member(value, key))).isdecimal() else 0


def _string(value: object) -> str:
    """A client that cuts text can leave half of an emoji, which a server refuses."""
    if not isinstance(value, str):
        raise TypeError(value)
    return value.encode(errors="replace").decode()
