"""Runs one server for a while, and watches for a crash, garbage, a slowdown and growing memory."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import MIB
from llama_suffix.llama.client import GREEDY, Client
from llama_suffix.measure.commands.reply_check import fault_in
from llama_suffix.measure.launches.prompts import prompts_of
from llama_suffix.measure.launches.runner import Arm
from llama_suffix.measure.launches.workloads import Workload
from llama_suffix.setups.resolution import Setup
from llama_suffix.swap.reservation import ReservedCards

_MIN_ROUNDS = 4
_SLOWEST = 0.8
_GROWTH_MIB, _GROWTH_SHARE = 256, 0.1
_JUDGED_EACH = 3  # the latest different replies to one request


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
