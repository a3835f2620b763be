"""What each program writes, and what a log can lack. The chats are model-written."""

import json
import sys
import zipfile
from functools import partial

import pytest
import tiktoken

from llama_suffix.chats import programs
from llama_suffix.chats.conversations import LogSummary, read_conversations
from llama_suffix.chats.corpus import make_corpus
from llama_suffix.core.errors import Failure
from llama_suffix.measure.workloads import load_workloads, template_messages
from llama_suffix.replay.trace import Trace

from support import chat_logs
from support.chat_logs import WRITERS, assistant, lines, result, user

CALLS = [("c1", "read", {"path": "a.py"}), ("c2", "edit", {"path": "b.py", "text": "print(\"é\" < 'b')\n", "line": 3})]
CHAT = [
    user("Mend both files."),
    assistant("I will look first.", "Two files:\n\n> a <b> & c", CALLS),
    result("c1", 'x = "1"\n'),
    result("c2", "done"),
    assistant("", calls=[("c3", "run", {})], reasoning="Now the tests."),
    result("c3", "2 passed"),
    assistant("Both are mended.\u2028"),
    user("Thanks."),
    assistant("You are welcome.", "Be brief."),
]
BYTES = tiktoken.Encoding(
    "bytes",
    pat_str=r"[\s\S]",
    mergeable_ranks={bytes([byte]): byte for byte in range(256)},
    special_tokens={"<|im_start|>": 256, "<|im_end|>": 257},
)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def saved(log, records):
    log.write_bytes(lines(*records).encode())
    return log


def trace_of(log, summary=None):
    """All that a replay's figures are computed from."""
    return Trace.of(read_conversations(log, summary), BYTES, log)


def chats_of(log, summary=None):
    return [[each.content for each in chat.messages] for chat in read_conversations(log, summary)]


def corpus_of(log):
    return make_corpus([log], log.with_name("corpus.jsonl"), max_bytes=1 << 20, prompts=True).path.read_text("utf-8")


@pytest.mark.parametrize("form", WRITERS)
def test_one_chat_is_the_same_in_every_form(log, form):
    other = [user("Another chat."), assistant("With one reply.")]
    saved(log, [{"messages": CHAT}, {"messages": other}])
    trace, corpus = trace_of(log), corpus_of(log)
    assert len(trace.generated) == 5

    saved(log, [*WRITERS[form](CHAT, "a"), *WRITERS[form](other, "b")])
    assert trace_of(log, summary := LogSummary(log.name)) == trace
    assert summary.warnings == []
    assert corpus_of(log) == corpus
    turns = load_workloads(None, [], [log], turns=9)[0].turns
    assert [[each.visible for each in turn.messages] for turn in turns[:4]] == [
        [each.visible for each in next(read_conversations(saved(log, [{"messages": CHAT[:end]}]))).messages]
        for end in (1, 4, 6, 8)
    ]


@pytest.mark.parametrize("form", WRITERS)
def test_a_log_that_was_saved_twice_counts_once(log, form):
    once = trace_of(saved(log, WRITERS[form](CHAT, "a")))
    assert trace_of(saved(log, 2 * list(WRITERS[form](CHAT, "a")))) == once


def test_a_folder_and_a_zip_archive_read_as_their_files_joined(log, tmp_path):
    chats = {name: list(chat_logs.llama_web_ui([user(name), assistant(f"To {name}.")], name)) for name in "ab"}
    (tmp_path / "folder" / "deep").mkdir(parents=True)
    (tmp_path / "folder" / "notes.txt").write_text("{not a log")
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._a.jsonl", b"\0\5\x16\7\xb0")
        for name, records in reversed(chats.items()):
            archive.write(saved(tmp_path / "folder" / "deep" / f"{name}.jsonl", records), f"{name}.jsonl")
    assert chats_of(tmp_path / "folder") == chats_of(tmp_path / "all.zip") == [["a", "To a."], ["b", "To b."]]
    assert "To b." in corpus_of(tmp_path / "all.zip")

    (last := tmp_path / "folder" / "last.json").write_text('{"messages": [{"role": "us')
    assert len(chats_of(tmp_path / "folder")) == 2
    last.write_text("{}", "utf-16")
    with pytest.raises(Failure, match=r"last\.json is not UTF-8"):
        chats_of(tmp_path / "folder")

    (tmp_path / "folder" / "deep" / "a.jsonl").write_text("{broken\n{}")
    (tmp_path / "all.zip").write_bytes((tmp_path / "all.zip").read_bytes()[:-30])
    for path, complaint in (("folder", r"a\.jsonl, line 1, is not JSON"), ("all.zip", "cannot be unpacked")):
        with pytest.raises(Failure, match=complaint):
            chats_of(tmp_path / path)


