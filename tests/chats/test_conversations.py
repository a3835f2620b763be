import json
import random
import sys

import pytest

from llama_suffix.chats import records
from llama_suffix.chats.conversations import LogSummary, read_conversations
from llama_suffix.chats.corpus import make_corpus
from llama_suffix.chats.messages import Message, ToolCall
from llama_suffix.core.errors import Failure
from llama_suffix.measure.workloads import load_workloads, template_messages

from support.chat_logs import assistant, lines, user

CHAT = [
    {"role": role, "content": f"{role} says {number} \u2028 é"} for number in range(4) for role in ("user", "assistant")
]
REPLIES = [each["content"] for each in CHAT[1::2]]
ENDS = range(1, len(CHAT), 2)
SHARED = {"conversations": [{"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in CHAT]}
TREE = {str(place): each | {"parentId": str(place - 1) if place else None} for place, each in enumerate(CHAT)}


def response(end):
    return {"id": f"r{end}", "choices": [{"message": CHAT[end]}]}


FORMS = {
    "chat": lines({"messages": CHAT}),
    "bare list": json.dumps(CHAT, indent=1),
    "growing chat": lines(*({"messages": CHAT[: end + 1]} for end in ENDS)),
    "pairs": lines(*({"request": {"messages": CHAT[:end]}, "response": response(end)} for end in ENDS)),
    "flat pairs": lines(*({"messages": CHAT[:end], "response": response(end)} for end in ENDS)),
    "bodies as text": lines(
        *(
            {"request": {"body": json.dumps({"messages": CHAT[:end]})}, "response": json.dumps(response(end))}
            for end in ENDS
        )
    ),
    "sharegpt lines": lines(SHARED),
    "sharegpt list": json.dumps([SHARED], indent=2),
    "open webui": json.dumps([{"chat": {"history": {"messages": TREE}, "messages": CHAT}}]),
}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def read(log, text):
    log.write_bytes(text.encode())
    summary = LogSummary(log.name)
    return list(read_conversations(log, summary)), summary


def replies(log, text):
    return [chat.messages[place].text for chat in read(log, text)[0] for place in chat.replies]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_each_reply_once_to_every_command(log, form, tmp_path):
    windows = "\ufeff" + FORMS[form].replace("\n", "\r\n\r\n")
    assert replies(log, FORMS[form]) == replies(log, windows) == REPLIES
    (workload,) = load_workloads(None, [], [log], turns=9)
    assert [len(turn.messages) for turn in workload.turns] == list(ENDS)
    made = make_corpus([log], tmp_path / "corpus.jsonl", max_bytes=1 << 20, prompts=False)
    assert [json.loads(line).get("content") for line in made.path.read_bytes().splitlines()][-4:] == REPLIES


def test_a_proxys_log_lacks_only_the_last_reply(log):
    text = lines(*({"messages": CHAT[:end]} for end in ENDS))
    assert replies(log, text) == REPLIES[:-1]
    assert "Read 3 replies in 4 records" in read(log, text)[1].read
    assert len(load_workloads(None, [], [log], turns=9)[0].turns) == 4


@pytest.mark.parametrize("seed", range(20))
def test_replies_count_once_in_mixed_chats_whose_clients_rewrite_the_history(log, seed):
    chance, written, expected = random.Random(seed), [], []
    chats = [[] for _ in range(3)]
    for number in range(30):
        chat = chance.choice(chats)
        chat.append({"role": "user", "content": "go on" if chat else f"task {number}"})
        start = 2 * chance.randrange(len(chat) // 2 + 1)
        reply = {"role": "assistant", "content": f"step {number}"}
        request = [{"role": "system", "content": f"It is {number} o'clock."}, *chat[start:]]
        written.append({"messages": request, "response": {"choices": [{"message": reply | {"reasoning": "hm"}}]}})
        chat.append(reply)
        expected.append(f"<think>\nhm\n</think>\n\nstep {number}")
    assert replies(log, lines(*written)) == expected


def test_a_regenerated_reply_counts_beside_the_first(log):
    tree = TREE | {"again": {"role": "assistant", "content": "other", "parentId": "2"}}
    assert replies(log, json.dumps([{"chat": {"history": {"messages": tree}}}])) == [*REPLIES, "other"]


@pytest.mark.parametrize("text", [FORMS["chat"] + FORMS["chat"][:50], json.dumps([SHARED, SHARED], indent=1)[:-60]])
def test_an_end_that_was_cut_off_is_skipped_with_a_warning(log, text):
    assert replies(log, text) == REPLIES
    assert "2: the log ends in the middle of it" in read(log, text)[1].warnings[0]


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_wherever_a_part_of_it_ends(log, monkeypatch, form):
    whole = read(log, FORMS[form])
    for size in range(1, 40):
        monkeypatch.setattr(records, "_PART", size)
        assert read(log, FORMS[form]) == whole


@pytest.mark.parametrize("around", [("", "\n"), ("[", ",")], ids=["lines", "list"])
def test_a_log_may_be_cut_off_at_any_byte(log, around):
    last = '{"messages": [{"role": "user", "content": "é\\ud83d\\ude00"}], "stream": false, "seed": -1.5e+3}'.encode()
    for length in range(1, len(last)):
        log.write_bytes(json.dumps(SHARED).join(around).encode() + last[:length])
        assert len(list(read_conversations(log, summary := LogSummary(log.name)))) == 1
        assert "2: the log ends in the middle of it" in summary.warnings[0]


def test_reasoning_reads_as_the_same_text_inline(log):
    inline = {"role": "assistant", "content": "<think>\nwhy\n</think>\n\nso"}
    apart = {"role": "assistant", "content": "so", "reasoning_content": "why"}
    assert replies(log, lines({"messages": [CHAT[0], apart]})) == [inline["content"]]


def test_tool_calls_are_written_as_the_model_writes_them_or_left_to_its_template(log):
    function = {"name": "edit", "arguments": json.dumps({"text": 'a\n"b"', "line": 3})}
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": function}]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "done"}
    (chat,), _ = read(log, lines({"messages": [CHAT[0], call, result]}))
    assert chat.messages[1].text == (
        '<tool_call>\n<function=edit>\n<parameter=text>\na\n"b"\n</parameter>\n'
        "<parameter=line>\n3\n</parameter>\n</function>\n</tool_call>"
    )
    assert template_messages(chat.messages, with_tools=True)[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": "c1", "function": function}]},
        result,
    ]
    assert json.loads(ToolCall("run", "ls -l").json_arguments) == {"input": "ls -l"}


def test_nothing_is_left_out_without_a_word(log):
    parts = {"role": "user", "content": [{"type": "text", "text": "look"}, {"type": "image_url"}]}
    failed = {"messages": CHAT[:1], "response": {"error": "busy"}}
    chats, summary = read(log, lines({"messages": [parts]}, {"input": "embed me"}, {"input": "me too"}, failed))
    assert chats[0].messages == [Message("user", "look")]
    assert [warning.removeprefix("Skipped in log.jsonl, ") for warning in summary.warnings] == [
        "line 1: an image, or another part of a message that is not text.",
        "line 2 and 1 more: the key 'messages' is missing.",
        "line 4: a request that failed, or whose response has no reply.",
    ]


def test_sampling_settings_are_kept_where_they_are_numbers(log):
    settings = [{"temperature": 0.7, "top_k": 20}, {"options": {"temperature": "0.5"}}, {"temperature": "default"}]
    chats, _ = read(log, lines(*({"messages": CHAT[:1], **each} for each in settings)))
    assert [chat.sampling for chat in chats] == [{"temperature": 0.7, "top_k": 20}, {"temperature": 0.5}, {}]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('\n{"messages": [{"role": "user"}]}', "line 2: the key 'content' is missing"),
        (f"{FORMS['chat']}{{broken\n{FORMS['chat']}", "line 2, is not JSON"),
        ("[[1], 2]", "record 1: this is not a list of chat messages"),
        ("Dear diary,\n", "line 1: it is not JSON"),
        (" " * 1_000_000, "holds no conversation"),
        ("[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: value[:20].strip(),
)
def test_a_bad_log_is_refused_with_the_place(log, text, complaint):
    with pytest.raises(Failure, match=complaint):
        read(log, text)


def test_a_list_in_a_legacy_code_page_is_refused(log):
    log.write_text(json.dumps([{"messages": [{"role": "user", "content": "é"}]}], ensure_ascii=False), "cp1252")
    with pytest.raises(Failure, match="is not UTF-8 text"):
        list(read_conversations(log, LogSummary(log.name)))


@pytest.mark.parametrize("around", ["{}\n", "[{}]"])
def test_a_record_past_the_limit_is_refused(log, monkeypatch, around):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(Failure, match="larger than the limit of 1 MiB"):
        read(log, around.format(json.dumps({"messages": [{"role": "user", "content": "a" * (2 << 20)}]})))


def pair(messages, reply):
    return {"messages": messages, "response": {"choices": [{"message": assistant(reply)}]}}


def test_context_that_only_the_newest_message_has_repeats_no_reply(log):
    text = lines(pair([user("context, q1")], "a1"), pair([user("q1"), assistant("a1"), user("context, q2")], "a2"))
    assert replies(log, text) == ["a1", "a2"]


def test_a_summary_in_place_of_the_start_repeats_no_reply(log):
    summed_up = [user("summary"), assistant("Understood."), *CHAT[2:]]
    assert replies(log, lines({"messages": CHAT[:6]}, {"messages": summed_up})) == REPLIES


def test_chats_that_share_one_late_reply_both_count_whole(log):
    other = [user("a"), assistant("b"), user("c"), assistant("d"), *CHAT[4:6], user("e"), assistant("f")]
    assert len(replies(log, lines({"messages": CHAT}, {"messages": other}))) == 8


def test_the_real_requests_are_measured_and_not_the_examples_in_their_prompt(log):
    examples = [message for number in range(7) for message in (user(f"example {number}"), assistant(f"{number}"))]
    text = lines(*(pair([*examples, user(f"real {number}")], f"reply {number}") for number in range(3)))
    assert replies(log, text) == ["reply 0", "reply 1", "reply 2"]
    (workload,) = load_workloads(None, [], [log], turns=9)
    assert [turn.messages[-1].content for turn in workload.turns] == ["real 0", "real 1", "real 2"]


def test_requests_that_differ_only_in_the_system_prompt_are_all_measured(log):
    read(log, lines(*(pair([{"role": "system", "content": each}, user("Sum it up.")], each) for each in "abc")))
    assert len(load_workloads(None, [], [log], turns=9)[0].turns) == 3


@pytest.mark.parametrize(
    "failed",
    [
        {"response": {"status": "failed", "error": {"code": "server_error"}, "output": []}},
        {"response": "Bad Gateway", "status": 502},
        {"response": {"status_code": 500, "body": "Oops"}},
    ],
)
def test_an_error_is_no_reply(log, failed):
    _, summary = read(log, lines({"messages": CHAT[:1], **failed}))
    assert (summary.replies, len(summary.warnings)) == (0, 1)


@pytest.mark.parametrize("reply", [response(1), {"output": response(1)}])
def test_a_reply_is_found_beside_the_messages(log, reply):
    assert replies(log, lines({"messages": CHAT[:1], **reply})) == REPLIES[:1]


@pytest.mark.parametrize("around", ["{}", "[{}]"])
def test_half_an_emoji_is_replaced(log, around):
    assert replies(log, around.format(json.dumps({"messages": [user("q"), assistant("a \ud83d")]}))) == ["a ?"]


@pytest.mark.parametrize("name", ["proxy.log", "proxy.jsonl"])
def test_a_corpus_never_takes_a_log_for_plain_text(tmp_path, name):
    (folder := tmp_path / "logs").mkdir()
    (folder / name).write_text(lines({"headers": {"key": "hush"}, "input": "embed me"}, {"messages": CHAT}), "utf-8")
    for given in (folder, folder / name):
        made = make_corpus([given], tmp_path / "corpus.jsonl", max_bytes=1 << 20, prompts=False)
        assert (made.documents, b"hush" in made.path.read_bytes()) == (4, False)


@pytest.mark.parametrize("banner", ["proxy 1.0 is listening", "[INFO] started with {port: 80}", "2026-12-31 up"])
@pytest.mark.parametrize(("prefix", "indent"), [("", None), ("[12:00] INFO ", None), ("", 1)])
def test_a_log_behind_a_banner_is_read_as_a_log(tmp_path, banner, prefix, indent):
    record = prefix + json.dumps({"messages": CHAT, "headers": {"X-Secret": "hush"}}, indent=indent)
    (folder := tmp_path / "logs").mkdir()
    (folder / "proxy.txt").write_text(f"{banner}\n{record}\n{banner}\n{record}", "utf-8")
    for given in (folder, folder / "proxy.txt"):
        made = make_corpus([given], tmp_path / "corpus.jsonl", max_bytes=1 << 20, prompts=False)
        assert [json.loads(line).get("content") for line in made.path.read_bytes().splitlines()] == [None, *REPLIES]


@pytest.mark.parametrize("asked", [{"messages": CHAT}, {"input": "embed me"}])
def test_a_log_that_cannot_be_read_is_not_taken_for_plain_text(tmp_path, asked):
    (folder := tmp_path / "logs").mkdir()
    (folder / "notes.txt").write_text("Plain text.")
    (folder / "proxy.log").write_text(repr(asked | {"headers": {"Authorization": "Bearer hush"}}), "utf-8")
    with pytest.raises(Failure, match="a log with headers in it"):
        make_corpus([folder / "proxy.log"], tmp_path / "corpus.jsonl", max_bytes=1 << 20, prompts=False)
    made = make_corpus([folder], tmp_path / "corpus.jsonl", max_bytes=1 << 20, prompts=False)
    assert (made.skipped, b"hush" in made.path.read_bytes()) == ([folder / "proxy.log"], False)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_corpus_is_as_private_as_its_log(log, tmp_path):
    log.write_text(FORMS["chat"], "utf-8")
    (corpus := tmp_path / "corpus.jsonl").write_text("llama_suffix_corpus")
    corpus.chmod(0o644)
    for mode in (0o644, 0o600):
        log.chmod(mode)
        assert make_corpus([log], corpus, max_bytes=1 << 20, prompts=False).path.stat().st_mode & 0o777 == mode

    (tmp_path / "closed").mkdir(0o700)
    (inside := log.rename(tmp_path / "closed" / log.name)).chmod(0o644)
    corpus.chmod(0o644)
    assert make_corpus([inside], corpus, max_bytes=1 << 20, prompts=False).path.stat().st_mode & 0o777 == 0o600


def test_a_reply_whose_text_was_not_found_does_not_count(log):
    chats, summary = read(log, lines({"messages": [user("q"), assistant(""), user("r"), assistant("a")]}))
    assert (len(chats[0].messages), chats[0].replies, list(summary.skipped)) == (4, [3], ["a reply with no text"])


def test_other_names_for_the_model_and_its_reasoning_are_read(log):
    reply = {"role": "ai", "content": "a", "reasoningContent": "r"}
    assert replies(log, lines({"messages": [user("q"), reply]})) == ["<think>\nr\n</think>\n\na"]


@pytest.mark.parametrize("text", [FORMS["chat"] + "Shutting down the proxy now\n", f"[{FORMS['chat']},"])
def test_a_last_line_of_text_or_a_list_that_never_ends_gives_a_warning(log, text):
    chats, summary = read(log, text)
    assert (len(chats), len(summary.warnings)) == (1, 1)
