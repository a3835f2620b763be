"""The forms in which programs log a chat. Each has one reader, which rewrites a record into the plain form.

That is a request's `messages` and settings, and its `response` if one was logged. Where a chat can branch, `messages`
maps ids to messages that each name their `parent`. A reader returns None for a record of another form.
"""

import base64
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llama_suffix.chats.messages import ASSISTANT
from llama_suffix.chats.parts import NoChat, TextMissing, count_in, member, parsed
from llama_suffix.chats.responses import FAILED, body
from llama_suffix.core.reading import MIB

Record = dict[str, Any]

_LINES = "lines of a session"
_REQUESTS = ("request", "request_body", "body", "chat")
_RESPONSES = ("response", "response_body", "output")
_OF_A_SESSION = {"harness", "sessionId", "leafUuid", "messageId"}
_MAX_BODY_BYTES = 64 * MIB  # a stream takes up to 500 bytes for a token
_TEMPLATE_TOKENS = 500  # that a server may add to a prompt


def whole_chats(records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """llama.cpp's web UI and Claude Code write a line for each message. A chat's lines become one record."""
    first, lines = "", list[Record]()
    for where, record in records:
        kind = member(record, "type")
        is_line = kind and ("parentUuid" in record or (kind == "message" and "message" in record))
        if lines and (
            kind == "session" or (is_line and not (record.get("parentUuid", 1) or record.get("isSidechain")))
        ):
            yield first, {_LINES: lines}
            lines = []
        if is_line:
            first = first if lines else where
            lines.append(record | {"toolUseResult": None})  # a large copy, which the model never saw
        elif not (kind and record.keys() & _OF_A_SESSION) or record.keys() & {"messages", *_REQUESTS}:
            yield where, record
    if lines:
        yield first, {_LINES: lines}


def _open_webui(record: Record) -> Record | None:
    chat = member(record, "chat") or record
    if not (isinstance(tree := member(member(chat, "history"), "messages"), dict) and tree):
        return None
    messages = {
        id: each | {"parent": each.get("parentId"), "content": each.get("output") or each.get("content")}
        for id, each in tree.items()
    }
    return {**chat, "messages": messages}


def _claude_code(record: Record) -> Record | None:
    """Each block of a reply has a line, and the results of calls that were made together look like branches."""
    if not any("parentUuid" in line for line in record.get(_LINES, ())):
        return None
    tree: dict[str, Record] = {}
    owners: dict[str, Any] = {}  # the message that each line is part of, or follows
    for line in (each for each in record[_LINES] if each["uuid"] not in owners):
        message, parent = line.get("message") or {}, owners.get(line["parentUuid"])
        parts = message["content"] if isinstance(message.get("content"), list) else [message.get("content")]
        if line["type"] not in ("user", ASSISTANT) or message.get("model") == "<synthetic>":
            owners[line["uuid"]] = parent
        elif parent and all(member(part, "type") == "tool_result" for part in parts):
            owners[line["uuid"]] = parent
            tree[parent]["content"][1] += parts
        else:
            id = owners[line["uuid"]] = message.get("id") or line["uuid"]
            node = tree.setdefault(id, {"role": line["type"], "parent": parent, "content": [[], []]})
            node["content"][0] += parts
            node["usage"] = message.get("usage")
    return {"messages": tree}


def _llama_web_ui(record: Record) -> Record | None:
    if _LINES not in record and not ("conv" in record and all("parent" in each for each in record["messages"])):
        return None
    tree = {}
    for each in record["messages"] if "conv" in record else (line["message"] for line in record[_LINES]):
        files = (file for file in each.get("extra") or () if file.get("content"))
        tree[each["id"]] = each | {
            "content": [each["content"], *(f"\n\n--- File: {file['name']} ---\n{file['content']}" for file in files)],
            "parent": None if each.get("type") == "compaction" else each.get("parent"),
            "tool_calls": parsed(each.get("toolCalls")),
            "tool_call_id": each.get("toolCallId"),
            "timings": None if member(each.get("timings"), "agentic") else each.get("timings"),  # of another reply
        }
    return {"messages": tree}


def _opencode(record: Record) -> Record | None:
    """Version 1 keeps a message's facts in `info` and its text in `parts`. Version 2 has a `type` for each message."""
    if not record.keys() >= {"info", "messages"} or any("role" in each for each in record["messages"]):
        return None
    tree = {}
    for place, each in enumerate(record["messages"]):
        info, parts = each.get("info", each), each.get("parts") or each.get("content") or []
        kinds = {info.get("role", info.get("type")), *(part["type"] for part in parts)}
        steps = [[each.get("text", each.get("summary"))], []]  # what was written, then what tools gave, and so on
        for part in parts:
            if part["type"] == "step-start":
                steps += [[], []]
            elif part["type"] == "tool":
                state, id = part["state"], part.get("callID", part.get("id"))
                given = next(filter(None, map(state.get, ("output", "content", "error"))), "")
                call = {"call_id": id, "name": part.get("tool") or part["name"], "input": state.get("input")}
                steps[-2].append(call | {"type": "tool_use"})
                steps[-1].append(call | {"type": "tool_result", "content": member(given, "message") or given})
            elif part["type"] in ("text", "reasoning") and not part.get("ignored"):
                steps[-2].append(part)
        tokens = info.get("tokens") or {}
        details = {"reasoning_tokens": tokens.get("reasoning")}
        tree[place] = {
            "role": ASSISTANT if ASSISTANT in kinds else "user" if kinds & {"user", "compaction"} else "system",
            "content": steps,
            "parent": None if "compaction" in kinds else place - 1,
            "usage": {"output_tokens": tokens.get("output"), "output_tokens_details": details},
        }
    return {"messages": tree}


def _sharegpt(record: Record) -> Record | None:
    return record | {"messages": record["conversations"]} if "conversations" in record else None


def _llama_swap(record: Record) -> Record | None:
    """It keeps no response of a request that failed."""
    if "req_body" not in record:
        return None
    if str(record.get("req_path")).endswith("_tokens"):
        raise NoChat("it only counts tokens")
    request, response = (_unpacked(record.get(key)) for key in ("req_body", "resp_body"))
    return _exchange({"request": request, "response": response or {"error": True}})


def _unpacked(encoded: str | None) -> str:
    data = base64.b64decode(encoded or "", validate=True)
    if data.startswith(b"\x1f\x8b"):
        data = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, _MAX_BODY_BYTES)
    return data.decode(errors="replace")


