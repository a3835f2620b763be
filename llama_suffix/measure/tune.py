"""Tuning: launch each set of flags, drop those that are clearly slower, and confirm the fastest on new launches."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, SPEC_TYPE, Flags
from llama_suffix.measure import stock_flags
from llama_suffix.measure.definitions import MeasureRequest, TuneDefinition, comma_list
from llama_suffix.measure.intervals import Answer, Contrast, log_mean
from llama_suffix.measure.metrics import TimedWorkloads, decode_speed
from llama_suffix.measure.results import Trial, TuneResult
from llama_suffix.measure.runner import Arm, Runner, balanced_order
from llama_suffix.measure.runs import Launch, Run
from llama_suffix.measure.standing import gate_standing
from llama_suffix.setups import Setup

_DROP_TAIL = 0.025
# The confirmation numbers its rounds from here, so that the record keeps them apart from the race's.
_CONFIRMATION = 100
MAX_TRIALS = 256
STOCK, CURRENT = "stock", "current"

_DRAFTER_OF = {"--spec-draft-": MTP, "--spec-suffix-": "suffix", "--spec-ngram-mod-": "ngram-mod"}

Axes = Mapping[str, Sequence[object]]


def tune(project: Project, request: MeasureRequest, sweeps: Sequence[str]) -> TuneResult:
    """Each of `sweeps` is `FLAG=A,B,C`, or the name of a sweep."""
    request = request.on_own_traffic(project)
    definition = request.defined(project, TuneDefinition, "tune")
    runner = Runner(project, "tune", request, definition)
    setup, production = runner.setup, Arm.of_production(runner.setup, CURRENT)
    if STOCK in sweeps and STOCK not in definition.sweeps:
        if len(sweeps) > 1:
            raise Failure("The sweep stock cannot be combined with another.", "Run them one after the other.")
        with runner.on_cards(runner.seconds_for(search_launches(definition, setup))):
            # Tuning is only free on the binary that is served already.
            return search_stock(runner, definition, production or Arm(CURRENT, runner.binary, setup.flags))
    flag_sets = trial_flags(sweep_axes(definition, sweeps), setup)
    like = Arm(CURRENT, runner.binary, flag_sets.pop(CURRENT))
    race = Race({CURRENT: production or like})
    race.enter(flag_sets | {"the flags as given": like.flags}, like)
    facts = {"Binary": like.binary.description, "Flags": race.arms[CURRENT].flags.public()}
    facts |= {"Current": production.binary.description} if production else {}
    launches = _launches(definition, len(race.arms))
    with runner.measuring(list(race.arms.values()), facts, partial(_extends, definition), launches):
        return _confirmed(runner, race, race.run(runner, definition.rounds), definition, seeks_stock=False)


def search_stock(
    runner: Runner, definition: TuneDefinition, like: Arm, also: Flags | None = None, **noted: object
) -> TuneResult:
    """The best drafters of stock for that arm's server. The settings `also` enter last."""
    setup, search = runner.setup, definition.stock
    current = replace(like, name=CURRENT, flags=setup.runnable(setup.flags.as_stock()))
    race = Race({CURRENT: current})
    race.enter(stock_flags.model_trials(search, setup), current)
    planned = [*race.arms.values(), *(Arm(text, like.binary, Flags.parse(text)) for text in search.ngram)]
    facts = {"Binary": like.binary.description, "Flags": current.flags.public()}
    runner.begin(planned, facts, partial(_extends, definition), search_launches(definition, setup), **noted)

    def fastest_with(trials: Iterable[Flags]) -> Arm:
        runnable = map(setup.runnable, trials)
        race.enter({stock_flags.drafter_settings(each).public(): each for each in runnable}, current)
        return race.run(runner, definition.rounds)

    best = race.run(runner, definition.rounds)
    is_sampled = any(sample.temperature for each in race.done.get(CURRENT, []) for sample in each.samples)
    if is_sampled and DRAFT_SAMPLING in like.binary.known_flags:
        best = fastest_with(stock_flags.sampled_drafts(search, setup, best.flags))
    last = [stock_flags.applied(also, setup, like.binary.known_flags)] if also else []
    best = fastest_with([*stock_flags.ngrams_in_front(search, best.flags), *last])
    return _confirmed(runner, race, best, definition, seeks_stock=True)


