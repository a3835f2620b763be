"""Conversations as the tokens that a server would see."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import tiktoken

from llama_suffix.chats.conversations import WHOLE_TEXT
from llama_suffix.chats.messages import Conversation, Message
from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import read_text

MAX_TOKENS = 20_000_000
_FORMAT_VERSION = 2
_END = "<|im_end|>"
_PIECE = 20_000  # characters; the tokenizer overflows its stack on a much longer run of spaces
_OTHER_TOKENIZER, _OTHER_TEMPLATE = 1.3, 16  # another model may take so many times the tokens, and so many more
_BYTES_A_TOKEN = 8  # tokenizers differ more outside ASCII, so one more token is allowed for so many extra bytes
_TOLERATED = 0.02  # of the replies' tokens may be missing
_HIDDEN = "its reasoning is left out, encrypted or only summed up"
_COUNTED = "the server counted far more tokens than its replies hold, as happens when reasoning is not logged"
VOCABULARY = "models/ggml-vocab-qwen35.gguf"

# How Qwen3.5 splits text before merging.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizedConversation:
    tokens: MutableSequence[int] = field(default_factory=lambda: array("i"))  # a list would take ten times the memory
    replies: list[range] = field(default_factory=list)  # the positions of each reply's content and end token
    is_sampled: bool = False
    time: str = field(default="", compare=False)


@dataclass(frozen=True)
class Trace:
    conversations: list[TokenizedConversation]
    vocabulary_size: int
    end_token: int
    is_cut: bool = False  # the log goes on

    @classmethod
    def of(
        cls,
        conversations: Iterable[Conversation],
        tokenizer: tiktoken.Encoding,
        origin: object,
        limit: int = MAX_TOKENS,
    ) -> Self:
        """The replies within the first `limit` tokens."""
        tokenized, is_cut, hidden = _tokenized(conversations, tokenizer, limit)
        tokenized.sort(key=lambda each: each.time)  # litellm lists the newest first, which shows a drafter the future
        trace = cls(tokenized, tokenizer.n_vocab, tokenizer.encode_single_token(_END), is_cut)
        if is_cut and not any(trace.generated):
            raise Failure(f"{origin} has no whole reply in its first {limit:,} tokens.", "Raise --max-tokens.")
        if not any(trace.generated):
            raise Failure(f"{origin} has no reply to replay: its requests failed, or no reply was logged.", WHOLE_TEXT)
        if hidden.total() > _TOLERATED * sum(trace.generated):
            raise Failure(f"{origin} lacks the model's real text: {hidden.most_common()[0][0]}.", WHOLE_TEXT)
        return trace

    @property
    def generated(self) -> list[int]:
        """The tokens that are timed, for each request: a reply's first comes with its prompt."""
        return [len(reply) - 1 for conversation in self.conversations for reply in conversation.replies]

    def write(self, path: Path) -> None:
        """As native/inputs.h reads it."""
        with path.open("w", encoding="ascii") as file:
            print(_FORMAT_VERSION, self.vocabulary_size, self.end_token, len(self.conversations), file=file)
            for each in self.conversations:
                bounds = [bound for reply in each.replies for bound in (reply.start, reply.stop)]
                numbers = [int(each.is_sampled), len(each.tokens), *each.tokens, len(bounds), *bounds]
                print(" ".join(map(str, numbers)), file=file)


def _tokenized(
    conversations: Iterable[Conversation], tokenizer: tiktoken.Encoding, limit: int
) -> tuple[list[TokenizedConversation], bool, Counter[str]]:
    """Also whether the log goes on, and how many tokens its replies lack, by the cause.

    A request that continues the one before it is joined to it, so that its history is not counted again.
    """
    encode = partial(tokenizer.encode, allowed_special="all")
    done: list[TokenizedConversation] = []
    history: list[tuple[str, ...]] = []
    hidden = Counter[str]()
    for conversation in conversations:
        replies = set(conversation.replies)
        for place in set(range(conversation.first_new, len(conversation.messages))) - replies:  # one may be empty
            hidden[_COUNTED] += max(0, conversation.messages[place].counted_tokens - _OTHER_TEMPLATE)
        if not replies:
            continue
        messages = [*_definitions(conversation), *conversation.messages]
        shift = len(messages) - len(conversation.messages)
        visible = [message.visible for message in messages]
        goes_on = 0 < len(history) <= min(replies) + shift and visible[: len(history)] == history
        if not (goes_on and done[-1].is_sampled == conversation.is_sampled):
            done.append(TokenizedConversation(is_sampled=conversation.is_sampled, time=conversation.time))
            history = []
        for place, message in enumerate(messages[len(history) :], len(history) - shift):
            tokens, text = done[-1].tokens, message.text
            before = len(tokens)
            tokens.extend(encode(f"<|im_start|>{'user' if message.role == 'tool' else message.role[:_PIECE]}\n"))
            start = len(tokens)
            for at in range(0, len(text) + 1, _PIECE):
                tokens.extend(encode(text[at : at + _PIECE]))
                if len(tokens) - before > limit:
                    return done, True, hidden
            tokens.extend(encode(f"{_END}\n"))
            limit -= len(tokens) - before
            if place in replies:
                done[-1].replies.append(range(start, len(tokens) - 1))
                length = len(tokens) - start
                hidden[_HIDDEN] += length * message.hides_reasoning
                most = _OTHER_TOKENIZER * length + (len(text.encode(errors="replace")) - len(text)) / _BYTES_A_TOKEN
                hidden[_COUNTED] += max(0, message.counted_tokens - int(most) - _OTHER_TEMPLATE)
        history = visible
    return done, False, hidden


def _definitions(conversation: Conversation) -> list[Message]:
    """The tools are in the prompt, where the drafter can copy their names from."""
    lines = [json.dumps(tool, ensure_ascii=False) for tool in json.loads(conversation.tools or "[]")]
    return [Message("system", "\n".join(["<tools>", *lines, "</tools>"]))] if lines else []


def load_tokenizer(tree: Path) -> tiktoken.Encoding:
    """The qwen35 vocabulary that llama.cpp's tree carries, which needs no llama.cpp binary."""
    source = tree / VOCABULARY
    if not source.is_file():
        raise Failure(f"The work tree has no {VOCABULARY}.", f"Restore it with `{PROGRAM} apply --force`.")
    cached = cache_dir() / "models" / f"vocabulary-v1-{fingerprints.of_file(source)[:16]}.json"
    if not cached.exists():
        console.note("Reading the vocabulary ...")
        write_atomic(cached, json.dumps(_read_vocabulary(source)))
    tables = json.loads(read_text(cached))
    # Qwen's ids are in the order of its merges, which is all that tiktoken needs.
    ranks = {text.encode("latin-1"): token for text, token in tables["normal"].items()}
    return tiktoken.Encoding("qwen35", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens=tables["special"])


def _read_vocabulary(path: Path) -> dict[str, dict[str, int]]:
    """Ids by text; the text of a normal token has one character for each byte."""
    from gguf import GGUFReader, TokenType
    from gguf.vocab import bytes_to_unicode

    fields = GGUFReader(path).fields
    as_bytes = {ord(shown): byte for byte, shown in bytes_to_unicode().items()}
    texts, kinds = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type"))
    tables: dict[str, dict[str, int]] = {"normal": {}, "special": {}}
    for token, (text, kind) in enumerate(zip(texts, kinds, strict=True)):
        if kind == TokenType.NORMAL:
            tables["normal"][text.translate(as_bytes)] = token
        elif kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
            tables["special"][text] = token
    return tables
