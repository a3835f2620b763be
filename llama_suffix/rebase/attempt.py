"""One attempt to move the series to a tag. It works in a workspace of its own and writes nothing else."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.reading import Strict
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.rebase import upstream_changes
from llama_suffix.rebase.compile_check import compile_check
from llama_suffix.rebase.merge import Merger, Progress, SeriesDoesNotFit
from llama_suffix.series.branch import read_branch, refuse_edits_to_generated
from llama_suffix.series.change import GENERATED_TRAILER
from llama_suffix.series.compose import Series, compose, load_series, load_templates
from llama_suffix.series.patch_folder import read_series, series_hash
from llama_suffix.series.render import AnchorFailure
from llama_suffix.series.worktree import WorkTree
from llama_suffix.upstream import source_cache
from llama_suffix.upstream.source import Source


class State(Strict):
    version: Literal[1] = 1
    series_hash: str  # of patches/ at the start
    old_base: str
    old_tip: str
    source: Source
    commit: str | None
    archive_sha256: str | None
    progress: Progress

    def target(self, project: Project) -> Pin:
        fields = {"tag": self.source.tag, "commit": self.commit, "archive_sha256": self.archive_sha256}
        return project.pin.model_copy(update=fields)


@dataclass(frozen=True)
class RebaseReport:
    old_tag: str
    new_tag: str
    dropped: list[str]
    overlaps: list[str]
    tests: list[str]
    range_diff: str
    upstream_changes: str  # a diffstat of the files that the series patches
    merge_seconds: float
    check_seconds: float


@dataclass
class Attempt:
    project: Project
    workspace: Workspace
    state: State
    save: Callable[[State], None] = lambda _: None
    prepare_seconds: float = 0

    @classmethod
    def prepare(cls, project: Project, workspace: Workspace, target: Pin, kind: SourceKind) -> "Attempt":
        new, old = source_cache.obtain(target, kind), source_cache.obtain_any(project.pin, kind)
        started = time.monotonic()
        repo = Merger.open(workspace.tree)
        for source in (old, new):
            source_cache.copy_into(source, repo)
        repo.run("update-ref", "refs/tags/base", new.base)
        # Applied on its own base first, the series has every blob that a three-way merge needs.
        old_tip = compose(repo, old.base, load_series(project, repo))
        state = State(
            series_hash=series_hash(read_series(project.resource("patches"))),
            old_base=old.base,
            old_tip=old_tip,
            source=new,
            commit=target.commit,
            archive_sha256=target.archive_sha256,
            progress=Progress(base=new.base, tip=new.base, pending=repo.commits(old.base, old_tip)),
        )
        return cls(project, workspace, state, prepare_seconds=time.monotonic() - started)

    @property
    def merger(self) -> Merger:
        templates = load_templates(self.project.resource("patches"), self.project.resource("templates"))
        return Merger(Repo(self.workspace.tree), templates)

    def run(self) -> RebaseReport:
        merger, started = self.merger, time.monotonic()
        repo, base = merger.repo, self.state.source.base
        overlaps = upstream_changes.overlaps(repo, base, merger.templates.options())
        for overlap in overlaps:
            console.warn(overlap)
        try:
            for progress in merger.steps(self.state.progress):
                self._record(progress)
            merged, tip = time.monotonic(), self.state.progress.tip
            console.note(f"Merged onto {self.state.source.tag}; compiling what the series touches ...")
            tests = compile_check(self.project, self.workspace, base, tip)
        except SeriesDoesNotFit as stop:
            stop.cause = f"At {self.state.source.tag}: {stop.cause}\n{self._history(stop.files)}"
            raise
        old_base, old_tip = self.state.old_base, self.state.old_tip
        ranges = (f"{old_base}..{old_tip}", f"{base}..{tip}")
        patched = repo.changed_files(old_base, old_tip)
        return RebaseReport(
            old_tag=self.project.pin.tag,
            new_tag=self.state.source.tag,
            dropped=self.state.progress.dropped,
            overlaps=overlaps,
            tests=tests,
            range_diff=repo.text("range-diff", *ranges) if tip != base and patched else "",
            upstream_changes=repo.text("diff", "--stat=100", old_base, base, "--", *patched) if patched else "",
            merge_seconds=round(self.prepare_seconds + merged - started, 2),
            check_seconds=round(time.monotonic() - merged, 2),
        )

    def take_corrections(self) -> None:
        """After a compile error: fold the user's edits and fixups into the series, and render it again."""
        merger, progress = self.merger, self.state.progress
        repo, base = merger.repo, progress.base
        if progress.conflicted or repo.resolve("HEAD") is None:
            return
        # The merge is unfinished, or a kill left HEAD behind it: the tree is about to be replaced.
        if progress.pending or (repo.resolve("HEAD") != progress.tip and repo.is_ancestor("HEAD", progress.tip)):
            tree = WorkTree(repo.path)
            if tree.contents().edited or not repo.is_ancestor("HEAD", progress.tip):
                tree.keep()
            return
        repo.run("add", "--all")
        for name in repo.lines("diff", "--cached", "--name-only", "--no-renames"):
            self._commit_correction(repo, name)
        changes = read_branch(repo, base, "HEAD")
        refuse_edits_to_generated(changes, read_branch(repo, base, progress.tip))
        try:
            tip = compose(repo, base, Series(changes, merger.templates))
        except AnchorFailure as error:
            raise SeriesDoesNotFit("missing anchor", "generated", [error.file], f"  {error.cause}") from None
        self._record(progress.model_copy(update={"tip": tip}))

    def _commit_correction(self, repo: Repo, name: str) -> None:
        """An uncommitted edit goes to the last plain patch that touches its file."""
        plain = ("--invert-grep", f"--grep=^{GENERATED_TRAILER}")
        subject = repo.text("log", "-1", "--format=%s", *plain, f"{self.state.source.base}..HEAD", "--", name)
        if not subject:
            raise Failure(
                f"{name} is edited, but no hand-written patch touches it.",
                f"If it holds generated code, edit templates/ and undo this edit; else commit it in {repo.path}.",
            )
        repo.run("commit", "--quiet", "--no-verify", "-m", f"fixup! {subject}", "--", name)

    def _record(self, progress: Progress) -> None:
        self.state = self.state.model_copy(update={"progress": progress})
        self.save(self.state)

    def _history(self, files: list[str]) -> str:
        repo = self.merger.repo
        theirs = upstream_changes.related_upstream_files(repo, self.state.source.base, files)
        from_git = self.state.source.kind == "git"
        target = self.state.target(self.project)
        commits = upstream_changes.commits_touching(self.project.pin, target, theirs) if from_git else None
        if commits is None:
            return "Upstream's history is not available, so the commits that changed this cannot be listed."
        return "\n  ".join([f"Upstream commits that touched {', '.join(theirs)}:", *(commits or ["none"])])
