"""From pin and series to the work tree."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.hints import typed
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.carried import Item
from llama_suffix.series.compose import DoesNotApply, compose, load_series
from llama_suffix.series.patch_folder import inputs_hash, series_hash
from llama_suffix.series.render import AnchorFailure
from llama_suffix.series.stored import Stack, format_stack, read_stack
from llama_suffix.series.worktree import Applied, WorkTree
from llama_suffix.upstream import source_cache
from llama_suffix.upstream.source import Source


class Exported(NamedTuple):
    head: str  # the user's last commit
    tip: str  # what it has become
    stack: Stack


def base_in(tree: WorkTree, pin: Pin, kind: SourceKind | None) -> tuple[Repo, Source]:
    """The tree's repository, holding the pin's source."""
    applied = tree.applied()
    if applied and applied.source.satisfies(pin, kind):
        return tree.open(), applied.source
    source = source_cache.obtain(pin, kind)
    repo = tree.open()
    source_cache.copy_into(source, repo)
    return repo, source


def apply(
    project: Project, kind: SourceKind | None = None, *, force: bool = False, exported: Exported | None = None
) -> Applied:
    """Put the series into the work tree, as `WorkTree.switch` does."""
    with project.locked() as project:
        tree, inputs = WorkTree(project.workspace.tree), inputs_hash(project)
        repo, source = base_in(tree, project.pin, kind)
        if exported and exported.stack == read_stack(project):
            _, tip, stack = exported
        else:
            try:
                tip = compose(repo, source.base, load_series(project, repo))
            except DoesNotApply as failure:
                rebase = typed("rebase", onto=project.pin.tag or project.pin.commit)
                failure.next_step += f" If you changed the pin yourself, restore it and run `{rebase}`."
                raise
            stack = format_stack(project, repo, source.base, tip)
        if list(stack.values()) != list(read_stack(project).values()):
            console.warn(
                f"The patch files differ from what they and the templates give; `{PROGRAM} generate` updates them."
            )
        folders = dict.fromkeys(path.parent for path in stack if path.parent != project.resource("patches"))
        carried = [Item(folder).name for folder in folders]
        applied = Applied(source=source, tip=tip, inputs_hash=inputs, series_hash=series_hash(stack), carried=carried)
        tree.switch(applied, force=force, exported=exported.head if exported else None)
        return applied


@contextmanager
def switched_off(project: Project, whole: Applied, items: Sequence[str]) -> Iterator[Applied]:
    """The work tree, which holds `whole`, without some carried items for the length of the block."""
    tree = WorkTree(project.workspace.tree)
    tree.require_no_own_work()
    series = load_series(project, tree.repo)
    try:
        kept = [change for change in series.changes if change.item not in items]
        tip = compose(tree.repo, whole.source.base, replace(series, changes=kept))
    except (DoesNotApply, AnchorFailure) as error:
        drops = " and ".join(f"`{typed('carry', drop=item)}`" for item in items)
        raise Failure(
            f"Without {', '.join(items)}, {error.cause}",
            f"Switch off the items that build on it too. Or resolve the conflict for good, with {drops}.",
        ) from None
    reduced = Applied(
        source=whole.source,
        tip=tip,
        inputs_hash="",  # so that after a kill, the next command applies everything again
        series_hash=fingerprints.of_values(whole.series_hash, sorted(items)),
        carried=[name for name in whole.carried if name not in items],
        without=list(items),
    )
    tree.switch(reduced)
    try:
        yield reduced
    finally:
        tree.switch(whole, force=True)  # the user may have gone on editing during the build


def apply_stock(tree: WorkTree, pin: Pin) -> Applied:
    """Put the unpatched pin into a tree."""
    _, source = base_in(tree, pin, None)
    applied = Applied(source=source, tip=source.base, inputs_hash="", series_hash="")
    tree.switch(applied, force=True)
    return applied
