"""Requests to a running server: one of ours, or one that the user started."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, cast

import requests
from pydantic import AliasPath, BaseModel, BeforeValidator, Field

from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure
from llama_suffix.core.process import wait_until
from llama_suffix.llama.server import Server, direct_session

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# Penalties in the set-up's flags would bend greedy decoding away from the model's own choice.
GREEDY = {"temperature": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "dry_multiplier": 0}
_DRAFTER = re.compile(r"statistics +([\w-]+): #calls.*#gen tokens = *(\d+), #acc tokens = *(\d+)")
_FAKED = "synthetic speculative acceptance is enabled"
_REQUEST_ENDED = "stop processing:"
_LOG_DELAY_SECONDS = 5
KEY_VARIABLE = "LLAMA_API_KEY"


class Drafted(BaseModel):
    drafted: int
    accepted: int

    def plus(self, other: "Drafted", times: int = 1) -> "Drafted":
        return Drafted(drafted=self.drafted + times * other.drafted, accepted=self.accepted + times * other.accepted)


class Timings(BaseModel):
    prompt_n: int = Field(ge=0)
    prompt_ms: _Amount
    predicted_ms: _Amount
    predicted_per_second: _Amount
    draft_n: int = Field(default=0, ge=0)
    draft_n_accepted: int = Field(default=0, ge=0)


def _chances(places: Any) -> list[dict[int, float]]:
    likeliest = (place.get("top_logprobs") or [] for place in places)
    return [{each["id"]: each["logprob"] for each in place if each["logprob"] is not None} for place in likeliest]


_Chances = Annotated[list[dict[int, float]], BeforeValidator(_chances)]


class Completion(BaseModel):
    temperature: float = Field(default=0, validation_alias=AliasPath("generation_settings", "temperature"))
    content: str
    tokens: list[int]
    timings: Timings
    # With `n_probs`, the log probabilities of the likeliest tokens at each place.
    chances: _Chances = Field(default_factory=list, validation_alias="completion_probabilities")


class _Props(BaseModel):
    context: int = Field(validation_alias=AliasPath("default_generation_settings", "n_ctx"))
    build_info: str = ""
    renders_tools: bool = Field(default=False, validation_alias=AliasPath("chat_template_caps", "supports_tool_calls"))


@dataclass
class Client:
    server: Server
    timeout: float
    completions: int = 0

    def __post_init__(self) -> None:
        props = self.server.ask("/props", None, self.timeout, _Props.model_validate)
        self.context, self.build, self.renders_tools = props.context, props.build_info, props.renders_tools
        if _FAKED in self.server.log_text():
            raise Failure(
                "The server accepts drafts by chance, so neither its speed nor its text is real.",
                "Take --spec-synth-* out of its flags, its LLAMA_ARG_ variables and llama.cpp's config.ini.",
            )

    def complete(
        self, prompt: Sequence[int], max_tokens: int, *, cached: bool, sampling: Mapping[str, float] = GREEDY
    ) -> Completion:
        """What `sampling` leaves open is set by the server's flags."""
        self.completions += 1
        body = {**sampling, "prompt": prompt, "n_predict": max_tokens, "cache_prompt": cached, "return_tokens": True}
        return cast(Completion, self.server.ask("/completion", body, self.timeout, Completion.model_validate))

    def drafters(self, since: Mapping[str, Drafted] | None = None) -> dict[str, Drafted]:
        """Each drafter that the server runs, with its totals, less those of an earlier call."""
        # The log is written by a thread of its own.
        wait_until(lambda: self.server.log_text().count(_REQUEST_ENDED) >= self.completions, _LOG_DELAY_SECONDS)
        logged = _DRAFTER.findall(self.server.log_text())
        totals = {name: Drafted(drafted=int(all), accepted=int(right)) for name, all, right in logged}
        return totals | {name: totals[name].plus(before, -1) for name, before in (since or {}).items()}


@contextmanager
def session_for(url: str) -> Iterator[tuple[str, requests.Session]]:
    """The server's root and a session with its key. What goes wrong inside the block is blamed on the address."""
    shown = without_credentials(url)
    if not url.startswith(("http://", "https://")):
        raise Failure(f"--url cannot be {shown!r}.", "Give the server's address, as in http://127.0.0.1:8080.")
    with direct_session(os.environ.get(KEY_VARIABLE, "").strip()) as session:
        session.headers["Connection"] = "close"  # the server drops it after a stream, racing the next request
        try:
            yield url.rstrip("/").removesuffix("/v1"), session  # clients are given the address with /v1
        except (ValueError, LookupError, TypeError):
            raise Failure(f"{shown} does not answer like a llama-server.", "Check --url.") from None
        except requests.RequestException as error:
            raise Failure(f"No answer from {shown} ({type(error).__name__}).", "Check that the server runs.") from None


def check_reached(response: requests.Response) -> requests.Response:
    if response.status_code in (401, 403):
        raise Failure("The server wants an API key.", f"Put it into the environment variable {KEY_VARIABLE}.")
    if response.status_code == 404:
        raise Failure(
            f"There is nothing at {without_credentials(response.url)}.",
            "Give the address of a llama-server. Behind llama-swap, it ends in /upstream/ID.",
        )
    return response
