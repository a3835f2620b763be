"""From pin and series to the work tree."""

from llama_suffix.core import console
from llama_suffix.core.git import Repo
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.change import format_series
from llama_suffix.series.compose import compose, load_series
from llama_suffix.series.patch_folder import read_series, series_hash
from llama_suffix.series.sync import inputs_of
from llama_suffix.series.worktree import BRANCH, Applied, WorkTree, own_work_failure
from llama_suffix.upstream import source_cache
from llama_suffix.upstream.source import Source


def base_in(tree: WorkTree, pin: Pin, kind: SourceKind | None) -> tuple[Repo, Source]:
    """The tree's repository, holding the pin's source."""
    applied = tree.applied()
    if applied and applied.source.satisfies(pin, kind):
        return tree.open(), applied.source
    source = source_cache.obtain(pin, kind)
    repo = tree.open()
    source_cache.copy_into(source, repo)
    return repo, source


def apply(project: Project, kind: SourceKind | None = None, *, force: bool = False) -> Applied:
    """Put the series into the work tree. The user's own work there stops it, or with `force` is kept under a ref."""
    with project.workspace.lock():
        tree = WorkTree(project.workspace.tree)
        inputs = inputs_of(project)
        repo, source = base_in(tree, project.pin, kind)
        tip = compose(repo, source.base, load_series(project, repo))
        patches = format_series(repo, source.base, tip)
        if list(patches.values()) != list(read_series(project.resource("patches")).values()):
            console.warn(
                f"patches/ differs from what it and the templates give; `{PROGRAM} generate` brings it up to date."
            )
        applied = Applied(source=source, tip=tip, inputs_hash=inputs, series_hash=series_hash(patches))
        _make_room(tree, tip, force=force)
        tree.switch(applied)
        return applied


def apply_stock(tree: WorkTree, pin: Pin) -> Applied:
    """Put the unpatched pin into a tree."""
    _, source = base_in(tree, pin, None)
    applied = Applied(source=source, tip=source.base, inputs_hash="", series_hash="")
    _make_room(tree, source.base, force=True)
    tree.switch(applied)
    return applied


def _make_room(tree: WorkTree, tip: str, *, force: bool) -> None:
    before = tree.applied()
    if before is None or not tree.repo.resolve("HEAD"):
        return
    contents = tree.contents()
    own = tree.own_work(before, contents)
    if not own or (contents.head == tip == tree.repo.resolve(BRANCH) and not contents.edited):
        return
    if not (force or tree.interrupted(before)):
        raise own_work_failure(tree.path, own)
    tree.keep()
