"""A rebase that can stop for the user. The project's files change only at its very end, all together."""

import shutil
from collections.abc import Callable
from pathlib import Path

from llama_suffix.core import console, journal
from llama_suffix.core.errors import INTERRUPTED, Failure
from llama_suffix.core.files import appearing, remove, write_atomic
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.reading import load_json
from llama_suffix.core.settings import SourceKind
from llama_suffix.rebase import repin
from llama_suffix.rebase.attempt import Attempt, RebaseReport, State
from llama_suffix.rebase.merge import Merger, SeriesDoesNotFit
from llama_suffix.series.apply import apply
from llama_suffix.series.change import format_series
from llama_suffix.series.patch_folder import read_series, series_files, series_hash
from llama_suffix.series.worktree import WorkTree
from llama_suffix.upstream.tags import known_proofs, resolve_target

_HOW_TO_RESOLVE = {
    "conflict": "Resolve it in {tree}",
    "missing anchor": "Compare with {tree}, correct the anchor in templates/",
}


BeforeMove = Callable[[Project, str], None]  # told why, just before the pin changes


def start(project: Project, onto: str, forced: SourceKind | None, before_move: BeforeMove) -> RebaseReport | None:
    """None when the pin is there already."""
    project.require_editable()
    with project.workspace.lock():
        project.workspace.require_no_rebase()
        WorkTree(project.workspace.tree).require_no_own_work()
        target, kind = resolve_target(project, onto, forced)
        if target.tag == project.pin.tag or (onto == "latest" and target.number < project.pin.number):
            return None
        attempt = Attempt.prepare(project, _workspace(project), target, kind)
        remove(_templates_before(project))
        with appearing(_templates_before(project)) as draft:
            shutil.copytree(project.resource("templates"), draft)
        return _carry_out(attempt, before_move, resumed=False)


def resume(project: Project, before_move: BeforeMove) -> RebaseReport:
    with project.workspace.lock():
        attempt = _in_progress(project)
        if attempt.state.series_hash != series_hash(read_series(project.resource("patches"))):
            raise Failure(
                "patches/ changed after this rebase began.", f"Run `{PROGRAM} rebase --abort`, and start again."
            )
        return _carry_out(attempt, before_move, resumed=True)


def abort(project: Project) -> None:
    with project.workspace.lock():
        attempt = _in_progress(project)
        tree = WorkTree(attempt.workspace.tree)
        if tree.repo.resolve("HEAD"):
            contents = tree.contents()
            if contents.edited or contents.head != attempt.state.progress.tip:
                tree.keep()
        before, templates = _templates_before(project), project.root / "templates"
        files: dict[Path, bytes | None] = {}
        if templates.exists():
            files |= {path: None for path in templates.rglob("*") if path.is_file()}
            files |= {templates / p.relative_to(before): p.read_bytes() for p in before.rglob("*") if p.is_file()}
        journal.back_up(project.root, files, project.workspace.backups)
        journal.write_together(project.root, files | {project.workspace.rebase_state: None})


def _workspace(project: Project) -> Workspace:
    return project.workspace.nested("rebase")


def _templates_before(project: Project) -> Path:
    return _workspace(project).root / "templates-before"


def _in_progress(project: Project) -> Attempt:
    if not project.workspace.rebase_state.exists():
        raise Failure("No rebase is in progress.", f"Start one with `{PROGRAM} rebase --onto TAG`.")
    Merger.open(_workspace(project).tree)
    return Attempt(project, _workspace(project), load_json(State, project.workspace.rebase_state))


def _carry_out(attempt: Attempt, before_move: BeforeMove, *, resumed: bool) -> RebaseReport:
    project = attempt.project
    attempt.save = lambda state: write_atomic(project.workspace.rebase_state, state.model_dump_json(indent=2))
    attempt.save(attempt.state)
    try:
        if resumed:
            attempt.take_corrections()
        report = attempt.run()
    except KeyboardInterrupt:
        raise Failure(
            "Interrupted.", f"Run `{PROGRAM} rebase --continue` or `{PROGRAM} rebase --abort`.", exit_code=INTERRUPTED
        ) from None
    except SeriesDoesNotFit as stop:
        how = _HOW_TO_RESOLVE.get(stop.kind, "Correct the code in {tree}, or generated code in templates/")
        stop.next_step = (
            how.format(tree=attempt.workspace.tree) + f", then run `{PROGRAM} rebase --continue`; or `--abort`."
        )
        raise
    _finish(attempt, report, before_move)
    return report


def _finish(attempt: Attempt, report: RebaseReport, before_move: BeforeMove) -> None:
    project, state = attempt.project, attempt.state
    WorkTree(project.workspace.tree).require_no_own_work()
    folder = project.resource("patches")
    patches = format_series(attempt.merger.repo, state.source.base, state.progress.tip)
    files = series_files(folder, patches) | repin.groups_file(folder, report.dropped)
    if report.dropped:
        journal.back_up(project.root, files, project.workspace.backups)
    files |= repin.config_files(project.root, state.target(project), known_proofs(project, report.new_tag).commit)
    before_move(project, f"the pin moved from {report.old_tag} to {report.new_tag}")
    journal.write_together(project.root, files | {project.workspace.rebase_state: None})
    console.note("Updating the work tree ...")
    apply(Project.at(project.root), state.source.kind)
