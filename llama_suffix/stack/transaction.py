"""The one way to change the pin or the patches: lock, read, run the steps, check, and write.

It can stop for the user and go on. The project's files change only at its very end, all together.
"""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import INTERRUPTED, PROGRAM, Failure
from llama_suffix.core.files import appearing, remove, scratch_folder, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.journal import Files, content_of
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.reading import Stored, load_json
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.apply import Exported, apply
from llama_suffix.series.carried import Record, read_items
from llama_suffix.series.change import describe
from llama_suffix.series.compose import load_templates
from llama_suffix.series.patch_folder import generators_in, series_hash
from llama_suffix.series.render import Templates
from llama_suffix.series.stored import config_files, format_stack, groups_file, read_stack, stack_files
from llama_suffix.series.worktree import WorkTree
from llama_suffix.stack.compile_check import compile_check, corrected_tip
from llama_suffix.stack.merge import Merger, SeriesDoesNotFit
from llama_suffix.stack.merge_tree import MergeTree
from llama_suffix.stack.retirement import Retirement
from llama_suffix.stack.steps import Progress, Step
from llama_suffix.upstream import remote

# How a stopped transaction goes on: with what the user has resolved, or without what it stopped at.
Going = Literal["continue", "skip"]

_ALL_PATCHES = "carried/ or patches/"
_HOW_TO_GO_ON = {
    "conflict": "Resolve it in {tree}, then run `{command} --continue`. `{command} --skip` leaves that patch out",
    "missing anchor": "Compare with {tree}, correct the anchor in {templates}, then run `{command} --continue`",
    "different version": "`{command} --skip` takes that version in place of yours. `{command} --continue` merges both",
}
_AFTER_A_FAILED_CHECK = "Correct the code in {tree}, or generated code in {templates}, then run `{command} --continue`"


class State(Stored):
    """Enough to go on after a stop or a kill."""

    format_name: ClassVar[str] = "stopped command"
    version: Literal[2] = 2
    command: str
    read: dict[str, str]  # a fingerprint of each thing that the result is made from, by its name in messages
    check: bool = False  # whether to compile
    was_continued: bool = False  # the commits so far may then hold the user's work
    old_base: str = ""  # empty unless it has steps
    old_tip: str = ""
    progress: Progress = Field(default_factory=lambda: Progress(base="", tip="", steps=[]))
    records: dict[str, Record] = Field(default_factory=dict)  # of the items that are added or updated


