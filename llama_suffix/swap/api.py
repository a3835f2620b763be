"""The part of llama-swap's HTTP API that we use."""

import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import requests

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.server import direct_session
from llama_suffix.swap.config import SwapConfig

KEY_VARIABLE = "LLAMA_SWAP_API_KEY"
READY = "ready"
GONE = ("stopped", "shutdown", "")
_ROUTES_THAT_LOAD = ("/health", "/v1/models", "/props", "/llama-suffix")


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
class Profiles:
    active: str | None
    pins: dict[str, dict[str, str | None]]  # by profile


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
        try:
            listed = self._request("GET", "/running").json()["running"] or []
            models = [
                Running(each["model"], each["state"], each.get("proxy", ""), each.get("cmd", "")) for each in listed
            ]
        except (ValueError, KeyError, TypeError):
            raise self.strange("/running") from None
        return sorted((each for each in models if each.state not in GONE), key=lambda each: each.id)

    def unload(self, model: str, timeout: float) -> None:
        self._request("POST", f"/api/models/unload/{quote(model)}", timeout)

    def load(self, name: str, timeout: float) -> bool:
        """Any request loads the model, unless upstream.ignorePaths matches it. Returns whether the model answered."""
        routes = (f"/upstream/{quote(name)}{route}" for route in _ROUTES_THAT_LOAD)
        return any(self._request("GET", route, timeout, allowed=(409,)).ok for route in routes)

    def profiles(self) -> Profiles:
        response = self._request("GET", "/api/profiles", allowed=(404,))  # older releases have none
        try:
            told = response.json() if response.ok else {}
            return Profiles(told.get("active"), {each["id"]: each["pins"] or {} for each in told.get("profiles") or []})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self.strange("/api/profiles") from None

    def activate(self, profile: str | None) -> None:
        self._request("PUT", "/api/profiles/active", body={"name": profile})

    def active_pins(self) -> dict[str, str | None]:
        """The model that the active profile sends each name to."""
        profiles = self.profiles()
        return profiles.pins.get(profiles.active or "", {})

    def name_for(self, model: str) -> str | None:
        """A name that reaches the model under the active profile."""
        pins = self.active_pins()
        return next((name for name in [model, *pins] if pins.get(name, name) == model), None)

    def chat(self, request: dict[str, Any], timeout: float) -> str:
        """All the text of the reply, asked for as a client would."""
        try:
            reply = self._request("POST", "/v1/chat/completions", timeout, body=request).json()
            message = reply["choices"][0]["message"]
            return str(message.get("content") or message.get("reasoning_content") or "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self.strange("/v1/chat/completions") from None

    def events(self) -> requests.Response:
        return self._request("GET", "/api/events", None, stream=True)

    def strange(self, route: str) -> Failure:
        # The reply is not shown: it may hold the commands of the models, and their keys.
        return Failure(f"{self.url}{route} did not answer as llama-swap does.", "Check swap.url in fork.local.toml.")

    def _request(
        self,
        method: str,
        route: str,
        timeout: float | None = 10,
        *,
        stream: bool = False,
        body: dict[str, Any] | None = None,
        allowed: tuple[int, ...] = (),
    ) -> requests.Response:
        try:
            with direct_session(self.key) as session:
                response = session.request(
                    method, self.url + route, json=body, timeout=(10, timeout), stream=stream, allow_redirects=False
                )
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
        if response.status_code >= 300 and response.status_code not in allowed:
            raise Failure(f"llama-swap answered {route} with {response.status_code}.", "Check swap.url and its log.")
        return response
