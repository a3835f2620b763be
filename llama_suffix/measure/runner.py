"""Carries out a run, one server at a time. A launch that the saved run already has is not repeated."""

import platform
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, partial

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.client import GREEDY, Client, Completion, Drafted
from llama_suffix.llama.flags import Flags, drafter_family, is_speculative
from llama_suffix.llama.known_flags import notices_for
from llama_suffix.llama.server import REFUSED_A_FLAG, ServerFailure, parse_devices
from llama_suffix.measure.results import OTHER_DEVICES
from llama_suffix.measure.runs import (
    STALE,
    Header,
    Kind,
    Launch,
    Phase,
    Run,
    Sample,
    Subject,
    all_runs,
    unreadable_after,
)
from llama_suffix.measure.tested_servers import TestedServer
from llama_suffix.measure.workloads import Prompts, Workload, load_workload, prompts_of
from llama_suffix.setups import Setup
from llama_suffix.swap.reservation import ReservedCards, cards_reserved

_SEEDS = 8
_NOT_TEXT = "produced output that does not match"  # what the server says to a reply that is not UTF-8

Epilogue = Callable[[Client, Launch], None]
Timed = tuple[Completion, float]  # with the milliseconds that the client waited


@dataclass(frozen=True)
class Arm:
    """One way to start a server."""

    name: str
    binary: TestedServer
    flags: Flags
    is_checked: bool = True  # its log names the drafters that ran, which that of another build may not


@dataclass(frozen=True)
class RunPlan:
    kind: Kind
    setup: Setup
    binary: TestedServer
    arms: Sequence[Arm]
    workloads: Sequence[Workload]
    phases: Sequence[Phase] = ("cold",)
    facts: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        """The gate compares tokens. The others sample as the flags or the log say."""
        return self.kind == "gate"

    @property
    def subject(self) -> Subject:
        return Subject(
            binary=self.binary.fingerprint, model=self.setup.facts.fingerprint, flags=self.setup.identities()[0]
        )

    def header(self, project: Project) -> Header:
        arms = [(arm.name, arm.binary.fingerprint, arm.flags.identity()) for arm in self.arms]
        env = [*sorted(self.setup.env.items()), *self.setup.sampling({}).items()]
        model = self.setup.model.name + (" (random weights; it shows only that drafting works)" * self.setup.is_tiny)
        facts = {
            **self.facts,
            "Model": model,
            "Environment": self.setup.public_env(),
            "System": f"{platform.system()} {platform.machine()}",
        }
        return Header(
            kind=self.kind,
            started=datetime.now(UTC),
            plan=fingerprints.of_values(self.subject.model_dump(), env, arms, list(self.workloads), list(self.phases)),
            subject=self.subject,
            pin=project.pin.name,
            series_hash=self.binary.series_hash,
            facts={name: value for name, value in facts.items() if value},
        )


