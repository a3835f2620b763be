"""Workloads: the conversations that servers are timed on. Each assistant turn is one request."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from llama_suffix.chats.conversations import LogSummary, read_conversations
from llama_suffix.chats.messages import ASSISTANT, Conversation, Message
from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Strict, load_toml
from llama_suffix.core.settings import MaxTokens
from llama_suffix.llama.client import Client
from llama_suffix.measure.runs import OVERALL, LogEnd
from llama_suffix.setups import named_file

FILLER = "{filler}"

_OWN_MAX_TOKENS = 256
_OWN_TURNS_EACH = 6
_TELLING_REPLY = 100  # characters. A shorter one may be in a corpus by chance
_DEEP = 100  # messages. Looking at the start of every branch of a long chat would take quadratic time
Prompts = dict[int, list[int]]  # tokens by turn


class _WrittenMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str = ""


class _WorkloadFile(Strict):
    version: Literal[1] = 1
    max_tokens: MaxTokens = 256
    fill_to: int = Field(default=0, ge=0, le=1 << 20)
    messages: list[_WrittenMessage]


@dataclass(frozen=True)
class Turn:
    """One request. It holds the recorded history, so that every server gets the same prompt whatever it answered."""

    messages: tuple[Message, ...]
    sampling: Mapping[str, float] = field(default_factory=dict)
    tools: str = ""
    reply: tuple[str, ...] = field(default=(), repr=False, compare=False)  # the recorded one's texts


@dataclass(frozen=True)
class Workload:
    name: str
    turns: tuple[Turn, ...]
    max_tokens: int
    fill_to: int = 0  # FILLER grows until the prompt has about this many tokens
    log_end: LogEnd | None = field(default=None, repr=False, compare=False)


def load_workloads(
    project: Project,
    names: Sequence[str],
    logs: Sequence[Path] = (),
    turns: int = 0,
    max_tokens: int | None = None,
    ends: Sequence[LogEnd] = (),
) -> list[Workload]:
    """The named workloads, and one for each of the user's `logs`, of at most `turns` requests."""
    workloads = [load_workload(named_file(project, "workloads", name)) for name in names]
    workloads += [_from_log(path, turns, ends) for path in logs]
    taken = [OVERALL, *(workload.name for workload in workloads)]
    if repeated := [name for name in taken if taken.count(name) > 1]:
        raise Failure(f"The name {repeated[0]!r} is used by two workloads.", "Rename or drop one.")
    if not workloads:
        raise Failure("There is no workload to run.", "Name some with --workloads.")
    return [replace(each, max_tokens=max_tokens or each.max_tokens) for each in workloads]


def load_workload(path: Path) -> Workload:
    written = load_toml(_WorkloadFile, path)
    conversation = Conversation([Message(each.role, each.content) for each in written.messages])
    turns = tuple(turn for _, turn in _turns(conversation))
    if not turns:
        raise Failure(f"{path} has no user message.", 'Add [[messages]] with role = "user".')
    if written.fill_to and not any(FILLER in message.content for message in turns[0].messages):
        raise Failure(f"{path} sets fill_to, but its first turn has no {FILLER}.", "Put it where the text should go.")
    return Workload(path.stem, turns, written.max_tokens, written.fill_to)


# Each after what orders it: its time if that is logged, its place in the log, and how near it is to its chat's start.
_Taken = dict[tuple[Message, ...], tuple[str, int, int, Turn]]


def _from_log(path: Path, limit: int, ends: Sequence[LogEnd]) -> Workload:
    """Its newest requests. A run that goes on keeps its own, however the log has grown past its `ends`."""
    early: _Taken = {}
    late: _Taken = {}  # deep in their chats, and only taken if too few others are there
    unanswered: set[int] = set()
    onwards = -1 if path.suffix.lower() == ".json" else 1  # an export begins with its newest chat

    def chosen() -> tuple[Turn, ...]:
        return tuple(each[-1] for each in sorted([*early.values(), *late.values()][:limit], key=itemgetter(0)))

    summary, count = LogSummary(path.name), 0
    for count, conversation in enumerate(read_conversations(path, summary), 1):
        is_wanted = conversation.first_new < _DEEP or max(len(early), len(late)) < limit
        for depth, turn in islice(_turns(conversation), limit if is_wanted else 0):
            ending = hash(tuple(each for each in turn.messages if each.role != "system")[-2:])
            taken = early if depth < _OWN_TURNS_EACH else late
            is_answered = len(turn.messages) < len(conversation.messages)
            # A request that was logged without its reply comes again, as the history of the next one.
            if not (is_answered and ending in unanswered):
                taken.setdefault(turn.messages, (conversation.time, onwards * count, -depth, turn))
                unanswered |= set() if is_answered else {ending}
            if len(taken) > limit:
                del taken[min(taken, key=taken.__getitem__)]
        if any(count == length and mark == fingerprints.of_values(chosen()) for length, mark in ends):
            break
    summary.say()
    if not (turns := chosen()):
        raise Failure(f"{path} holds no conversation with a user message.", "Check that it is the right file.")
    console.note(f"Requests taken from it for measuring: {len(turns)}.")
    name = path.resolve().name if path.is_dir() else path.stem
    return Workload(name, turns, _OWN_MAX_TOKENS, log_end=(count, fingerprints.of_values(turns)))


