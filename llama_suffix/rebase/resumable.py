"""`invoke rebase`: moves the patches, and then the pin."""

from pathlib import Path

from llama_suffix.core import journal
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.rebase import repin, session
from llama_suffix.rebase.attempt import Attempt, RebaseReport
from llama_suffix.upstream.source import known_proofs
from llama_suffix.upstream.targets import LATEST, last_release_number, resolve_target


def range_diff_file(project: Project) -> Path:
    return project.workspace.logs / "rebase-range-diff.txt"


def start(project: Project, onto: str, forced: SourceKind | None) -> RebaseReport | None:
    """None when the pin is there already."""
    with session.starting(project) as workspace:
        target, kind = resolve_target(project, onto, forced)
        is_past_it = onto == LATEST and target.number <= last_release_number(project, kind)
        if target.name == project.pin.name or is_past_it:
            return None
        attempt = Attempt.prepare(project, workspace, target, kind)
        session.begin(attempt)
        return _carry_out(attempt, "start")


def resume(project: Project, going: session.Going = "continue") -> RebaseReport:
    with project.workspace.lock():
        return _carry_out(session.in_progress(project, "rebase"), going)


def _carry_out(attempt: Attempt, going: session.Going) -> RebaseReport:
    project, target = attempt.project, attempt.target
    report = session.carry_out(attempt, going)
    files = session.result_files(attempt)
    if len(report.dropped) > len(report.retired):
        journal.back_up(project.root, files, project.workspace.backups)
    files |= repin.config_files(project.root, target, known_proofs(project, target.name).commit)
    write_atomic(range_diff_file(project), f"{report.range_diff}\n\n{report.upstream_changes}\n")
    session.finish(project, files, attempt.state.source.kind)
    return report
