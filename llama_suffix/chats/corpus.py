"""Makes a corpus for --spec-suffix-corpus from chat logs, text files and source folders."""

import codecs
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llama_suffix.chats.conversations import LogSummary, is_chat_log, read_conversations
from llama_suffix.chats.records import FORMS, MAX_LOG_BYTES
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder, write_atomic
from llama_suffix.core.git import GitFailure, Repo
from llama_suffix.core.reading import read_text

MAX_SOURCE_BYTES = 1 << 20

_LOG_SUFFIXES = (".jsonl", ".ndjson")
_VERSION = 1
_LOGGED_REQUEST = re.compile(r"""["'](messages|input|\w*headers)\\?["']\s*:\s*[\[{]""")
_KEY = re.compile(
    r"""(?i:authorization|api[-_]?key|cookie)\\?["']?(?:\s?:|=| = ["']).*|--api-key \S+|Bearer [\w.~+/-]{16,}"""
    r"|\b(?:sk-|hf_|ghp_)[\w-]{20,}"
)


@dataclass
class Summary:
    path: Path
    documents: int = 0
    text_bytes: int = 0
    duplicates: int = 0
    over_limit: int = 0
    keys: int = 0  # that were taken out of the texts
    skipped: list[Path] = field(default_factory=list)  # files in folders that are large or not text
    logs: list[LogSummary] = field(default_factory=list)


def make_corpus(inputs: Sequence[Path], out: Path, *, max_bytes: int, prompts: bool) -> Summary:
    """Write one JSON line for each distinct text. Earlier inputs win where not all fit."""
    _check(inputs, out)
    summary, lines = Summary(out), {json.dumps({"llama_suffix_corpus": _VERSION}).encode(): None}  # an ordered set
    for whole in (text for path in inputs for text in _texts(path, summary, max_bytes, prompts) if text.strip()):
        text, keys = _KEY.subn("", whole)  # every client of the server can probe the corpus
        summary.keys += keys
        size = len(text.encode(errors="replace"))  # a lone surrogate from a log is no UTF-8
        line = json.dumps({"content": text}, ensure_ascii=False).encode(errors="replace")
        if line in lines:
            summary.duplicates += 1
        elif summary.text_bytes + size > max_bytes:
            summary.over_limit += 1
        else:
            lines[line] = None
            summary.documents += 1
            summary.text_bytes += size
    if not summary.documents:
        if summary.over_limit:
            raise Failure("Every text is larger than the limit of the corpus.", "Raise --max-mib, or split the text.")
        raise Failure("There is no text for a corpus.", "Name text files, or logs with assistant messages.")
    # Whoever may not read one of the logs may not read the corpus.
    files = (file for path in inputs for file in (path, *(_files_in(path) if path.is_dir() else ())))
    write_atomic(out, b"\n".join(lines) + b"\n", private=not all(_is_as_open(file, out) for file in files))
    return summary


def _is_as_open(file: Path, out: Path) -> bool:
    """Whether everyone who gets to the corpus can read the file."""
    folders = set(file.resolve().parents) - set(out.resolve().parents)
    return bool(file.stat().st_mode & stat.S_IROTH) and all(each.stat().st_mode & stat.S_IXOTH for each in folders)


def _check(inputs: Sequence[Path], out: Path) -> None:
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


def _texts(path: Path, summary: Summary, max_bytes: int, prompts: bool) -> Iterator[str]:
    if path.is_dir():
        yield from _folder_texts(path, summary, prompts)
    elif path.suffix.lower() in _LOG_SUFFIXES or is_chat_log(path):
        yield from _log_texts(path, summary, prompts)
    elif 2 * max_bytes + len(codecs.BOM_UTF8) < path.stat().st_size <= MAX_LOG_BYTES:
        summary.over_limit += 1  # a huge file is never read; only CRLF makes a file larger than its text
    elif "\0" in (text := read_text(path, MAX_LOG_BYTES)):
        raise Failure(f"{path} is not text.", "The server reads a file of token ids as it is; leave it out here.")
    elif _may_hold_keys(text):
        raise Failure(f"{path} seems to be a log with headers in it, but in no form that can be read.", FORMS)
    else:
        yield text


def _may_hold_keys(text: str) -> bool:
    return bool(_LOGGED_REQUEST.search(text) and _KEY.search(text))


def _log_texts(path: Path, summary: Summary, prompts: bool, files: Sequence[Path] = ()) -> Iterator[str]:
    summary.logs.append(LogSummary(path.name))
    for conversation in read_conversations(path, summary.logs[-1], files=files, fair=False):
        new = range(conversation.first_new, len(conversation.messages))
        yield from (conversation.messages[place].text for place in (new if prompts else conversation.replies))


def _folder_texts(folder: Path, summary: Summary, prompts: bool) -> Iterator[str]:
    logs = []
    for path in (each for each in _files_in(folder) if each.resolve() != summary.path.resolve()):
        if is_chat_log(path):
            logs.append(path)
            continue
        with suppress(Failure):
            if "\0" not in (text := read_text(path, MAX_SOURCE_BYTES)) and not _may_hold_keys(text):
                yield text
                continue
        summary.skipped.append(path)
    if logs:
        yield from _log_texts(folder, summary, prompts, logs)


def _files_in(folder: Path) -> Iterator[Path]:
    """Without hidden files and those that git ignores, which is where secrets and build products are."""
    for name in sorted(set(_listed_by_git(folder))):
        path = folder / name
        if any(part.startswith(".") for part in Path(name).parts) or path.is_symlink():
            continue
        if path.is_file():
            yield path
        elif (path / ".git").exists():  # a repository inside the folder has rules of its own
            yield from _files_in(path)


def _listed_by_git(folder: Path) -> list[str]:
    repo = Repo(folder.resolve(), shielded=False, env={"GIT_CEILING_DIRECTORIES": ""})  # it may be deep in one
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if _is_part_of_a_repository(repo):
        names = repo.run(*listing)
    else:
        with scratch_folder() as scratch:  # an empty repository lets git read the folder's own .gitignore files
            Repo.create(scratch, bare=True)
            outside = repo.with_env(GIT_DIR=str(scratch), GIT_WORK_TREE=str(repo.path))
            names = outside.run(*listing, "--exclude=node_modules", "--exclude=.*")
    return [os.fsdecode(name) for name in names.split(b"\0") if name]


def _is_part_of_a_repository(repo: Repo) -> bool:
    """A folder that its repository ignores as a whole is not. Whoever names that folder wants its files."""
    try:
        is_top = not repo.text("rev-parse", "--show-prefix")
    except GitFailure as failure:
        if "not a git repository" in failure.output:
            return False
        raise
    plain = repo.with_env(GIT_LITERAL_PATHSPECS="0")  # check-ignore takes names as they are, and refuses that mode
    return is_top or plain.attempt("check-ignore", "--quiet", f"../{repo.path.name}") is None
