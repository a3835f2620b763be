"""A conversation, whatever form its log had."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

ASSISTANT = "assistant"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, unless the model wrote something else
    id: str = ""

    @property
    def json_arguments(self) -> str:
        """A server refuses a history whose arguments are no JSON object."""
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(self.arguments or "{}"), dict):
                return self.arguments or "{}"
        return json.dumps({"input": self.arguments}, ensure_ascii=False)

    @property
    def text(self) -> str:
        """As Qwen3.5 and its successors write it: a string is not escaped, so it can be copied from the prompt."""
        body = f"{self.arguments}\n" if self.arguments else ""
        with suppress(ValueError, AttributeError, RecursionError):
            body = "".join(
                f"<parameter={name}>\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n"
                "</parameter>\n"
                for name, value in json.loads(self.arguments).items()
            )
        return f"<tool_call>\n<function={self.name}>\n{body}</function>\n</tool_call>"


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    answers: str = ""  # the id of the call that this is the result of
    counted_tokens: int = 0  # of a reply, by the server that wrote it, if the log says
    hides_reasoning: bool = False

    @property
    def has_text(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    @property
    def visible(self) -> tuple[str, ...]:
        """What stays the same when a client sends it again."""
        return self.role, self.content.rpartition("</think>")[2].strip(), *(call.text for call in self.calls)

    @property
    def text(self) -> str:
        """All that the model wrote, or read."""
        if self.role == "tool":
            return f"<tool_response>\n{self.content}\n</tool_response>"
        thought = f"<think>\n{self.reasoning.strip()}\n</think>" if self.reasoning.strip() else ""
        return "\n\n".join(filter(None, [thought, self.content, "\n".join(call.text for call in self.calls)]))


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    first_new: int = 0  # the replies before this message have already been counted
    sampling: Mapping[str, float] = field(default_factory=dict)  # by llama-server's names
    tools: str = ""  # their definitions, as a JSON list
    form: str = ""  # of its record in the log
    response_id: str | None = None  # None with no response, and empty for a response that has no id
    time: str = ""  # of the request, in a log that may not be in order

    @property
    def replies(self) -> list[int]:
        """The places of the replies that count."""
        new = range(self.first_new, len(self.messages))
        return [place for place in new if self.messages[place].role == ASSISTANT and self.messages[place].has_text]

    @property
    def is_sampled(self) -> bool:
        return self.sampling.get("temperature", 0) > 0
