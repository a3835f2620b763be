"""A stand-in for llama-swap v250, with its command line. It really starts the commands of its config.

The same tests run against the real program when LLAMA_SWAP names it, and this follows what that was seen to do. It
knows groups but no matrix or selectors. LAB_SWAP_DIALECT makes it report requests in flight as other releases do:
"total", "list" for v235 to v239, or "none".
"""

import argparse
import base64
import http.client
import itertools
import json
import os
import queue
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil
from ruamel.yaml import YAML

DIALECT = os.environ.get("LAB_SWAP_DIALECT", "changes")
COUNTED = ("/v1/chat/completions", "/v1/completions", "/completion")
IDS = itertools.count(1)


def expand(value, macros):
    if isinstance(value, dict):
        return {expand(key, macros): expand(each, macros) for key, each in value.items()}
    if isinstance(value, list):
        return [expand(each, macros) for each in value]
    for name, each in reversed(macros.items()) if isinstance(value, str) else []:
        value = value.replace(f"${{{name}}}", str(each))
    return value


def split(cmd):
    sys.path.append(str(Path(__file__).parents[2]))
    from llama_suffix.core import command_line

    return command_line.split(cmd)


def fetch(url, method="GET", body=None, headers=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    try:
        connection.request(method, parts.path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return 502, b"{}"
    finally:
        connection.close()


class Generation:
    """All that lives from one reload to the next."""

    def __init__(self, path):
        text = re.sub(r"\$\{env\.(\w+)\}", lambda found: os.environ[found[1]], path.read_text(encoding="utf-8-sig"))
        config = YAML(typ="safe").load(text)
        macros = config.get("macros") or {}
        self.config = expand({key: value for key, value in config.items() if key != "models"}, macros)
        self.models, self.names = {}, {}
        for port, (id, fields) in enumerate(sorted(config["models"].items()), config.get("startPort", 5800)):
            own = {"PORT": port, "MODEL_ID": id} | macros | fields.get("macros", {})
            fields = {"proxy": "http://localhost:${PORT}"} | fields
            cmd = expand(fields["cmd"], macros | fields.get("macros", {}))
            assert "${PORT}" in cmd or "${PORT}" not in fields["proxy"]
            self.models[id] = fields = expand(fields, own)
            aliases = [*fields.get("aliases", []), *fields.get("filters", {}).get("setParamsByID", {})]
            self.names |= dict.fromkeys([id, *aliases], id)
        routed = self.config.get("routing", {}).get("router", {}).get("settings", {}).get("groups")
        self.groups = list((self.config.get("groups") or routed or {}).values())
        self.profiles = {name: each["pins"] for name, each in self.config.get("profiles", {}).items()}
        named = [*(pins.values() for pins in self.profiles.values()), *(each["members"] for each in self.groups)]
        assert all(name in self.names for name in itertools.chain(*named) if name)
        assert not self.names.keys() & self.config.get("selectors", {})
        self.active, self.has_ended = None, False
        self.children, self.states, self.in_flight, self.listeners = {}, {}, {}, []
        self.swapping, self.captures = threading.RLock(), {}

    def preload(self):
        for name in self.config.get("hooks", {}).get("on_startup", {}).get("preload", []):
            self.load(self.names[name])

    def evicts(self, id, other):
        own, theirs = (next((each for each in self.groups if name in each["members"]), {}) for name in (id, other))
        return own.get("swap", True) if own == theirs else own.get("exclusive", True) and not theirs.get("persistent")

    def load(self, id):
        if self.states.get(id) == "ready":
            return True
        with self.swapping:
            if id in self.children or self.has_ended:
                return id in self.children
            for other in [each for each in self.children if self.evicts(id, each)]:
                while other in self.in_flight.values() and not self.has_ended:
                    time.sleep(0.02)
                self.unload(other)
            fields = self.models[id]
            env = os.environ | dict(each.split("=", 1) for each in fields.get("env", []))
            self.set_state(id, "starting")
            with suppress(OSError):
                child = self.children[id] = subprocess.Popen(split(fields["cmd"]), env=env)
                while child.poll() is None:
                    if fetch(fields["proxy"] + fields.get("checkEndpoint", "/health"))[0] == 200:
                        self.set_state(id, "ready")
                        threading.Thread(target=self.notice_exit, args=(id, child), daemon=True).start()
                        return True
                    time.sleep(0.02)
            self.children.pop(id, None)
            self.set_state(id, None)
            return False

    def notice_exit(self, id, child):
        child.wait()
        if self.children.get(id) is child and self.children.pop(id, None):
            self.set_state(id, None)

    def unload(self, id):
        if child := self.children.pop(id, None):
            self.set_state(id, "stopping")
            with suppress(psutil.Error):
                for each in [*psutil.Process(child.pid).children(recursive=True), child]:
                    each.terminate()
            child.wait()
            self.set_state(id, None)

    def end(self):
        self.has_ended = True
        for listener in self.listeners:
            listener.put(None)
        for id in list(self.children):
            self.unload(id)

    def set_state(self, id, state):
        self.states = {name: each for name, each in (self.states | {id: state}).items() if each}
        self.tell(self.model_status())

    def model_status(self):
        aliases = {id: [name for name in self.names if name != id == self.names[name]] for id in self.models}
        return "modelStatus", [
            {"id": id, "state": self.states.get(id, "stopped"), "aliases": aliases[id]} for id in self.models
        ]

    def traffic(self, change=None):
        listed = {"requests": [{"id": id, "model": model} for id, model in dict(self.in_flight).items()]}
        reports = {"total": {"total": len(self.in_flight)}, "list": listed}
        return "other" if DIALECT == "none" else "inflight", reports.get(
            DIALECT, change or {"operation": "snapshot", **listed}
        )

    def tell(self, event):
        for listener in self.listeners:
            listener.put(event)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        swap, path = self.server.swap, unquote(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        keys = swap.config.get("apiKeys")
        if path != "/health" and keys and self.headers.get("Authorization", "").removeprefix("Bearer ") not in keys:
            return self.answer({}, 401)
        if path.startswith("/api/models/unload/"):
            swap.unload(swap.names[path.removeprefix("/api/models/unload/")])
            return self.answer({})
        if path == "/running":
            shown = [{"model": id, "state": state} | swap.models[id] for id, state in swap.states.items()]
            return self.answer(
                {"running": [{key: each[key] for key in ("model", "state", "cmd", "proxy")} for each in shown]}
            )
        if path == "/api/profiles/active":
            swap.active = json.loads(body)["name"]
        if path.startswith("/api/profiles"):
            return self.answer(
                {"active": swap.active, "profiles": [{"id": id, "pins": pins} for id, pins in swap.profiles.items()]}
            )
        if path.startswith("/api/metrics/activity?"):
            return self.answer({"data": [row for row, _ in reversed(swap.captures.values()) if "page=1" in path]})
        if path.startswith("/api/captures/"):
            return self.answer(swap.captures[path.removeprefix("/api/captures/")][1])
        if path == "/api/events":
            return self.events(swap)
        if path in COUNTED:
            return self.forward(swap, json.loads(body)["model"], path, body)
        names = [*swap.names, *swap.profiles.get(swap.active, {})]
        if name := next((each for each in names if path.startswith(f"/upstream/{each}/")), None):
            return self.forward(swap, name, path.removeprefix(f"/upstream/{name}"), body)
        return self.answer({}, 200 if path == "/health" else 404)

    do_POST = do_PUT = do_GET

    def forward(self, swap, name, route, body):
        id = swap.names.get(swap.profiles.get(swap.active, {}).get(name, name))
        ignored = swap.config.get("upstream", {}).get("ignorePaths", [])
        if not id or (id not in swap.states and any(re.search(each, route) for each in ignored)):
            return self.answer({}, 409 if id else 404)
        if not swap.load(id):
            return self.answer({}, 500)
        number = str(next(IDS))
        if route in COUNTED:
            swap.in_flight[number] = id
            swap.tell(swap.traffic({"operation": "upsert", "request": {"id": number, "model": id}}))
        headers = {key: self.headers[key] for key in ("Content-Type", "Authorization") if key in self.headers}
        if swap.config.get("apiKeys"):
            del headers["Authorization"]
        status, reply = fetch(swap.models[id]["proxy"] + route, self.command, body or None, headers)
        if swap.in_flight.pop(number, None):
            row = {"id": int(number), "timestamp": "2026-12-31T12:00:00Z", "model": id, "req_path": route}
            bodies = {"req_body": base64.b64encode(body).decode(), "resp_body": base64.b64encode(reply).decode()}
            capture = {"req_path": route, "req_headers": dict(self.headers), **bodies}
            swap.captures[number] = row | {"has_capture": swap.config.get("captureBuffer") != 0}, capture
            swap.tell(swap.traffic({"operation": "remove", "id": number}))
        return self.answer(reply, status)

    def events(self, swap):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        listener = queue.Queue()
        swap.listeners.append(listener)
        for event in [("logData", {"data": "a long history\n" * 10_000}), swap.model_status(), swap.traffic()]:
            listener.put(event)
        while not swap.has_ended and (event := listener.get()):
            chunk = f"event:message\ndata:{json.dumps({'type': event[0], 'data': json.dumps(event[1])})}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
        self.close_connection = True

    def answer(self, value, status=200):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def log_request(self, *_):
        print(f'Request "{self.command} {self.path}"', flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-config", type=Path)
    parser.add_argument("-listen")
    parser.add_argument("-watch-config", action="store_true")
    options = parser.parse_args()
    host, port = options.listen.split(":")
    server = ThreadingHTTPServer((host, int(port)), Handler)
    server.handle_error = lambda *_: None
    seen, server.swap = options.config.stat().st_mtime_ns, Generation(options.config)
    threading.Thread(target=server.swap.preload, daemon=True).start()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        time.sleep(0.3)
        with suppress(Exception):  # with a config that it cannot use, it goes on with the old one
            if options.watch_config and seen != (seen := options.config.stat().st_mtime_ns):
                # The new servers may start before the old ones have ended.
                old, server.swap = server.swap, Generation(options.config)
                threading.Thread(target=server.swap.preload, daemon=True).start()
                old.end()


main()