def test_folders_of_captures_can_be_measured_whatever_their_names(tmp_path):
    folders = [tmp_path / name for name in ("qwen3.5-a", "qwen3.5-b")]
    for folder in folders:
        folder.mkdir()
        saved(folder / "1.json", chat_logs.captures(CHAT, "a"))
    assert len(load_workloads(None, [], folders, turns=9)) == 2


def test_tools_and_system_prompts_read_alike_from_the_three_apis(log):
    named, schema = {"name": "run", "description": "Runs it."}, {"type": "object"}
    function = {"type": "function", "function": named | {"parameters": schema}}
    requests = [
        {"messages": [{"role": "system", "content": "Be kind."}, user("q")], "tools": [function]},
        {"system": [{"type": "text", "text": "Be kind."}], "messages": [user("q")]}
        | {"tools": [named | {"input_schema": schema}]},
        {"instructions": "Be kind.", "input": [user("q")]}
        | {"tools": [{"type": "function", **named, "parameters": schema}, {"type": "web_search"}]},
    ]
    for chat in read_conversations(saved(log, requests)):
        assert json.loads(chat.tools) == [function]
        assert template_messages(chat.messages, with_tools=True) == requests[0]["messages"]


def test_the_responses_api_takes_a_string_for_its_input_as_embeddings_do(log):
    answered = {"request": {"input": "q"}, "response": {"output": chat_logs.items(assistant("a"))}}
    embedded = {"request": {"input": "q"}, "response": {"data": [{"embedding": [0.5]}]}}
    assert chats_of(saved(log, [embedded, answered])) == [["q", "a"]]


def test_the_web_ui_has_attachments_branches_and_summaries(log):
    (record,) = chat_logs.llama_web_ui([user("Read it."), assistant("Read.")], "a", is_older=True)
    record["messages"][1]["extra"] = [{"type": "TEXT", "name": "a.py", "content": "x = 1"}, {"type": "IMAGE"}]
    record["messages"] += [
        {"id": "again", "parent": "a-1", **assistant("Read again.")},
        {"id": "summary", "parent": "again", "type": "compaction", **user("So far: a.py.")},
        {"id": "last", "parent": "summary", **assistant("Go on.")},
    ]
    prompt = "Read it.\n\n--- File: a.py ---\nx = 1"
    assert chats_of(saved(log, [record])) == [[prompt, "Read."], [prompt, "Read again."], ["So far: a.py.", "Go on."]]


def test_claude_code_has_side_chains_errors_and_summaries(log):
    def line(uuid, parent, message, **more):
        return {"type": message["role"], "uuid": uuid, "parentUuid": parent, "message": message, **more}

    records = [
        {"type": "summary", "summary": "A title", "leafUuid": "x"},
        line("1", None, user("Task.")),
        line("2", None, user("Side task."), isSidechain=True),
        line("3", "1", assistant("API Error: 500") | {"model": "<synthetic>"}, isApiErrorMessage=True),
        line("4", "2", assistant("Side reply."), isSidechain=True),
        line("5", "3", assistant("Reply.")),
        {"type": "system", "subtype": "compact_boundary", "uuid": "6", "parentUuid": None, "logicalParentUuid": "5"},
        line("7", "6", user("Summary."), isCompactSummary=True),
        line("8", "7", assistant("Later reply.")),
    ]
    chats = chats_of(saved(log, records), summary := LogSummary(log.name))
    assert chats == [["Side task.", "Side reply."], ["Task.", "Reply."], ["Summary.", "Later reply."]]
    assert summary.warnings == []


def test_opencode_starts_anew_at_a_summary_and_keeps_the_error_of_a_tool(log):
    failed = {"type": "tool", "id": "c", "name": "run", "state": {"input": {}, "error": {"message": "No such file."}}}
    messages = [
        {"type": "user", "text": "Task."},
        {"type": "assistant", "content": [{"type": "text", "text": "Trying."}, failed]},
        {"type": "compaction", "summary": "Summary."},
        {"type": "assistant", "content": [{"type": "text", "text": "Later reply."}]},
    ]
    chats = chats_of(saved(log, [{"info": {"id": "a"}, "messages": messages}]))
    assert chats == [["Task.", "Trying.", "No such file."], ["Summary.", "Later reply."]]


@pytest.mark.parametrize("key", ["conv", "lines", "info", "call_type", "type", "sessionId", "history"])
def test_a_key_that_another_form_has_does_not_hide_a_plain_chat(log, key):
    assert chats_of(saved(log, [{key: "chat", "messages": [user("q")], "response": "id: 7"}])) == [["q", "id: 7"]]


def test_a_list_of_records_may_follow_a_banner(log):
    log.write_text("Exporting chats\n" + json.dumps(list(chat_logs.open_webui([user("q"), assistant("a")], "a"))))
    assert chats_of(log) == [["q", "a"]]


