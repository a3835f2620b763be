"""Writes a chat as each program would log it, with the fields that its source or its documentation shows.

A chat is a list of the chat completions API's messages. A writer gives the records, and `name` makes their ids unique.
"""

import base64
import gzip
import html
import json
from functools import partial
from itertools import groupby

LOADING = ["━━━━━\n", "llama-swap loading model: qwen\n", "Done! (1.20s)\n", "━━━━━\n", " \n"]


def lines(*values):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in values)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning="", calls=()):
    """Each call is an id, a name and the arguments."""
    written = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name, arguments in calls
    ]
    more = {"reasoning_content": reasoning, "tool_calls": written}
    return {"role": "assistant", "content": text} | {key: value for key, value in more.items() if value}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def calls_of(message):
    return [(each["id"], *each["function"].values()) for each in message.get("tool_calls", ())]


def thought_of(message):
    return message.get("reasoning_content", "")


def counted(message):
    """About what a server would count, unless the message has a count of its own."""
    return message.get("tokens", len(message["content"] + thought_of(message)) // 8)


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def stream(events):
    named = (f"event: {each['type']}\n" if "type" in each else "" for each in events)
    return "".join(f"{name}data: {json.dumps(each)}\n\n" for name, each in zip(named, events, strict=True))


def completions(history, reply, id, *, streamed):
    usage = {"completion_tokens": counted(reply)}
    if not streamed:
        return {"messages": history}, {"id": id, "choices": [{"index": 0, "message": reply}], "usage": usage}
    deltas = [{"role": "assistant", "content": None}]
    deltas += [{key: half} for key in ("reasoning_content", "content") for half in halves(reply.get(key))]
    for index, (call, name, arguments) in enumerate(calls_of(reply)):
        deltas.append({"tool_calls": [{"index": index, "id": call, "function": {"name": name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": half}}]} for half in halves(arguments)]
    events = [{"choices": [{"delta": {"reasoning_content": each}}]} for each in LOADING]
    events += [{"id": id, "choices": [{"index": 0, "delta": each, "finish_reason": None}]} for each in deltas]
    events += [{"id": id, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}]
    return {"messages": history}, stream([*events, {"id": id, "choices": [], "usage": usage}]) + "data: [DONE]\n\n"


def items(message):
    if message["role"] == "tool":
        output = [{"type": "input_text", "text": message["content"]}]
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}]
    if message["role"] != "assistant":
        return [{"role": message["role"], "content": [{"type": "input_text", "text": message["content"]}]}]
    thought = [{"type": "reasoning_text", "text": thought_of(message)}]
    text = [{"type": "output_text", "text": message["content"], "annotations": []}]
    return [
        *[{"type": "reasoning", "summary": [], "content": thought, "encrypted_content": ""}]
        * bool(thought_of(message)),
        *[{"type": "message", "role": "assistant", "status": "completed", "content": text}] * bool(message["content"]),
        *(
            {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments}
            for id, name, arguments in calls_of(message)
        ),
    ]


def responses(history, reply, id, *, streamed):
    request = {"input": [item for message in history for item in items(message)]}
    usage = {"output_tokens": counted(reply)}
    response = {"id": id, "object": "response", "status": "completed", "output": items(reply), "usage": usage}
    events = [{"type": "response.created", "response": {"id": id, "status": "in_progress"}}]
    events += [{"type": "response.output_text.delta", "delta": half} for half in halves(reply["content"])]
    return request, stream([*events, {"type": "response.completed", "response": response}]) if streamed else response


def blocks(message):
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
    return [
        *[{"type": "thinking", "thinking": thought_of(message), "signature": ""}] * bool(thought_of(message)),
        *[{"type": "text", "text": message["content"]}] * bool(message["content"]),
        *(
            {"type": "tool_use", "id": id, "name": name, "input": json.loads(text)}
            for id, name, text in calls_of(message)
        ),
    ]


def anthropic(history, reply, id, *, streamed):
    turns = groupby(history, lambda each: "assistant" if each["role"] == "assistant" else "user")
    request = {"messages": [{"role": role, "content": [b for m in turn for b in blocks(m)]} for role, turn in turns]}
    usage = {"output_tokens": counted(reply)}
    response = {"id": id, "type": "message", "role": "assistant", "content": blocks(reply), "usage": usage}
    events = [{"type": "message_start", "message": response | {"content": [], "usage": {"output_tokens": 0}}}]
    for index, block in enumerate(blocks(reply)):
        if block["type"] == "tool_use":
            start = {key: block[key] for key in ("type", "id", "name")}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(json.dumps(block["input"]))]
        else:
            start = {"type": (kind := block["type"]), kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: half} for half in halves(block[kind])]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    return request, stream(events) if streamed else response


def exchanges(chat, name, *, api=completions, streamed=False):
    """Clients leave the reasoning out when they send a reply again."""
    history = [{key: each[key] for key in each if key != "reasoning_content"} for each in chat]
    for end, reply in enumerate(chat):
        if reply["role"] == "assistant":
            request, response = api(history[:end], reply, f"{name}-{end}", streamed=streamed)
            yield {"request": {"model": "qwen", **request}, "response": response}


def captures(chat, name, *, packed=bytes, **how):
    for number, each in enumerate(exchanges(chat, name, **how)):
        request, response = (body if isinstance(body, str) else json.dumps(body) for body in each.values())
        yield {
            "id": number,
            "req_path": "/v1/chat/completions",
            "req_headers": {"Authorization": "[REDACTED]", "Api-Key": "hush"},
            "req_body": base64.b64encode(packed(request.encode())).decode(),
            "resp_headers": {},
            "resp_body": base64.b64encode(response.encode()).decode(),
        }


def litellm(chat, name):
    for each in exchanges(chat, name):
        row = {"call_type": "acompletion", "api_key": "hush", "status": "success", "messages": {}, "prompt_tokens": 9}
        yield row | {"proxy_server_request": json.dumps(each["request"]), "response": each["response"]}


def details(turn):
    results = {each["tool_call_id"]: each["content"] for each in turn if each["role"] == "tool"}
    for reply in (each for each in turn if each["role"] == "assistant"):
        if thought_of(reply):
            quoted = "\n".join(f"> {line}" for line in thought_of(reply).split("\n"))
            yield f'<details type="reasoning" done="true">\n<summary>Hm</summary>\n{html.escape(quoted)}\n</details>'
        yield reply["content"]
        for id, name, arguments in calls_of(reply):
            given, got = (html.escape(json.dumps(each)) for each in (arguments, results[id]))
            fields = f'id="{id}" name="{name}" arguments="{given}" result="{got}"'
            yield f'<details type="tool_calls" done="true" {fields}>\n<summary>Tool Executed</summary>\n</details>'


def open_webui(chat, name, *, has_output=True):
    """A reply holds all that happened up to the user's next message."""
    tree = {}
    for place, (is_user, group) in enumerate(groupby(chat, lambda each: each["role"] == "user")):
        turn = list(group)
        output = {"content": "", "output": [item for each in turn for item in items(each)]}
        reply = output if has_output else {"content": "\n".join(details(turn))}
        message = turn[0] if is_user else {"role": "assistant", "usage": {"output_tokens": counted(turn[-1])}, **reply}
        tree[f"{name}-{place}"] = message | {"parentId": f"{name}-{place - 1}" if place else None}
    yield {"id": name, "title": "A chat", "chat": {"params": {}, "history": {"messages": tree}, "messages": []}}


def llama_web_ui(chat, name, *, is_older=False):
    messages = [{"id": f"{name}-0", "type": "root", "role": "system", "content": "", "parent": None}]
    for place, each in enumerate(chat, 1):
        calls = each.get("tool_calls")
        messages.append(
            {"id": f"{name}-{place}", "type": "text", "parent": f"{name}-{place - 1}", "role": each["role"]}
            | {"content": each["content"], "reasoningContent": thought_of(each), "toolCallId": each.get("tool_call_id")}
            | {"toolCalls": (json.dumps(calls) if calls else "") if is_older else calls}
            | {"timings": {"predicted_n": counted(each)} if each["role"] == "assistant" else None}
        )
    if is_older:
        return [{"conv": {"id": name}, "messages": messages}]
    session = {"harness": "llama.app", "type": "session", "id": name}
    return [session, *({"message": each, "type": "message"} for each in messages)]


def claude_code(chat, name):
    """A line for each block. A result follows its own call, so calls that were made together branch."""
    yield {"type": "file-history-snapshot", "messageId": name, "snapshot": {}}
    last, calls = None, {}
    for place, each in enumerate(chat):
        is_reply = each["role"] == "assistant"
        for number, block in enumerate(blocks(each)):
            message = {"role": "assistant" if is_reply else "user", "content": [block]}
            message |= {"id": f"msg-{name}-{place}", "usage": {"output_tokens": counted(each)}} if is_reply else {}
            parent, last = calls.get(block.get("tool_use_id"), last), f"{name}-{place}-{number}"
            calls |= {block["id"]: last} if "id" in block else {}
            line = {"parentUuid": parent, "isSidechain": False, "sessionId": name, "uuid": last}
            yield line | {"type": message["role"], "message": message}
        if not is_reply:
            yield line | {"type": "system", "subtype": "stop_hook_summary", "parentUuid": last, "uuid": f"{last}-hook"}
            last += "-hook"
    yield {"type": "last-prompt", "sessionId": name}


def opencode(chat, name):
    results = {each["tool_call_id"]: each["content"] for each in chat if each["role"] == "tool"}
    messages = []
    for each in (each for each in chat if each["role"] != "tool"):
        parts = [{"type": "reasoning", "text": thought_of(each)}, {"type": "text", "text": each["content"]}]
        for id, tool, arguments in calls_of(each):
            state = {"status": "completed", "input": json.loads(arguments), "output": results[id]}
            parts.append({"type": "tool", "callID": id, "tool": tool, "state": state})
        if each["role"] == "assistant":
            parts = [{"type": "step-start"}, *parts, {"type": "step-finish"}, {"type": "patch", "files": []}]
        tokens = {"output": counted(each), "reasoning": 0}
        messages.append({"info": {"role": each["role"], "tokens": tokens}, "parts": parts})
    yield {"info": {"id": name}, "messages": messages}


def opencode_2(chat, name):
    messages = [{"type": "model-switched", "model": {"id": "qwen"}}]
    for each in next(opencode(chat, name))["messages"]:
        info, parts = each["info"], [part for part in each["parts"] if part["type"] in ("text", "reasoning", "tool")]
        for part in (part for part in parts if part["type"] == "tool"):
            part["id"], part["name"] = part.pop("callID"), part.pop("tool")
            part["state"]["content"] = [{"type": "text", "text": part["state"].pop("output")}]
        written = (
            {"text": parts[-1]["text"]} if info["role"] == "user" else {"content": parts, "tokens": info["tokens"]}
        )
        messages.append({"type": info["role"], **written})
    yield {"info": {"id": name}, "messages": messages}


WRITERS = {
    "chat messages": lambda chat, _: [{"messages": [each | {"usage": {"eval_count": counted(each)}} for each in chat]}],
    "chat completions": exchanges,
    "Responses API": partial(exchanges, api=responses),
    "Anthropic's API": partial(exchanges, api=anthropic),
    "llama-swap": captures,
    "llama-swap, gzip": partial(captures, packed=gzip.compress),
    "llama-swap, streamed": partial(captures, streamed=True),
    "llama-swap, streamed Responses": partial(captures, api=responses, streamed=True),
    "llama-swap, streamed Anthropic": partial(captures, api=anthropic, streamed=True),
    "litellm": litellm,
    "Open WebUI": open_webui,
    "Open WebUI, older": partial(open_webui, has_output=False),
    "llama.cpp's web UI": llama_web_ui,
    "llama.cpp's web UI, older": partial(llama_web_ui, is_older=True),
    "Claude Code": claude_code,
    "opencode": opencode,
    "opencode 2": opencode_2,
}


def regenerated(turns):
    """One chat of Open WebUI in which the first reply of every turn was thrown away."""
    tree = {}
    for turn in range(turns):
        tree[f"q{turn}"] = user(f"question {turn}") | {"parentId": f"a{turn - 1}" if turn else None}
        tree |= {f"{id}{turn}": assistant(f"reply {id}{turn}") | {"parentId": f"q{turn}"} for id in "ba"}
    return {"chat": {"history": {"messages": tree}}}
