"""A llama-swap on loopback, after its documented API. It really starts the commands of its config."""

import json
import os
import queue
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import requests
from ruamel.yaml import YAML

from llama_suffix.core import command_line
from llama_suffix.core.reaper import kill_tree
from llama_suffix.llama.server import free_port


class SwapStandIn:
    """`dialect` is how requests in flight are reported: "changes", the older "total", or None for not at all."""

    def __init__(self, config, key=None, dialect="changes"):
        self.config, self.key, self.dialect = config, key, dialect
        self.history, self.cut_off = [], 0
        self.in_flight, self.listeners = set(), []
        self.processes, self.states, self.ports = {}, {}, {}
        self.watches_config = self.refuses_to_load = False
        self._swapping = threading.RLock()
        self._text = config.read_bytes()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.swap = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        for listener in self.listeners:
            listener.put(None)
        self.unload_all()

    @property
    def document(self):
        return YAML(typ="safe").load(self._text.decode("utf-8-sig"))

    def load(self, model, together=False):
        with self._swapping:
            if model in self.processes:
                return
            if not together:
                self.unload_all()
            entry, port = self.document["models"][model], free_port()
            cmd = entry["cmd"]
            for name, value in reversed({"PORT": port, **self.document.get("macros", {})}.items()):
                cmd = cmd.replace(f"${{{name}}}", str(value))
            env = os.environ | dict(each.split("=", 1) for each in entry.get("env", []))
            self.history.append(f"load {model}")
            self.states[model], self.ports[model] = "starting", port
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            child = self.processes[model] = subprocess.Popen(command_line.split(cmd), env=env, **quiet)
            while child.poll() is None and not self._is_healthy(model):
                threading.Event().wait(0.02)
            assert child.poll() is None, f"{model} did not start"
            self.states[model] = "ready"

    def ask(self, model, route, body):
        self.load(model)
        with _direct() as session:
            return session.post(f"http://127.0.0.1:{self.ports[model]}{route}", json=body, timeout=120).json()

    def unload(self, model):
        with self._swapping:
            if child := self.processes.pop(model, None):
                self.history.append(f"unload {model}")
                self.cut_off += len(self.in_flight)
                self.states[model] = "stopping"
                kill_tree(child.pid)
                child.wait()
                del self.states[model]

    def unload_all(self):
        for model in list(self.processes):
            self.unload(model)

    def reload_if_changed(self):
        with self._swapping:
            if self.watches_config and self.config.read_bytes() != self._text:
                self.history.append("reload")
                self.unload_all()
                self._text = self.config.read_bytes()

    def begin_request(self, id):
        self.in_flight.add(id)
        self._tell({"operation": "upsert", "request": {"id": id}})

    def end_request(self, id):
        self.in_flight.remove(id)
        self._tell({"operation": "remove", "id": id})

    def traffic(self, change):
        return {"total": len(self.in_flight)} if self.dialect == "total" else change

    def _tell(self, change):
        for listener in self.listeners:
            listener.put(self.traffic(change))

    def _is_healthy(self, model):
        with _direct() as session, suppress(requests.RequestException):
            return session.get(f"http://127.0.0.1:{self.ports[model]}/health", timeout=5).ok


def _direct():
    session = requests.Session()
    session.trust_env = False
    return session


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        swap, path = self.server.swap, unquote(self.path)
        if swap.key and self.headers["Authorization"] != f"Bearer {swap.key}":
            return self._answer({}, 401)
        if self.command == "POST" and path.startswith("/api/models/unload/"):
            swap.unload(path.removeprefix("/api/models/unload/"))
            return self._answer({})
        if path == "/running":
            swap.reload_if_changed()
            states = dict(swap.states).items()
            return self._answer({"running": [{"model": id, "state": s, "cmd": "--api-key hush"} for id, s in states]})
        if path == "/v1/models":
            swap.reload_if_changed()
            return self._answer({"data": [{"id": id} for id in swap.document["models"]]})
        if path.startswith("/upstream/") and not swap.refuses_to_load:
            swap.load(path.removeprefix("/upstream/").removesuffix("/health"), together=True)
            return self._answer({"status": "ok"})
        return self._events(swap) if path == "/api/events" else self._answer({}, 502)

    do_POST = do_GET

    def _events(self, swap):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        listener = queue.Queue()
        swap.listeners.append(listener)
        listener.put(swap.traffic({"operation": "snapshot", "requests": [{"id": id} for id in swap.in_flight]}))
        with suppress(OSError):
            self._event("logData", {"source": "proxy", "data": "a long history\n" * 10_000})
            while (traffic := listener.get()) and swap.dialect:
                self._event("inflight", traffic)
        self.close_connection = True

    def _event(self, kind, data):
        chunk = f"event:message\ndata:{json.dumps({'type': kind, 'data': json.dumps(data)})}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def _answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
