"""`upgrade`: the plan, and carrying it out. The merged files wait in the work folder until everything fits."""

import tomllib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from llama_suffix.core import console, fingerprints, journal
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import remove, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import CONFIG, Project
from llama_suffix.core.reading import Strict, load_json
from llama_suffix.core.settings import SourceKind
from llama_suffix.housekeeping import releases
from llama_suffix.housekeeping.pull import Pull
from llama_suffix.housekeeping.upgrade import patches
from llama_suffix.housekeeping.upgrade.definitions import CONFLICT, Merged, merge_definitions, read_definitions
from llama_suffix.rebase import picking, session
from llama_suffix.rebase.attempt import Attempt, State, open_tree
from llama_suffix.rebase.merge import Progress
from llama_suffix.series.carried import read_items
from llama_suffix.series.change import series_base
from llama_suffix.series.compose import load_series
from llama_suffix.series.stored import Files
from llama_suffix.upstream import source_cache
from llama_suffix.upstream.source import Source, pin_at
from llama_suffix.upstream.targets import resolve_target


@dataclass(frozen=True)
class UpgradeReport:
    files: dict[str, str]  # what happens to each file and patch that the release has changed
    patches: dict[str, str]
    upgraded: bool = False
    changed: list[Path] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.patches)


class _Waiting(Strict):
    """Kept beside the merged files."""

    version: Literal[1] = 1
    files: dict[str, str]
    patches: dict[str, str]
    project: str  # fingerprints of the project's files at the start, and of the merged ones
    merged: str


@dataclass(frozen=True)
class _Plan:
    old: releases.Release
    new: releases.Release
    merged: Merged
    steps: list[patches.Step]

    @classmethod
    def of(cls, project: Project) -> "_Plan":
        if releases.is_clone(project.root):
            raise Failure(
                f"{project.root} is a clone of llama-suffix, which `git pull` brings up to date.",
                f"Run that. If it stops at conflicts in patches/, run `{PROGRAM} upgrade` without --dry. "
                f"If a patch then no longer applies, run `{PROGRAM} carry --refit`.",
            )
        project.require_editable()
        new = releases.installed()
        return cls.between(project, releases.release_of(project.root, new), new)

    @classmethod
    def between(cls, project: Project, old: releases.Release, new: releases.Release) -> "_Plan":
        ours = patches.series_in(project.resource("patches"))
        steps = patches.match_up(patches.series_of(old), ours, patches.series_of(new))
        return cls(old, new, merge_definitions(project.root, old, new), steps)

    @property
    def report(self) -> UpgradeReport:
        return UpgradeReport(self.merged.actions, {step.subject: step.action for step in self.steps if step.action})


def preview(project: Project) -> UpgradeReport:
    return _Plan.of(project).report


def start(
    project: Project, agree: Callable[[UpgradeReport], None], *, kind: SourceKind | None = None, check: bool = True
) -> UpgradeReport:
    """`agree` sees the plan before anything is done, and raises to refuse it. A pull needs no second consent."""
    with session.starting(project) as workspace, ExitStack() as unless_begun:
        if pull := Pull.stopped_in(project.root):
            pull.put_back(project)
            unless_begun.callback(pull.restore, project)
            plan = _Plan.between(project, pull.release(pull.base), pull.release(pull.pulled))
        elif (plan := _Plan.of(project)).report.is_empty:
            return plan.report
        else:
            agree(plan.report)
        source = source_cache.obtain(project.pin, kind)
        attempt = _prepare(project, open_tree(workspace, source), source, plan, check=check)
        _stage(project, plan)
        session.begin(attempt)
        unless_begun.pop_all()
        return _carry_out(attempt, "start")


def resume(project: Project, going: session.Going = "continue", *, check: bool = True) -> UpgradeReport:
    with project.workspace.lock():
        return _carry_out(session.in_progress(project, "upgrade", check=check), going)


def abort(project: Project) -> None:
    with project.workspace.lock():
        session.in_progress(project, "upgrade")
        staged = _staged(project)
        if _fingerprint(staged) != load_json(_Waiting, staged / "plan.json").merged:
            edited: Files = {staged / name: None for name in read_definitions(staged)}
            journal.back_up(staged, edited, project.workspace.backups)
        session.abort(project, "upgrade")
        if pull := Pull.stopped_in(project.root):
            pull.restore(project)


