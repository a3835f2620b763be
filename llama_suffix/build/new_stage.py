"""Compiles, stages and smoke-tests what a plan describes."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from llama_suffix.build import stage
from llama_suffix.build.plan import BuildPlan
from llama_suffix.build.smoke import accelerators
from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.llama.server_files import SERVER
from llama_suffix.series.worktree import WorkTree
from llama_suffix.toolchain import features, graft_stock, libraries
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild
from llama_suffix.toolchain.llama_options import llama_options
from llama_suffix.toolchain.profile import Profile, requested_options


def make_stage(plan: BuildPlan, tools: Toolchain, *, jobs: int | None, use_cards: bool, yes: bool) -> stage.Stage:
    project, workspace, profile = plan.project, plan.workspace, plan.profile
    stock = None
    if profile.graft:
        require_stock_ggml(plan)
        stock = graft_stock.open_stock(project, plan.pin)
    build = _compile(plan, tools, jobs)
    built = stage.server_files(build.folder / "bin")
    needed = _with_libraries(stock.under(built) if stock else built, profile, tools)

    with stage.assembling(workspace, needed.files) as (draft, hashes):
        if stock and not accelerators.accelerator_in(draft):
            console.warn(f"The stock in {stock.folder} has only the CPU back end, and so has this stage.")
        console.note("Smoke-testing ...")
        smoke = accelerators.prove(project, draft, workspace.logs, patched=plan.patched, use_cards=use_cards, yes=yes)
        source = plan.applied.source
        manifest = stage.Manifest(
            tag=plan.pin.tag,
            commit=plan.pin.commit,
            source=source.kind,
            archive_sha256=source.proof if source.kind == "archive" else None,
            series_hash=plan.applied.series_hash,
            unexported=plan.unexported,
            profile=profile.name,
            toolchain=tools.versions,
            cmake=features.options_in_effect(build),
            files=hashes,
            from_system=sorted(needed.from_system | needed.absent_drivers),
            graft=stage.Graft(stock=stock.build, files=sorted(stock.files)) if stock else None,
            smoke=smoke,
            built=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        return stage.publish(workspace, draft, manifest)


def _compile(plan: BuildPlan, tools: Toolchain, jobs: int | None) -> CMakeBuild:
    build = CMakeBuild(plan.workspace, plan.profile.name, tools)
    requested = requested_options(plan.project, plan.profile)
    build.configure(plan.workspace.tree, llama_options(plan.pin) | requested)
    features.require_enabled(build, plan.profile, requested)
    build.compile(["llama-server"], jobs or plan.project.config.build.jobs)
    return build


def _with_libraries(own: Mapping[str, Path], profile: Profile, tools: Toolchain) -> libraries.Closure:
    search = libraries.Search(tools.runtime_folders, profile.here.loaded_by_name, profile.here.if_present)
    needed = libraries.gather(own, search, libraries.machine_of(own[SERVER]))
    for remark in needed.passed_over:
        console.warn(f"{remark}.")
    if needed.absent_drivers:
        console.warn(f"This machine lacks {', '.join(sorted(needed.absent_drivers))}; the card's driver brings that.")
    return needed


def require_stock_ggml(plan: BuildPlan) -> None:
    committed = WorkTree(plan.workspace.tree).repo.changed_files(plan.applied.source.base, plan.contents.head)
    if touched := sorted({name for name in [*committed, *plan.contents.edited] if name.startswith("ggml/")}):
        raise Failure(
            f"The series changes {', '.join(touched)}, but a graft would run stock's ggml in its place.",
            "Use a profile that compiles ggml, such as `--profile sycl`, or drop those changes.",
        )
