"""`upgrade`: a transaction that also brings new templates, profiles and definitions. They wait in the work folder."""

import tempfile
import tomllib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import remove, rename, write_atomic
from llama_suffix.core.journal import Files
from llama_suffix.core.project import CONFIG, Project
from llama_suffix.core.reading import Stored, load_json
from llama_suffix.core.settings import SourceKind
from llama_suffix.series.compose import commit_each, load_series
from llama_suffix.stack import releases, three_way
from llama_suffix.stack.merge_tree import show_hunks, unresolved
from llama_suffix.stack.pull import Pull
from llama_suffix.stack.steps import Pick
from llama_suffix.stack.three_way import CONFLICT, read_definitions
from llama_suffix.stack.transaction import Going, Transaction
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


class _Waiting(Stored):
    """Kept beside the merged files."""

    version: Literal[1] = 1
    files: dict[str, str]
    patches: dict[str, str]
    project: str  # fingerprints of the project's files at the start, and of the merged ones
    merged: str


@dataclass(frozen=True)
class _Plan:
    read: str  # the fingerprint of the project's definitions, from before they were merged
    old: releases.Release
    new: releases.Release
    definitions: releases.Release
    patches: list[three_way.Patch]
    report: UpgradeReport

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
        read, ours = _fingerprint(project.root), three_way.series_in(project.resource("patches"))
        patches = three_way.match_up(three_way.series_of(old), ours, three_way.series_of(new))
        definitions, actions = three_way.merge_definitions(project.root, old, new)
        report = UpgradeReport(actions, {patch.subject: patch.action for patch in patches if patch.action})
        return cls(read, old, new, definitions, patches, report)


class Upgrade(Transaction):
    def prepare(self, plan: _Plan, kind: SourceKind | None, *, check: bool) -> None:
        project, source = self.project, source_cache.obtain(self.project.pin, kind)
        new_source, repo = _source_of(project, plan.new, source), self.tree.open(source)

        def commits_of(release: releases.Release) -> three_way.Commits:
            own = _source_of(project, release, source)
            source_cache.copy_into(own, repo)
            return commit_each(repo, own.base, three_way.series_of(release))

        ours = commit_each(repo, source.base, load_series(project, repo).changes)
        carried = [Pick(commit=commit) for change, commit in ours.items() if change.item]
        steps = three_way.upgrade_steps(
            repo, plan.patches, cache(lambda: commits_of(plan.old)), ours, commits_of(plan.new)
        )
        # The release's own series on its own pin is known to compile.
        is_as_released = (
            new_source == source
            and not carried
            and all(patch.is_as_released for patch in plan.patches)
            and all(plan.new.get(name) == content for name, content in plan.definitions.items() if _makes_code(name))
        )
        self._put_staged_away()
        for name, content in (plan.definitions | {releases.RECORD: releases.record_of(plan.new)}).items():
            write_atomic(self._staged / name, content)
        report, merged = plan.report, _fingerprint(self._staged)
        waiting = _Waiting(files=report.files, patches=report.patches, project=plan.read, merged=merged)
        write_atomic(self._staged / "plan.json", waiting.model_dump_json(indent=2))
        self.plan(
            source.base, [source.base, *ours.values()][-1], [*carried, *steps], check=check and not is_as_released
        )

    def finish(self, going: Going | None = None, *, check: bool = True) -> UpgradeReport:
        staged, waiting = self._staged, self._waiting
        if conflicts := unresolved(staged, [name for name, action in waiting.files.items() if action == CONFLICT]):
            raise Failure(
                f"Your edits conflict with the release's:\n{show_hunks(staged, conflicts)}",
                f"Resolve that in {staged}, then run `{PROGRAM} upgrade --continue`. "
                f"Your project is unchanged so far, and `{PROGRAM} upgrade --abort` leaves it so.",
            )
        self.merge(going, check=check)
        written, changed = _fingerprint(staged), self.write_merged()
        if pull := Pull.stopped_in(self.project.root):
            pull.resolve(changed)
        self._put_staged_away(written)
        console.note(f"Your pin stays at {self.project.pin.name}.")
        return UpgradeReport(waiting.files, waiting.patches, True, changed, self.dropped)

    def abort(self) -> None:
        super().abort()
        if pull := Pull.stopped_in(self.project.root):
            pull.restore(self.project)
        self._put_staged_away()

    def _put_staged_away(self, written: str | None = None) -> None:
        staged, backups = self._staged, self.project.workspace.backups
        if (staged / "plan.json").exists() and _fingerprint(staged) not in (self._waiting.merged, written):
            backups.mkdir(exist_ok=True)
            kept = Path(tempfile.mkdtemp(prefix="upgrade-", dir=backups)) / "edited"
            console.warn(f"Your edits to the merged files are kept in {kept}")
            rename(staged, kept)
        remove(staged)

    @property
    def _staged(self) -> Path:
        return self.workspace.root / "upgrade"

    @property
    def _waiting(self) -> _Waiting:
        return load_json(_Waiting, self._staged / "plan.json")

    def _resource(self, name: str) -> Path:
        return self._staged / name if (self._staged / name).exists() else self.project.resource(name)

    def _require_unchanged(self, project: Project) -> None:
        super()._require_unchanged(project)
        if self._waiting.project != _fingerprint(project.root):
            raise Failure(
                "The project's templates, profiles or definitions changed after this upgrade began, and are kept.",
                f"Undo that, and make the edit in {self._staged}. Or run `{PROGRAM} upgrade --abort`, and start again.",
            )

    def _other_files(self) -> Files:
        root = self.project.root
        files: Files = {root / name: None for name in read_definitions(root)}
        files |= {root / name: content for name, content in read_definitions(self._staged).items()}
        if not releases.is_clone(root):
            files[root / releases.RECORD] = (self._staged / releases.RECORD).read_bytes()
        return files

    def _edited_templates(self) -> Files:
        return {}  # corrections are made in the staged ones


def preview(project: Project) -> UpgradeReport:
    return _Plan.of(project).report


def start(
    project: Project, agree: Callable[[UpgradeReport], None], *, kind: SourceKind | None = None, check: bool = True
) -> UpgradeReport:
    """`agree` sees the plan before anything is done, and raises to refuse it. A pull needs no second consent."""
    with project.workspace.lock(), ExitStack() as unless_begun:
        project.journal.finish()
        project.workspace.require_no_rebase()
        if pull := Pull.stopped_in(project.root):
            pull.put_back(project)
            unless_begun.callback(pull.restore, project)
        with Upgrade.begin(project, "upgrade") as upgrade:
            if pull:
                plan = _Plan.between(project, pull.release(pull.base), pull.release(pull.pulled))
            elif (plan := _Plan.of(project)).report.is_empty:
                if releases.changed_since(project):  # the user has made the same changes, and `status` should know
                    write_atomic(project.root / releases.RECORD, releases.record_of(plan.new))
                return plan.report
            else:
                agree(plan.report)
            upgrade.prepare(plan, kind, check=check)
            unless_begun.pop_all()
            return upgrade.finish()


def resume(project: Project, going: Going = "continue", *, check: bool = True) -> UpgradeReport:
    with Upgrade.stopped(project, "upgrade") as upgrade:
        return upgrade.finish(going, check=check)


def _makes_code(name: str) -> bool:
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


def _fingerprint(root: Path) -> str:
    return fingerprints.of_values(read_definitions(root))
