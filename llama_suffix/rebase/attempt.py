"""One attempt to merge the fork's patches and check them. It writes only in a workspace of its own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from llama_suffix.core import console
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.reading import Strict
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.rebase import upstream_changes
from llama_suffix.rebase.compile_check import compile_check
from llama_suffix.rebase.corrections import corrected_tip
from llama_suffix.rebase.merge import Merger, Progress, SeriesDoesNotFit
from llama_suffix.rebase.retirement import Retirement
from llama_suffix.series.carried import Record, read_items
from llama_suffix.series.change import describe
from llama_suffix.series.compose import compose, load_series, load_templates
from llama_suffix.series.patch_folder import series_hash
from llama_suffix.series.render import Templates
from llama_suffix.series.stored import read_stack
from llama_suffix.series.worktree import WorkTree
from llama_suffix.upstream import remote, source_cache
from llama_suffix.upstream.source import Source

Command = Literal["rebase", "carry", "upgrade"]


class State(Strict):
    version: Literal[1] = 1
    command: Command = "rebase"
    check: bool = True  # whether to compile
    series_hash: str  # of the patch files at the start
    old_base: str
    old_tip: str
    source: Source
    commit: str | None
    archive_sha256: str | None
    described: str | None = None
    progress: Progress
    records: dict[str, Record] = Field(default_factory=dict)  # of the items that `carry` adds or updates

    @classmethod
    def at_the_pin(cls, project: Project, source: Source, old_tip: str, progress: Progress, **more: object) -> "State":
        proofs = project.pin.model_dump(include={"commit", "archive_sha256", "described"})
        before = {"series_hash": series_hash(read_stack(project)), "old_base": source.base, "old_tip": old_tip}
        return cls.model_validate({"source": source, "progress": progress} | proofs | before | more)

    def target(self, project: Project) -> Pin:
        fields = self.model_dump(include={"commit", "archive_sha256", "described"})
        return project.pin.model_copy(update=fields | {"tag": self.source.tag})


@dataclass(frozen=True)
class RebaseReport:
    old_tag: str  # of a pin with no tag, its name
    new_tag: str
    dropped: list[str]
    retired: list[str]  # those of the dropped patches that are generated, and come back where they are needed
    returned: list[str]
    changed: list[str]  # those that add or remove other lines than before
    patches: int
    overlaps: list[str]
    tests: list[str]
    range_diff: str
    upstream_changes: str  # a diffstat of the files that the fork patches
    merge_seconds: float
    check_seconds: float


def open_tree(workspace: Workspace, *sources: Source) -> Repo:
    """The workspace's repository, with these sources. The last is the base."""
    repo = Merger.open(workspace.tree)
    for source in sources:
        source_cache.copy_into(source, repo)
    repo.run("update-ref", "refs/tags/base", sources[-1].base)
    return repo


def _essences(repo: Repo, base: str, tip: str) -> dict[str, list[str]]:
    """Of the patches with each subject. A retired patch has none."""
    found: dict[str, list[str]] = {}
    for commit, change in describe(repo, f"{base}..{tip}").items():
        diff = repo.run("diff-tree", "-p", "--binary", "--histogram", f"{commit}^", commit)
        found.setdefault(change.subject, []).extend([replace(change, diffs=(diff,)).essence] if diff else [])
    return found


