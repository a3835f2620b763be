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
from llama_suffix.measure.intervals import SAME_WITHIN, Answer, Contrast, Ratio, log_mean
from llama_suffix.measure.metrics import TimedWorkloads, decode_speed
from llama_suffix.measure.results import Trial, TuneResult
from llama_suffix.measure.runner import CONFIRMATION, Arm, Runner, balanced_order
from llama_suffix.measure.runs import Launch, Run
from llama_suffix.measure.standing import gate_standing
from llama_suffix.setups import Setup

_DROP_TAIL = 0.025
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
    runner: Runner,
    definition: TuneDefinition,
    like: Arm,
    last: Flags | None = None,
    also: Sequence[Flags] = (),
    **noted: object,
) -> TuneResult:
    """The best drafters of stock for that arm's server. The settings `also` are tried in any case.

    After a `last` winner, only its neighbours are, unless one of them is so much faster that the best has moved.
    """
    setup, search, known = runner.setup, definition.stock, like.binary.known_flags
    start = stock_flags.applied(last, setup, known) if last else setup.runnable(setup.flags.as_stock())
    current = replace(like, name=CURRENT, flags=start)
    race, best = Race({CURRENT: current}), stock_flags.drafter_settings(start)

    def fastest_with(trials: Iterable[Flags], rounds: int = definition.rounds) -> Arm:
        runnable = (stock_flags.applied(each, setup, known) for each in trials)
        race.enter({stock_flags.drafter_settings(each).public(): each for each in runnable}, current)
        return race.run(runner, rounds)

    trials = [*stock_flags.model_trials(search, setup, best), *stock_flags.ngrams_in_front(search.ngram, best), *also]
    planned = [current, *(Arm(each.public(), like.binary, each) for each in trials)]
    facts = {"Binary": like.binary.description, "Flags": start.public()}
    runner.begin(planned, facts, partial(_extends, definition), search_launches(definition, setup, last), **noted)
    if last:
        fastest = fastest_with([*stock_flags.neighbours(search, setup, best), *also], rounds=1)
        if not race.clearly_beats_current(fastest.name):
            return _confirmed(runner, race, fastest, definition, seeks_stock=True)
        console.warn("The last best flags are clearly beaten, so the whole search follows, and takes longer than said.")
        runner.expected += search_launches(definition, setup)
        best = stock_flags.drafter_settings(fastest.flags)
    best = stock_flags.drafter_settings(fastest_with(stock_flags.model_trials(search, setup, best)).flags)
    is_sampled = any(sample.temperature for each in race.done.get(CURRENT, []) for sample in each.samples)
    if is_sampled and DRAFT_SAMPLING in known:
        best = stock_flags.drafter_settings(fastest_with(stock_flags.sampled_drafts(search, setup, best)).flags)
    fastest = fastest_with([*stock_flags.ngrams_in_front(search.ngram, best), *also])
    return _confirmed(runner, race, fastest, definition, seeks_stock=True)


def search_launches(definition: TuneDefinition, setup: Setup, last: Flags | None = None) -> int:
    search = definition.stock
    if last:
        return len(stock_flags.neighbours(search, setup, last)) + 2 + 2 * definition.launches
    return _launches(definition, len(stock_flags.model_trials(search, setup, Flags())) + len(search.ngram) + 3)


def _launches(definition: TuneDefinition, sets: int) -> int:
    """About a third of the sets stay in after the first round."""
    return sets + 2 + (definition.rounds - 1) * sets // 3 + 2 * definition.launches


def _extends(definition: TuneDefinition, run: Run) -> bool:
    return CONFIRMATION < run.last_round() < CONFIRMATION + definition.launches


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

    def clearly_beats_current(self, name: str) -> bool:
        return name != CURRENT and (self._speedup(self._speeds(), name).low or 0) > 1 + SAME_WITHIN

    def trials(self) -> list[Trial]:
        speeds, trials = self._speeds(), []
        for name, fate in ((name, self.fates[name]) for name in self.arms if name != CURRENT):
            own = speeds.get(name, [])
            speedup = self._speedup(speeds, name) if own else None
            trials.append(Trial(flags=name, launches=len(own), fate=fate, speedup=speedup))
        return sorted(trials, key=lambda trial: -trial.speedup.ratio if trial.speedup else 0)

    @staticmethod
    def _speedup(speeds: Mapping[str, list[float]], name: str) -> Ratio:
        return Contrast.of(speeds[CURRENT], speeds[name], noise_from=speeds.values()).interval()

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
        old, new = runner.rounds([current, best], definition.launches, after=CONFIRMATION).values()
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
