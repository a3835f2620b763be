"""Finds drift between the templates, patches/ and the work tree, and changes none of them."""

from llama_suffix.core import journal
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.series.apply import base_in
from llama_suffix.series.change import format_series
from llama_suffix.series.compose import compose, load_series
from llama_suffix.series.patch_folder import read_groups, read_series
from llama_suffix.series.worktree import WorkTree


def find_drift(project: Project, kind: SourceKind | None) -> list[str]:
    if journal.is_unfinished(project.root):
        return ["an interrupted command left its changes unfinished: run that command again"]
    folder = project.resource("patches")
    with project.workspace.lock():
        tree = WorkTree(project.workspace.tree)
        repo, source = base_in(tree, project.pin, kind)
        series = load_series(project, repo)
        fresh = format_series(repo, source.base, compose(repo, source.base, series))
        own = tree.pending_work()
    stored = read_series(folder)
    drift = [
        f"{change.name} differs from {f'templates/{change.template}' if change.template else 'its export'}: "
        f"run `{PROGRAM} generate`"
        for change in series.changes
        if fresh.get(change.name) != stored[change.name]
    ]
    drift += [
        f"{change.name} does not say why it exists: give its commit a body"
        for change in series.changes
        if not change.body
    ]
    used = {change.template for change in series.changes}
    drift += [
        f"templates/{name} is not in the series: run `{PROGRAM} generate`, or delete it"
        for name in series.templates.names()
        if name not in used
    ]
    subjects = {change.subject for change in series.changes}
    drift += [
        f"groups.toml lists {subject!r}, which no patch has as its subject"
        for group in read_groups(folder)
        for subject in group.patches
        if subject not in subjects
    ]
    return drift + ([f"the work tree has {own}: commit, and run `{PROGRAM} export`"] if own else [])
