"""Finds drift between the templates, the patch files and the work tree, and changes none of them."""

from llama_suffix.core.errors import PROGRAM
from llama_suffix.core.git import AUTHOR_EMAIL
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.series.apply import base_in
from llama_suffix.series.compose import compose, load_series, patch_name
from llama_suffix.series.patch_folder import read_groups
from llama_suffix.series.stored import format_stack, read_stack
from llama_suffix.series.worktree import WorkTree


def find_drift(project: Project, kind: SourceKind | None) -> list[str]:
    if project.journal.is_unfinished:
        return ["an interrupted command left its changes unfinished: run that command again"]
    with project.locked() as project:
        tree = WorkTree(project.workspace.tree)
        repo, source = base_in(tree, project.pin, kind)
        series = load_series(project, repo)
        fresh = format_stack(project, repo, source.base, compose(repo, source.base, series))
        own = tree.pending_work()
    origins = {change.name: f"templates/{change.template}" for change in series.changes if change.template}
    differing = [patch_name(project, path) for path, patch in read_stack(project).items() if fresh.get(path) != patch]
    drift = [f"{name} differs from {origins.get(name, 'its export')}: run `{PROGRAM} generate`" for name in differing]
    listed = [subject for group in read_groups(project.resource("patches")) for subject in group.patches]
    in_series = [change for change in series.changes if not change.item]
    drift += [
        f"{change.name} does not say why it exists: give its commit a body"
        for change in in_series
        if not change.body and (change.subject in listed or change.email == AUTHOR_EMAIL)
    ]
    used = {change.template for change in in_series}
    drift += [
        f"templates/{name} is not in the series: run `{PROGRAM} generate`, or delete it"
        for name in series.templates.names()
        if name not in used
    ]
    subjects = {series.templates.spec(each.template).subject if each.template else each.subject for each in in_series}
    drift += [
        f"groups.toml lists {subject!r}, which no patch has as its subject"
        for subject in listed
        if subject not in subjects
    ]
    return drift + ([f"the work tree has {own}: commit, and run `{PROGRAM} export`"] if own else [])