class Runner:
    def __init__(self, project: Project, plan: RunPlan, run: Run, cards: ReservedCards) -> None:
        self.project, self.plan, self.run, self._cards = project, plan, run, cards
        self._done = {(each.arm, each.round): each for each in run.attempts() if not each.void}
        self._attempt = run.last_attempt()

    @cached_property
    def _warm_up(self) -> Workload:
        return load_workload(self.project.resource("ci") / "warm-up.toml")

    def launch(
        self, arm: Arm, round_number: int, *, epilogue: Epilogue | None = None, may_fail: bool = False, seed: int = 0
    ) -> Launch:
        """With `may_fail`, a server's failure is recorded in the launch and not raised."""
        if (arm.name, round_number) in self._done:
            return self._done[arm.name, round_number]

        def attempt() -> Launch:
            self._attempt += 1
            console.note(f"Launch {self._attempt}: {arm.name} ...")
            launch = Launch(attempt=self._attempt, arm=arm.name, round=round_number)
            try:
                self._measure(arm, launch, epilogue, seed)
            except ServerFailure as failure:
                if not may_fail:
                    raise self._explained(arm, failure) from None
                console.warn(f"{arm.name}: {failure.cause}")
                launch.error = failure.summary
            return launch

        def void(reason: str) -> None:
            self.run.append(Launch(attempt=self._attempt, arm=arm.name, round=round_number, void=reason))

        launch = self._cards.undisturbed(attempt, void)
        self._require_same_devices(arm, launch)
        self.run.append(launch)
        self._done[arm.name, round_number] = launch
        return launch

    def checked_launch(self, arm: Arm, round_number: int, *, seed: int, may_fail: bool = False) -> Launch:
        """A launch whose log shows exactly the drafters that its flags ask for. Arms are paired by `seed`."""

        def check(client: Client, launch: Launch) -> None:
            logged, wanted = (set(map(drafter_family, names)) for names in (launch.drafters, arm.flags.drafters))
            if arm.is_checked and logged != wanted:
                ran, asked = (", ".join(names) or "no drafter" for names in (launch.drafters, arm.flags.drafters))
                raise client.server.failure(f"ran {ran} when it was asked for {asked} (does a config.ini add to it?)")

        return self.launch(arm, round_number, epilogue=check, may_fail=may_fail, seed=seed)

    def facts(self) -> dict[str, str]:
        launches = [launch for launch in self._done.values() if not launch.error]
        temperatures = sorted({sample.temperature for launch in launches for sample in launch.samples})
        span = " to ".join(dict.fromkeys(f"{each:g}" for each in (temperatures[0], temperatures[-1])))
        devices = {launch.devices: launch.arm for launch in reversed(launches)}
        return self.run.header.facts | {
            "Sampling": f"temperature {span}, with the same seeds in every arm" if temperatures[-1] else "greedy",
            "Devices": "; ".join(f"{each} in {arm}" if len(devices) > 1 else each for each, arm in devices.items()),
        }

    def saw_other_devices(self) -> bool:
        return len({tuple(sorted(each.backend)) for each in self._done.values() if not each.error}) > 1

    def notes(self) -> list[str]:
        attempts = self.run.attempts()
        notes = list(dict.fromkeys(note for launch in attempts for note in launch.skipped))
        notes += [OTHER_DEVICES] * self.saw_other_devices()
        if voided := sum(bool(launch.void) for launch in attempts):
            notes.append(f"Launches that were discarded and repeated because llama-swap needed the cards: {voided}.")
        return notes

    def _require_same_devices(self, arm: Arm, launch: Launch) -> None:
        """A server that finds no card falls back to the CPU without a word."""
        kind = (arm.binary, arm.flags.without(is_speculative))
        alike = {
            arm.name,
            *(each.name for each in self.plan.arms if (each.binary, each.flags.without(is_speculative)) == kind),
        }
        earlier = next((each for each in self._done.values() if each.arm in alike and not each.error), None)
        if earlier and not launch.error and sorted(earlier.backend) != sorted(launch.backend):
            raise Failure(
                f"{arm.name} now runs on {launch.devices}, but earlier launches of this run used {earlier.devices}.",
                "Bring those devices back and run it again, or start a new run with --fresh.",
            )

    def _explained(self, arm: Arm, failure: ServerFailure) -> Failure:
        cause, advice = f"{arm.name}: {failure.cause}", failure.next_step
        if self.plan.setup.facts.has_mtp is None:
            cause += f"\nThe model {self.plan.setup.model} looks damaged."
        if self.plan.kind == "gate" and arm.binary != self.plan.binary and failure.why == REFUSED_A_FLAG:
            advice += " If the baseline is too old for that flag, give --baseline pin."
        if arm.binary.source == "release":
            advice += " If the release cannot run here, give --baseline or set gate.download = false."
        return Failure(cause, advice)

    def _measure(self, arm: Arm, launch: Launch, epilogue: Epilogue | None, seed: int) -> None:
        setup, settings = self.plan.setup, self.project.config.measure
        flags = Flags((*arm.flags.groups, ("-lv", "4")))  # devices and drafters reach the log only at this level
        log = self.run.folder / "logs" / f"{launch.attempt:03}.log"
        with setup.serve(arm.binary.path, flags, log, settings.startup_timeout) as server:
            client = Client(server, settings.request_timeout)
            for prompt in prompts_of(self._warm_up, client).values():
                client.complete(prompt, self._warm_up.max_tokens, cached=False)
            before = client.drafters()
            prompts = [_fitting_prompts(client, workload, launch) for workload in self.plan.workloads]
            # All cold passes come first, since a repeat teaches a learning drafter to draft more boldly.
            for phase in self.plan.phases:
                for workload, turns in zip(self.plan.workloads, prompts, strict=True):
                    self._run_pass(client, workload, turns, phase, launch, seed)
            if not launch.samples:
                raise Failure(f"No workload fits the context of {client.context} tokens.", "Raise -c with --flags.")
            launch.requests = len(launch.samples)
            launch.drafters = {name: _since(before.get(name), totals) for name, totals in client.drafters().items()}
            devices = parse_devices(server.log_text())
            launch.build, launch.devices = client.build, str(devices)
            launch.backend = [device.backend for device in devices.devices] or [devices.backend]
            if epilogue:
                epilogue(client, launch)

    def _run_pass(
        self, client: Client, workload: Workload, prompts: Prompts, phase: Phase, launch: Launch, seed: int
    ) -> None:
        keeps_replies = self.plan.kind == "gate"
        for position, (turn, prompt) in enumerate(prompts.items()):
            sampling = self.plan.setup.sampling(workload.turns[turn - 1].sampling)
            # Later turns use the prompt cache, as they do in real conversations.
            ask = partial(_timed, client, prompt, workload.max_tokens, cached=phase == "warm" or position > 0)
            if self.plan.is_greedy:
                reply, wall_ms = ask(sampling=GREEDY)
            else:
                # A repeat gets another seed, as it would in service.
                own_seed = zlib.crc32(f"{seed} {workload.name} {turn} {phase}".encode()) >> 2
                reply, wall_ms = _sampled(ask, sampling, own_seed, launch)
            timings = reply.timings
            sample = Sample(
                attempt=launch.attempt,
                workload=workload.name,
                turn=turn,
                phase=phase,
                prompt_n=timings.prompt_n,
                prompt_ms=timings.prompt_ms,
                # Builds differ on whether they count the first token, so the count is taken from their rate.
                decode_n=round(timings.predicted_per_second * timings.predicted_ms / 1000),
                decode_ms=timings.predicted_ms,
                wall_ms=wall_ms,
                drafted=timings.draft_n,
                accepted=timings.draft_n_accepted,
                reply_digest=fingerprints.of_values(workload.name, turn, reply.tokens)[:16],
                temperature=round(max(reply.generation_settings.temperature, 0), 3),
                tokens=reply.tokens if keeps_replies else [],
                text=reply.content if keeps_replies else "",
            )
            self.run.append(sample)
            launch.samples.append(sample)


