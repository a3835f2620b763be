"""The checks of a promotion: a soak before the config changes, and a real reply after it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import MIB
from llama_suffix.llama.client import GREEDY, Client
from llama_suffix.measure.reply_check import PLAUSIBLE_RANK, common_length, fault_in, is_plausible
from llama_suffix.measure.runner import Arm
from llama_suffix.measure.workloads import Workload, prompts_of
from llama_suffix.setups import Setup
from llama_suffix.swap.api import READY
from llama_suffix.swap.control import Control
from llama_suffix.swap.processes import ModelServer
from llama_suffix.swap.reservation import ReservedCards

_MIN_ROUNDS = 4
_SLOWEST = 0.8
_GROWTH_MIB, _GROWTH_SHARE = 256, 0.1
_JUDGED_EACH = 3  # the latest different replies to one request
_MESSAGES = [{"role": "user", "content": "Count from one to twenty in words, with commas between them."}]
_TOKENS = 32


@dataclass
class _Request:
    workload: Workload
    prompt: list[int]
    replies: list[list[int]] = field(default_factory=list)  # greedy ones


@dataclass(frozen=True)
class SoakReport:
    minutes: float
    rounds: int
    requests: int
    speed_kept: float
    memory_growth_mib: int


@dataclass(frozen=True)
class Soak:
    project: Project
    setup: Setup
    workloads: Sequence[Workload]
    logs: Path

    def run(self, ours: Arm, judge: Arm, minutes: float, cards: ReservedCards) -> SoakReport:
        """Raises a Failure that says what went wrong."""
        console.note(f"Soaking the candidate for {minutes:g} minutes ...")
        report, requests = cards.undisturbed(lambda: self._soak(ours, minutes), lambda _: None)
        console.note("Having production's binary read the replies ...")
        cards.undisturbed(lambda: self._judge(judge, requests), lambda _: None)
        return report

    def _soak(self, arm: Arm, minutes: float) -> tuple[SoakReport, list[_Request]]:
        settings = self.project.config.measure
        speeds: list[float] = []
        memory: list[float] = []
        with self.setup.serve(arm.binary.path, arm.flags, self.logs / "soak.log", settings.startup_timeout) as server:
            client, started = Client(server, settings.request_timeout), time.monotonic()
            requests = [
                _Request(each, prompt) for each in self.workloads for prompt in prompts_of(each, client).values()
            ]
            if not requests:
                raise Failure(
                    f"No workload fits the context of {client.context} tokens.", "Name others with --workloads."
                )
            # Greedy and sampled rounds take turns. Each repeats its text, so no cache of the server has cause to grow.
            while len(speeds) < _MIN_ROUNDS or time.monotonic() < started + 60 * minutes:
                speeds.append(self._round(client, requests, is_greedy=len(speeds) % 2 == 0))
                memory.append(_memory_mib(server.child.pid))
        report = SoakReport(
            minutes=round((time.monotonic() - started) / 60, 2),
            rounds=len(speeds),
            requests=client.completions,
            speed_kept=round(max(_speed_kept(speeds[0::2]), _speed_kept(speeds[1::2])), 3),
            memory_growth_mib=round(memory[-1] - memory[1]),
        )
        if report.speed_kept < _SLOWEST:
            raise _failed(f"it slowed down to {report.speed_kept:.0%} of its early speed")
        allowed = max(_GROWTH_MIB, _GROWTH_SHARE * memory[1])
        if report.memory_growth_mib > allowed and memory[-1] - memory[len(memory) // 2] > allowed / 4:
            raise _failed(f"its memory grew by {report.memory_growth_mib} MiB, and was still growing")
        return report, requests

    def _round(self, client: Client, requests: Sequence[_Request], *, is_greedy: bool) -> float:
        tokens = milliseconds = 0.0
        for request in requests:
            sampling = GREEDY if is_greedy else self.setup.sampling({}) | {"seed": 1}
            reply = client.complete(request.prompt, request.workload.max_tokens, cached=True, sampling=sampling)
            tokens += len(reply.tokens)
            milliseconds += reply.timings.predicted_ms
            if is_greedy and reply.tokens not in request.replies:
                request.replies = [*request.replies, reply.tokens][-_JUDGED_EACH:]
        if not milliseconds:
            raise _failed("it ended every reply at once")
        return tokens / milliseconds

    def _judge(self, arm: Arm, requests: Sequence[_Request]) -> None:
        settings = self.project.config.measure
        with self.setup.serve(arm.binary.path, arm.flags, self.logs / "judge.log", settings.startup_timeout) as server:
            client = Client(server, settings.request_timeout)
            for request in (each for each in requests if len(each.prompt) + each.workload.max_tokens < client.context):
                own = client.complete(request.prompt, request.workload.max_tokens, cached=True).tokens
                for reply in (each for each in request.replies if each != own):
                    if fault := fault_in(client, request.prompt, own, reply):
                        raise _failed(f"it wrote garbage on {request.workload.name}: {fault}")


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


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    chances: list[dict[int, float]]  # of the likeliest tokens at each place, where the server gives them


def server_of(control: Control, id: str) -> ModelServer | None:
    running = (each for each in control.running() if each.id == id and each.state == READY)
    return next((ModelServer(control.project, each) for each in running), None)


def reply_before(control: Control, id: str) -> Reply | None:
    """Of the old entry, if it is loaded and well."""
    with suppress(Failure):
        if server := server_of(control, id):
            return _reply(control, server)
    return None


def check_reply(control: Control, id: str, before: Reply | None) -> str:
    """Returns what was shown."""
    server = server_of(control, id)
    if not server:
        raise Failure(f"{id!r} did not stay loaded.", "Read its log in llama-swap.")
    now = _reply(control, server)
    if not now.tokens:
        raise Failure(f"The reply of {id!r} is empty.", "Read its log in llama-swap.")
    same = common_length(before.tokens, now.tokens) if before else 0
    if (
        before
        and same < min(len(before.chances), len(now.tokens))
        and not is_plausible(before.chances[same], now.tokens[same])
    ):
        raise Failure(
            f"The reply of {id!r} has a token that the old server found implausible, after {same} equal ones.",
            "Run the gate on this build and these flags.",
        )
    if name := control.swap.name_for(id):
        chat = {"model": name, "messages": _MESSAGES, "max_tokens": _TOKENS}
        as_a_client = replace(control.swap, key=control.swap.key or server.key)
        if not as_a_client.chat(chat, control.project.config.measure.request_timeout):
            raise Failure(f"{id!r} answered a chat with no text.", "Read its log in llama-swap.")
    compared = f", of which the first {same} are the old server's" if before else "; the old server was not loaded"
    return f"a reply of {len(now.tokens)} tokens{compared}"


def _reply(control: Control, server: ModelServer) -> Reply:
    def ask(route: str, body: dict[str, Any]) -> Any:
        return server.ask(route, body, control.project.config.measure.request_timeout)

    try:
        text = ask("/apply-template", {"messages": _MESSAGES})["prompt"]
        prompt = ask("/tokenize", {"content": text, "add_special": True})["tokens"]
        asked = {"prompt": prompt, "n_predict": _TOKENS, "n_probs": PLAUSIBLE_RANK, "return_tokens": True}
        reply = ask("/completion", GREEDY | asked)
        places = [place.get("top_logprobs") or [] for place in reply.get("completion_probabilities", [])]
        chances = [{each["id"]: each["logprob"] for each in place if each["logprob"] is not None} for place in places]
        # Tokens that end inside a character are reported together, and then the places no longer match.
        return Reply(reply["tokens"], chances if len(chances) == len(reply["tokens"]) else chances[:1])
    except (LookupError, TypeError, AttributeError):
        raise Failure(
            f"The server of {server.model.id!r} sent a malformed reply.", "Read its log in llama-swap."
        ) from None