def _prepare(project: Project, repo: Repo, source: Source, plan: _Plan, *, check: bool) -> Attempt:
    def commits_of(release: releases.Release) -> tuple[Source, patches.Commits]:
        own = _source_of(project, release, source)
        source_cache.copy_into(own, repo)
        return own, patches.commit_each(repo, own.base, patches.series_of(release))

    ours = patches.commit_each(repo, source.base, load_series(project, repo).changes)
    old_tip = [source.base, *ours.values()][-1]
    new_source, new = commits_of(plan.new)
    old = commits_of(plan.old)[1] if any(step.is_edited for step in plan.steps) else {}
    on_carried = Progress(base=source.base, tip=series_base(repo, source.base, old_tip), pending=[])
    progress = patches.replay_of(repo, on_carried, plan.steps, old, ours, new)
    # The release's own series on its own pin is known to compile.
    is_as_released = (
        new_source == source
        and not read_items(project)
        and all(step.is_as_released for step in plan.steps)
        and all(plan.new.get(name) == content for name, content in plan.merged.files.items() if _generates_code(name))
    )
    state = State.at_the_pin(project, source, old_tip, progress, command="upgrade", check=check and not is_as_released)
    return Attempt(project, session.workspace_of(project), state)


def _generates_code(name: str) -> bool:
    return name.startswith("templates/") and not name.startswith("templates/reports/")


def _source_of(project: Project, release: releases.Release, pinned: Source) -> Source:
    """The upstream source that a release's patches were made on."""
    keys = tomllib.loads(release[CONFIG].decode())["upstream"]
    pin = pin_at(project, keys.get("tag"), keys.get("commit"), keys.get("archive_sha256"))
    if pin.tag == project.pin.tag and (pin.tag or pin.commit == project.pin.commit):
        return pinned
    if cached := source_cache.cached_kinds(pin):
        return source_cache.obtain(pin, cached[0])
    return source_cache.obtain(*resolve_target(project, pin.tag or pin.commit or "", None))


def _staged(project: Project) -> Path:
    return session.workspace_of(project).root / "upgrade"


def _stage(project: Project, plan: _Plan) -> None:
    staged = _staged(project)
    remove(staged)
    for name, content in (plan.merged.files | {releases.RECORD: releases.record_of(plan.new)}).items():
        write_atomic(staged / name, content)
    waiting = _Waiting(
        files=plan.report.files,
        patches=plan.report.patches,
        project=_fingerprint(project.root),
        merged=_fingerprint(staged),
    )
    write_atomic(staged / "plan.json", waiting.model_dump_json(indent=2))


def _fingerprint(root: Path) -> str:
    return fingerprints.of_values(read_definitions(root))


def _carry_out(attempt: Attempt, going: session.Going) -> UpgradeReport:
    project, staged = attempt.project, _staged(attempt.project)
    waiting = load_json(_Waiting, staged / "plan.json")
    if waiting.project != _fingerprint(project.root):
        raise Failure(
            "The project's templates, profiles or definitions changed after this upgrade began.",
            f"Undo that, and make the edit in {staged}. Or run `{PROGRAM} upgrade --abort`, and start again.",
        )
    if conflicts := picking.unresolved(staged, [name for name, action in waiting.files.items() if action == CONFLICT]):
        raise Failure(
            f"Your edits conflict with the release's:\n{picking.show_hunks(staged, conflicts)}",
            f"Resolve that in {staged}, then run `{PROGRAM} upgrade --continue`; or `--abort`. "
            "Your project is unchanged so far.",
        )
    attempt = replace(attempt, definitions=staged)
    report = session.carry_out(attempt, going)
    files: Files = {project.root / name: None for name in read_definitions(project.root)}
    files |= {project.root / name: content for name, content in read_definitions(staged).items()}
    files |= session.result_files(attempt)
    if not releases.is_clone(project.root):
        files[project.root / releases.RECORD] = (staged / releases.RECORD).read_bytes()
    journal.back_up(project.root, files, project.workspace.backups)
    changed = session.finish(project, files)
    if pull := Pull.stopped_in(project.root):
        pull.resolve(changed)
    remove(staged)
    console.note(f"Your pin stays at {project.pin.name}.")
    return UpgradeReport(waiting.files, waiting.patches, True, changed, report.dropped)
