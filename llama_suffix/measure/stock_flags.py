"""The flags that the search for stock's best drafters tries, and those that it has found."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress

from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import DRAFT_SAMPLING, LIMITS, MTP, SPEC_TYPE, Flags, KnownFlags
from llama_suffix.measure.definitions import StockSearch
from llama_suffix.measure.results import TuneResult, saved_result
from llama_suffix.measure.runs import Run
from llama_suffix.setups import Setup


def model_trials(search: StockSearch, setup: Setup) -> dict[str, Flags]:
    """The first part of the search for the best stock flags: MTP or the draft model alone, and no drafter."""
    drafters = setup.flags.model_drafters or [MTP] * setup.has_mtp
    changes = [Flags(((SPEC_TYPE, "none"),))]
    for length, confidence in itertools.product(search.n_max, search.p_min) if drafters else []:
        limits = Flags((("--spec-draft-n-max", str(length)), ("--spec-draft-p-min", f"{confidence:g}")))
        changes.append(limits.with_drafters(drafters))
    return {each.public(): setup.runnable(setup.flags.as_stock().overridden_by(each)) for each in changes}


def sampled_drafts(search: StockSearch, setup: Setup, best: Flags) -> Iterator[Flags]:
    """The second part. Sampled drafts are accepted further, and upstream advises no p-min with them."""
    changes = [f"probabilistic --spec-draft-p-min 0 --spec-draft-n-max {n}" for n in search.n_max]
    changes += ["greedy" if "probabilistic" in best.words else "probabilistic"] * bool(best.model_drafters)
    if drafters := setup.flags.model_drafters or [MTP] * setup.has_mtp:
        yield from (best.overridden_by(Flags.parse(f"{DRAFT_SAMPLING} {c}")).with_drafters(drafters) for c in changes)


def ngrams_in_front(search: StockSearch, best: Flags) -> Iterator[Flags]:
    """The last part: each n-gram drafter in front of the best so far."""
    for change in (Flags.parse(text, "stock.ngram") for text in search.ngram):
        flags = best.without(lambda name: name.startswith("--spec-ngram-")).overridden_by(change)
        yield flags.with_drafters([*change.drafters, *best.model_drafters])


def drafter_settings(flags: Flags) -> Flags:
    """All that the search for the best stock flags sets."""
    searched = flags.only(lambda name: name in (*LIMITS, DRAFT_SAMPLING) or name.startswith("--spec-ngram-"))
    return searched.plus((SPEC_TYPE, ",".join(flags.drafters) or "none"))


def applied(settings: Flags, setup: Setup, known: KnownFlags) -> Flags:
    """The set-up's flags with these drafters, for a server that may be older than the one they were found on."""
    settings = settings.without(lambda name: name == DRAFT_SAMPLING and name not in known)
    return setup.runnable(setup.flags.with_stock_drafting(settings))


def first_found(runs: Iterable[Run]) -> Flags | None:
    for run in runs:
        with suppress(Failure):
            if found := saved_result(run, TuneResult).stock_flags:
                return Flags.parse(found)
    return None
