"""`invoke build`: everything from pin to smoke-tested stage, doing only what is out of date."""

from collections.abc import Sequence
from dataclasses import replace

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan, with_flags
from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import again
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.carried import find_item
from llama_suffix.series.sync import sync
from llama_suffix.series.worktree import WorkTree
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.profile import load_profile


def build(
    project: Project,
    source: SourceKind | None = None,
    *,
    stock: str | None = None,
    without: Sequence[str] = (),
    recheck: bool = False,
    use_cards: bool = True,
    yes: bool = False,
    **settings: object,
) -> stage.Stage:
    """`settings` take the place of those under [build], and `stock` that of graft.stock."""
    with project.locked() as project:
        project = with_flags(project, build=settings, graft={"stock": stock})
        tools = Toolchain(project, load_profile(project))
        if stock and not tools.profile.graft:
            raise Failure(f"The profile {tools.profile.name} has no use for --stock.", f"Run {again(profile='graft')}.")
        without = sorted({find_item(project, name).name for name in without})
        if is_first := stage.current(project.workspace, tools.profile.name) is None:
            _check_machine(tools, use_cards)  # before a download
        plan = BuildPlan(tools, *sync(project, source), recheck, use_cards, yes)
        if not without:
            return _stage_for(plan, stock, is_checked=is_first)
        from llama_suffix.series.apply import switched_off

        with switched_off(project, plan.applied, without) as reduced:
            contents = WorkTree(project.workspace.tree).contents()
            return _stage_for(replace(plan, applied=reduced, contents=contents), stock, is_checked=is_first)


def build_stock(project: Project, pin: Pin, profile: str) -> stage.Stage:
    """The unpatched pin, built like the patched one in a work folder of its own. The cards are not used."""
    from llama_suffix.series.apply import apply_stock

    with project.locked() as project:
        own = {"work_dir": str(project.workspace.nested("stock").root), "targets": [], "profile": profile}
        project = with_flags(replace(project, config=project.config.model_copy(update={"upstream": pin})), build=own)
        tools, tree = Toolchain(project, load_profile(project)), WorkTree(project.workspace.tree)
        return _stage_for(BuildPlan(tools, apply_stock(tree, pin), tree.contents(), use_cards=False))


def _check_machine(tools: Toolchain, use_cards: bool) -> None:
    from llama_suffix.build.doctor import require_ready  # NumPy and requests load slowly

    require_ready(tools, use_cards=use_cards)


def _stage_for(plan: BuildPlan, stock: str | None = None, *, is_checked: bool = False) -> stage.Stage:
    if result := plan.finished_stage():
        console.note("The stage is up to date.")
    else:
        from llama_suffix.build.new_stage import make_stage

        if not is_checked:
            _check_machine(plan.tools, plan.use_cards)
        result = make_stage(plan)
        WorkTree(plan.project.workspace.tree).settle()
    stage.select(plan.project.workspace, result, plan.inputs, stock)
    return result
