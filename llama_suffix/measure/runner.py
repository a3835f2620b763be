"""Measures a run, one server at a time. A launch that the saved run already has is not repeated."""

import copy
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from llama_suffix.core import console, fingerprints, hints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama import environment
from llama_suffix.llama.client import Client
from llama_suffix.llama.flags import Flags, drafter_family, is_speculative
from llama_suffix.llama.known_flags import notices, with_replacements
from llama_suffix.llama.server import REFUSED_A_FLAG, ServerFailure, parse_devices
from llama_suffix.measure import runs
from llama_suffix.measure.definitions import Definition, MeasureRequest
from llama_suffix.measure.document import OTHER_DEVICES
from llama_suffix.measure.duration import caveat, in_words, launch_seconds
from llama_suffix.measure.output import write_reports
from llama_suffix.measure.passes import fitting_prompts, timed_pass
from llama_suffix.measure.results import AnyResult
from llama_suffix.measure.runs import HEADER, STALE, WORTH_WAITING, Kind, Launch, Outcome, Phase, Run, Subject
from llama_suffix.measure.tested_servers import PRODUCTION, TestedServer, candidate, production_binary
from llama_suffix.measure.workloads import Workload, load_workload, prompts_of
from llama_suffix.setups import Setup, resolve_setup
from llama_suffix.swap.reservation import cards_reserved, restore_after_kill, undisturbed

Epilogue = Callable[[Client, Launch], None]
Item = TypeVar("Item")
# A tuning's confirmation numbers its rounds from here, so that the record keeps them apart from the race's.
CONFIRMATION = 100


@dataclass(frozen=True)
class Arm:
    """One way to start a server."""

    name: str
    binary: TestedServer
    flags: Flags
    is_checked: bool = True  # its log names the drafters that ran, which that of another build may not

    @classmethod
    def of_production(cls, setup: Setup, name: str = PRODUCTION) -> "Arm | None":
        if setup.production and (binary := production_binary(setup)):
            return cls(name, binary, setup.production_flags(setup.production), is_checked=False)
        return None

    @contextmanager
    def started(self, project: Project, setup: Setup, log: Path) -> Iterator[Client]:
        flags, settings = with_replacements(self.flags, self.binary.known_flags), project.config.measure
        with setup.serve(self.binary.path, flags, log, settings.startup_timeout) as server:
            yield Client(server, settings.request_timeout)


