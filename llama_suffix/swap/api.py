"""The part of llama-swap's HTTP API that we use."""

import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, Queue
from typing import Any
from urllib.parse import quote

import requests
import urllib3

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.swap.config import SwapConfig

KEY_VARIABLE = "LLAMA_SWAP_API_KEY"
READY = "ready"
_GONE = ("stopped", "shutdown")
_FIRST_REPORT_SECONDS = 15
_ENDED = object()


class SwapUnreachable(Failure):
    """Nothing answers at llama-swap's address."""


@dataclass
class _Traffic:
    """Requests in flight. Older releases report a total, newer ones a snapshot and then changes."""

    known: bool = False
    total: int = 0
    ids: set[str] = field(default_factory=set)

    @property
    def busy(self) -> bool:
        return bool(self.total or self.ids)

    def update(self, event: Any) -> None:
        operation = event.get("operation")
        if operation == "upsert":
            self.ids.add(event["request"]["id"])
        elif operation == "remove":
            self.ids.discard(event["id"])
        elif operation == "snapshot":
            self.known, self.ids = True, {each["id"] for each in event.get("requests") or []}
        else:
            self.known, self.total = True, int(event["total"])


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
            raise Failure(
                "The llama-swap key holds characters that cannot be sent in an HTTP header.", f"Check {KEY_VARIABLE}."
            )
        return cls(settings.url, key or None)

    def running(self) -> dict[str, str]:
        """The state of each model that has a process."""
        models = self._listed("/running", "running", "model", "state")
        return {each["model"]: each["state"] for each in models if each["state"] not in _GONE}

    def models(self) -> list[str]:
        return [each["id"] for each in self._listed("/v1/models", "data", "id")]

    def unload(self, model: str, timeout: float) -> None:
        self._request("POST", f"/api/models/unload/{quote(model)}", timeout)

    def load(self, model: str, timeout: float) -> None:
        self._request("GET", f"/upstream/{quote(model)}/health", timeout)

    def stays_idle(self, seconds: float) -> bool:
        """Watch the event stream for `seconds`, and say whether no request was in flight in all that time."""
        reports: Queue[object] = Queue()
        done = threading.Event()
        response = self._request("GET", "/api/events", seconds + _FIRST_REPORT_SECONDS, stream=True)
        threading.Thread(target=_forward_traffic, args=(response, reports, done), daemon=True).start()
        traffic, was_busy = _Traffic(), False
        until = time.monotonic() + _FIRST_REPORT_SECONDS
        try:
            # The stream opens with the present state, and the quiet time counts from there.
            while (left := until - time.monotonic()) > 0 and (report := reports.get(timeout=left)) is not _ENDED:
                was_known = traffic.known
                traffic.update(json.loads(report) if isinstance(report, str) else report)
                was_busy |= traffic.busy
                until = time.monotonic() + seconds if traffic.known and not was_known else until
            was_busy |= left > 0  # a stream that broke off may have missed a request
        except Empty:
            pass
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._strange("/api/events") from None
        finally:
            done.set()
        if not traffic.known:
            raise Failure(
                f"llama-swap at {self.url} does not report requests in flight, so unloading might cut one off.",
                "Update llama-swap, or unload its models yourself first.",
            )
        return not was_busy

    def _listed(self, route: str, key: str, *fields: str) -> list[dict[str, str]]:
        try:
            return [
                {name: str(each[name]) for name in fields} for each in self._request("GET", route).json()[key] or []
            ]
        except (ValueError, KeyError, TypeError):
            raise self._strange(route) from None

    def _strange(self, route: str) -> Failure:
        # The reply is not shown: it may hold the commands of the models, and their keys.
        return Failure(f"{self.url}{route} did not answer as llama-swap does.", "Check swap.url in fork.local.toml.")

    def _request(self, method: str, route: str, timeout: float = 10, *, stream: bool = False) -> requests.Response:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            with requests.Session() as session:
                session.trust_env = False  # a proxy must not see the key
                response = session.request(
                    method, self.url + route, headers=headers, timeout=timeout, stream=stream, allow_redirects=False
                )
        except requests.Timeout:
            raise Failure(f"llama-swap did not answer {route} within {timeout:g} s.", "Check its log.") from None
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
        if response.status_code >= 300:
            raise Failure(f"llama-swap answered {route} with {response.status_code}.", "Check swap.url and its log.")
        return response


def _forward_traffic(response: requests.Response, reports: Queue[object], done: threading.Event) -> None:
    """Pass on the reports of requests in flight. The stream also carries logs, which we drop unread."""
    pending = b""
    with response, suppress(urllib3.exceptions.HTTPError, ValueError, KeyError, TypeError):
        while not done.is_set() and (chunk := response.raw.read1(1 << 16, decode_content=True)):
            *lines, pending = (pending + chunk).split(b"\n")
            for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data:")):
                if event["type"] == "inflight":
                    reports.put(event["data"])
    reports.put(_ENDED)
