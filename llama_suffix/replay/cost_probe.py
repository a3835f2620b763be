"""Measures a cost profile on a running llama-server, stock or patched, through ordinary requests."""

import json
import math
import random
import secrets
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

import requests
from rich.progress import track

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.llama.client import check_reached, session_for
from llama_suffix.replay.cost_profiles import CostProfile

# Both sides of each power of two, where back ends change kernels.
BATCH_SIZES = (1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128, 256)
_ROOM = 768  # tokens that are added to the context at most
_SAMPLES = 5
_SWITCH_SAMPLES = 21  # more, as a switch is a small difference of two steps
_STOCK_DRAFT = 3  # llama.cpp's default --spec-draft-n-max
_TIMEOUT = (10, 300)
_PAUSES = (0.5, 2)  # seconds before each further try, after a proxy's 502
_TEXT = "The quick brown fox jumps over the lazy dog, then writes a short program that counts its own words."

# A model whose state cannot be rolled back has the last tokens of each prompt decoded apart, behind a checkpoint.
_SPLIT_TAIL = 4

_STEERED = {"draft-mtp", "draft-simple"}
# How often a draft is right depends on real text, which is not sent. These fit published rates of a 27B Qwen's MTP.
_ASSUMED_CONFIDENCE = {"mtp_right_new": 0.8, "mtp_decay": 0.5}


