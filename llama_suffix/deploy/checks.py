"""The checks of a promotion: a soak before the config changes, and a real reply after it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, cast

import psutil

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import with_same_setup
from llama_suffix.core.reading import MIB
from llama_suffix.llama.client import GREEDY, Client, Completion
from llama_suffix.measure.reply_check import PROBING, common_length, fault_in, is_plausible
from llama_suffix.measure.runner import Arm
from llama_suffix.measure.workloads import Workload, prompts_of
from llama_suffix.setups import Setup
from llama_suffix.swap.control import Control
from llama_suffix.swap.processes import ModelServer
from llama_suffix.swap.reservation import Reservation, undisturbed

_MIN_ROUNDS = 4
_SLOWEST = 0.8
_GROWTH_MIB, _GROWTH_SHARE = 256, 0.1
_JUDGED_EACH = 3  # the latest different replies to one request
_MESSAGES = [{"role": "user", "content": "Count from one to twenty in words, with commas between them."}]
_TOKENS = 32
_READ_ITS_LOG = "Read its log in llama-swap."


@dataclass
class _Request:
    workload: Workload
    prompt: list[int]
    replies: list[list[int]] = field(default_factory=list)  # greedy ones


def soak(
    reservation: Reservation, setup: Setup, ours: Arm, workloads: Sequence[Workload], minutes: float, logs: Path
) -> dict[str, Any]:
    """Returns what the record keeps of it, or raises a Failure that says what went wrong."""
    project, production = reservation.control.project, Arm.of_production(setup) or ours

    def run() -> tuple[dict[str, Any], list[_Request]]:
        with ours.started(project, setup, logs / "soak.log") as client:
            requests = [_Request(each, prompt) for each in workloads for prompt in prompts_of(each, client).values()]
            return _soak(client, requests, setup.sampling({}) | {"seed": 1}, minutes), requests

    def judge() -> None:
        with production.started(project, setup, logs / "judge.log") as client:
            for request in (each for each in requests if len(each.prompt) + each.workload.max_tokens < client.context):
                own = client.complete(request.prompt, request.workload.max_tokens, cached=True).tokens
                for reply in request.replies:
                    if reply != own and (fault := fault_in(client, request.prompt, own, reply)):
                        raise _failed(f"it wrote garbage on {request.workload.name}: {fault}")

    with reservation.using_cards():
        console.note(f"Soaking the candidate for {minutes:g} minutes ...")
        report, requests = undisturbed(reservation, run)
        console.note("Having production's binary read the replies ...")
        undisturbed(reservation, judge)
    return report


def _soak(client: Client, requests: list[_Request], sampled: Mapping[str, float], minutes: float) -> dict[str, Any]:
    if not requests:
        raise Failure(f"No workload fits the context of {client.context} tokens.", "Name others with --workloads.")
    speeds, memory, started = list[float](), list[float](), time.monotonic()
    # Greedy and sampled rounds take turns. Each repeats its text, so no cache of the server has cause to grow.
    while len(speeds) < _MIN_ROUNDS or time.monotonic() < started + 60 * minutes:
        speeds.append(_round(client, requests, sampled if len(speeds) % 2 else GREEDY))
        memory.append(_memory_mib(client.server.child.pid))
    kept, growth = round(max(_speed_kept(speeds[0::2]), _speed_kept(speeds[1::2])), 3), round(memory[-1] - memory[1])
    if kept < _SLOWEST:
        raise _failed(f"it slowed down to {kept:.0%} of its early speed")
    allowed = max(_GROWTH_MIB, _GROWTH_SHARE * memory[1])
    if growth > allowed and memory[-1] - memory[len(memory) // 2] > allowed / 4:
        raise _failed(f"its memory grew by {growth} MiB, and was still growing")
    length = {"minutes": round((time.monotonic() - started) / 60, 2), "rounds": len(speeds)}
    return length | {"requests": client.completions, "speed_kept": kept, "memory_growth_mib": growth}


def _round(client: Client, requests: Sequence[_Request], sampling: Mapping[str, float]) -> float:
    tokens = milliseconds = 0.0
    for request in requests:
        reply = client.complete(request.prompt, request.workload.max_tokens, cached=True, sampling=sampling)
        tokens += len(reply.tokens)
        milliseconds += reply.timings.predicted_ms
        if sampling is GREEDY and reply.tokens not in request.replies:
            request.replies = [*request.replies, reply.tokens][-_JUDGED_EACH:]
    if not milliseconds:
        raise _failed("it ended every reply at once")
    return tokens / milliseconds


def _speed_kept(speeds: Sequence[float]) -> float:
    """The best of the last third, so that a passing disturbance does not count."""
    third = max(len(speeds) // 3, 1)
    return max(speeds[-third:]) / median(speeds[:third])


def _memory_mib(pid: int) -> float:
    """With its children, since it may run behind a wrapper."""
    total = 0
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            used = process.memory_info()
            total += getattr(used, "private", used.rss)  # on Windows, what was paged out counts too
    return total / MIB


def _failed(what: str) -> Failure:
    return Failure(f"The candidate failed the soak: {what}.", "Production's entry was not changed.")


def reply_before(control: Control, id: str) -> Completion | None:
    """Of the old entry, if it is loaded and well."""
    with suppress(Failure, KeyError):
        return _reply(control.ready_servers()[id])
    return None


def check_reply(control: Control, id: str, before: Completion | None) -> str:
    """Returns what was shown."""
    if not (server := control.ready_servers().get(id)):
        raise Failure(f"{id!r} did not stay loaded.", _READ_ITS_LOG)
    if not (now := _reply(server).tokens):
        raise Failure(f"The reply of {id!r} is empty.", _READ_ITS_LOG)
    old, chances = (before.tokens, before.chances) if before else ([], [])
    # Tokens that end inside a character are reported together, and then the places no longer match.
    chances, same = chances if len(chances) == len(old) else chances[:1], common_length(old, now)
    if same < min(len(chances), len(now)) and not is_plausible(chances[same], now[same]):
        raise Failure(
            f"The reply of {id!r} has a token that the old server found implausible, after {same} equal ones.",
            f"Run `{with_same_setup('bench', from_swap=id)}`, which checks more replies.",
        )
    if name := control.swap.name_for(id):
        chat = {"model": name, "messages": _MESSAGES, "max_tokens": _TOKENS}
        as_a_client = replace(control.swap, key=control.swap.key or server.key)
        if not as_a_client.chat(chat, control.project.config.measure.request_timeout):
            raise Failure(f"{id!r} answered a chat with no text.", _READ_ITS_LOG)
    compared = f", of which the first {same} are the old server's" if before else "; the old server was not loaded"
    return f"a reply of {len(now)} tokens{compared}"


def _reply(server: ModelServer) -> Completion:
    timeout = server.project.config.measure.request_timeout
    prompt = server.tokenize_chat({"messages": _MESSAGES}, timeout)
    asked = PROBING | {"prompt": prompt, "n_predict": _TOKENS, "return_tokens": True}
    return cast(Completion, server.ask("/completion", asked, timeout, Completion.model_validate))