def unseen_in(corpus: Path, workloads: Sequence[Workload]) -> list[Workload]:
    """Without the requests whose replies the drafter would know in advance, as it never does in service."""
    text, unseen = corpus.read_bytes(), []

    def is_known(reply: str) -> bool:
        spellings = {reply, *(json.dumps(reply, ensure_ascii=escaped)[1:-1] for escaped in (True, False))}
        return len(reply) >= _TELLING_REPLY and any(each.encode(errors="replace") in text for each in spellings)

    for workload in workloads:
        if not (turns := tuple(turn for turn in workload.turns if not any(map(is_known, turn.reply)))):
            cause = f"The corpus {corpus.name} holds the replies of {workload.name}, so they would flatter suffix."
            raise Failure(cause, "Measure on chats that are newer than the corpus.")
        if seen := len(workload.turns) - len(turns):
            console.warn(f"Left out {seen} of the requests of {workload.name}: {corpus.name} holds their replies.")
        unseen.append(replace(workload, turns=turns))
    return unseen


def _turns(conversation: Conversation) -> Iterator[tuple[int, Turn]]:
    """The request for each new reply, and for the one that the last message waits for, with its place in the chat."""
    messages = list(conversation.messages)
    ends = [
        end
        for end in range(1, len(messages) + 1)
        if messages[end - 1].role not in (ASSISTANT, "system")
        and (end == len(messages) or messages[end].role == ASSISTANT)
    ]
    for depth, end in enumerate(ends):
        if end >= conversation.first_new:
            reply = tuple(text for each in messages[end : end + 1] for text in (each.content.strip(), each.text))
            yield depth, Turn(tuple(messages[:end]), conversation.sampling, conversation.tools, reply)


def _filler(lines: int) -> str:
    """A service log: the same on every machine, and no two lines alike."""
    chance = random.Random(0)

    def pick(options: str) -> str:
        words = options.split()
        return words[int(chance.random() * len(words))]  # only random() is stable across Python versions

    return "\n".join(
        f"{number // 60:03}:{number % 60:02} {pick('INFO INFO INFO WARN ERROR')} "
        f"{pick('billing search mailer ledger gateway archive')} "
        f"{pick('accepted retried dropped merged deferred closed')} "
        f"{pick('invoice query parcel session batch ticket')} {int(chance.random() * 9000) + 1000} "
        f"from {pick('Lisbon Osaka Quito Tartu Perth Accra')} after {int(chance.random() * 900) + 5} ms"
        for number in range(lines)
    )


def prompts_of(workload: Workload, client: Client) -> Prompts:
    """The tokens of each turn that fits the context together with its reply."""
    if workload.fill_to + workload.max_tokens > client.context:
        return {}
    lines = _filler_lines(workload, client) if workload.fill_to else None
    prompts = {number: _tokens(turn, client, lines) for number, turn in enumerate(workload.turns, 1)}
    return {turn: tokens for turn, tokens in prompts.items() if len(tokens) + workload.max_tokens < client.context}


def _filler_lines(workload: Workload, client: Client) -> int:
    bare, lines = len(_tokens(workload.turns[0], client, 0)), 100
    for _ in range(2):
        per_line = max(len(_tokens(workload.turns[0], client, lines)) - bare, 1) / lines
        lines = max(int((workload.fill_to - bare) / max(per_line, 1)), 1)
    return lines


def _tokens(turn: Turn, client: Client, filler_lines: int | None) -> list[int]:
    filler = FILLER if filler_lines is None else _filler(filler_lines)
    messages = [replace(each, content=each.content.replace(FILLER, filler)) for each in turn.messages]
    chat: dict[str, Any] = {"messages": template_messages(messages, with_tools=client.renders_tools)}
    if turn.tools and client.renders_tools:
        chat["tools"] = json.loads(turn.tools)
    return client.server.tokenize_chat(chat, client.timeout)


def template_messages(messages: Sequence[Message], *, with_tools: bool) -> list[dict[str, Any]]:
    """Chat templates agree only on one system message and then alternating turns. Some know tools as well."""
    written: list[dict[str, Any]] = []
    for message in messages:
        is_opening = message.role == "system" and all(each["role"] == "system" for each in written)
        if with_tools and message.role == "tool":
            written.append({"role": "tool", "content": message.content, "tool_call_id": message.answers})
            continue
        role = message.role if is_opening or message.role == ASSISTANT else "user"
        if not written or written[-1]["role"] != role:
            written.append({"role": role, "content": ""})
        last = written[-1]
        last["content"] = "\n\n".join(filter(None, [last["content"], message.content if with_tools else message.text]))
        if with_tools and message.reasoning:
            last["reasoning_content"] = last.get("reasoning_content", "") + message.reasoning
        for call in message.calls if with_tools else ():
            function = {"name": call.name, "arguments": call.json_arguments}
            last.setdefault("tool_calls", []).append({"type": "function", "id": call.id, "function": function})
    return written
