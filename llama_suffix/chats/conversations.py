"""The one reader of chat logs. It holds one record at a time, and keeps count of what it read and left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from llama_suffix.chats.forms import chats_in
from llama_suffix.chats.messages import ASSISTANT, Conversation, Message
from llama_suffix.chats.parts import NoChat, TextMissing
from llama_suffix.chats.programs import whole_chats
from llama_suffix.chats.records import FORMS, read_records
from llama_suffix.chats.responses import ENDS_EARLY
from llama_suffix.core import console
from llama_suffix.core.errors import Failure

WHOLE_TEXT = "Use a log that keeps all the text, such as llama-swap's captures. docs/logs.md says how to get one."
_TELLING_RECORDS = 100
_NO_TEXT = "a reply with no text"
_TOLERATED = 0.02  # of the records may lack their text. Loggers cut the long ones, so the rest is no fair sample
_KEPT = 250_000  # marks in each of two generations, which bounds the memory


@dataclass
class Skipped:
    first: str
    count: int = 0
    lacks_text: bool = False

    @property
    def places(self) -> str:
        return self.first + f" and {self.count - 1:,} more" * (self.count > 1)


@dataclass
class LogSummary:
    name: str
    forms: list[str] = field(default_factory=list)
    records: int = 0
    replies: int = 0
    repeated: int = 0  # replies that were only the history of a request
    skipped: dict[str, Skipped] = field(default_factory=dict)  # by the reason

    def skip(self, where: str, reason: str, *, lacks_text: bool = False) -> None:
        self.skipped.setdefault(reason, Skipped(where, lacks_text=lacks_text)).count += 1

    def check_text(self) -> None:
        """Users stop a reply now and then, but not most of them."""
        lacking = {reason: each for reason, each in self.skipped.items() if each.lacks_text}
        stopped = {reason: each for reason, each in self.skipped.items() if reason in (_NO_TEXT, ENDS_EARLY)}
        for skipped, most in (lacking, _TOLERATED * self.records), (stopped, self.replies):
            if sum(each.count for each in skipped.values()) > most:
                causes = " ".join(f"In {each.places}: {reason}." for reason, each in skipped.items())
                raise Failure(f"{self.name} lacks the model's real text. {causes}", WHOLE_TEXT)

    @property
    def read(self) -> str:
        again = f" Replies that were only history, and do not count again: {self.repeated:,}." * bool(self.repeated)
        replies, records = _counted(self.replies, "reply", "replies"), _counted(self.records, "record", "records")
        return f"Read {replies} in {records} of {self.name} ({', '.join(self.forms)}).{again}"

    @property
    def warnings(self) -> list[str]:
        return [f"Skipped in {self.name}, {each.places}: {reason}." for reason, each in self.skipped.items()]

    def say(self) -> None:
        console.note(self.read)
        for warning in self.warnings:
            console.warn(warning)


def read_conversations(
    path: Path, summary: LogSummary | None = None, *, files: Sequence[Path] = (), fair: bool = True
) -> Iterator[Conversation]:
    """A record that is no chat is skipped, as a proxy also logs other requests. A log with no chat is refused.

    For a `fair` sample of the traffic, so is one in which more than a few records lack their text. Of a folder, all
    JSON files are read, unless `files` names some.
    """
    summary, seen = summary or LogSummary(path.name), _SeenReplies()
    for where, record in whole_chats(read_records(path, summary.skip, files)):
        try:
            chats = chats_in(record, partial(summary.skip, where))
        except NoChat as reason:
            summary.skip(where, str(reason), lacks_text=isinstance(reason, TextMissing))
            continue
        summary.records += 1
        for chat in chats:
            # What a branch shares is not looked at again, except for the prompt of its first reply.
            start = max(chat.first_new - 1, 0)
            messages = [chat.messages[place] for place in range(start, len(chat.messages))]
            if chat.first_new and messages[0].role == ASSISTANT:
                start, messages = start + 1, messages[1:]
            old = seen.first_new(messages, chat.response_id)
            conversation = replace(chat, first_new=max(chat.first_new, start + old))
            summary.forms += [chat.form] * (chat.form not in summary.forms)
            summary.replies += len(conversation.replies)
            summary.repeated += sum(message.role == ASSISTANT for message in messages[:old])
            for _ in (each for each in messages[old:] if each.role == ASSISTANT and not each.has_text):
                summary.skip(where, _NO_TEXT)
            yield conversation
    if fair or not summary.records:
        summary.check_text()
    if not summary.records:
        causes = [f"{path}, {each.first}: {reason}." for reason, each in summary.skipped.items()]
        raise Failure(causes[-1] if causes else f"{path} holds no conversation.", FORMS)


def is_chat_log(path: Path) -> bool:
    """Told from its first records. A proxy also logs other things, and a manual may show a chat as an example."""
    chats = text = 0
    with suppress(Failure):
        for _, record in whole_chats(islice(read_records(path, lambda *_: None), _TELLING_RECORDS)):
            try:
                chats += len(str(record)) * bool(chats_in(record, lambda _: None))
            except NoChat as reason:
                chats += len(str(record)) * isinstance(reason, TextMissing)
                text += len(record) if isinstance(record, str) else 0
    return chats > text


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


class _SeenReplies:
    """Tells which replies of a record an earlier record already had, as in a log with one line for each request.

    Clients change a history when they send it again: they drop reasoning, put the time into the system prompt,
    shorten old tool results, and cut off the start. A reply is therefore known by its visible text and its neighbours.
    """

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def first_new(self, messages: list[Message], response_id: str | None) -> int:
        """The place of the first message after the replies that are only history."""
        places = [place for place, message in enumerate(messages) if message.role == ASSISTANT]
        texts = [hash(messages[place].visible) for place in places]
        prompts = [hash(messages[place - 1].visible) if place else 0 for place in places]
        after_prompt = _marks(zip(prompts, texts, strict=True))
        after_reply = [None, *_marks(pairwise(texts))]
        is_old = [self._has(one) or self._has(other) for one, other in zip(after_prompt, after_reply, strict=False)]
        if len(places) > 1 and self._has(after_reply[1]):
            is_old[0] = True  # it may have lost its prompt
        # Two chats can share a reply, but not most of them. A client has then rewritten the rest, or summed it up.
        history = is_old[:-1]
        if response_id is not None or (history and history[-1] and 2 * sum(history) >= len(history)):
            is_old[:-1] = [True] * len(history)
        old = [*is_old, False].index(False)
        if response_id and places:
            # The same answer to the same request is work for the server again, unless it was only logged twice.
            mark = hash((response_id, texts[-1]))
            old = old if self._has(mark) else min(old, len(places) - 1)
            self._add([mark])
        self._add([*after_prompt, *filter(None, after_reply)])
        return places[old - 1] + 1 if old else 0

    def _has(self, mark: int | None) -> bool:
        return mark in self._recent or mark in self._older

    def _add(self, marks: list[int]) -> None:
        if len(self._recent) > _KEPT:
            self._older, self._recent = self._recent, set()
        self._recent.update(marks)


def _marks(pairs: Iterable[tuple[int, int]]) -> list[int]:
    """An agent may give one reply again and again, so each time has a mark of its own."""
    marks, times = [], Counter[tuple[int, int]]()
    for pair in pairs:
        times[pair] += 1
        marks.append(hash((*pair, times[pair])))
    return marks