def search_launches(definition: TuneDefinition, setup: Setup) -> int:
    search = definition.stock
    return _launches(definition, len(stock_flags.model_trials(search, setup)) + len(search.ngram) + 3)


def _launches(definition: TuneDefinition, sets: int) -> int:
    """About a third of the sets stay in after the first round."""
    return sets + 2 + (definition.rounds - 1) * sets // 3 + 2 * definition.launches


def _extends(definition: TuneDefinition, run: Run) -> bool:
    return _CONFIRMATION < run.last_round() < _CONFIRMATION + definition.launches


@dataclass
class Race:
    """Rounds of one launch for each set of flags that is still in. Those that are clearly slower are dropped."""

    arms: dict[str, Arm]
    done: dict[str, list[Launch]] = field(default_factory=dict)
    fates: dict[str, str] = field(default_factory=dict)  # of those that are out

    def enter(self, flag_sets: Mapping[str, Flags], like: Arm) -> None:
        tried = [arm.flags.identity() for arm in self.arms.values()]
        new = {name: flags for name, flags in flag_sets.items() if flags.identity() not in tried}
        self.arms |= {name: replace(like, name=name, flags=flags) for name, flags in new.items()}

    def run(self, runner: Runner, rounds: int) -> Arm:
        """Returns the fastest, which stays in with the current flags."""
        if len(self.arms) == 1:
            return self.arms[CURRENT]
        for round_number in range(1, rounds + 1):
            order = balanced_order([name for name in self.arms if name not in self.fates], round_number)
            if not self.done:
                # Extra launches of the current flags give the noise, so that losers can go after a single launch.
                order.insert(len(order) // 2 + 1, CURRENT)
                order.append(CURRENT)
            for name in order:
                # One seed for the whole race, so that sets with few launches and with many have written the same text.
                launch = runner.launch(self.arms[name], len(self.done.get(name, [])) + 1, may_fail=name != CURRENT)
                if launch.error:
                    self.fates[name] = f"failed: {launch.error}"
                else:
                    self.done.setdefault(name, []).append(launch)
            contenders = self._drop_losers(round_number)
            if len(contenders) == 1:
                break
        self.fates |= {name: "not the fastest" for name in contenders[1:] if name != CURRENT}
        return self.arms[contenders[0]]

    def trials(self) -> list[Trial]:
        speeds, trials = self._speeds(), []
        for name, fate in ((name, self.fates[name]) for name in self.arms if name != CURRENT):
            own = speeds.get(name, [])
            speedup = Contrast.of(speeds[CURRENT], own, noise_from=speeds.values()).interval() if own else None
            trials.append(Trial(flags=name, launches=len(own), fate=fate, speedup=speedup))
        return sorted(trials, key=lambda trial: -trial.speedup.ratio if trial.speedup else 0)

    def _speeds(self) -> dict[str, list[float]]:
        timed = TimedWorkloads([launch for launches in self.done.values() for launch in launches])
        if not timed.workloads:
            raise Failure(
                "No workload could be timed with every set of flags.",
                "Sweep values with which at least one workload fits the context.",
            )
        return {name: timed.values(decode_speed, launches) for name, launches in self.done.items()}

    def _drop_losers(self, round_number: int) -> list[str]:
        """Returns those that may still be the fastest, best first."""
        speeds = self._speeds()
        ranked = sorted((name for name in speeds if name not in self.fates), key=lambda name: -log_mean(speeds[name]))
        contenders = []
        for name in ranked:
            if Contrast.of(speeds[ranked[0]], speeds[name], noise_from=speeds.values()).bounds(_DROP_TAIL)[1] >= 1:
                contenders.append(name)
            elif name != CURRENT:
                self.fates[name] = f"dropped after round {round_number}"
        return contenders


def _confirmed(runner: Runner, race: Race, best: Arm, definition: TuneDefinition, *, seeks_stock: bool) -> TuneResult:
    current = race.arms[CURRENT]
    if race.fates and list(race.done) == [CURRENT]:
        runner.run.finish("failed")
        cause = f"Every set of flags {next(iter(race.fates.values()))}."
        raise Failure(cause, "Correct the sweep. The servers' logs are named above.")
    confirmation, answer, cells, improved = None, None, [], False
    if best is not current:
        console.note(f"Confirming {best.name} on fresh launches.")
        old, new = runner.rounds([current, best], definition.launches, after=_CONFIRMATION).values()
        timed = TimedWorkloads([*old, *new])
        over = "production" if runner.setup.production and not seeks_stock else "the current flags"
        answer = Answer.from_contrast(best.name, over, timed.contrast(old, new), definition.launches)
        improved = answer.verdict == "faster" and answer.speedup.ratio >= 1 + definition.min_gain
        confirmation, cells = timed.ratios(old, new), [*timed.cells(old), *timed.cells(new, old)]
        race.fates[best.name] = "confirmed" if improved else "not confirmed"
    # The fork is held to the best guess at tuned stock, even where that is not yet proven to be faster.
    best_stock = best if answer and answer.speedup.ratio > 1 else current
    result = TuneResult(
        run=runner.run.name,
        facts=runner.facts() | {"Gate": gate_standing(runner.project, runner.binary.fingerprint, runner.setup).reason},
        notes=runner.notes(),
        improved=improved,
        finalist=best.name if answer else None,
        flags=str((best if improved else current).flags),
        confirmation=confirmation,
        trials=race.trials(),
        answer=answer,
        stock_flags=stock_flags.drafter_settings(best_stock.flags).words if seeks_stock else None,
        cells=cells,
    )
    runner.publish(result, "improved" if improved else "nothing better")
    return result


def sweep_axes(definition: TuneDefinition, sweeps: Sequence[str]) -> Axes:
    axes: dict[str, Sequence[object]] = {}
    known = ", ".join(dict.fromkeys([STOCK, *definition.sweeps]))
    for sweep in sweeps:
        flags, is_axis, values = sweep.partition("=")
        if is_axis:
            axes[flags] = [each.strip() for each in values.split("|")] if "|" in values else comma_list(values)
        else:
            axes |= definition.sweeps.get(sweep, {sweep: []})
    if not axes or not all(flags.strip().startswith("-") and values for flags, values in axes.items()):
        raise Failure(
            "A sweep is missing, unknown, or has no values.",
            f'Write --sweep="--FLAG=A,B,C", or give --sweep one of: {known}.',
        )
    if (size := math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise Failure(f"That sweep has {size} combinations, and the limit is {MAX_TRIALS}.", "Sweep fewer at a time.")
    return axes


def trial_flags(axes: Axes, setup: Setup) -> dict[str, Flags]:
    """The current flags and each combination, by name. Flags that share an axis get the same value."""
    swept = [setup.flags.long_name(flag) for flags in axes for flag in flags.split()]
    current = setup.runnable(setup.flags)
    # An option does nothing while its drafter is off.
    missing = [
        drafter
        for prefix, drafter in _DRAFTER_OF.items()
        if any(name.startswith(prefix) for name in swept) and SPEC_TYPE not in swept
        if drafter not in current.drafters and not (drafter == MTP and current.model_drafters)
    ]
    if MTP in missing and not setup.has_mtp:
        raise Failure("The model has no MTP head, so there is no --spec-draft-* to tune.", "Sweep other flags.")
    trials = {CURRENT: current}
    # A drafter that the sweep turns on is also tried with its defaults.
    for values in [*[()] * bool(missing), *itertools.product(*axes.values())]:
        groups = [(flag, str(value)) for flags, value in zip(axes, values, strict=False) for flag in flags.split()]
        change = Flags(tuple(groups), current.known)
        kept = current.model_drafters if "suffix" in missing else current.drafters  # as `alias` does
        change = change.with_drafters([*missing, *kept]) if missing else change
        flags = setup.runnable(setup.flags.overridden_by(change))
        if all(flags.identity() != other.identity() for other in trials.values()):
            trials[change.public() if change.public() not in trials else str(change)] = flags
    if len(trials) == 1:
        raise Failure("That sweep changes none of the current flags.", "Give it other values.")
    return trials
