"""Turns a record of a log into conversations, through the plain form that `programs` rewrites every record into."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

from llama_suffix.chats.messages import ASSISTANT, Conversation, Message
from llama_suffix.chats.parts import LeaveOut, NoChat, TextMissing, member, messages_in, parsed
from llama_suffix.chats.programs import READERS, Record
from llama_suffix.chats.responses import reply_in

SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "dynatemp_range", "mirostat"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("xtc_probability", "xtc_threshold"),
)
_SETTINGS = ("optional_params", "model_parameters", "options", "params", "extra_body", "chat_template_kwargs")


def chats_in(record: Any, leave_out: LeaveOut) -> list[Conversation]:
    """One for each branch."""
    if isinstance(record, str):
        raise NoChat("it is not JSON")
    try:
        record = {"messages": record} if isinstance(record, list) else record
        form, plain = next((form, plain) for form, read in READERS.items() if (plain := read(record)) is not None)
        chats = [each for each in _conversations(form, plain, leave_out) if each.messages]
    except KeyError as error:
        raise NoChat(f"the key {error} is missing") from None
    except (TypeError, AttributeError, RecursionError, ValueError, zlib.error):
        raise NoChat("this is not a list of chat messages") from None
    if not chats:
        raise NoChat("it has no messages")
    return chats


def _conversations(form: str, plain: Record, leave_out: LeaveOut) -> list[Conversation]:
    for key in _SETTINGS:
        plain = (plain[key] if isinstance(plain.get(key), dict) else {}) | plain
    system = messages_in({"role": "system", "content": plain.get("system") or plain.get("instructions")}, leave_out)
    tools, time = _definitions(parsed(plain.get("tools"))), str(plain.get("startTime") or "")
    chat = Conversation([], sampling=sampling_in(plain), tools=tools, form=form, time=time)
    if isinstance(tree := plain.get("messages"), dict) and tree:
        return [replace(chat, messages=each, first_new=each.shared) for each in _branches(tree, system, leave_out)]
    left_out: list[str] = []  # only of interest if this is a chat
    reply = reply_in(plain["response"], left_out.append) if plain.get("response") else None
    messages = [*system, *(each for written in _request(plain, reply) for each in messages_in(written, leave_out))]
    for reason in left_out:
        leave_out(reason)
    if reply:
        chat = replace(chat, form=form or "requests with responses", response_id=str(reply.get("id") or ""))
        return [replace(chat, messages=messages + messages_in(reply, leave_out))]
    if member(plain.get("thinking"), "type") == "enabled" or plain.get("enable_thinking") is True:
        messages = [replace(each, hides_reasoning=not each.reasoning) for each in messages]
    first_new = len(messages) if left_out else 0  # this log has responses, and only those count
    return [replace(chat, messages=messages, first_new=first_new, form=form or "chat messages")]


def _request(plain: Record, reply: Record | None) -> list[Any]:
    """Its messages. The Responses API has an `input` instead, in which each part of a reply is an item."""
    if plain.get("messages"):
        return list(plain["messages"])
    if plain.get("previous_response_id"):
        raise TextMissing("it goes on from a response that the server stored, so most of its prompt is not logged")
    items = plain.get("input")
    if isinstance(items, str) and isinstance(member(reply, "content"), list):
        items = [{"role": "user", "content": items}]
    if not (isinstance(items, list) and any(member(item, "role") for item in items)):
        if member(reply, "id") and not plain.keys() & {"prompt", "input"}:  # other routes answer with no id
            raise TextMissing("it has a reply but not its prompt")
        return list(plain["messages"])
    groups = groupby(items, lambda item: item.get("role", ASSISTANT) == ASSISTANT)
    return [
        each for joins, group in groups for each in ([{"role": ASSISTANT, "content": [*group]}] if joins else group)
    ]


def _definitions(tools: Any) -> str:
    """Of the tools, as the chat completions API has them."""
    functions = [member(tool, "function") or tool for tool in tools] if isinstance(tools, list) else []
    written = [
        {"name": each["name"], "description": each.get("description") or ""}
        | {"parameters": each.get("parameters") or each.get("input_schema") or {}}
        for each in functions
        if member(each, "name")
    ]
    return json.dumps([{"type": "function", "function": each} for each in written], ensure_ascii=False) * bool(written)


def sampling_in(settings: dict[str, Any]) -> dict[str, float]:
    """Loggers write many things here, and whatever is no number counts as not set."""
    sampling: dict[str, float] = {}
    for name in filter(settings.__contains__, SAMPLING):
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value := float(settings[name])):
                sampling[name] = int(value) if value.is_integer() else value
    return sampling


@dataclass(frozen=True)
class _Branch(Sequence[Message]):
    """Its first messages are those of another branch. Copying them would take quadratic time."""

    trunk: "_Branch | None"
    shared: int
    own: list[Message]

    def __len__(self) -> int:
        return self.shared + len(self.own)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return list(self)[place]
        branch, place = self, range(len(self))[place]
        while branch.trunk is not None and place < branch.shared:
            branch = branch.trunk
        return branch.own[place - branch.shared]

    def __iter__(self) -> Iterator[Message]:
        branch, pieces = self, [self.own]
        while branch.trunk is not None:
            pieces.append(branch.trunk.own[: branch.shared - branch.trunk.shared])
            branch = branch.trunk
        return chain.from_iterable(reversed(pieces))


def _branches(tree: dict[Any, Record], system: list[Message], leave_out: LeaveOut) -> Iterator[_Branch]:
    """Each edit and each regenerated reply starts one."""
    parents = {each["parent"] for each in tree.values()}
    ends: dict[Any, tuple[_Branch | None, int]] = {}  # where each message that was read ends
    for id in (id for id in tree if id not in parents):
        new = {}
        while id in tree and id not in ends and id not in new:
            new[id], id = tree[id], tree[id]["parent"]
        trunk, shared = ends.get(id, (None, 0))
        branch = _Branch(trunk, shared, [*system] if trunk is None else [])
        for id, written in reversed(new.items()):
            branch.own.extend(messages_in(written, leave_out))
            ends[id] = branch, len(branch)
        yield branch
