"""The qwen35 vocabulary that llama.cpp's tree carries, as a tokenizer that needs no llama.cpp binary."""

import json
from pathlib import Path

import tiktoken

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import read_text

VOCABULARY = "models/ggml-vocab-qwen35.gguf"

# How Qwen3.5 splits text before merging.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(tree: Path) -> tiktoken.Encoding:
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
