"""Follows llama-swap's event stream. Polling would flush its log, which gets a line for each request."""

import json
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import requests
import urllib3

from llama_suffix.core.errors import Failure
from llama_suffix.llama.server import interlock
from llama_suffix.swap.api import GONE, Swap, SwapUnreachable

_RECONNECT_SECONDS = 0.2


class Feed:
    """What the stream has said so far. It ends at each reload, and is then opened again."""

    def __init__(self, swap: Swap, ignored: Collection[str]) -> None:
        self.states: dict[str, str] = {}  # of the models that have a process
        self.models: list[str] = []
        self.streams = 0
        self.knows_traffic = False
        self.failure: Failure | None = None
        self._swap, self._ignored = swap, set(ignored)
        self._requests: dict[str, str] = {}  # the model that each asks for
        self._real_ids: dict[str, str] = {}
        self._last_traffic = time.monotonic()
        self._done = threading.Event()
        self._response: requests.Response | None = None

    @property
    def asked_for(self) -> set[str]:
        return {self._real_ids.get(name, name) for name in list(self._requests.values())} - self._ignored

    @property
    def quiet_seconds(self) -> float:
        return 0 if self.asked_for or not self.knows_traffic else time.monotonic() - self._last_traffic

    @contextmanager
    def followed(self) -> Iterator[None]:
        thread = threading.Thread(target=self._follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            with suppress(OSError, ValueError, RuntimeError):
                if response := self._response:
                    response.raw.shutdown()

    def _follow(self) -> None:
        while not self._done.is_set():
            try:
                with self._swap.events() as self._response:
                    self._read(self._response)
            except SwapUnreachable:
                self.states, self.failure = {}, None  # while it is down it loads nothing
            except Failure as failure:
                self.failure = failure
            except (urllib3.exceptions.HTTPError, OSError):
                pass
            self.knows_traffic = False  # a request may be missed until the next stream
            interlock.look()
            self._done.wait(5 * _RECONNECT_SECONDS if self.failure else _RECONNECT_SECONDS)

    def _read(self, response: requests.Response) -> None:
        pending, is_new = b"", True
        while not self._done.is_set() and (chunk := response.raw.read1(1 << 16, decode_content=True)):
            *lines, pending = (pending + chunk).split(b"\n")
            for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data:")):
                if event["type"] == "inflight":
                    self._count(_payload(event))
                elif event["type"] == "modelStatus":
                    models = _payload(event)
                    self.models = [each["id"] for each in models]
                    self._real_ids = {name: each["id"] for each in models for name in each.get("aliases") or []}
                    self.states = {each["id"]: each["state"] for each in models if each.get("state", "") not in GONE}
                    self.streams, self.failure, is_new = self.streams + is_new, None, False
                    interlock.look()

    def _count(self, report: dict[str, Any]) -> None:
        """Releases report a total, or whole lists, or one list and then changes."""
        was_quiet = self.knows_traffic and not self.asked_for
        if report.get("operation") == "upsert":
            self._requests[report["request"]["id"]] = report["request"].get("model", "")
        elif report.get("operation") == "remove":
            self._requests.pop(report["id"], None)
        elif "total" in report and not report.get("requests"):
            self._requests = {"all": ""} if report["total"] else {}
        else:
            self._requests = {each["id"]: each.get("model", "") for each in report.get("requests") or []}
        if not was_quiet:
            self._last_traffic = time.monotonic()
        self.knows_traffic = True


def _payload(event: dict[str, Any]) -> Any:
    return json.loads(event["data"]) if isinstance(event["data"], str) else event["data"]
