"""Reads the comparison that a running server keeps with --spec-suffix-compare. It never loads or wakes a model."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from statistics import variance
from typing import Any, Literal
from urllib.parse import unquote

import psutil
from pydantic import BaseModel, Field, NonNegativeInt

from llama_suffix.core.errors import Failure
from llama_suffix.core.migrations import migrated
from llama_suffix.core.project import Project
from llama_suffix.llama.client import check_reached, session_for
from llama_suffix.measure.intervals import Answer, Contrast
from llama_suffix.swap import api
from llama_suffix.swap.config import SwapConfig
from llama_suffix.swap.processes import ModelServer, listening_at

MIN_SPELLS = 10  # in each group; the spread of fewer says too little about the long requests that are still to come
_TIMEOUT = 120  # /slots is answered between two batches, and a batch of a long prompt is slow


class Group(BaseModel):
    """As the server counts it. Requests that overlap are one spell, and the spells are dealt to the sums in turn."""

    requests: NonNegativeInt
    spells: NonNegativeInt
    tokens: list[NonNegativeInt]
    microseconds: list[NonNegativeInt]

    @property
    def sums(self) -> list[tuple[int, int]]:
        return [pair for pair in zip(self.tokens, self.microseconds, strict=True) if all(pair)]

    def totals(self) -> dict[str, Any]:
        tokens, seconds = sum(self.tokens), sum(self.microseconds) / 1e6
        speed = tokens / seconds if seconds else None
        return {"requests": self.requests, "tokens": tokens, "seconds": seconds, "tokens_per_second": speed}


def contrast_of(reference: Group, other: Group) -> Contrast | None:
    """Compares all tokens over all time. There is none until both groups have enough spells."""
    if min(len(reference.sums), len(other.sums)) < MIN_SPELLS:
        return None
    logs, variances, freedoms = zip(_log_speed(reference), _log_speed(other), strict=True)
    total = sum(variances)
    shares = sum(each**2 / freedom for each, freedom in zip(variances, freedoms, strict=True))
    welch = total**2 / shares if shares else min(freedoms)
    error = math.sqrt(total)
    return Contrast(logs[1] - logs[0], spread=error, error=error, freedom=max(round(welch), 1))


def _log_speed(group: Group) -> tuple[float, float, float]:
    """With its jackknife variance, and the degrees of freedom of that."""
    sums = group.sums
    tokens, time = map(sum, zip(*sums, strict=True))
    without_each = [math.log((tokens - own_tokens) / (time - own_time)) for own_tokens, own_time in sums]
    # A few long requests can hold most of the time, and then the variance rests on those few.
    weights = [(own_time / time) ** 2 for _, own_time in sums]
    freedom = min(sum(weights) ** 2 / sum(weight**2 for weight in weights), len(sums) - 1)
    return math.log(tokens / time), variance(without_each) * (len(sums) - 1) ** 2 / len(sums), freedom


class _Counts(BaseModel):
    version: Literal[1] = 1
    share: float = Field(gt=0, le=1)
    is_saved: bool
    suffix: Group
    stock: Group


class LiveResult(BaseModel):
    summary: str
    answer: Answer | None
    share: float
    is_saved: bool
    suffix: dict[str, Any]  # as `Group.totals` gives them
    stock: dict[str, Any]


def live_at(url: str) -> LiveResult:
    with session_for(url) as (root, session):
        swap_url, is_behind_swap, name = root.partition("/upstream/")
        if is_behind_swap:
            if key := os.environ.get(api.KEY_VARIABLE, "").strip():
                session.headers["Authorization"] = f"Bearer {key}"
            swap = api.Swap(swap_url, str(session.headers.get("Authorization", "")).removeprefix("Bearer ") or None)
            _loaded(swap, swap.active_pins().get(unquote(name)) or unquote(name))
        else:
            _require_real_drafts(root)
        return _read(lambda route: check_reached(session.get(root + route, timeout=_TIMEOUT)).json())


def live_from_swap(project: Project, name: str) -> LiveResult:
    settings = project.config.swap
    id = SwapConfig.of(project).entry(name).id if settings.config or settings.config_dir else name
    server = ModelServer(project, _loaded(api.Swap.of(project), id))
    return _read(lambda route: server.ask(route, None, _TIMEOUT, lambda reply: reply))


def _loaded(swap: api.Swap, id: str) -> api.Running:
    ready = {model.id: model for model in swap.running() if model.state == api.READY}
    if id not in ready:
        raise Failure(
            f"{id!r} is not loaded, and was left so. Loaded now: {', '.join(ready) or 'nothing'}.",
            "Run this again while it is in use. With a cache file, its counts are kept until then.",
        )
    _require_real_drafts(ready[id].proxy, ready[id].cmd)
    return ready[id]


def _require_real_drafts(url: str, cmd: str = "") -> None:
    """The server does not tell, so only llama-swap or the process itself can."""
    words = cmd.split()
    with suppress(psutil.Error):
        words += [word for process in listening_at(url) for word in (*process.cmdline(), *process.environ())]
    if faking := next(filter(re.compile(r"--spec[-_]synth[-_]|LLAMA_ARG_SPEC_SYNTH_").match, words), None):
        raise Failure(
            f"With {faking}, the server accepts drafts by chance, so neither its speed nor its text is real.",
            "Start it without that, and delete its --spec-suffix-cache-file, which holds those counts.",
        )


def _read(ask: Callable[[str], Any]) -> LiveResult:
    try:
        properties = ask("/props")
        if properties.get("is_sleeping"):
            raise Failure("The server is asleep, and was left so.", "Run this again while it is in use.")
        if properties.get("endpoint_slots") is False:
            raise Failure("The server hides /slots, where the counts are.", "Start it without --no-slots.")
        if "default_generation_settings" not in properties:
            raise LookupError
        told = ask("/slots")[0].get("speculative_suffix", {}).get("compare")
        if told is None:
            raise Failure(
                "The server is not comparing.",
                "Start our build with suffix in --spec-type, and add --spec-suffix-compare 0.2.",
            )
        return _result(_Counts.model_validate(migrated(_Counts, told, "What the server counts")))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Failure("That does not answer like a llama-server.", "Check the address or the entry.") from None


def _result(counts: _Counts) -> LiveResult:
    answer, served = None, counts.suffix.requests + counts.stock.requests
    if contrast := contrast_of(counts.stock, counts.suffix):
        answer = Answer.from_contrast("suffix", "stock's drafting", contrast, served)
        summary = answer.sentence("On your traffic", "requests")
    elif counts.share == 1:
        summary = "There is no answer: with --spec-suffix-compare 1, no request uses the suffix drafter."
    else:
        groups = [(counts.stock, counts.share), (counts.suffix, 1 - counts.share)]
        spells = max((MIN_SPELLS - len(group.sums)) / share for group, share in groups)
        more = math.ceil(spells * max(served, 1) / max(counts.suffix.spells + counts.stock.spells, 1))
        summary = f"There is no answer yet: about {more:,} more requests should give a first interval."
    totals = {"suffix": counts.suffix.totals(), "stock": counts.stock.totals()}
    return LiveResult(summary=summary, answer=answer, share=counts.share, is_saved=counts.is_saved, **totals)