def _litellm(record: Record) -> Record | None:
    if not re.search("completion|responses|messages", str(record.get("call_type"))):
        return None
    if record.get("status") == "failure":
        raise NoChat(FAILED)
    request = body(record.get("proxy_server_request")) or {"messages": parsed(record.get("messages"))}
    if not any(member(request, key) for key in ("messages", "input", "prompt")):
        raise TextMissing("litellm did not store the prompt; turn on store_prompts_in_spend_logs there")
    if count_in(record, "prompt_tokens") > len(str(request)) + _TEMPLATE_TOKENS and "image" not in str(request):
        raise TextMissing("litellm stored only a part of the prompt")
    return _exchange(record | {"request": request, "messages": None, "response": parsed(record.get("response"))})


def _exchange(record: Record) -> Record:
    """What a proxy or a script writes."""
    inner = (body(record.get(key)) for key in _REQUESTS)
    request: Record = next((each for each in inner if member(each, "messages") or member(each, "input")), {})
    logged = next(filter(None, map(record.get, _RESPONSES)), record if "choices" in record else None)
    statuses = (str(member(each, key)) for each in (record, logged) for key in ("status", "status_code"))
    has_failed = any(re.match(r"[45]\d\d", status) for status in statuses)
    return record | request | {"response": {"error": True} if has_failed else body(logged)}


READERS: dict[str, Callable[[Record], Record | None]] = {
    "Open WebUI": _open_webui,
    "Claude Code": _claude_code,
    "llama.cpp's web UI": _llama_web_ui,
    "opencode": _opencode,
    "ShareGPT": _sharegpt,
    "llama-swap's captures": _llama_swap,
    "litellm": _litellm,
    "": _exchange,
}
