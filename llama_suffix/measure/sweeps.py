"""The sets of flags that tuning tries."""

import itertools
import math
from collections.abc import Mapping, Sequence

from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import DRAFT_SAMPLING, MTP, SPEC_TYPE, Flags
from llama_suffix.measure.definitions import StockSearch, TuneDefinition, comma_list
from llama_suffix.setups import Setup

MAX_TRIALS = 256
STOCK, CURRENT = "stock", "current"

_DRAFTER_OF = {"--spec-draft-": MTP, "--spec-suffix-": "suffix", "--spec-ngram-mod-": "ngram-mod"}

Axes = Mapping[str, Sequence[object]]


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


def stock_sampling_trials(search: StockSearch, setup: Setup, best: Flags) -> dict[str, Flags]:
    """The second part: sampled drafts. They are accepted further, and upstream advises no p-min with them."""
    drafters = setup.flags.model_drafters or [MTP] * setup.has_mtp
    changes = [f"{DRAFT_SAMPLING} probabilistic --spec-draft-p-min 0 --spec-draft-n-max {n}" for n in search.n_max]
    if best.model_drafters:
        changes.append(f"{DRAFT_SAMPLING} {'greedy' if 'probabilistic' in best.words else 'probabilistic'}")
    trials = [setup.runnable(best.overridden_by(Flags.parse(text)).with_drafters(drafters)) for text in changes]
    return {drafter_settings(flags).public(): flags for flags in trials if drafters}


def stock_ngram_trials(search: StockSearch, setup: Setup, best: Flags) -> dict[str, Flags]:
    """The last part: each n-gram drafter in front of the best so far."""
    trials = {}
    for text in search.ngram:
        change = Flags.parse(text, "stock.ngram")
        flags = best.without(lambda name: name.startswith("--spec-ngram-")).overridden_by(change)
        flags = setup.runnable(flags.with_drafters([*change.drafters, *best.model_drafters]))
        trials[drafter_settings(flags).public()] = flags
    return trials


def drafter_settings(flags: Flags) -> Flags:
    """All that the search for the best stock flags sets."""
    searched = ("--spec-ngram-", "--spec-draft-n-max", "--spec-draft-p-min", DRAFT_SAMPLING)
    return flags.only(lambda name: name.startswith(searched)).plus((SPEC_TYPE, ",".join(flags.drafters) or "none"))
