"""`invoke build`: everything from pin to smoke-tested stage, doing only what is out of date."""

from dataclasses import dataclass

from llama_suffix import console
from llama_suffix.build import stage
from llama_suffix.build.plan import Plan
from llama_suffix.build.profile import load_profile
from llama_suffix.config import Pin, SourceKind
from llama_suffix.project import Project
from llama_suffix.series.sync import sync
from llama_suffix.series.worktree import WorkTree


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    profile: str | None = None
    source: SourceKind | None = None
    jobs: int | None = None


def build(project: Project, request: BuildRequest) -> stage.Stage:
    profile = load_profile(project, request.profile)
    with project.workspace.lock():
        applied, contents = sync(project, request.source)
        return _stage_for(Plan(project, project.workspace, project.pin, profile, applied, contents), request)


def build_stock(project: Project, pin: Pin, profile: str) -> stage.Stage:
    """The unpatched pin, built like the patched one in a workspace of its own."""
    from llama_suffix.series.apply import apply_stock

    workspace = project.workspace.nested("stock")
    chosen = load_profile(project, profile)
    with workspace.lock():
        tree = WorkTree(workspace.tree)
        applied = apply_stock(tree, pin)
        return _stage_for(Plan(project, workspace, pin, chosen, applied, tree.contents()), BuildRequest())


def _stage_for(plan: Plan, request: BuildRequest) -> stage.Stage:
    inputs = plan.inputs
    result = stage.built_from(plan.workspace, plan.profile.name, inputs)
    if result:
        console.note("The stage is up to date.")
    else:
        from llama_suffix.build.make import make_stage  # NumPy and requests load slowly

        result = make_stage(plan, request.jobs)
    stage.select(plan.workspace, result, inputs)
    return result
