"""The one rule for whether a binary has passed the gate."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, Field

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import load_json
from llama_suffix.llama.flags import Flags, is_speculative
from llama_suffix.measure.runs import STALE, Run, all_runs, state_of
from llama_suffix.setups import Setup

WIDEST_MARGIN = 0.10
SAME_BINARY = "The baseline and the candidate are the same binary, so this shows only the machine's noise."


@dataclass(frozen=True)
class Standing:
    state: str  # pass, fail, inconclusive, stale or none
    reason: str
    run: str | None = None

    @property
    def passed(self) -> bool:
        return self.state == "pass"


class _Terms(BaseModel):
    """The part of a gate's result that says how much its pass is worth."""

    margin: float = 0
    bounds: dict[str, float | None] | None = None
    notes: list[str] = Field(default_factory=list)


def gate_standing(project: Project, binary: str, setup: Setup | None) -> Standing:
    """The latest gate that counts for this binary and set-up. With no set-up, the worst of those for any."""
    finished = [run for run in all_runs(project, "gate") if run.header.finished]
    finished.sort(key=lambda run: str(run.header.finished), reverse=True)
    of_binary = [run for run in finished if run.header.subject.binary == binary]
    if not of_binary:
        return Standing(STALE if finished else "none", "this binary was never gated")
    if setup is None:
        subjects = dict.fromkeys(run.header.subject.model_dump_json() for run in of_binary)
        each = [_latest([run for run in of_binary if run.header.subject.model_dump_json() == s]) for s in subjects]
        return min(each, key=lambda standing: ["fail", "inconclusive", "pass", STALE, "none"].index(standing.state))
    of_model = [run for run in of_binary if run.header.subject.model == setup.facts.fingerprint]
    if own := [run for run in of_model if run.header.subject.flags in setup.identities()]:
        return _latest(own)
    if not of_model:
        return Standing("none", f"this binary was gated on another model, {of_binary[0].header.facts.get('Model')}")
    theirs = _flags_and_environment(of_model[0].header.facts)
    ours = _flags_and_environment({"Flags": setup.flags.public(), "Environment": setup.public_env()})
    difference = f"had {theirs}, and this run has {ours}" if theirs != ours else "had other paths or variables"
    return Standing("none", f"the gate in run {of_model[0].name} {difference}")


def _latest(runs: Sequence[Run]) -> Standing:
    """A pass that proves nothing neither counts nor hides an earlier verdict."""
    standings = list(map(_standing, runs))
    return next((each for each in standings if each.state != "none"), standings[0])


def _standing(run: Run) -> Standing:
    terms, facts, state = _Terms(), run.header.facts, state_of(run)
    with suppress(Failure):
        terms = load_json(_Terms, run.folder / "result.json")
    where = f"in run {run.name}, on {facts.get('Model')} against {facts.get('Baseline')}"
    where += f" with a margin of {terms.margin:.0%}" * bool(terms.margin)
    proven = (terms.bounds or {}).get("low") or 0
    if state in ("pass", "inconclusive") and SAME_BINARY in terms.notes:
        return Standing("none", f"the gate {where} does not count, since the baseline was this binary", run.name)
    if state == "pass" and terms.margin > WIDEST_MARGIN and proven < 1 - WIDEST_MARGIN:
        return Standing("none", f"the pass {where} does not count, since the limit is {WIDEST_MARGIN:.0%}", run.name)
    return Standing(state, f"{state} {where}" + f" ({run.header.stale})" * bool(run.header.stale), run.name)


def mark_gate_stale(project: Project, reason: str) -> None:
    for run in all_runs(project, "gate"):
        if not run.header.stale:
            run.update(stale=reason)


def _flags_and_environment(facts: Mapping[str, str]) -> str:
    flags = Flags.parse(facts.get("Flags", "").split()).without(is_speculative).words
    return f"`{' '.join([*facts.get('Environment', '').split(), *flags])}`"