class Runner:
    """What gate, bench and tune all run on. Making it checks the user's input, and launches nothing.

    The gate compares tokens, so it is greedy and keeps the replies. The others sample as flags or logs say.
    """

    def __init__(self, project: Project, kind: Kind, request: MeasureRequest, definition: Definition) -> None:
        restore_after_kill(project)
        self.project, self.kind, self.request, self._is_gate = project, kind, request, kind == "gate"
        self.phases: list[Phase] = ["cold", "warm"] if kind == "bench" else ["cold"]
        self._warm_up = load_workload(project.resource("ci") / "warm-up.toml")
        self.binary = candidate(project, request.candidate)
        self.setup = resolve_setup(project, request, self.binary.known_flags)
        self.open_run = None if request.fresh or self._is_gate else self._open_run()
        ends = self.open_run.log_ends if self.open_run else []
        self.workloads = definition.load_workloads(project, request.conversations, ends)

    def _open_run(self) -> Run | None:
        """The one that this command probably goes on with. A search for a release's flags is a part of `bench`."""
        alike = (run for run in runs.all_runs(self.project) if ("bench" if run.search else run.kind) == self.kind)
        run = next((run for run in alike if run.is_of(self.setup)), None)
        if not run or not (run.search or run.subject.binary == self.binary.fingerprint):
            return None
        if (
            self.request.launches
            and not run.search
            and run.last_round() - CONFIRMATION * (run.kind == "tune") < self.request.launches
        ):
            return run
        return run if not run.finished and datetime.now(UTC) - run.started < WORTH_WAITING else None

    def for_tuning(self, binary: TestedServer, workloads: list[Workload]) -> "Runner":
        """One with the same set-up, which uses the cards that this one has."""
        other = copy.copy(self)
        other.kind, other.phases, other.binary, other.workloads = "tune", ["cold"], binary, workloads
        return other

    def seconds_for(self, launches: int) -> float:
        return launches * launch_seconds(self.project, self.setup, self.workloads, len(self.phases))

    @contextmanager
    def on_cards(self, seconds: float) -> Iterator[None]:
        less = "or less if it was begun before or has an answer early"
        console.note(f"Measuring takes {in_words(seconds)}, {less}.{caveat(self.project, self.setup)}")
        with cards_reserved(self.project, yes=self.request.yes or self.project.config.measure.yes) as self._cards:
            yield

    @contextmanager
    def measuring(
        self, arms: Sequence[Arm], facts: dict[str, str], extends: Callable[[Run], bool], launches: int
    ) -> Iterator[None]:
        with self.on_cards(self.seconds_for(launches)):
            self.begin(arms, facts, extends, launches)
            yield

    def begin(
        self, arms: Sequence[Arm], facts: dict[str, str], extends: Callable[[Run], bool], launches: int, **noted: object
    ) -> None:
        """Go on with the newest run of this plan if it is unfinished or `extends` accepts it, else start a new one."""
        gone = (notice for arm in arms for notice in notices(arm.flags, self.setup.env, arm.binary.known_flags))
        for notice in dict.fromkeys(gone):
            console.warn(f"In this llama-server, {notice}")
        project, new = self.project, self._new_run(arms, facts)
        run = next((run for run in runs.all_runs(project, self.kind) if run.plan == new.plan), None)
        is_open = run and not self.request.fresh and run.state(project) != STALE
        if run and is_open and not runs.unreadable_after(project, run) and (not run.finished or extends(run)):
            console.note(f"Continuing the run {run.name}. Use --fresh to start a new one.")
        else:
            run = new
        run.update(finished=None, outcome=None, pin=new.pin, invocation=hints.current(), **noted)
        self.arms, self.run, self._attempt, self.expected = arms, run, run.last_attempt(), launches
        self._done = {(each.arm, each.round): each for each in run.attempts() if not each.void}

    def publish(self, result: AnyResult, outcome: Outcome) -> None:
        result.facts["Date"] = f"{self.run.started:%Y-%m-%d %H:%M} UTC"
        write_reports(self.project, self.run.folder, result)
        self.run.finish(outcome)

    def _new_run(self, arms: Sequence[Arm], facts: dict[str, str]) -> Run:
        setup = self.setup
        subject = Subject(binary=self.binary.fingerprint, model=setup.facts.fingerprint, flags=setup.identities()[0])
        servers = [(arm.name, arm.binary.fingerprint, arm.flags.identity()) for arm in arms]
        env = [*sorted(setup.env.items()), *setup.sampling({}).items()]
        model = setup.model.name + (" (random weights; it shows only that drafting works)" * setup.is_tiny)
        system = f"{platform.system()} {platform.machine()}"
        facts = facts | {"Model": model, "Environment": environment.public(setup.env), "System": system}
        return Run(
            file=runs.new_folder(self.project, self.kind) / HEADER,
            kind=self.kind,
            started=datetime.now(UTC),
            plan=fingerprints.of_values(subject.model_dump(), env, servers, self.workloads, self.phases),
            subject=subject,
            log_ends=[each.log_end for each in self.workloads if each.log_end],
            pin=self.project.pin.name,
            series_hash=self.binary.series_hash,
            facts={name: value for name, value in facts.items() if value},
        )

    def rounds(
        self, arms: Sequence[Arm], count: int, *, after: int = 0, epilogue: Epilogue | None = None
    ) -> dict[str, list[Launch]]:
        """The launches of one round have the same seed, which pairs them."""
        done: dict[str, list[Launch]] = {arm.name: [] for arm in arms}
        for number in range(1, count + 1):
            for arm in balanced_order(arms, number):
                done[arm.name].append(self.launch(arm, after + number, seed=number, epilogue=epilogue))
        return done

    def launch(
        self, arm: Arm, round_number: int, *, epilogue: Epilogue | None = None, may_fail: bool = False, seed: int = 0
    ) -> Launch:
        """With `may_fail`, a server's failure is recorded in the launch and not raised."""
        if (arm.name, round_number) in self._done:
            return self._done[arm.name, round_number]

        def attempt() -> Launch:
            self._attempt += 1
            console.note(f"{self._progress()}: {arm.name} ...")
            launch, started = Launch(attempt=self._attempt, arm=arm.name, round=round_number), time.monotonic()
            try:
                self._measure(arm, launch, epilogue, None if self._is_gate else seed)
            except ServerFailure as failure:
                if not may_fail:
                    raise self._explained(arm, failure) from None
                console.warn(f"{arm.name}: {failure.cause}")
                launch.error = failure.summary
            launch.seconds = round(time.monotonic() - started, 2)
            return launch

        def void(reason: str) -> None:
            self.run.append(Launch(attempt=self._attempt, arm=arm.name, round=round_number, void=reason))

        launch = undisturbed(self._cards, attempt, void)
        self._require_same_devices(arm, launch)
        self.run.append(launch)
        self._done[arm.name, round_number] = launch
        return launch

    def _progress(self) -> str:
        each = fmean([launch.seconds for launch in self._whole if launch.seconds] or [self.seconds_for(1)])
        left = max(self.expected - len(self._done), 1)
        total = f"{'about ' * (self.kind != 'bench')}{len(self._done) + left}"
        return f"Launch {len(self._done) + 1} of {total}, with {in_words(left * each)} left"

    @property
    def _whole(self) -> list[Launch]:
        return [launch for launch in self._done.values() if not launch.error]

    def facts(self) -> dict[str, str]:
        temperatures = sorted({sample.temperature for launch in self._whole for sample in launch.samples})
        span = " to ".join(dict.fromkeys(f"{each:g}" for each in (temperatures[0], temperatures[-1])))
        devices = {launch.devices: launch.arm for launch in reversed(self._whole)}
        return self.run.facts | {
            "Sampling": f"temperature {span}, with the same seeds in every arm" if temperatures[-1] else "greedy",
            "Devices": "; ".join(f"{each} in {arm}" if len(devices) > 1 else each for each, arm in devices.items()),
        }

    def saw_other_devices(self) -> bool:
        return len({tuple(sorted(launch.backend)) for launch in self._whole}) > 1

    def notes(self) -> list[str]:
        attempts = self.run.attempts()
        notes = list(dict.fromkeys(note for launch in attempts for note in launch.skipped))
        notes += [OTHER_DEVICES] * self.saw_other_devices()
        if voided := sum(bool(launch.void) for launch in attempts):
            notes.append(f"Launches that were discarded and repeated because llama-swap needed the cards: {voided}.")
        return notes

    def _require_same_devices(self, arm: Arm, launch: Launch) -> None:
        """A server that finds no card falls back to the CPU without a word."""
        kinds = {each.name: (each.binary, each.flags.without(is_speculative)) for each in (*self.arms, arm)}
        earlier = next((each for each in self._whole if kinds.get(each.arm) == kinds[arm.name]), None)
        if earlier and not launch.error and sorted(earlier.backend) != sorted(launch.backend):
            raise Failure(
                f"{arm.name} now runs on {launch.devices}, but earlier launches of this run used {earlier.devices}.",
                f"Bring those devices back and run it again. Or, for a new run, run {hints.again(fresh=True)}.",
            )

    def _explained(self, arm: Arm, failure: ServerFailure) -> Failure:
        cause, advice = f"{arm.name}: {failure.cause}", failure.next_step
        if self.setup.facts.has_mtp is None:
            cause += f"\nThe model {self.setup.model} looks damaged."
        if self._is_gate and arm.binary != self.binary and failure.why == REFUSED_A_FLAG:
            advice += f" If the baseline is too old for that flag, run {hints.again(baseline='pin')}."
        if arm.binary.source == "release":
            instead = "give --baseline or set gate.download = false" if self._is_gate else "give bench --arm fork"
            advice += f" If the release cannot run here, {instead}."
        return Failure(cause, advice)

    def _measure(self, arm: Arm, launch: Launch, epilogue: Epilogue | None, seed: int | None) -> None:
        log = self.run.folder / "logs" / f"{launch.attempt:03}.log"
        # Devices and drafters reach the log only at this level.
        with replace(arm, flags=arm.flags.plus(("-lv", "4"))).started(self.project, self.setup, log) as client:
            for prompt in prompts_of(self._warm_up, client).values():
                client.complete(prompt, self._warm_up.max_tokens, cached=False)
            before = client.drafters()
            prompts = [fitting_prompts(client, workload, launch) for workload in self.workloads]
            # All cold passes come first, since a repeat teaches a learning drafter to draft more boldly.
            for phase in self.phases:
                for workload, turns in zip(self.workloads, prompts, strict=True):
                    for sample in timed_pass(client, self.setup, workload, turns, phase, launch, seed):
                        self.run.append(sample)
                        launch.samples.append(sample)
            if not launch.samples:
                raise Failure(f"No workload fits the context of {client.context} tokens.", "Raise -c with --flags.")
            launch.requests = len(launch.samples)
            launch.drafters = client.drafters(since=before)
            devices = parse_devices(client.server.log_text())
            launch.build, launch.devices = client.build, str(devices)
            launch.backend = [device.backend for device in devices.devices] or [devices.backend]
            logged, wanted = (set(map(drafter_family, names)) for names in (launch.drafters, arm.flags.drafters))
            if arm.is_checked and logged != wanted:
                ran, asked = (", ".join(names) or "no drafter" for names in (launch.drafters, arm.flags.drafters))
                raise client.server.failure(f"ran {ran} when it was asked for {asked} (does a config.ini add to it?)")
            if epilogue:
                epilogue(client, launch)


def balanced_order(arms: Sequence[Item], round_number: int) -> list[Item]:
    """Every second round mirrors the one before, which cancels steady drift. Rounds count from 1."""
    shift = (round_number - 1) // 2 % len(arms) if len(arms) > 2 else 0
    order = [*arms[shift:], *arms[:shift]]
    return order if round_number % 2 else order[::-1]
