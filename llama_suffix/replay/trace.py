"""Conversations as the tokens that a server would see."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import tiktoken

from llama_suffix.chats.conversations import Conversation
from llama_suffix.core.errors import Failure

MAX_TOKENS = 20_000_000
_FORMAT_VERSION = 2
_END = "<|im_end|>"


@dataclass(frozen=True)
class TokenizedConversation:
    tokens: list[int]
    replies: list[range]  # the positions of each assistant message's content and end token
    is_sampled: bool = False


@dataclass(frozen=True)
class Trace:
    conversations: list[TokenizedConversation]
    vocabulary_size: int
    end_token: int

    @classmethod
    def of(cls, conversations: Iterable[Conversation], tokenizer: tiktoken.Encoding, origin: object) -> Self:
        tokenized, size = [], 0
        for conversation in conversations:
            tokenized.append(_render(conversation, tokenizer))
            size += len(tokenized[-1].tokens)
            if size > MAX_TOKENS:
                raise Failure(f"{origin} has more than the limit of {MAX_TOKENS:,} tokens.", "Use a part of it.")
        trace = cls(tokenized, tokenizer.n_vocab, tokenizer.encode_single_token(_END))
        if not any(trace.generated):
            raise Failure(
                f"{origin} has no reply to replay.", 'It needs messages with the role "assistant" and some content.'
            )
        return trace

    @property
    def generated(self) -> list[int]:
        """The tokens that are timed, for each request: a reply's first comes with its prompt."""
        return [len(reply) - 1 for conversation in self.conversations for reply in conversation.replies]

    def serialized(self) -> str:
        """As native/inputs.h reads it."""
        return "\n".join(" ".join(map(str, numbers)) for numbers in self._rows())

    def _rows(self) -> Iterator[list[int]]:
        yield [_FORMAT_VERSION, self.vocabulary_size, self.end_token, len(self.conversations)]
        for conversation in self.conversations:
            bounds = [bound for reply in conversation.replies for bound in (reply.start, reply.stop)]
            yield [int(conversation.is_sampled), len(conversation.tokens), *conversation.tokens, len(bounds), *bounds]


def _render(conversation: Conversation, tokenizer: tiktoken.Encoding) -> TokenizedConversation:
    tokens: list[int] = []
    replies = []
    for message in conversation:
        tokens += tokenizer.encode(f"<|im_start|>{message.role}\n", allowed_special="all")
        start = len(tokens)
        tokens += tokenizer.encode(message.content + _END, allowed_special="all")
        if message.role == "assistant":
            replies.append(range(start, len(tokens)))
        tokens += tokenizer.encode("\n")
    return TokenizedConversation(tokens, replies, any(message.temperature > 0 for message in conversation))
