"""`invoke build`: everything from pin to smoke-tested stage, doing only what is out of date."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan, BuildRequest
from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin
from llama_suffix.series.carried import find_item
from llama_suffix.series.sync import sync
from llama_suffix.series.worktree import WorkTree
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.profile import Profile, load_profile


def build(project: Project, request: BuildRequest) -> stage.Stage:
    with project.locked() as project:
        project, profile = request.applied_to(project), load_profile(project, request.profile)
        if request.stock and not profile.graft:
            raise Failure(f"The profile {profile.name} has no use for --stock.", "Add `--profile graft`.")
        without = sorted({find_item(project, name).name for name in request.without})
        is_first = stage.current(project.workspace, profile.name) is None
        tools = _checked_toolchain(project, profile, project.pin, request) if is_first else None  # before a download
        applied, contents = sync(project, request.source)
        plan = BuildPlan(project, project.workspace, project.pin, profile, applied, contents)
        if not without:
            return _stage_for(plan, request, tools)
        from llama_suffix.series.apply import switched_off

        with switched_off(project, applied, without) as reduced:
            contents = WorkTree(project.workspace.tree).contents()
            return _stage_for(replace(plan, applied=reduced, contents=contents), request, tools)


def build_stock(project: Project, pin: Pin, profile: str) -> stage.Stage:
    """The unpatched pin, built like the patched one in a workspace of its own. The cards are not used."""
    from llama_suffix.series.apply import apply_stock

    with project.locked() as project:
        workspace = project.workspace.nested("stock")
        tree = WorkTree(workspace.tree)
        chosen, applied = load_profile(project, profile), apply_stock(tree, pin)
        plan = BuildPlan(project, workspace, pin, chosen, applied, tree.contents())
        return _stage_for(plan, BuildRequest(targets=(), use_cards=False))


def prove_stage(project: Project, folder: Path | None, *, yes: bool) -> dict[str, Any]:
    """The smoke test of a finished stage, which stays as it is. It fails unless every back end was tested."""
    from llama_suffix.build import smoke

    with project.locked() as project:
        found = stage.Stage.at(folder) if folder else stage.current(project.workspace)
        if found is None:
            raise Failure("Nothing has been built yet.", f"Run `{PROGRAM} build`, or name one with --stage.")
        if changed := ", ".join(stage.changed_files(found.path, found.manifest)):
            raise Failure(f"{found.path} differs from its manifest in: {changed}.", "Build or copy it again.")
        patched = bool(found.manifest.smoke["drafters"])
        result = smoke.prove(project, found.path, project.workspace.logs, patched=patched, use_cards=True, yes=yes)
    if "unproven" in result:
        raise Failure(result["unproven"], "Run this on a machine with the card, with a complete stage.")
    return result


def _checked_toolchain(project: Project, profile: Profile, pin: Pin, request: BuildRequest) -> Toolchain:
    from llama_suffix.build.doctor import MachineChecks

    console.note(f"Checking the toolchain for the profile {profile.name} ...")
    return MachineChecks(project, profile, pin, use_cards=request.use_cards).toolchain()


def _stage_for(plan: BuildPlan, request: BuildRequest, tools: Toolchain | None = None) -> stage.Stage:
    inputs = plan.inputs
    result = stage.built_from(plan.workspace, plan.profile.name, inputs)
    if result and request.is_met_by(result.manifest, plan.project):
        console.note("The stage is up to date.")
    else:
        from llama_suffix.build.new_stage import make_stage  # NumPy and requests load slowly

        tools = tools or _checked_toolchain(plan.project, plan.profile, plan.pin, request)
        result = make_stage(plan, tools, request)
        WorkTree(plan.workspace.tree).settle()
    stage.select(plan.workspace, result, inputs, request.stock)
    return result