class _Client:
    def __init__(self, url: str, session: requests.Session, context: int) -> None:
        self._url, self._session = url, session
        self._random = random.Random()  # a drafter must not remember the prompts of an earlier measurement
        self._context = context
        self._words: list[int] = self._post("/tokenize", {"content": _TEXT})[-1]["tokens"]
        self._prompt: list[int] = []
        settings = self.extend(context)[-1].get("generation_settings", {})
        self.drafters = str(settings.get("speculative.types", "draft-mtp")).split(",")  # older builds do not say

    def restart(self) -> None:
        del self._prompt[self._context :]
        self.extend(32)

    def extend(self, size: int, generate: int = 1, **more: str) -> list[dict[str, Any]]:
        """Have `size` more tokens decoded after those of the last request. Returns the streamed events."""
        self._prompt += self._random.choices(self._words, k=size)
        options = {"temperature": 0, "ignore_eos": True, "cache_prompt": True, "stream": True, "return_progress": True}
        return self._post("/completion", {"prompt": self._prompt, "n_predict": generate, **options, **more})

    def step_after(self, size: int) -> dict[str, float]:
        """The timings of a prompt batch of `size` tokens and of the plain step that follows it."""
        # The last token of a reply is never drafted, so this is a plain step whatever drafter the server runs.
        events = self.extend(size, 2)
        reply = [token for event in events if "prompt_progress" not in event for token in event.get("tokens", [])]
        self._prompt += reply[:1]  # which that step has decoded
        return dict(events[-1]["timings"])

    def drafted_reply(self) -> dict[str, float]:
        """Its timings. The salt keeps it from all other requests."""
        self.restart()
        return dict(self.extend(1, 64, cache_salt=secrets.token_hex(16))[-1]["timings"])

    def suffix_statistics(self) -> dict[str, Any]:
        response = self._request("GET", "/slots")
        if not response.ok:
            raise Failure(
                f"Beside suffix, the draft model's time is read from /slots, which answers {response.status_code}.",
                "Start the server without --no-slots, or measure one without suffix.",
            )
        return dict(response.json()[0]["speculative_suffix"])

    def _request(self, method: str, route: str, body: dict[str, Any] | None = None) -> requests.Response:
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            response = self._session.request(method, self._url + route, json=body, timeout=_TIMEOUT)
            if response.status_code != requests.codes.bad_gateway:
                return response
        raise Failure(f"A proxy keeps answering {route} with 502.", "Check that the server behind it runs.")

    def _post(self, route: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        response = self._request("POST", route, body)
        check_reached(response)
        lines = [line.removeprefix(b"data: ") for line in response.content.split(b"\n")]
        events = [json.loads(line) for line in lines if line.startswith(b"{")]
        if not response.ok or any("error" in event for event in events):
            raise Failure(
                f"The server answered {route} with {response.status_code}: {response.text[-300:]}",
                f"It must be a llama-server with room for {self._context + _ROOM} tokens; --context lowers that.",
            )
        return events


def measure_profile(url: str, context: int, rollback_window: int | None = None) -> CostProfile:
    """Time batches after `context` tokens, since attention makes a batch slower the more comes before it."""
    with session_for(url) as (root, session):
        return _measure(_Client(root, session, max(1, context)), rollback_window)


def _measure(client: _Client, rollback_window: int | None) -> CostProfile:
    has_model = any(name.startswith("draft-") for name in client.drafters)
    timed = _timed_by_suffix(client) if has_model and "suffix" in client.drafters else {}

    client.restart()
    progress = {event["prompt_progress"]["processed"] for event in client.extend(16) if "prompt_progress" in event}
    is_split = max(progress) - _SPLIT_TAIL in progress

    plain_ms, switch_ms = _plain_step(client)

    def prompt_ms(size: int) -> float:
        """Without its changes of batch size, which replay charges by themselves."""
        # A prompt follows one of its own size, unless it needs a restart. Both parts of a split one follow the other.
        switches = 2 if is_split and size > _SPLIT_TAIL else int(_needs_restarts(size))
        return _prompt_ms(client, size) - switches * switch_ms

    checkpoint_ms = max(0.0, prompt_ms(1) - plain_ms) if is_split else 0.0
    tail = _SPLIT_TAIL if is_split else 0
    overhead_ms = prompt_ms(tail) + checkpoint_ms if is_split else 0.0

    def batch_ms(size: int) -> float:
        return max(plain_ms, prompt_ms(size + tail) - overhead_ms)

    verify_ms = {1: plain_ms}
    for size in track(BATCH_SIZES[1:], "Measuring", console=console.err, disable=not console.err.is_terminal):
        verify_ms[size] = batch_ms(size)

    mtp = timed or (_timed_by_a_reply(client, batch_ms) if has_model else {})
    what = f"Measured on a running server: the median of {_SAMPLES} prompt batches of each size."
    if mtp and _STEERED.intersection(client.drafters):
        mtp |= _ASSUMED_CONFIDENCE
        what += f" {' and '.join(_ASSUMED_CONFIDENCE)} are assumed."
        console.warn("Assumed that the drafts are right as often as those of a 27B Qwen's MTP.")
        if "draft-mtp" in client.drafters and "mtp_head_share" not in mtp:
            console.warn(
                "The server reports no short head, so replay will use none. "
                "Only a patched server with suffix can time one, and its log says if it is off."
            )
    if rollback_window is None and is_split:
        rollback_window = int(mtp["mtp_tokens"]) if mtp else None
        console.warn(
            "The model is recurrent or has a sliding window; "
            f"assumed a rollback window of {rollback_window or 'any size'}. "
            "Use --rollback-window 0 for a recurrent model with no MTP."
        )
    rolls_back_ms = 0.0 if rollback_window is None else checkpoint_ms
    figures = mtp | {"switch_ms": switch_ms, "checkpoint_ms": rolls_back_ms, "restore_ms": rolls_back_ms}
    return CostProfile.model_validate(
        {
            "what": what,
            "verify_ms": {size: max(0.01, round(ms, 2)) for size, ms in verify_ms.items()},
            "rollback_window": rollback_window,
            **{key: round(max(0, value), 3) for key, value in figures.items()},
        }
    )


def _plain_step(client: _Client) -> tuple[float, float]:
    """The time of a step with no draft after a batch of its own size, and what another size before it adds."""
    client.restart()
    pairs: list[tuple[float, float]] = []
    for _ in range(3 * _SWITCH_SAMPLES):
        # In turns, so that a drift of the machine's speed falls on both alike.
        changed, held = client.step_after(2), client.step_after(1)
        if (changed["prompt_n"], held["prompt_n"]) == (2, 1):
            pairs.append((held["predicted_ms"], changed["predicted_ms"] - held["predicted_ms"]))
        if len(pairs) == _SWITCH_SAMPLES:
            return median(ms for ms, _ in pairs), max(0.0, median(more for _, more in pairs))
    raise _cache_lost()


def _needs_restarts(size: int) -> bool:
    return size * (_SAMPLES + 2) > _ROOM


def _prompt_ms(client: _Client, size: int) -> float:
    """The first batch is left out: it may compile a kernel."""
    samples: list[float] = []
    for attempt in range(3 * _SAMPLES):
        if attempt == 0 or _needs_restarts(size):
            client.restart()
        timings = client.extend(size)[-1]["timings"]
        if timings["prompt_n"] == size:
            samples.append(timings["prompt_ms"])
        if len(samples) > _SAMPLES:
            return median(samples[1:])
    raise _cache_lost()


def _cache_lost() -> Failure:
    return Failure("The server keeps losing the cached prompt.", "Measure when it has no other traffic.")


def _timed_by_a_reply(client: _Client, batch_ms: Callable[[int], float]) -> dict[str, float]:
    """The profile's keys for MTP or a draft model that nothing steers. A server does not report its n-max."""
    timings = client.drafted_reply()
    steps = max(1, timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0))
    length = math.ceil(timings.get("draft_n", 0) / steps)  # the last drafts of a reply are cut short
    taken = "That is taken for n-max, and for a window that is not given" if length else "So the profile has no MTP"
    console.warn(
        f"Rounded up, the mean length of a draft was {length}. {taken}. "
        "If the server has an ngram-* drafter or a --spec-draft-p-min, that is wrong, so measure without them."
    )
    if not length:
        return {}
    return {"mtp_tokens": length, "mtp_draft_ms": timings["predicted_ms"] / steps - batch_ms(length + 1)}


