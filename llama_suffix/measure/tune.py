"""Tuning: launch each set of flags, drop those that are clearly slower, and confirm the fastest on new launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import DRAFT_SAMPLING, Flags
from llama_suffix.llama.known_flags import flags_of
from llama_suffix.measure import sweeps as sweeping
from llama_suffix.measure import tested_servers
from llama_suffix.measure.bench import production_arm
from llama_suffix.measure.definitions import MeasureRequest, TuneDefinition
from llama_suffix.measure.intervals import Answer, Contrast, log_mean
from llama_suffix.measure.metrics import TimedWorkloads, decode_speed, prompt_speed
from llama_suffix.measure.output import publish
from llama_suffix.measure.results import SpeedRatios, Trial, TuneResult
from llama_suffix.measure.runner import Arm, Runner, RunPlan, balanced_order, measuring
from llama_suffix.measure.runs import OVERALL, Launch, Run
from llama_suffix.measure.standing import gate_standing
from llama_suffix.measure.sweeps import CURRENT
from llama_suffix.measure.workloads import load_workloads
from llama_suffix.setups import as_stock, resolve_setup
from llama_suffix.swap.reservation import restore_after_kill

_DROP_TAIL = 0.025
# The confirmation numbers its rounds from here, so that the record keeps them apart from the race's.
_CONFIRMATION = 100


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
    """Each of `sweeps` is `FLAG=A,B,C`, or the name of a sweep."""
    restore_after_kill(project)
    definition = request.defined(project, TuneDefinition, "tune")
    workloads = load_workloads(
        project, definition.workloads, request.conversations, definition.turns, definition.max_tokens
    )
    seeks_stock = sweeping.STOCK in sweeps and sweeping.STOCK not in definition.sweeps
    if seeks_stock and len(sweeps) > 1:
        raise Failure("The sweep stock cannot be combined with another.", "Run them one after the other.")
    binary = tested_servers.candidate(project, request.candidate)
    setup = resolve_setup(project, request.choice)
    production = production_arm(setup, CURRENT)
    if seeks_stock:
        # Tuning is only free on the binary that is served already.
        stock = setup.runnable(as_stock(setup.flags))
        current = like = replace(production, flags=stock) if production else Arm(CURRENT, binary, stock)
        flag_sets = sweeping.stock_model_trials(definition.stock, setup)
    else:
        flag_sets = sweeping.trial_flags(sweeping.sweep_axes(definition, sweeps), setup)
        like = Arm(CURRENT, binary, flag_sets.pop(CURRENT))
        current = production or like
        if like.flags.identity() != current.flags.identity():
            flag_sets["the flags as given"] = like.flags
    facts = {"Binary": like.binary.description, "Flags": current.flags.public()}
    facts |= {"Current": current.binary.description} if production else {}
    arms = {CURRENT: current} | _new_arms(flag_sets, [current], like)
    later = [Arm(text, like.binary, Flags.parse(text)) for text in definition.stock.ngram * seeks_stock]
    plan = RunPlan("tune", setup, binary, [*arms.values(), *later], workloads, facts=facts)

    def extends(run: Run) -> bool:
        return _CONFIRMATION < run.last_round() < _CONFIRMATION + definition.launches

    with measuring(project, plan, yes=request.yes, fresh=request.fresh, extends=extends) as runner:
        result = _run(runner, arms, definition, seeks_stock=seeks_stock)
        publish(project, runner.run, result, "improved" if result.improved else "nothing better")
    return result


def _new_arms(flag_sets: Mapping[str, Flags], old: Sequence[Arm], like: Arm) -> dict[str, Arm]:
    tried = [arm.flags.identity() for arm in old]
    new = {name: flags for name, flags in flag_sets.items() if flags.identity() not in tried}
    return {name: replace(like, name=name, flags=flags) for name, flags in new.items()}


def _run(runner: Runner, arms: dict[str, Arm], definition: TuneDefinition, *, seeks_stock: bool) -> TuneResult:
    errors: dict[str, str] = {}

    def launch(name: str, round_number: int) -> Launch | None:
        # One seed for the whole race, so that sets with few launches and with many have written the same text.
        launched = runner.checked_launch(arms[name], round_number, seed=0, may_fail=name != CURRENT)
        if launched.error:
            errors[name] = f"failed: {launched.error}"
        return None if launched.error else launched

    race = Race([name for name in arms if name != CURRENT], launch)
    finalist = race.run(definition.rounds) if race.names else None
    parts = [sweeping.stock_ngram_trials] * seeks_stock
    is_sampled = any(sample.temperature for each in race.done.get(CURRENT, []) for sample in each.samples)
    if seeks_stock and is_sampled and DRAFT_SAMPLING in flags_of(arms[CURRENT].binary.path):
        parts.insert(0, sweeping.stock_sampling_trials)
    for trials_after in parts:
        best = arms[finalist or CURRENT]
        added = _new_arms(trials_after(definition.stock, runner.plan.setup, best.flags), list(arms.values()), best)
        arms |= added
        fates = {name: race.fates.get(name, "not the fastest") for name in race.names if name != finalist}
        race = replace(race, names=[*race.names, *added], fates=fates)
        finalist = race.run(definition.rounds)
    if errors and len(errors) == len(race.names):
        runner.run.finish("failed")
        raise Failure(
            f"Every set of flags {next(iter(errors.values()))}.",
            "Correct the sweep. The servers' logs are named above.",
        )
    confirmation, answer, cells, improved = None, None, [], False
    if finalist:
        console.note(f"Confirming {finalist} on fresh launches.")
        fresh: dict[str, list[Launch]] = {CURRENT: [], finalist: []}
        for round_number in range(1, definition.launches + 1):
            for name in balanced_order(list(fresh), round_number):
                fresh[name].append(runner.checked_launch(arms[name], _CONFIRMATION + round_number, seed=round_number))
        timed = TimedWorkloads([*fresh[CURRENT], *fresh[finalist]])
        decode = timed.contrast(decode_speed, fresh[CURRENT], fresh[finalist])
        over = "production" if runner.plan.setup.production and not seeks_stock else "the current flags"
        answer = Answer.from_contrast(finalist, over, decode, definition.launches)
        improved = answer.verdict == "faster" and decode.ratio >= 1 + definition.min_gain
        prompt = timed.ratio(prompt_speed, fresh[CURRENT], fresh[finalist], OVERALL)
        confirmation = SpeedRatios(decode=decode.interval(), prompt=prompt)
        cells = timed.cells(fresh[CURRENT]) + timed.cells(fresh[finalist], fresh[CURRENT])
        race.fates[finalist] = "confirmed" if improved else "not confirmed"
    gate = gate_standing(runner.project, runner.plan.binary.fingerprint, runner.plan.setup)
    # The fork is held to the best guess at tuned stock, even where that is not yet proven to be faster.
    best_stock = arms[finalist if finalist and answer and answer.speedup.ratio > 1 else CURRENT]
    return TuneResult(
        run=runner.run.name,
        facts=runner.facts() | {"Gate": gate.reason},
        notes=runner.notes(),
        improved=improved,
        finalist=finalist,
        flags=str(arms[finalist if finalist and improved else CURRENT].flags),
        confirmation=confirmation,
        trials=_trials(race, errors),
        answer=answer,
        stock_flags=sweeping.drafter_settings(best_stock.flags).words if seeks_stock else None,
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