@pytest.mark.parametrize("api", [chat_logs.completions, chat_logs.responses, chat_logs.anthropic])
def test_a_stream_that_ends_early_is_skipped_but_not_if_most_do(log, api):
    records = list(chat_logs.exchanges(CHAT, "a", api=api, streamed=True))
    records[1]["response"] = records[1]["response"][:400]
    assert len(trace_of(saved(log, records), summary := LogSummary(log.name)).generated) == 3
    assert summary.warnings == ["Skipped in log.jsonl, line 2: a stream that ends before its reply does."]
    with pytest.raises(Failure, match=r"lacks the model's real text.*a stream that ends before"):
        trace_of(saved(log, [records[0], *(each | {"response": each["response"][:400]} for each in records[1:])]))


def test_a_stream_may_be_kept_as_a_list_of_its_events(log):
    events = [{"choices": [{"delta": {"content": each}, "finish_reason": each == "b" and "stop"}]} for each in "ab"]
    assert chats_of(saved(log, [{"messages": [user("q")], "response": events}])) == [["q", "ab"]]


def test_a_compressed_body_is_unpacked_only_up_to_a_limit(log, monkeypatch):
    monkeypatch.setattr(programs, "_MAX_BODY_BYTES", 1000)
    with pytest.raises(Failure, match="only the start of a request"):
        trace_of(saved(log, WRITERS["llama-swap, gzip"]([user("q" * 1000), assistant("a")], "a")))


def test_the_history_of_a_failed_request_does_not_count(log):
    *_, failed = chat_logs.captures(CHAT, "a")
    (chat,) = read_conversations(saved(log, [failed | {"resp_body": None}]))
    assert (len(chat.messages), chat.replies) == (8, [])
    with pytest.raises(Failure, match="its requests failed"):
        trace_of(log)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([user("q"), assistant("redacted-by-litellm")], "redacted"),
        ([user("[redacted:text:prt_1]"), assistant("a")], "redacted"),
        ([user("a... (litellm_truncated skipped 900 chars. Truncation is ...) ...z"), assistant("a")], "cut its text"),
        ([user("q"), assistant("It began well... [truncated]")], "marked as truncated"),
        ([user("q"), assistant("It began...[900 chars truncated]...and ended.")], "marked as truncated"),
        ([user("q"), assistant("Yes.") | {"tokens": 900}], "counted far more tokens"),
        ([user("q"), assistant("") | {"tokens": 900}], "no text|no reply was logged"),
    ],
    ids=["redacted", "sanitised prompt", "cut prompt", "cut reply", "cut middle", "hidden reasoning", "empty"],
)
def test_a_log_that_lacks_the_real_text_gives_no_figure(log, form, chat, cause):
    with pytest.raises(Failure, match=cause):
        trace_of(saved(log, WRITERS[form](chat, "a")))


def answered(*parts, **more):
    return {"messages": [user("q")], "response": {"content": [*parts, {"type": "text", "text": "Yes."}], **more}}


