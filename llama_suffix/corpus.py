"""Makes a corpus for --spec-suffix-corpus from chat logs, text files and source folders."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llama_suffix.conversations import read_conversations
from llama_suffix.errors import Failure
from llama_suffix.files import read_text, write_atomic
from llama_suffix.gitrepo import Repo

MAX_SOURCE_BYTES = 1 << 20

_LOG_SUFFIXES = (".jsonl", ".ndjson")
_VERSION = 1


@dataclass
class Summary:
    path: Path
    documents: int = 0
    text_bytes: int = 0
    duplicates: int = 0
    over_limit: int = 0
    skipped: list[Path] = field(default_factory=list)  # files in folders that are large or not text


def make_corpus(inputs: Iterable[Path], out: Path, *, max_bytes: int, prompts: bool) -> Summary:
    """Write one JSON line for each distinct text. Earlier inputs win where not all fit."""
    inputs = list(inputs)
    _check(inputs, out)
    summary, seen = Summary(out), set()
    lines = [json.dumps({"llama_suffix_corpus": _VERSION})]
    for path in inputs:
        for text in _folder_texts(path, out, summary) if path.is_dir() else _file_texts(path, prompts):
            encoded = text.encode(errors="replace")  # a lone surrogate from a log is no UTF-8
            fingerprint = hashlib.sha256(encoded).digest()
            if not text.strip():
                continue
            if fingerprint in seen:
                summary.duplicates += 1
            elif summary.text_bytes + len(encoded) > max_bytes:
                summary.over_limit += 1
            else:
                seen.add(fingerprint)
                lines.append(json.dumps({"content": encoded.decode()}, ensure_ascii=False))
                summary.documents += 1
                summary.text_bytes += len(encoded)
    if not summary.documents:
        advice = "Raise --max-mib." if summary.over_limit else "Name text files, or logs with assistant messages."
        raise Failure("Found no text for a corpus.", advice)
    write_atomic(out, "\n".join(lines) + "\n")
    return summary


def _check(inputs: list[Path], out: Path) -> None:
    if not inputs:
        raise Failure("Nothing to make a corpus from.", "Name a chat log, a text file or a folder with --from.")
    for path in inputs:
        if not path.exists():
            raise Failure(f"{path} does not exist.", "Check --from.")
    if out.suffix.lower() not in _LOG_SUFFIXES:
        raise Failure(f"The server would not read {out} as JSON lines.", "Give --out a name that ends in .jsonl.")
    if out.exists():
        with out.open("rb") as existing:
            if b"llama_suffix_corpus" not in existing.readline(100):
                raise Failure(f"{out} exists and is not a corpus, so it is not replaced.", "Choose another --out.")


def _file_texts(path: Path, prompts: bool) -> Iterator[str]:
    if path.suffix.lower() in _LOG_SUFFIXES:
        for conversation in read_conversations(path):
            yield from (message.content for message in conversation if prompts or message.role == "assistant")
    elif "\0" in (text := read_text(path)):
        raise Failure(f"{path} is not text.", "The server reads a file of token ids as it is; leave it out here.")
    else:
        yield text


def _folder_texts(folder: Path, out: Path, summary: Summary) -> Iterator[str]:
    for path in _files_in(folder):
        if path.is_symlink() or not path.is_file() or path.resolve() == out.resolve():
            continue
        try:
            text = read_text(path) if path.stat().st_size <= MAX_SOURCE_BYTES else "\0"
        except Failure:
            text = "\0"
        if "\0" in text:
            summary.skipped.append(path)
        else:
            yield text


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files and those that git ignores, which is where secrets and build products are."""
    listed = Repo(folder.resolve(), shielded=False).attempt("ls-files", "-z", "-co", "--exclude-standard")
    if listed:
        names = [Path(name) for name in listed.split("\0") if name]
    else:
        names = []
        for parent, folders, files in os.walk(folder):
            folders[:] = [name for name in folders if not name.startswith(".") and name != "node_modules"]
            names += [Path(parent, name).relative_to(folder) for name in files]
    return [folder / name for name in sorted(names) if not any(part.startswith(".") for part in name.parts)]
