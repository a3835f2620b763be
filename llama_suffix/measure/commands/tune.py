"""Tuning: launch each set of flags, drop those that are clearly slower, and confirm the fastest on new launches."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import MTP, SPEC_TYPE, Flags, long_name
from llama_suffix.measure.commands.definitions import MeasureRequest, TuneDefinition, comma_list
from llama_suffix.measure.launches import tested_servers
from llama_suffix.measure.launches.order import balanced_order
from llama_suffix.measure.launches.runner import Arm, Runner, RunPlan, measuring
from llama_suffix.measure.launches.workloads import load_workloads
from llama_suffix.measure.records.gates import gate_standing
from llama_suffix.measure.records.runs import OVERALL, Launch
from llama_suffix.measure.reports.output import publish
from llama_suffix.measure.reports.results import SpeedRatios, Trial, TuneResult
from llama_suffix.measure.statistics.intervals import TAIL_95, Contrast, log_mean
from llama_suffix.measure.statistics.metrics import TimedWorkloads, decode_speed, prompt_speed
from llama_suffix.setups.resolution import Setup, resolve_setup
from llama_suffix.swap.reservation import restore_after_kill

CURRENT = "current"
MAX_TRIALS = 256

_DROP_TAIL = 0.025
# The confirmation numbers its rounds from here, so that the record keeps them apart from the race's.
_CONFIRMATION = 100
_DRAFTER_OF = {"--spec-draft-": MTP, "--spec-suffix-": "suffix", "--spec-ngram-mod-": "ngram-mod"}

Axes = Mapping[str, Sequence[object]]


@dataclass
class Race:
    """Rounds of one launch for each set that is still in. `launch` gives None when a server fails."""

    names: Sequence[str]
    launch: Callable[[str, int], Launch | None]
    done: dict[str, list[Launch]] = field(default_factory=dict)
    fates: dict[str, str] = field(default_factory=dict)

    def run(self, rounds: int) -> str | None:
        """Returns the fastest of `names`, or None if the current flags were faster."""
        for round_number in range(1, rounds + 1):
            alive = [name for name in self.names if name not in self.fates]
            order = balanced_order([CURRENT, *alive], round_number)
            if round_number == 1:
                # Extra launches of the current flags give the noise, so that losers can go after a single launch.
                order.insert(len(order) // 2 + 1, CURRENT)
                order.append(CURRENT)
            for name in order:
                if launch := self.launch(name, len(self.done.get(name, [])) + 1):
                    self.done.setdefault(name, []).append(launch)
                else:
                    self.fates[name] = "failed"
            contenders = self._drop_losers(round_number)
            if len(set(contenders) - {CURRENT}) <= (CURRENT not in contenders):
                break
        return None if contenders[0] == CURRENT else contenders[0]

    def speeds(self) -> dict[str, list[float]]:
        timed = TimedWorkloads([launch for launches in self.done.values() for launch in launches])
        if not timed.workloads:
            raise Failure(
                "No workload could be timed with every set of flags.",
                "Sweep values with which at least one workload fits the context.",
            )
        return {name: timed.values(decode_speed, launches) for name, launches in self.done.items()}

    def _drop_losers(self, round_number: int) -> list[str]:
        """Returns those that may still be the fastest, best first."""
        speeds = self.speeds()
        ranked = sorted((name for name in speeds if name not in self.fates), key=lambda name: -log_mean(speeds[name]))
        contenders = []
        for name in ranked:
            if Contrast.of(speeds[ranked[0]], speeds[name], noise_from=speeds.values()).bounds(_DROP_TAIL)[1] >= 1:
                contenders.append(name)
            elif name != CURRENT:
                self.fates[name] = f"dropped after round {round_number}"
        return contenders


def tune(project: Project, request: MeasureRequest, sweeps: Sequence[str]) -> TuneResult:
    """Each of `sweeps` is `FLAG=A,B,C`, or the name of a sweep in the definition."""
    restore_after_kill(project)
    definition = request.defined(project, TuneDefinition, "tune")
    workloads = load_workloads(
        project, definition.workloads, request.conversations, definition.turns, definition.max_tokens
    )
    setup = resolve_setup(project, request.choice)
    flag_sets = trial_flags(sweep_axes(definition, sweeps), setup)
    binary = tested_servers.candidate(project, request.candidate)
    arms = {name: Arm(name, binary, flags) for name, flags in flag_sets.items()}
    facts = {"Binary": binary.description, "Flags": flag_sets[CURRENT].public()}
    plan = RunPlan("tune", setup, binary, list(arms.values()), workloads, facts=facts)
    with measuring(project, plan, yes=request.yes, fresh=request.fresh) as runner:
        result = _run(runner, arms, definition)
        publish(project, runner.run, result, "improved" if result.improved else "nothing better")
    return result


def sweep_axes(definition: TuneDefinition, sweeps: Sequence[str]) -> Axes:
    axes: dict[str, Sequence[object]] = {}
    for sweep in sweeps:
        flags, is_axis, values = sweep.partition("=")
        if is_axis:
            axes[flags] = [each.strip() for each in values.split("|")] if "|" in values else comma_list(values)
        else:
            axes |= definition.sweeps.get(sweep, {sweep: []})
    if not axes or not all(flags.strip().startswith("-") and values for flags, values in axes.items()):
        raise Failure(
            "A sweep is missing, unknown, or has no values.",
            f'Write --sweep="--FLAG=A,B,C", or give --sweep one of: {", ".join(definition.sweeps)}.',
        )
    if (size := math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise Failure(f"That sweep has {size} combinations, and the limit is {MAX_TRIALS}.", "Sweep fewer at a time.")
    return axes


def trial_flags(axes: Axes, setup: Setup) -> dict[str, Flags]:
    """The current flags and each combination, by name. Flags that share an axis get the same value."""
    swept = [long_name(flag) for flags in axes for flag in flags.split()]
    drafters = setup.runnable(setup.flags).drafters
    has_draft_model = any(name.startswith("draft-") for name in drafters)
    # An option does nothing while its drafter is off.
    missing = [
        drafter
        for prefix, drafter in _DRAFTER_OF.items()
        if any(name.startswith(prefix) for name in swept) and SPEC_TYPE not in swept
        if drafter not in drafters and not (drafter == MTP and has_draft_model)
    ]
    if MTP in missing and not setup.has_mtp:
        raise Failure("The model has no MTP head, so there is no --spec-draft-* to tune.", "Sweep other flags.")
    trials = {CURRENT: setup.runnable(setup.flags)}
    for values in itertools.product(*axes.values()):
        groups = [(flag, str(value)) for flags, value in zip(axes, values, strict=True) for flag in flags.split()]
        change = Flags(tuple(groups))
        change = change.with_drafters([*missing, *drafters]) if missing else change
        flags = setup.runnable(setup.flags.overridden_by(change))
        if all(flags.identity() != other.identity() for other in trials.values()):
            trials[change.public() if change.public() not in trials else str(change)] = flags
    if len(trials) == 1:
        raise Failure("That sweep changes none of the current flags.", "Give it other values.")
    return trials


def _run(runner: Runner, arms: Mapping[str, Arm], definition: TuneDefinition) -> TuneResult:
    errors: dict[str, str] = {}

    def launch(name: str, round_number: int) -> Launch | None:
        launched = runner.checked_launch(arms[name], round_number, may_fail=name != CURRENT)
        if launched.error:
            errors[name] = f"failed: {launched.error}"
        return None if launched.error else launched

    race = Race([name for name in arms if name != CURRENT], launch)
    finalist = race.run(definition.rounds)
    if len(errors) == len(race.names):
        runner.run.finish("failed")
        raise Failure(
            f"Every set of flags {next(iter(errors.values()))}.",
            "Correct the sweep. The servers' logs are named above.",
        )
    confirmation, cells, improved = None, [], False
    if finalist:
        console.note(f"Confirming {finalist} on fresh launches.")
        fresh: dict[str, list[Launch]] = {CURRENT: [], finalist: []}
        for round_number in range(1, definition.launches + 1):
            for name in balanced_order(list(fresh), round_number):
                fresh[name].append(runner.checked_launch(arms[name], _CONFIRMATION + round_number))
        timed = TimedWorkloads([*fresh[CURRENT], *fresh[finalist]])
        decode = Contrast.of(*(timed.values(decode_speed, launches) for launches in fresh.values()))
        improved = decode.bounds(TAIL_95)[0] > 1 and decode.ratio >= 1 + definition.min_gain
        prompt = timed.ratio(prompt_speed, fresh[CURRENT], fresh[finalist], OVERALL)
        confirmation = SpeedRatios(decode=decode.interval(), prompt=prompt)
        cells = timed.cells(fresh[CURRENT]) + timed.cells(fresh[finalist], fresh[CURRENT])
        race.fates[finalist] = "confirmed" if improved else "not confirmed"
    _, gate = gate_standing(runner.project, runner.plan.subject, runner.run.header.facts)
    return TuneResult(
        run=runner.run.name,
        facts=runner.run.header.facts | {"Devices": race.done[CURRENT][0].devices, "Gate": gate},
        notes=runner.notes(),
        improved=improved,
        finalist=finalist,
        flags=str(arms[finalist if finalist and improved else CURRENT].flags),
        confirmation=confirmation,
        trials=_trials(race, errors),
        cells=cells,
    )


def _trials(race: Race, errors: Mapping[str, str]) -> list[Trial]:
    speeds = race.speeds()
    trials = [
        Trial(
            flags=name,
            launches=len(speeds.get(name, [])),
            fate=errors.get(name) or race.fates.get(name, "not the fastest"),
            speedup=Contrast.of(speeds[CURRENT], speeds[name], noise_from=speeds.values()).interval()
            if name in speeds
            else None,
        )
        for name in race.names
    ]
    return sorted(trials, key=lambda trial: -trial.speedup.ratio if trial.speedup else 0)
