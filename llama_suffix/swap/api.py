"""The part of llama-swap's HTTP API that we use: its requests, and its stream of events."""

import json
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import requests
import urllib3

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.server import direct_session, interlock
from llama_suffix.swap.config import SwapConfig

KEY_VARIABLE = "LLAMA_SWAP_API_KEY"
READY = "ready"
GONE = ("stopped", "shutdown", "")
_ROUTES_THAT_LOAD = ("/health", "/v1/models", "/props", "/llama-suffix")
_RECONNECT_SECONDS = 0.2


class SwapUnreachable(Failure):
    """Nothing answers at llama-swap's address."""


@dataclass(frozen=True)
class Running:
    """A model that has a process."""

    id: str
    state: str
    proxy: str
    cmd: str = field(repr=False)


@dataclass(frozen=True)
class Swap:
    url: str
    key: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, project: Project) -> "Swap":
        settings = project.config.swap
        if not settings.url:
            raise Failure(
                "A llama-swap config is set but not its address, so its loaded models cannot be looked up.",
                'Add url = "http://127.0.0.1:8080", or wherever it listens, under [swap] in fork.local.toml.',
            )
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not key and (settings.config or settings.config_dir):
            key = SwapConfig.of(project).api_key() or ""
        if not (key.isascii() and key.isprintable()):
            raise Failure("The llama-swap key holds characters that no HTTP header can.", f"Check {KEY_VARIABLE}.")
        return cls(settings.url, key or None)

    def running(self) -> list[Running]:
        with self.reply("GET", "/running") as reply:
            listed = reply.json()["running"] or []
            models = [Running(e["model"], e["state"], e.get("proxy", ""), e.get("cmd", "")) for e in listed]
        return sorted((each for each in models if each.state not in GONE), key=lambda each: each.id)

    def unload(self, model: str, timeout: float) -> None:
        self._request("POST", f"/api/models/unload/{quote(model)}", timeout)

    def load(self, name: str, timeout: float) -> bool:
        """Any request loads the model, unless upstream.ignorePaths matches it. Returns whether the model answered."""
        routes = (f"/upstream/{quote(name)}{route}" for route in _ROUTES_THAT_LOAD)
        return any(self._request("GET", route, timeout, allowed=409).ok for route in routes)

    def profiles(self) -> tuple[str | None, dict[str, dict[str, str | None]]]:
        """The active one, and the pins of each."""
        with self.reply("GET", "/api/profiles", allowed=404) as reply:  # older releases have none
            told = reply.json() if reply.ok else {}
            return told.get("active"), {each["id"]: each["pins"] or {} for each in told.get("profiles") or []}

    def activate(self, profile: str | None) -> None:
        self._request("PUT", "/api/profiles/active", json={"name": profile})

    def active_pins(self) -> dict[str, str | None]:
        """The model that the active profile sends each name to."""
        active, pins = self.profiles()
        return pins.get(active or "", {})

    def name_for(self, model: str) -> str | None:
        """A name that reaches the model under the active profile."""
        pins = self.active_pins()
        return next((name for name in [model, *pins] if pins.get(name, name) == model), None)

    def chat(self, request: dict[str, Any], timeout: float) -> str:
        """All the text of the reply, asked for as a client would."""
        with self.reply("POST", "/v1/chat/completions", timeout=timeout, json=request) as reply:
            message = reply.json()["choices"][0]["message"]
            return str(message.get("content") or message.get("reasoning_content") or "")

    @contextmanager
    def reply(self, method: str, route: str, **options: Any) -> Iterator[requests.Response]:
        """What the block cannot read is not shown: it may hold the commands of the models, and their keys."""
        try:
            with self._request(method, route, **options) as response:
                yield response
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(f"{self.url}{route} did not answer as llama-swap does.", "Check swap.url.") from None

    def _request(
        self, method: str, route: str, timeout: float | None = 10, *, allowed: int = 0, **options: Any
    ) -> requests.Response:
        try:
            with direct_session(self.key) as session:
                url = self.url + route
                response = session.request(method, url, timeout=(10, timeout), allow_redirects=False, **options)
        except requests.Timeout:
            raise Failure(f"llama-swap did not answer {route} within {timeout or 10:g} s.", "Check its log.") from None
        except requests.exceptions.SSLError:
            raise Failure(f"The certificate of {self.url} is not trusted.", "Use its plain loopback address.") from None
        except requests.RequestException:
            raise SwapUnreachable(
                f"Nothing answers at llama-swap's address, {self.url}, so its loaded models are unknown.",
                "Start it, or correct swap.url. If you stopped it on purpose, set allow_stopped = true under [swap].",
            ) from None
        if response.status_code in (401, 403):
            raise Failure(
                f"llama-swap refused {'the' if self.key else 'a request with no'} key.", f"Set {KEY_VARIABLE}."
            )
        if response.status_code >= 500 and route.startswith("/upstream/"):
            raise Failure(f"The server did not start: llama-swap answered {route} with an error.", "Read its log.")
        if response.status_code >= 300 and response.status_code != allowed:
            raise Failure(f"llama-swap answered {route} with {response.status_code}.", "Check swap.url and its log.")
        return response


class Feed:
    """What the stream, which ends at each reload, has said so far. Polling would flush llama-swap's log."""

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
                with self._swap.reply("GET", "/api/events", timeout=None, stream=True) as self._response:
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