def _timed_by_suffix(client: _Client) -> dict[str, float]:
    """The same where suffix chooses each length itself, and times the calls. Nothing under its fixed rule."""
    statistics = client.suffix_statistics()
    if not statistics.keys() & {"other_call_ms", "short_head"}:
        if statistics.get("policy") == "fixed":
            return {}
        for _ in range(_SAMPLES):
            client.drafted_reply()
        statistics = client.suffix_statistics()
    head = statistics.get("short_head", {})
    # The calls in requests may have used the short head, and those at start had no context: both can only be too low.
    call_ms = max(statistics.get("other_call_ms") or 0, head.get("whole_ms", 0))
    if not call_ms:
        raise Failure(
            f"The server timed no call of its draft model in {_SAMPLES} replies, so suffix does not steer that model.",
            "Measure a server without suffix.",
        )
    console.warn(f"Suffix steers the draft model here; assumed that stock would draft {_STOCK_DRAFT} tokens.")
    keys: dict[str, float] = {"mtp_tokens": _STOCK_DRAFT, "mtp_draft_ms": _STOCK_DRAFT * call_ms}
    if head:
        matrix_ms, trip_ms = _matrix_and_trip(head)
        keys |= {"mtp_head_share": matrix_ms / call_ms, "head_trip_ms": trip_ms}
    return keys


def _matrix_and_trip(head: dict[str, float]) -> tuple[float, float]:
    """Two sizes of the short head give the time of a row. What they save less than the missing rows is the trip."""
    by_rows = (head["all_parts_ms"] - head["one_part_ms"]) / (head["all_parts_share"] - head["one_part_share"])
    saved_ms = head["whole_ms"] - fmean([head["one_part_ms"], head["all_parts_ms"]])
    missing = 1 - fmean([head["one_part_share"], head["all_parts_share"]])
    # Noise can tilt the line too far, but the saving at the middle size is kept as it was measured.
    matrix_ms = min(max(by_rows, saved_ms / missing, 0), head["whole_ms"])
    return matrix_ms, matrix_ms * missing - saved_ms
