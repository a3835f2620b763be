"""Compiles, stages and smoke-tests what a plan describes."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from llama_suffix import console
from llama_suffix.build import accelerators, cmake, features, graft, libraries, stage
from llama_suffix.build.plan import Plan
from llama_suffix.build.profile import Profile, requested_options
from llama_suffix.build.toolchain import Toolchain


def make_stage(plan: Plan, tools: Toolchain, *, jobs: int | None, use_cards: bool, yes: bool) -> stage.Stage:
    project, workspace, profile = plan.project, plan.workspace, plan.profile
    stock = None
    if profile.graft:
        graft.require_stock_ggml(plan)
        stock = graft.open_stock(project, plan.pin)
    folder = _compile(plan, tools, jobs)
    built = stage.server_files(folder / "bin")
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
            cmake=cmake.options_in_effect(folder),
            files=hashes,
            from_system=sorted(needed.from_system | needed.absent_drivers),
            graft=stage.Graft(stock=stock.build, files=sorted(stock.files)) if stock else None,
            smoke=smoke,
            built=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        return stage.publish(workspace, draft, manifest)


def _compile(plan: Plan, tools: Toolchain, jobs: int | None) -> Path:
    workspace, profile = plan.workspace, plan.profile
    requested = requested_options(plan.project, profile)
    log = workspace.logs / f"build-{profile.name}.log"
    log.unlink(missing_ok=True)
    folder = cmake.configure(workspace, profile.name, tools, cmake.options_for(plan.pin, tools.options, requested), log)
    features.require_enabled(folder, profile, requested, log)
    cmake.compile_targets(workspace, profile.name, tools, ["llama-server"], jobs or plan.project.config.build.jobs, log)
    return folder


def _with_libraries(own: Mapping[str, Path], profile: Profile, tools: Toolchain) -> libraries.Closure:
    search = libraries.Search(tools.runtime_folders, profile.here.loaded_by_name, profile.here.if_present)
    needed = libraries.gather(own, search, libraries.machine_of(own[stage.SERVER]))
    for remark in needed.passed_over:
        console.warn(f"{remark}.")
    if needed.absent_drivers:
        console.warn(f"This machine lacks {', '.join(sorted(needed.absent_drivers))}; the card's driver brings that.")
    return needed
