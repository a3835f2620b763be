"""A scripted llama-server, for the faults and exact speeds that a real one cannot be told to have.

Run as `server_stand_in.py SCRIPT.json FLAGS`. It reports made-up timings and does not wait for them, so no test
that uses it depends on the clock. Each launch is written to the file that the script names as "calls".
"""

import json
import os
import random
import signal
import socket
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SCRIPT = json.loads(Path(sys.argv[1]).read_text())
ARGV = sys.argv[2:]
CALLS = Path(SCRIPT["calls"])
LEAKED = []
MARKED = 7  # the token of the word SCRIPT["slow_word"]


def values(flag):
    return [ARGV[place + 1] for place, word in enumerate(ARGV) if word == flag]


def log(line):
    print(line, flush=True)


def successor(context):
    return 100 + (context[-1] * 31 + len(context)) % 9000


class Model:
    def __init__(self, launch):
        asked = [*values("--spec-type"), os.environ.get("LLAMA_ARG_SPEC_TYPE", ""), SCRIPT.get("adds_drafter", "")]
        self.drafters = [name for name in ",".join(asked).split(",") if name not in ("", "none", SCRIPT.get("lacks"))]
        self.launch, self.requests, self.drafted, self.seen = launch, 0, 0, set()
        self.is_held = False
        self.bias = random.Random(launch).gauss(1, SCRIPT.get("noise", 0.001))
        for words, factor in SCRIPT.get("factors", {}).items():
            self.bias *= factor if words in " ".join(ARGV) else 1
        self.bias *= SCRIPT.get("lucky_launches", {}).get(str(launch), 1)

    def hold(self, file):
        """A request that lasts until its file is deleted."""
        self.is_held = True
        file.touch()
        while file.exists():
            time.sleep(0.02)
        self.is_held = False
        return {"whole": True}

    def fault(self):
        in_time = self.requests >= SCRIPT.get("at_request", 2) and SCRIPT.get("at_launch", self.launch) == self.launch
        return SCRIPT.get("fault") if in_time else None

    def complete(self, body):
        prompt, tokens = body["prompt"], []
        for place in range(body["n_predict"]):
            token = successor(prompt + tokens) + (place == SCRIPT.get("near_tie_at"))
            is_garbage = place >= SCRIPT.get("garbage_from", 1e9) or self.requests >= SCRIPT.get(
                "garbage_at_request", 1e9
            )
            tokens.append(50 + place % 40 if is_garbage else token)
        tokens = tokens[: SCRIPT.get("longest_reply")]
        speed = 100 * self.bias * SCRIPT.get("speed", 1) * (0.8 if MARKED in prompt else 1)
        temperature = body.get("temperature", float([0, *values("--temp")][-1]))
        seed = body["seed"] if temperature else None
        speed *= 3 if "suffix" in self.drafters and (seed, *prompt) in self.seen else 1
        speed *= random.Random(seed).uniform(0.5, 1.5) if temperature else 1  # some text drafts better than other
        self.seen.add((seed, *prompt))
        speed *= SCRIPT.get("slows_by", 1) ** self.requests
        LEAKED.append(b"x" * (SCRIPT.get("leaks_mib", 0) << 20))
        drafted = 100 if self.drafters else 0
        self.drafted += drafted
        for name in self.drafters:
            shown = SCRIPT.get("logs_as", {}).get(name, name)
            log(f"statistics {shown}: #calls(b,g,a) = 1 1 1, #gen tokens = {self.drafted}, #acc tokens = 0")
        log("stop processing: n_tokens = 0")
        best = successor(prompt)
        choices = [{"id": best, "logprob": -0.6}, {"id": best + 1, "logprob": -0.9}]
        return {
            "content": "".join(f" t{token}" for token in tokens),
            "tokens": tokens,
            "generation_settings": {"temperature": temperature},
            "completion_probabilities": [{"top_logprobs": choices}],
            "timings": {
                "prompt_n": len(prompt),
                "prompt_ms": len(prompt) / (self.bias * SCRIPT.get("prompt_speed", 1)),
                "predicted_ms": 1000 * max(len(tokens) - 1, 0) / speed,
                "predicted_per_second": speed,
                "draft_n": drafted,
                "draft_n_accepted": int(drafted * SCRIPT.get("acceptance", 0.8)),
            },
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in SCRIPT.get("lacks_routes", []):
            return self.send_error(404)
        if self.path == "/slots":
            slot = {"is_processing": model.is_held, "id_task": model.requests}
            return self.answer(json.dumps([slot | SCRIPT.get("slot", {})]))
        slot = {"n_ctx": int([65536, *values("-c")][-1])}
        properties = {"default_generation_settings": slot, "build_info": SCRIPT.get("build", "b10488-0")}
        return self.answer(json.dumps(properties | SCRIPT.get("properties", {})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if SCRIPT.get("wants_key") and self.headers["Authorization"] != f"Bearer {values('--api-key')[0]}":
            return self.send_error(401)
        if "hold" in body:
            reply = model.hold(Path(body["hold"]))
        elif self.path == "/v1/chat/completions":
            reply = {"choices": [{"message": {"content": SCRIPT.get("chat", SCRIPT["name"])}}]}
        elif self.path == "/apply-template":
            reply = {"prompt": " ".join(f"{each['role']} {each['content']}" for each in body["messages"])}
        elif self.path == "/tokenize":
            words, slow = body["content"].split(), SCRIPT.get("slow_word")
            reply = {"tokens": [MARKED if word == slow else 100 + zlib.crc32(word.encode()) % 9000 for word in words]}
        else:
            model.requests += 1
            if fault := model.fault():
                return self.misbehave(fault)
            if SCRIPT.get("refuses_even_seeds") and body.get("seed", 1) % 2 == 0 and body.get("temperature") != 0:
                log("stop processing: n_tokens = 0")
                return self.answer('{"error": "The model produced output that does not match the format"}', 500)
            reply = model.complete(body)
        return self.answer(json.dumps(reply))

    def misbehave(self, fault):
        log(f"last words before the {fault}")
        if fault == "crash":
            os._exit(139)
        if fault == "hang":
            CALLS.with_name("hanging").write_text(str(os.getpid()))
            time.sleep(600)
        self.answer("<html>" if fault == "html" else '{"content": "", "tokens": [], "timings": {"prompt_n": "many"}}')

    def answer(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def other_servers():
    """Each holds a port of its own until its process is gone."""
    folder = CALLS.with_name("alive")
    folder.mkdir(exist_ok=True)
    others = 0
    for file in folder.iterdir():
        try:
            socket.create_server(("127.0.0.1", int(file.name))).close()
            file.unlink(missing_ok=True)
        except OSError:
            others += 1
    (folder / str(ALIVE.getsockname()[1])).touch()
    return others


def exit_slowly(*_):
    time.sleep(SCRIPT["exits_after"])
    os._exit(0)


if "--help" in ARGV:
    for word in (word for word in ARGV if word in SCRIPT.get("refuses", [])):
        sys.exit(f"error: invalid argument: {word}")
    log("-ot,   --override-tensor <pattern>\n--spec-draft-device, -devd, --device-draft <dev>")
    log("--spec-draft-hf, -hfd, -hfrd, --hf-repo-draft <user>/<model>[:quant]")
    log(SCRIPT.get("help", ""))
    sys.exit()
if "exits_after" in SCRIPT:
    signal.signal(signal.SIGTERM, exit_slowly)
ALIVE = socket.create_server(("127.0.0.1", 0))
if [str(ALIVE.getsockname()[1])] == values("--port")[-1:]:  # the system may hand out the one that is meant for us
    ALIVE = socket.create_server(("127.0.0.1", 0))
with CALLS.open("a+") as calls:
    calls.seek(0)
    model = Model(len(calls.readlines()) + 1)
    env = {name: value for name, value in os.environ.items() if name.startswith(("LLAMA_ARG", "LAB_", "LD_LIBRARY"))}
    call = {"name": SCRIPT["name"], "argv": ARGV, "env": env, "pid": os.getpid(), "others": other_servers()}
    calls.write(json.dumps(call) + "\n")
for line in SCRIPT.get("log", []):
    log(line)
if "dies_with" in SCRIPT and SCRIPT.get("dies_on", "") in " ".join(ARGV):
    sys.exit(SCRIPT["dies_with"])
time.sleep(SCRIPT.get("starts_after", 0))
ThreadingHTTPServer((values("--host")[-1], int(values("--port")[-1])), Handler).serve_forever()