@dataclass
class Attempt:
    project: Project
    workspace: Workspace
    state: State
    save: Callable[[State], None] = lambda _: None
    prepare_seconds: float = 0
    definitions: Path | None = None  # a folder whose templates and groups are used in place of the project's

    @classmethod
    def prepare(cls, project: Project, workspace: Workspace, target: Pin, kind: SourceKind) -> "Attempt":
        """To move everything to another pin."""
        new, old = source_cache.obtain(target, kind), source_cache.obtain_any(project.pin, kind)
        started = time.monotonic()
        repo = open_tree(workspace, old, new)
        # Applied on their own base first, the patches have every blob that a three-way merge needs.
        old_tip = compose(repo, old.base, load_series(project, repo))
        progress = Progress(base=new.base, tip=new.base, pending=repo.commits(old.base, old_tip))
        proofs = target.model_dump(include={"commit", "archive_sha256", "described"})
        state = State.at_the_pin(project, new, old_tip, progress, old_base=old.base, **proofs)
        return cls(project, workspace, state, prepare_seconds=time.monotonic() - started)

    @property
    def repo(self) -> Repo:
        return Repo(self.workspace.tree)

    @property
    def target(self) -> Pin:
        return self.state.target(self.project)

    @property
    def templates(self) -> Templates:
        return load_templates(self.resource("patches"), self.resource("templates"))

    def resource(self, name: str) -> Path:
        is_replaced = self.definitions and (self.definitions / name).exists()
        return self.definitions / name if self.definitions and is_replaced else self.project.resource(name)

    def run(self) -> RebaseReport:
        repo, base, started = self.repo, self.state.source.base, time.monotonic()
        overlaps = upstream_changes.overlaps(repo, base, self.templates.options())
        for overlap in overlaps:
            console.warn(overlap)
        try:
            with self._retirement() as retirement:
                for progress in Merger(repo, self.templates, retirement, keeps_retired=True).steps(self.state.progress):
                    self._record(progress)
            merged, tip, tests = time.monotonic(), self.state.progress.tip, []
            if self.state.check:
                console.note(f"Merged onto {self.target.name}; compiling what the patches touch ...")
                tests = compile_check(self.project, self.workspace, base, tip)
        except SeriesDoesNotFit as stop:
            if self.state.command == "rebase":
                stop.cause = f"At {self.target.name}: {stop.cause}\n{self._history(stop.files)}"
            raise
        old_base, old_tip = self.state.old_base, self.state.old_tip
        ranges = (f"{old_base}..{old_tip}", f"{base}..{tip}")
        patched = repo.changed_files(old_base, old_tip)
        before, after = _essences(repo, old_base, old_tip), _essences(repo, base, tip)
        differing = [subject for subject in after if before.get(subject, after[subject]) != after[subject]]
        retired = [subject for subject in differing if not after[subject]]
        return RebaseReport(
            old_tag=self.project.pin.name,
            new_tag=self.target.name,
            dropped=self._dropped() + retired,
            retired=retired,
            returned=[subject for subject in differing if not before[subject]],
            changed=[subject for subject in differing if before[subject] and after[subject]],
            patches=sum(map(len, after.values())),
            overlaps=overlaps,
            tests=tests,
            range_diff=repo.text("range-diff", "--creation-factor=200", *ranges) if tip != base and patched else "",
            upstream_changes=repo.text("diff", "--stat=100", old_base, base, "--", *patched) if patched else "",
            merge_seconds=round(self.prepare_seconds + merged - started, 2),
            check_seconds=round(time.monotonic() - merged, 2),
        )

    def take_corrections(self) -> None:
        """After a compile error, what the user changed in the tree goes into the patches."""
        repo, progress = self.repo, self.state.progress
        if progress.conflicted or repo.resolve("HEAD") is None:
            return
        # The merge is unfinished, or a kill left HEAD behind it: the tree is about to be replaced.
        if progress.pending or (repo.resolve("HEAD") != progress.tip and repo.is_ancestor("HEAD", progress.tip)):
            self.keep_edits()
        else:
            self._record(progress.model_copy(update={"tip": corrected_tip(repo, progress, self.templates)}))

    def skip(self) -> None:
        self.keep_edits()
        self._record(Merger(self.repo, self.templates).skip(self.state.progress))

    def keep_edits(self) -> None:
        tree = WorkTree(self.workspace.tree)
        if tree.repo.resolve("HEAD") and (
            tree.contents().edited or not tree.repo.is_ancestor("HEAD", self.state.progress.tip)
        ):
            tree.keep()

    @contextmanager
    def _retirement(self) -> Iterator[Retirement | None]:
        items, state = read_items(self.project), self.state
        if not (items and state.command == "rebase" and state.progress.pending):
            yield None
            return
        numbers = {item.name: number for item in items if (number := item.record.pull_request)}
        with remote.between(self.project.pin, self.target, state.source.kind) as span:
            yield Retirement(self.repo, state.old_base, state.source.base, numbers, span)

    def _dropped(self) -> list[str]:
        """An item that is gone as a whole is listed by its name."""
        progress = self.state.progress
        left = {each.item for each in describe(self.repo, f"{progress.base}..{progress.tip}").values()}
        retired = dict.fromkeys(f"{item}: {subject}" if item in left else item for item, subject in progress.retired)
        return [*retired, *progress.dropped]

    def _record(self, progress: Progress) -> None:
        self.state = self.state.model_copy(update={"progress": progress})
        self.save(self.state)

    def _history(self, files: list[str]) -> str:
        theirs = upstream_changes.related_upstream_files(self.repo, self.state.source.base, files)
        commits = upstream_changes.commits_touching(self.project.pin, self.target, self.state.source.kind, theirs)
        if commits is None:
            return "Upstream's history is not available, so the commits that changed this cannot be listed."
        return "\n  ".join([f"Upstream commits that touched {', '.join(theirs)}:", *(commits or ["none"])])
