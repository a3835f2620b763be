"""The drafter settings that the search for stock's best flags tries, and those that it has found."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from llama_suffix.core.errors import Failure
from llama_suffix.llama.flags import DRAFT_SAMPLING, LIMITS, SPEC_TYPE, Flags, KnownFlags
from llama_suffix.measure.definitions import StockSearch
from llama_suffix.measure.results import TuneResult, saved_result
from llama_suffix.measure.runs import Run
from llama_suffix.setups import Setup

_DEFAULT_N_MAX = "3"
_N_MAX, _, _P_MIN = LIMITS
_SAMPLED = f"{DRAFT_SAMPLING} probabilistic {_P_MIN} 0"  # upstream advises no p-min with sampled drafts


def model_trials(search: StockSearch, setup: Setup, best: Flags) -> list[Flags]:
    """The first part of the search: no drafter, and the limits of MTP or the draft model."""
    limits = [f"{_N_MAX} {n} {_P_MIN} {p:g}" for n, p in itertools.product(search.n_max, search.p_min)]
    return [Flags.parse(f"{SPEC_TYPE} none"), *_for_the_model(setup, best, limits)]


def sampled_drafts(search: StockSearch, setup: Setup, best: Flags) -> list[Flags]:
    """The second part. Sampled drafts are accepted further."""
    other = f"{DRAFT_SAMPLING} {'greedy' if 'probabilistic' in best.words else 'probabilistic'}"
    return _for_the_model(setup, best, [*(f"{_SAMPLED} {_N_MAX} {n}" for n in search.n_max), other])


def ngrams_in_front(ngrams: Sequence[str], best: Flags) -> Iterator[Flags]:
    """The last part: none, and each of the n-gram drafters."""
    for change in (Flags.parse(text, "stock.ngram") for text in ["", *ngrams]):
        flags = best.without(lambda name: name.startswith("--spec-ngram-")).overridden_by(change)
        yield flags.with_drafters([*change.drafters, *best.model_drafters])


def neighbours(search: StockSearch, setup: Setup, best: Flags) -> list[Flags]:
    """Each is one step from an earlier winner. A far longer draft shows whether large batches have become cheap."""
    length = int([_DEFAULT_N_MAX, *best.values(_N_MAX)][-1])
    steps = [f"{_N_MAX} {n}" for n in (max(length - 1, 1), length + 1, 2 * length + 1)]
    steps += [*(f"{_P_MIN} {p:g}" for p in search.p_min), _SAMPLED]
    return [*_for_the_model(setup, best, steps), *ngrams_in_front(search.ngram[:1] + search.ngram[-1:], best)]


def _for_the_model(setup: Setup, best: Flags, changes: Sequence[str]) -> list[Flags]:
    """An n-gram drafter stays in front, or it would hide which of the changes is best."""
    drafters = setup.model_drafters
    changed = (best.overridden_by(Flags.parse(each)) for each in changes)
    return [each.with_drafters([*best.drafters, *drafters]) for each in changed if drafters]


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
