"""Tuning: launch each set of flags, drop those that are clearly slower, and confirm the fastest on new launches."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, SPEC_TYPE, Flags
from llama_suffix.measure.definitions import MeasureRequest, StockSearch, TuneDefinition, comma_list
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
    definition = request.defined(project, TuneDefinition, "tune")
    runner = Runner(project, "tune", request, definition)
    seeks_stock = STOCK in sweeps and STOCK not in definition.sweeps
    if seeks_stock and len(sweeps) > 1:
        raise Failure("The sweep stock cannot be combined with another.", "Run them one after the other.")
    setup, production = runner.setup, Arm.of_production(runner.setup, CURRENT)
    if seeks_stock:
        # Tuning is only free on the binary that is served already.
        stock = setup.runnable(setup.flags.as_stock())
        current = like = replace(production, flags=stock) if production else Arm(CURRENT, runner.binary, stock)
        flag_sets = stock_model_trials(definition.stock, setup)
    else:
        flag_sets = trial_flags(sweep_axes(definition, sweeps), setup)
        like = Arm(CURRENT, runner.binary, flag_sets.pop(CURRENT))
        current = production or like
        flag_sets["the flags as given"] = like.flags
    facts = {"Binary": like.binary.description, "Flags": current.flags.public()}
    facts |= {"Current": current.binary.description} if production else {}
    race = Race({CURRENT: current})
    race.enter(flag_sets, like)
    later = [Arm(text, like.binary, Flags.parse(text)) for text in definition.stock.ngram * seeks_stock]

    def extends(run: Run) -> bool:
        return _CONFIRMATION < run.last_round() < _CONFIRMATION + definition.launches

    with runner.measuring([*race.arms.values(), *later], facts, extends):
        result = _run(runner, race, definition, seeks_stock=seeks_stock)
        runner.publish(result, "improved" if result.improved else "nothing better")
    return result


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

    def run(self, runner: Runner, rounds: int) -> str:
        """Returns the fastest, which stays in with the current flags."""
        for round_number in range(1, rounds + 1):
            order = balanced_order([name for name in self.arms if name not in self.fates], round_number)
            if round_number == 1:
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
        return contenders[0]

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


def _run(runner: Runner, race: Race, definition: TuneDefinition, *, seeks_stock: bool) -> TuneResult:
    current = race.arms[CURRENT]
    best = race.arms[race.run(runner, definition.rounds)] if len(race.arms) > 1 else current
    is_sampled = any(sample.temperature for each in race.done.get(CURRENT, []) for sample in each.samples)
    parts = [_sampled_drafts] * (is_sampled and DRAFT_SAMPLING in current.binary.known_flags) + [_ngrams_in_front]
    for part in parts * seeks_stock:
        trials = map(runner.setup.runnable, part(definition.stock, runner.setup, best.flags))
        race.enter({drafter_settings(flags).public(): flags for flags in trials}, best)
        best = race.arms[race.run(runner, definition.rounds)]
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
    return TuneResult(
        run=runner.run.name,
        facts=runner.facts() | {"Gate": gate_standing(runner.project, runner.binary.fingerprint, runner.setup).reason},
        notes=runner.notes(),
        improved=improved,
        finalist=best.name if answer else None,
        flags=str((best if improved else current).flags),
        confirmation=confirmation,
        trials=race.trials(),
        answer=answer,
        stock_flags=drafter_settings(best_stock.flags).words if seeks_stock else None,
        cells=cells,
    )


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


def stock_model_trials(search: StockSearch, setup: Setup) -> dict[str, Flags]:
    """The first part of the search for the best stock flags: MTP or the draft model alone, and no drafter."""
    drafters = setup.flags.model_drafters or [MTP] * setup.has_mtp
    changes = [Flags(((SPEC_TYPE, "none"),))]
    for length, confidence in itertools.product(search.n_max, search.p_min) if drafters else []:
        limits = Flags((("--spec-draft-n-max", str(length)), ("--spec-draft-p-min", f"{confidence:g}")))
        changes.append(limits.with_drafters(drafters))
    return {each.public(): setup.runnable(setup.flags.as_stock().overridden_by(each)) for each in changes}


def _sampled_drafts(search: StockSearch, setup: Setup, best: Flags) -> Iterator[Flags]:
    """The second part. Sampled drafts are accepted further, and upstream advises no p-min with them."""
    changes = [f"probabilistic --spec-draft-p-min 0 --spec-draft-n-max {n}" for n in search.n_max]
    changes += ["greedy" if "probabilistic" in best.words else "probabilistic"] * bool(best.model_drafters)
    if drafters := setup.flags.model_drafters or [MTP] * setup.has_mtp:
        yield from (best.overridden_by(Flags.parse(f"{DRAFT_SAMPLING} {c}")).with_drafters(drafters) for c in changes)


def _ngrams_in_front(search: StockSearch, setup: Setup, best: Flags) -> Iterator[Flags]:
    """The last part: each n-gram drafter in front of the best so far."""
    for change in (Flags.parse(text, "stock.ngram") for text in search.ngram):
        flags = best.without(lambda name: name.startswith("--spec-ngram-")).overridden_by(change)
        yield flags.with_drafters([*change.drafters, *best.model_drafters])


def drafter_settings(flags: Flags) -> Flags:
    """All that the search for the best stock flags sets."""
    searched = ("--spec-ngram-", "--spec-draft-n-max", "--spec-draft-p-min", DRAFT_SAMPLING)
    return flags.only(lambda name: name.startswith(searched)).plus((SPEC_TYPE, ",".join(flags.drafters) or "none"))
