"""The one rule for whether a binary has passed or failed the gate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import again, typed, with_same_setup
from llama_suffix.core.project import Project
from llama_suffix.llama import environment
from llama_suffix.llama.flags import Flags, is_speculative
from llama_suffix.measure.results import GateResult, saved_result
from llama_suffix.measure.runs import (
    HEADER,
    RESULT,
    STALE,
    UNFINISHED,
    UNREADABLE,
    Run,
    all_runs,
    run_folders,
    unreadable_after,
)
from llama_suffix.setups import Setup

WIDEST_MARGIN = 0.10

_WORST_FIRST = ("fail", UNREADABLE, UNFINISHED, "inconclusive", "pass", STALE, "none")
_LOST = "is missing, damaged or from a newer release"


@dataclass(frozen=True)
class Standing:
    state: str  # one of _WORST_FIRST
    reason: str
    run: str | None = None

    @property
    def passed(self) -> bool:
        return self.state == "pass"

    @property
    def blocks(self) -> bool:
        """What cannot be read may have been a failure."""
        return self.state in ("fail", UNREADABLE)

    def require_no_failure(self, what: str, *, skip: bool, **setup: object) -> None:
        """`setup` has the flags that a gate needs beyond those of the running command."""
        if self.blocks and not skip:
            gate = with_same_setup("gate", **setup)
            report = f"`{typed('report', str(self.run))}` says why it failed. Once that is mended, run `{gate}`."
            advice = report if self.state == "fail" else f"Run `{gate}`."
            raise Failure(
                f"{what} cannot follow a gate that failed or cannot be read. Gate: {self.reason}.",
                f"{advice} {how_to_skip()}",
            )


def how_to_skip() -> str:
    return f"To go on regardless, run {again(skip_gate=True)}. The record then says so."


def gate_standing(project: Project, binary: str, setup: Setup | None) -> Standing:
    """The latest gate that counts for this binary and set-up. With no set-up, the worst of those for any."""
    standing = _of_readable(project, all_runs(project, "gate"), binary, setup)
    lost = [folder.name for folder, run in run_folders(project).items() if not run and folder.name.endswith("gate")]
    return Standing(UNREADABLE, f"the {HEADER} of run {lost[0]} {_LOST}") if lost and not standing.run else standing


def _of_readable(project: Project, gates: Sequence[Run], binary: str, setup: Setup | None) -> Standing:
    # A gate that is being continued has had a verdict, and still hides those before it.
    judged = [run for run in gates if run.finished or (run.folder / RESULT).exists()]
    judged.sort(key=lambda run: run.finished or run.started, reverse=True)
    of_binary = [run for run in judged if run.subject.binary == binary]
    if not of_binary:
        return Standing(STALE if judged else "none", "this binary was never gated")
    if setup is None:
        each = ([run for run in of_binary if run.subject == other.subject] for other in of_binary)
        return min((_latest(project, runs) for runs in each), key=lambda standing: _WORST_FIRST.index(standing.state))
    if own := [run for run in of_binary if run.is_of(setup)]:
        return _latest(project, own)
    other = next((run for run in of_binary if run.subject.model == setup.facts.fingerprint), None)
    if not other:
        return Standing("none", f"this binary was gated on another model, {of_binary[0].facts.get('Model')}")
    theirs = _flags_and_environment(other.facts)
    ours = _flags_and_environment({"Flags": setup.flags.public(), "Environment": environment.public(setup.env)})
    difference = f"had {theirs}, and this run has {ours}" if theirs != ours else "had other paths or variables"
    return Standing("none", f"the gate in run {other.name} {difference}")


def _latest(project: Project, runs: Sequence[Run]) -> Standing:
    """A pass that proves nothing neither counts nor hides an earlier verdict. Only a pass lifts a failure."""
    standings = [(run, _standing(project, run)) for run in runs]
    counted = [(run, standing) for run, standing in standings if standing.state != "none"] or standings[:1]
    verdicts = [(run, standing) for run, standing in counted if run.outcome in ("pass", "fail")]
    run, standing = verdicts[0] if verdicts and verdicts[0][0].outcome == "fail" else counted[0]
    if not standing.blocks and (later := unreadable_after(project, run)):
        return Standing(UNREADABLE, f"the {HEADER} of the later run {later.name} {_LOST}", run.name)
    return standing


def _standing(project: Project, run: Run) -> Standing:
    # A binary is no better for the pin's having moved.
    facts, state = run.facts, "fail" if run.outcome == "fail" else run.state(project)
    where = f"in run {run.name}, on {facts.get('Model')} against {facts.get('Baseline')}"
    if state in (STALE, UNFINISHED):
        moved = f" (it did not run at the pin {project.pin.name})" if state == STALE else ""
        return Standing(state, f"{state} {where}{moved}", run.name)
    try:
        result = saved_result(run, GateResult)
    except Failure:
        result = None
    if not result or result.verdict != state:
        return Standing(UNREADABLE, f"the {RESULT} of run {run.name} {_LOST}", run.name)
    where += f" with a margin of {result.margin:.0%}"
    proven = (result.bounds and result.bounds.low) or 0
    if state != "fail" and result.same_binary:
        return Standing("none", f"the gate {where} does not count, since the baseline was this binary", run.name)
    if state == "pass" and result.margin > WIDEST_MARGIN and proven < 1 - WIDEST_MARGIN:
        return Standing("none", f"the pass {where} does not count, since the limit is {WIDEST_MARGIN:.0%}", run.name)
    return Standing(state, f"{state} {where}", run.name)


def _flags_and_environment(facts: Mapping[str, str]) -> str:
    flags = Flags.parse(facts.get("Flags", "").split()).without(is_speculative).words
    return f"`{' '.join([*facts.get('Environment', '').split(), *flags])}`"