def _timed(client: Client, prompt: list[int], count: int, *, cached: bool, sampling: Mapping[str, float]) -> Timed:
    started = time.perf_counter()
    reply = client.complete(prompt, count, cached=cached, sampling=sampling)
    return reply, (time.perf_counter() - started) * 1000


def _sampled(ask: Callable[..., Timed], sampling: Mapping[str, float], seed: int, launch: Launch) -> Timed:
    for each in range(seed, seed + _SEEDS - 1):
        try:
            return ask(sampling={**sampling, "seed": each})
        except ServerFailure as failure:
            if _NOT_TEXT not in failure.summary:
                raise
            launch.skipped.append("A sampled reply was not valid text, so it was asked for again with another seed.")
    return ask(sampling={**sampling, "seed": seed + _SEEDS})


def _fitting_prompts(client: Client, workload: Workload, launch: Launch) -> Prompts:
    prompts = prompts_of(workload, client)
    if left_out := len(workload.turns) - len(prompts):
        what = f"{left_out} of the {len(workload.turns)} turns of {workload.name}" if prompts else workload.name
        launch.skipped.append(f"Left out {what}: too long for the context of {client.context} tokens.")
    return prompts


def _since(before: Drafted | None, now: Drafted) -> Drafted:
    return Drafted(drafted=now.drafted - before.drafted, accepted=now.accepted - before.accepted) if before else now


@contextmanager
def measuring(
    project: Project, plan: RunPlan, *, yes: bool, fresh: bool, extends: Callable[[Run], bool] = lambda run: False
) -> Iterator[Runner]:
    """Go on with the newest run of this plan if it is unfinished or `extends` accepts it, else start a new one."""
    notices = (each for arm in plan.arms for each in notices_for(arm.binary.path, arm.flags, plan.setup.env))
    for notice in dict.fromkeys(notices):
        console.warn(notice)
    with cards_reserved(project, yes=yes) as cards:
        header = plan.header(project)
        last = next((run for run in all_runs(project, plan.kind) if run.header.plan == header.plan), None)
        is_open = last and not fresh and last.state(project) != STALE and not unreadable_after(project, last)
        if last and is_open and (not last.header.finished or extends(last)):
            console.note(f"Continuing the run {last.name}. Use --fresh to start a new one.")
            run = last
            run.update(finished=None, outcome=None)
        else:
            run = Run.create(project, header)
        yield Runner(project, plan, run, cards)


def balanced_order(arms: Sequence[str], round_number: int) -> list[str]:
    """Every second round mirrors the one before, which cancels steady drift. Rounds count from 1."""
    shift = (round_number - 1) // 2 % len(arms) if len(arms) > 2 else 0
    order = [*arms[shift:], *arms[:shift]]
    return order if round_number % 2 else order[::-1]