@dataclass
class Transaction:
    project: Project
    state: State
    workspace: Workspace
    tests: list[str] = field(default_factory=list)
    check_seconds: float = 0
    rendered_from: Files = field(default_factory=dict)  # the templates, which may be corrected only during a stop

    @classmethod
    @contextmanager
    def begin(cls, project: Project, command: str, *, merges: bool = True) -> Iterator[Self]:
        """One that `merges` makes new commits, so the user's own work in the work tree would be left behind."""
        with editing(project) as project:
            if merges:
                WorkTree(project.workspace.tree).require_no_own_work()
            self = cls(project, State(command=command, read=cls._read(project)), project.workspace.nested("rebase"))
            self.rendered_from = _generators(project.resource("templates"))
            yield self

    @classmethod
    @contextmanager
    def stopped(cls, project: Project, command: str) -> Iterator[Self]:
        with project.locked() as project:
            if project.workspace.stopped_command() != command:
                project.workspace.require_no_rebase()
                raise Failure(f"No {command} is in progress.", f"`{PROGRAM} {command} --help` says how to start one.")
            self = cls(project, load_json(State, project.workspace.rebase_state), project.workspace.nested("rebase"))
            self.tree.open()
            yield self

    @classmethod
    @contextmanager
    def trial(cls, project: Project) -> Iterator[Self]:
        """In a temporary folder, which knows the remembered resolutions. It is merged, and never written."""
        remembered = Path(".git", "rr-cache")
        with scratch_folder() as folder:
            self = cls(project, State(command="rebase", read={}), Workspace(folder))
            if (known := project.workspace.nested("rebase").tree / remembered).exists():
                shutil.copytree(known, self.tree.path / remembered)
            yield self

    @property
    def tree(self) -> MergeTree:
        return MergeTree(self.workspace.tree)

    @property
    def templates(self) -> Templates:
        return load_templates(self._resource("patches"), self._resource("templates"))

    @property
    def new_pin(self) -> Pin:
        moved = self.state.progress.moved
        return moved.pin_after(self.project.pin) if moved else self.project.pin

    @property
    def dropped(self) -> list[str]:
        """An item that is gone as a whole is listed by its name."""
        progress = self.state.progress
        left = {each.item for each in describe(self.tree.repo, f"{progress.base}..{progress.tip}").values()}
        of_items = (f"{item}: {subject}" if item in left else item for item, subject in progress.dropped if item)
        return [*dict.fromkeys(of_items), *(subject for item, subject in progress.dropped if not item)]

    def plan(self, base: str, old_tip: str, steps: Sequence[Step], *, check: bool) -> None:
        """The steps start at `base`, on which the patches now end in `old_tip`. From here on it is in progress."""
        state = self.state
        state.old_base, state.old_tip, state.check = base, old_tip, check
        state.progress = Progress(base=base, tip=base, steps=list(steps))
        remove(self._templates_before)
        with appearing(self._templates_before) as draft:
            shutil.copytree(self.project.resource("templates"), draft)
        self._save()

    def merge(self, going: Going | None = None, *, check: bool = True) -> None:
        """Run the steps that are left, and check the result."""
        command, progress = f"{PROGRAM} {self.state.command}", self.state.progress
        self._require_unchanged(self.project)
        if going == "skip" and not (progress.conflicted or progress.disputed):
            raise Failure(
                "It did not stop at a patch that can be skipped.", f"Run `{command} --continue` or `{command} --abort`."
            )
        if not self.tree.repo.resolve(progress.tip):
            raise Failure(f"The commits in {self.tree.path} are gone.", f"Run `{command} --abort`, and start again.")
        self.state.check &= check
        self.rendered_from = _generators(self.templates.folder)
        try:
            if going:
                self._take_users_work(going)
            self._run_steps()
            self._check()
        except KeyboardInterrupt:
            next_step = f"Run `{command} --continue` or `{command} --abort`."
            raise Failure("Interrupted.", next_step, exit_code=INTERRUPTED) from None
        except SeriesDoesNotFit as stop:
            how = _HOW_TO_GO_ON.get(stop.kind, _AFTER_A_FAILED_CHECK) + ", and `{command} --abort` restores everything."
            stop.next_step = how.format(tree=self.tree.path, templates=self.templates.folder, command=command)
            raise

    def write_merged(self) -> list[Path]:
        progress = self.state.progress
        return self.write(self.tree.repo, progress.base, progress.tip)

    def write(self, repo: Repo, base: str, tip: str, exported: str | None = None) -> list[Path]:
        """Make those commits the patches, and put them into the work tree. Returns the files that changed."""
        project, state, moved = self.project, self.state, self.state.progress.moved
        stack = format_stack(project, repo, base, tip)
        again = f"Run `{PROGRAM} {state.command}{' --continue' * bool(state.old_base)}`"
        if state.old_base and (own := WorkTree(project.workspace.tree).pending_work()):
            raise Failure(
                f"The work tree {project.workspace.tree} has {own}, so nothing was written.",
                f"{again} after `{PROGRAM} apply --force` has set that aside. Or abort, export it, and start again.",
            )
        if self.rendered_from != _generators(self.templates.folder):
            raise Failure("A template was saved meanwhile, so nothing was written.", f"{again} to take it in.")
        if exported and repo.resolve("HEAD") != exported:
            raise Failure("A commit was made in the work tree meanwhile, so nothing was written.", "Export again.")
        if state.progress.in_tree and self.tree.is_touched():
            raise Failure(
                f"{self.tree.path} was edited while it was being checked, so nothing was written.",
                f"{again} to take your edit into the patches.",
            )
        self._require_unchanged(Project.at(project.root))
        files = self._other_files() | stack_files(project, stack, state.records)
        dropped = [subject for item, subject in state.progress.dropped if not item]
        files |= groups_file(project, self._resource("patches"), dropped)
        files |= config_files(project, self.new_pin) if moved else {}
        # Templates that were corrected for the new base go back with it.
        earlier = self._edited_templates() if state.old_base else {}
        changed = project.journal.write(state.command, {path: content_of(path) for path in earlier} | files, earlier)
        update_work_tree(
            project, moved.source.kind if moved else None, Exported(exported, tip, stack) if exported else None
        )
        return changed

    def abort(self) -> None:
        if self.tree.repo.resolve(self.state.progress.tip):  # unless the user has deleted that tree
            self.tree.check_out(self.state.progress.tip, keep=self.state.was_continued)
        self.project.journal.write(f"{self.state.command} --abort", self._edited_templates())

    def _take_users_work(self, going: Going) -> None:
        progress, self.state.was_continued = self.state.progress, True
        self._save()
        if progress.in_tree:
            progress.tip, progress.in_tree = corrected_tip(self.tree.repo, progress, self.templates), False
            self._save()
            self.tree.move("HEAD", progress.tip)
        else:
            merger = Merger(self.tree, self.templates, progress)
            merger.skip() if going == "skip" else merger.take_answer()
            self._save()

    def _run_steps(self) -> None:
        progress = self.state.progress
        try:
            with self._retirement() as retirement:
                Merger(self.tree, self.templates, progress, retirement).run()
        except SeriesDoesNotFit:
            if not progress.conflicted:
                self.tree.check_out(progress.tip)
            self._save()
            raise

    def _check(self) -> None:
        progress, started = self.state.progress, time.monotonic()
        needs_check = self.state.check and progress.tip != self.state.old_tip
        if needs_check or self.tree.is_touched():
            self._save()
            self.tree.check_out(progress.tip)
        if needs_check:
            progress.in_tree = True
            self._save()
            console.note(f"Merged onto {self.new_pin.name}; compiling what the patches touch ...")
            self.tests = compile_check(self.project, self.workspace, progress.base, progress.tip)
            self.check_seconds = time.monotonic() - started

    @contextmanager
    def _retirement(self) -> Iterator[Retirement | None]:
        """Only where the base moves can upstream have taken a carried item."""
        items, progress = read_items(self.project), self.state.progress
        move = next((step for step in progress.steps if step.action == "move"), progress.moved)
        if not (items and move and progress.steps):
            yield None
            return
        numbers = {item.name: number for item in items if (number := item.record.pull_request)}
        with remote.between(self.project.pin, move.pin_after(self.project.pin), move.source.kind) as span:
            yield Retirement(self.tree.repo, self.state.old_base, move.source.base, numbers, span)

    @classmethod
    def _read(cls, project: Project) -> dict[str, str]:
        stack, pin = read_stack(project), project.pin
        patches = {path.relative_to(project.root).as_posix(): fingerprints.of_bytes([stack[path]]) for path in stack}
        return patches | {"the pin": f"{pin.tag} {pin.commit}", _ALL_PATCHES: series_hash(stack)}

    def _require_unchanged(self, project: Project) -> None:
        now, command = self._read(project) if self.state.read else {}, self.state.command
        if changed := [name for name, before in self.state.read.items() if now.get(name) != before]:
            named = [name for name in changed if name != _ALL_PATCHES] or changed
            again = f"Run `{PROGRAM} {command} --abort`, and start again." if self.state.old_base else "Run it again."
            raise Failure(f"{', '.join(named)} changed after this {command} began, and is kept as it is.", again)

    def _resource(self, name: str) -> Path:
        return self.project.resource(name)

    def _other_files(self) -> Files:
        """What is written beside the pin and the patches."""
        return {}

    def _edited_templates(self) -> Files:
        """As they were at the start."""
        before, own = self._templates_before, self.project.root / "templates"
        names = {path.relative_to(top) for top in (before, own) for path in generators_in(top)}
        files = {own / name: content_of(before / name) for name in names if own.exists() and before.exists()}
        return {path: content for path, content in files.items() if content != content_of(path)}

    @property
    def _templates_before(self) -> Path:
        return self.workspace.root / "templates-before"

    def _save(self) -> None:
        write_atomic(self.workspace.root / "state.json", self.state.model_dump_json(indent=2))


def _generators(templates: Path) -> Files:
    return {path: content_of(path) for path in generators_in(templates)}


@contextmanager
def editing(project: Project) -> Iterator[Project]:
    """The project under its lock, with no command stopped in it."""
    project.require_editable()
    with project.locked() as project:
        project.workspace.require_no_rebase()
        yield project


def update_work_tree(project: Project, kind: SourceKind | None = None, exported: Exported | None = None) -> None:
    """The files are written by now, so whatever keeps the work tree from following them is no failure."""
    tree = WorkTree(project.workspace.tree)
    try:
        apply(project, kind, exported=exported)
    except Failure as error:
        console.warn(f"{error.cause} The patches are written, but the work tree stays behind. {error.next_step}")
    else:
        if own := tree.pending_work():
            console.warn(f"The work tree has {own}. They were saved meanwhile, and are still there.")
