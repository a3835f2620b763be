"""Brings the work tree up to date for a build, at almost no cost when it already is."""

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.series.patch_folder import inputs_hash
from llama_suffix.series.worktree import Applied, Contents, WorkTree


def sync(project: Project, kind: SourceKind | None) -> tuple[Applied, Contents]:
    """Apply the series if it changed, unless the user's own work is in the tree: that is then what gets built."""
    tree = WorkTree(project.workspace.tree)
    applied = tree.applied()
    if applied and not tree.interrupted(applied) and applied.source.satisfies(project.pin, kind):
        contents = tree.contents()
        if applied.inputs_hash == inputs_hash(project):
            return applied, contents
        if own := tree.own_work(applied, contents):
            console.warn(
                f"The patches or templates changed, but the work tree has {own}, so it is built as it is. "
                f"`{PROGRAM} export` saves commits as patches, and `{PROGRAM} apply --force` sets that work aside."
            )
            return applied, contents

    from llama_suffix.series.apply import apply  # Jinja and requests load slowly

    return apply(project, kind), tree.contents()
