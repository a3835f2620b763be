import json

import pytest

from llama_suffix.chats.corpus import MAX_SOURCE_BYTES, make_corpus
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def log_of(path, *replies):
    turns = ([{"role": "user", "content": "question"}, {"role": "assistant", "content": each}] for each in replies)
    return write(path, "\n".join(json.dumps({"messages": messages}) for messages in turns))


def texts_in(path):
    return [json.loads(line)["content"] for line in path.read_bytes().splitlines()[1:]]


def corpus_of(tmp_path, *inputs, max_bytes=1000, prompts=False):
    return texts_in(make_corpus(inputs, tmp_path / "out.jsonl", max_bytes=max_bytes, prompts=prompts).path)


def test_a_log_gives_each_reply_once(tmp_path):
    log = log_of(tmp_path / "log.jsonl", "a", "b \ud800", "a", " ")
    assert corpus_of(tmp_path, log) == ["a", "b ?"]
    assert corpus_of(tmp_path, log, prompts=True) == ["question", "a", "b ?"]


def test_a_folder_gives_its_text_files_without_hidden_ones(tmp_path):
    write(tmp_path / "src" / "a.py", b"\xef\xbb\xbfone\r\ntwo\r\n")
    write(tmp_path / "src" / "deep" / "b.md", "\u00fc")
    write(tmp_path / "src" / ".env", "secret")
    write(tmp_path / "src" / ".hidden" / "c.txt", "secret")
    write(tmp_path / "src" / "picture.png", b"\x89PNG\0")
    write(tmp_path / "src" / "huge.txt", b"x" * (MAX_SOURCE_BYTES + 1))
    made = make_corpus([tmp_path / "src"], tmp_path / "out.jsonl", max_bytes=1000, prompts=False)
    assert texts_in(made.path) == ["one\ntwo\n", "\u00fc"]
    assert [path.name for path in made.skipped] == ["huge.txt", "picture.png"]


def test_what_git_ignores_is_left_out(tmp_path):
    Repo.create(tmp_path / "src")
    write(tmp_path / "src" / ".gitignore", "keys.txt\n")
    write(tmp_path / "src" / "keys.txt", "secret")
    write(tmp_path / "src" / "\u00fc b.txt", "kept")
    assert corpus_of(tmp_path, tmp_path / "src") == ["kept"]


def test_the_corpus_does_not_swallow_itself(tmp_path):
    write(tmp_path / "a.txt", "text")
    assert corpus_of(tmp_path, tmp_path) == corpus_of(tmp_path, tmp_path) == ["text"]


def test_earlier_texts_win_at_the_limit(tmp_path):
    assert corpus_of(tmp_path, log_of(tmp_path / "log.jsonl", "aaaa", "bbbb", "c"), max_bytes=6) == ["aaaa", "c"]


def test_refusals(tmp_path):
    log = log_of(tmp_path / "log.jsonl", "a")
    (tmp_path / "empty").mkdir()
    for inputs, out, complaint in [
        ([], "out.jsonl", "Nothing to make"),
        ([tmp_path / "missing"], "out.jsonl", "does not exist"),
        ([tmp_path / "empty"], "out.jsonl", "no text"),
        ([write(tmp_path / "tokens.bin", b"\1\0\0\0")], "out.jsonl", "not text"),
        ([log], "out.txt", "JSON lines"),
        ([log], "log.jsonl", "is not replaced"),
    ]:
        with pytest.raises(Failure, match=complaint):
            make_corpus(inputs, tmp_path / out, max_bytes=1000, prompts=False)


def test_the_command(cli, tmp_path):
    log_of(tmp_path / "log.jsonl", "a")
    write(tmp_path / "notes.txt", "b")
    report = json.loads(cli(tmp_path, "corpus", "--from", "log.jsonl", "--from", "notes.txt", "--json").stdout)
    assert report["documents"] == 2
    assert texts_in(tmp_path / "corpus.jsonl") == ["a", "b"]


@pytest.mark.parametrize("given", ["repository/src", "repository", "."])
def test_what_git_ignores_is_left_out_from_any_folder(tmp_path, given):
    Repo.create(tmp_path / "repository")
    write(tmp_path / "repository" / ".gitignore", "src/secrets.yaml\n")
    write(tmp_path / "repository" / "src" / "secrets.yaml", "secret")
    write(tmp_path / "repository" / "src" / "code.py", "kept")
    assert corpus_of(tmp_path, tmp_path / given) == ["kept"]


@pytest.mark.parametrize("is_repository", [True, False])
def test_a_folder_of_only_ignored_files_gives_nothing(tmp_path, is_repository):
    if is_repository:
        Repo.create(tmp_path / "src")
    write(tmp_path / "src" / ".gitignore", "*\n")
    write(tmp_path / "src" / "secrets.yaml", "secret")
    with pytest.raises(Failure, match="no text"):
        corpus_of(tmp_path, tmp_path / "src")


def test_a_folder_that_is_ignored_as_a_whole_can_be_named(tmp_path):
    Repo.create(tmp_path / "repository")
    write(tmp_path / "repository" / ".gitignore", "notes/\n")
    write(tmp_path / "repository" / "notes" / "a.txt", "kept")
    assert corpus_of(tmp_path, tmp_path / "repository" / "notes") == ["kept"]


def test_a_manual_that_shows_a_chat_is_text(tmp_path):
    example = json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]})
    manual = f"Send this:\n{example}\n" + "The server then answers with the next message.\n" * 3
    assert corpus_of(tmp_path, write(tmp_path / "manual.md", manual)) == [manual]


@pytest.mark.parametrize(
    "secret",
    [
        "Authorization: Basic hush",
        '"x-api-key": "hush"',
        "Cookie: session=hush",
        "OPENAI_API_KEY=hush",
        'api_key = "hush"',
        "--api-key hush",
        f"sk-{'hush' * 8}",
    ],
)
def test_a_key_in_a_reply_or_a_file_is_left_out(tmp_path, secret):
    text = f"Before.\nThen {secret}\nAfter."
    for source in (log_of(tmp_path / "log.jsonl", text), write(tmp_path / "notes.txt", text)):
        (kept,) = corpus_of(tmp_path, source)
        assert (kept.startswith("Before.\nThen "), "hush" in kept, kept.endswith("\nAfter.")) == (True, False, True)
