"""What the saved gates say about a binary."""

from collections.abc import Mapping
from pathlib import Path

from llama_suffix.core.project import Project
from llama_suffix.llama.flags import Flags, is_speculative
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure.records.runs import STALE, Run, Subject, all_runs, state_of


def finished_gates(project: Project, binary: str) -> list[Run]:
    runs = [run for run in all_runs(project, "gate") if run.header.finished and run.header.subject.binary == binary]
    return sorted(runs, key=lambda run: str(run.header.finished), reverse=True)


def gate_state(project: Project, server: Path) -> str:
    """The latest verdict on a server; "stale" if only other builds were gated, or the pin has moved."""
    if not any(run.header.finished for run in all_runs(project, "gate")):
        return "none"
    own = finished_gates(project, binary_fingerprint(server)) if server.exists() else []
    return state_of(own[0]) if own else STALE


def mark_gate_stale(project: Project, reason: str) -> None:
    for run in all_runs(project, "gate"):
        if not run.header.stale:
            run.update(stale=reason)


def gate_standing(project: Project, subject: Subject, facts: Mapping[str, str]) -> tuple[bool, str]:
    """Whether the latest gate of exactly this binary, model and flags passed, and a phrase that says so."""
    of_binary = finished_gates(project, subject.binary)
    of_model = [run for run in of_binary if run.header.subject.model == subject.model]
    if run := next((run for run in of_model if run.header.subject == subject), None):
        why = f" ({run.header.stale})" if run.header.stale else ""
        return state_of(run) == "pass", f"{state_of(run)} in run {run.name}{why}"
    if of_model:
        theirs, ours = (_flags_and_environment(each) for each in (of_model[0].header.facts, facts))
        difference = f"had {theirs}, and this run has {ours}" if theirs != ours else "had other paths or variables"
        return False, f"the gate in run {of_model[0].name} {difference}"
    return False, "this binary was gated on another model" if of_binary else "this binary was never gated"


def _flags_and_environment(facts: Mapping[str, str]) -> str:
    flags = Flags.parse(facts.get("Flags", "").split()).without(is_speculative).words
    return f"`{' '.join([*facts.get('Environment', '').split(), *flags])}`"
