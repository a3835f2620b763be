"""Runs llama-swap for a test, on loopback: the real program if LLAMA_SWAP names it, and else the stand-in."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import requests

from llama_suffix.core.reaper import kill_tree

STAND_IN = Path(__file__).with_name("swap_stand_in.py")


class SwapHarness:
    """It sees only what any client could, and so works with both."""

    def __init__(self, config, folder, port, key=None, watches_config=False, dialect=None):
        self.config, self.key, self.log = config, key, config.with_name("swap.log")
        self.url = f"http://127.0.0.1:{port}"
        real = None if dialect else os.environ.get("LLAMA_SWAP")
        argv = [real] if real else [sys.executable, STAND_IN]
        argv += ["-config", config, "-listen", self.url.removeprefix("http://"), *["-watch-config"] * watches_config]
        env = os.environ | {"LAB_SWAP_DIALECT": dialect or "changes"}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while not self._is_up():
            assert self.process.poll() is None, self.log.read_text()
            threading.Event().wait(0.02)
        self._history, self._running, self._closed = [], set(), False
        self._listening = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        self._listening.wait(60)

    def close(self):
        self._closed = True
        if self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()

    @property
    def states(self):
        return {each["model"]: each["state"] for each in self.request("GET", "/running").json()["running"]}

    @property
    def history(self):
        """Once the events have caught up."""
        while self._running != {id for id, state in self.states.items() if state != "stopping"}:
            threading.Event().wait(0.02)
        return self._history

    @property
    def profile(self):
        return self.request("GET", "/api/profiles").json()["active"]

    def activate(self, profile):
        assert self.request("PUT", "/api/profiles/active", json={"name": profile}).ok

    def load(self, model):
        self.request("GET", f"/upstream/{quote(model)}/props")

    def ask(self, model, route, body):
        return self.request("POST", f"/upstream/{quote(model)}{route}", json=body).json()

    def request(self, method, route, **options):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
            return session.request(method, self.url + route, headers=headers, timeout=600, **options)

    def _is_up(self):
        with suppress(requests.RequestException):
            return self.request("GET", "/health").ok

    def _listen(self):
        """Write each load, unload and reload into the history."""
        while not self._closed:
            with suppress(requests.RequestException), self.request("GET", "/api/events", stream=True) as response:
                self._history += ["reload"] * (self._listening.is_set() and response.ok)
                for line in response.iter_lines(chunk_size=None):
                    if line.startswith(b"data:") and (event := json.loads(line[5:]))["type"] == "modelStatus":
                        now = {
                            each["id"] for each in json.loads(event["data"]) if each["state"] in ("starting", "ready")
                        }
                        self._history += [f"unload {id}" for id in self._running - now] + [
                            f"load {id}" for id in now - self._running
                        ]
                        self._running = now
                        self._listening.set()
            threading.Event().wait(0.02)
