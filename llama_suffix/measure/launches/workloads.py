"""Workloads: the conversations that servers are timed on. Each assistant turn is one request."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from llama_suffix.chats.conversations import Message, read_conversations
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Strict, load_toml
from llama_suffix.core.settings import MaxTokens
from llama_suffix.measure.records.runs import OVERALL
from llama_suffix.setups.resolution import named_file

FILLER = "{filler}"

_OWN_MAX_TOKENS = 256
_OWN_TURNS_EACH = 6

Turn = tuple[Message, ...]


class _WrittenMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str = ""


class _WorkloadFile(Strict):
    version: Literal[1] = 1
    max_tokens: MaxTokens = 256
    fill_to: int = Field(default=0, ge=0, le=1 << 20)
    messages: list[_WrittenMessage]


@dataclass(frozen=True)
class Workload:
    name: str
    turns: tuple[Turn, ...]
    max_tokens: int
    fill_to: int = 0  # FILLER grows until the prompt has about this many tokens


def load_workloads(
    project: Project, names: Sequence[str], logs: Sequence[Path] = (), turns: int = 0, max_tokens: int | None = None
) -> list[Workload]:
    """The named workloads, and one for each of the user's `logs`, of at most `turns` requests."""
    workloads = [load_workload(named_file(project, "workloads", name)) for name in names]
    workloads += [_from_log(path, turns) for path in logs]
    taken = [OVERALL, *(workload.name for workload in workloads)]
    if repeated := [name for name in taken if taken.count(name) > 1]:
        raise Failure(f"The name {repeated[0]!r} is used by two workloads.", "Rename or drop one.")
    if not workloads:
        raise Failure("There is no workload to run.", "Name some with --workloads.")
    return [replace(each, max_tokens=max_tokens or each.max_tokens) for each in workloads]


def load_workload(path: Path) -> Workload:
    written = load_toml(_WorkloadFile, path)
    turns = tuple(_turns(Message(each.role, each.content) for each in written.messages))
    if not turns:
        raise Failure(f"{path} has no user message.", 'Add [[messages]] with role = "user".')
    if written.fill_to and not any(FILLER in message.content for message in turns[0]):
        raise Failure(f"{path} sets fill_to, but its first turn has no {FILLER}.", "Put it where the text should go.")
    return Workload(path.stem, turns, written.max_tokens, written.fill_to)


def _from_log(path: Path, limit: int) -> Workload:
    turns: list[Turn] = []
    for conversation in read_conversations(path):  # to the end, so that a bad line is found before any server starts
        if len(turns) < limit:
            turns += list(_turns(conversation))[:_OWN_TURNS_EACH]
    if not turns:
        raise Failure(f"{path} holds no conversation with a user message.", "Check that it is the right file.")
    return Workload(path.stem, tuple(turns[:limit]), _OWN_MAX_TOKENS)


def _turns(messages: Iterable[Message]) -> Iterator[Turn]:
    """The history before each recorded reply, so that every server gets the same prompts whatever it answers."""
    history: list[Message] = []
    for message in messages:
        role = _plain_role(message.role, at_start=all(each.role == "system" for each in history))
        if history and history[-1].role == role:
            history[-1] = Message(role, f"{history[-1].content}\n\n{message.content}")
            continue
        if role == "assistant" and history and history[-1].role == "user":
            yield tuple(history)
        history.append(Message(role, message.content))
    if history and history[-1].role == "user":
        yield tuple(history)


def _plain_role(role: str, *, at_start: bool) -> str:
    """Chat templates agree only on one system message followed by alternating turns."""
    role = role.strip().lower()
    if role in ("system", "developer") and at_start:
        return "system"
    return "assistant" if role in ("assistant", "gpt", "model") else "user"


def filled(turn: Turn, lines: int) -> Turn:
    return tuple(Message(each.role, each.content.replace(FILLER, _filler(lines))) for each in turn)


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