LITELLM = {"call_type": "acompletion", "messages": {}, "response": {"choices": [{"message": assistant("a")}]}}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (answered({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}), "only summed up"),
        (answered({"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}), "encrypted"),
        (answered({"type": "redacted_thinking", "data": "EmwK"}), "encrypted"),
        (answered({"type": "thinking", "thinking": "", "signature": "EmwK"}), "left out"),
        (answered(usage={"completion_tokens_details": {"reasoning_tokens": 40}}), "left out"),
        ({"messages": [user("q"), assistant("a")], "chat_template_kwargs": {"enable_thinking": True}}, "left out"),
        (answered() | {"messages": None, "input": "q", "previous_response_id": "r0"}, "most of its prompt"),
        ({"response": answered(id="r1")["response"]}, "not its prompt"),
        ({"messages": [user("q")], "response": '{"choices": [{"message": {"content": "It beg'}, "only the start"),
        (LITELLM | {"proxy_server_request": "{}", "response": "{}"}, "store_prompts_in_spend_logs"),
        (LITELLM | {"proxy_server_request": {"messages": [user("q")]}, "prompt_tokens": "9000"}, "part of the prompt"),
        ({"messages": [user("q"), assistant(""), user("r"), assistant(""), *CHAT[-2:]]}, "a reply with no text"),
    ],
)
def test_so_do_these(log, record, cause):
    with pytest.raises(Failure, match=f"lacks the model's real text.*{cause}"):
        trace_of(saved(log, [record]))


def test_what_only_looks_like_missing_text_is_read(log):
    chat = [user("[image removed]"), *CHAT[1:2], result("c1", "[REDACTED]"), result("c2", "1, 2... [truncated]")]
    chat += [assistant("It said [truncated] at the end."), user("Redacted?"), assistant("Redacted is a film.")]
    for text in (
        "*The hidden door opens.*",
        "**Hidden Figures**",
        "Redacted",
        "It ends with (312 lines truncated), so",
    ):
        chat += [user("Go on."), assistant(text, text)]
    assert len(trace_of(saved(log, [{"messages": chat}])).generated) == 7


@pytest.mark.parametrize(
    "text",
    ["Use <details type=a> here.", "It ends with `</think>`.", 'Open WebUI writes `<details type="reasoning">` first.'],
)
def test_html_that_the_model_wrote_stays_its_text(log, text):
    assert chats_of(saved(log, [{"messages": [user("q"), assistant(text)]}])) == [["q", text]]


def test_reasoning_whose_tag_the_template_opened_is_reasoning(log):
    whole = trace_of(saved(log, [{"messages": [user("q"), assistant("So.", "Why.")]}]))
    opened = {"messages": [user("q"), assistant("Why.\n</think>\n\nSo.")], "enable_thinking": True}
    assert trace_of(saved(log, [opened])) == whole


def test_a_proxys_other_routes_do_not_spoil_its_chats(log):
    others = [{"path": "/health", "response": "OK"}, {"request": {"prompt": "def "}, "response": {"content": "f():"}}]
    assert chats_of(saved(log, [*others, answered()])) == [["q", "Yes."]]


@pytest.mark.parametrize("stream", [":\n\n:\n\n", 'error: {"code": 400}\n\n'])
def test_a_stream_of_only_pings_or_an_error_is_no_reply(log, stream):
    assert len(trace_of(saved(log, [answered(), {"messages": [user("r")], "response": stream}])).generated) == 1


@pytest.mark.parametrize("form", ["Open WebUI", "llama-swap"])
def test_a_reply_that_lost_its_text_weighs_as_much_as_its_tokens(log, form):
    def chat(lost):
        return [user("q"), assistant("") | {"tokens": lost}, user("r"), assistant("word " * 400)]

    assert len(trace_of(saved(log, WRITERS[form](chat(30), "a"))).generated) == 1
    with pytest.raises(Failure, match="counted far more tokens"):
        trace_of(saved(log, WRITERS[form](chat(300), "a")))


def test_another_tokenizer_may_differ_more_outside_ascii(log):
    assert trace_of(saved(log, [{"messages": [user("q"), assistant("ก" * 300) | {"usage": {"eval_count": 1250}}]}]))
    with pytest.raises(Failure, match="counted far more tokens"):
        trace_of(saved(log, [{"messages": [user("q"), assistant("k" * 900) | {"usage": {"eval_count": 1250}}]}]))


def test_a_spend_log_that_lists_the_newest_first_is_taken_from_the_oldest(log):
    def replies(rows):
        chats = trace_of(saved(log, rows)).conversations
        replayed = [chat.tokens[reply.start : reply.stop] for chat in chats for reply in chat.replies]
        return replayed, load_workloads(None, [], [log], turns=9)

    rows = [row | {"startTime": f"2026-01-01T10:0{at}:00Z"} for at, row in enumerate(chat_logs.litellm(CHAT, "a"))]
    assert replies(rows[::-1]) == replies(rows)


def test_a_few_records_may_lack_their_text_and_a_corpus_takes_the_rest_of_any_log(log):
    good = [{"messages": [user(f"q{number}"), assistant(f"a{number}")]} for number in range(50)]
    bad = {"messages": [user("q"), assistant("redacted-by-litellm")]}
    assert len(trace_of(saved(log, [bad, *good]), summary := LogSummary(log.name)).generated) == 50
    assert summary.warnings == ["Skipped in log.jsonl, line 1: its text was redacted."]
    with pytest.raises(Failure, match="In line 1 and 1 more: its text was redacted"):
        load_workloads(None, [], [saved(log, [bad, bad, *good])], turns=9)
    assert "a49" in corpus_of(log)
    assert "redacted" not in corpus_of(log)


def test_a_regenerated_reply_at_each_turn_reads_as_the_requests_did(log):
    tree = trace_of(saved(log, [chat_logs.regenerated(5)]))
    history, requests = [], []
    for turn in range(5):
        history.append(user(f"question {turn}"))
        requests += [{"messages": [*history], "response": f"reply {id}{turn}"} for id in "ba"]
        history.append(assistant(f"reply a{turn}"))
    assert trace_of(saved(log, requests)) == tree


def steps_of(work):
    """The lines of Python that it runs, which unlike its time do not depend on the machine."""
    steps, before = [], sys.gettrace()

    def count(*_):
        steps.append(None)
        return count

    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return len(steps)


@pytest.mark.parametrize("read", [corpus_of, lambda log: load_workloads(None, [], [log], turns=24)])
def test_the_work_on_such_a_chat_is_linear(log, read):
    short, long = (steps_of(partial(read, saved(log, [chat_logs.regenerated(turns)]))) for turns in (60, 300))
    assert long < 5.5 * short
