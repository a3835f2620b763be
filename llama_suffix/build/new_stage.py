"""Compiles, stages and smoke-tests what a plan describes."""

from collections.abc import Sequence
from datetime import UTC, datetime

from llama_suffix.build import batches, extras, graft, smoke, stage
from llama_suffix.build.plan import BuildPlan
from llama_suffix.core import console, fingerprints
from llama_suffix.core.files import temporary
from llama_suffix.llama.server_files import SERVER, executable_name, libraries_in
from llama_suffix.toolchain import libraries
from llama_suffix.toolchain.cmake import CMakeBuild, llama_options


def make_stage(plan: BuildPlan) -> stage.Stage:
    project, workspace, profile = plan.project, plan.project.workspace, plan.tools.profile
    stock = graft.run_time_for(plan) if profile.graft else None

    build = CMakeBuild(workspace, profile.name, plan.tools)
    tls = extras.choose_https(workspace.tree, profile.cmake, wanted=project.config.build.https)
    options = llama_options(project.pin) | batches.CMAKE_OPTIONS | tls.options | profile.cmake
    build.configure(workspace.tree, options, again=plan.recheck)
    build.require_enabled(
        {name: value for name, value in profile.cmake.items() if name not in extras.BORINGSSL_OPTIONS}
    )
    ui = extras.provide_web_ui(plan, build.folder)
    tls.compile_first(build)
    build.compile([f"bin/{executable_name(name)}" for name in plan.programs])
    checker = batches.compile_checker(build)
    needed = _files_to_stage(build, [*plan.programs, *checker], stock)

    with temporary(workspace.stages / "partial") as draft:
        libraries.copy_into(draft, needed.files.values())
        if stock and not smoke.accelerator_in(draft):
            console.warn(f"The stock in {stock.folder} has only the CPU back end, and so has this stage.")
        console.note("Smoke-testing ...")
        patched = plan.contents.head != plan.applied.source.base or bool(plan.contents.edited)
        tested = smoke.prove(project, draft, patched=patched, use_cards=plan.use_cards, yes=plan.yes)
        source = plan.applied.source
        manifest = stage.Manifest(
            tag=project.pin.tag,
            commit=project.pin.commit,
            described=None if project.pin.tag else project.pin.name,
            source=source.kind,
            archive_sha256=source.proof if source.kind == "archive" else None,
            archive=source.package,
            series_hash=plan.applied.series_hash,
            unexported=plan.unexported,
            carried=plan.applied.carried,
            without=plan.applied.without,
            ggml_changes=plan.ggml_changes,
            profile=profile.name,
            toolchain=plan.tools.versions,
            cmake=build.options_in_effect(),
            files={name: fingerprints.of_file(draft / name) for name in sorted(needed.files)},
            from_system=sorted(needed.from_system | needed.absent_drivers),
            graft=stage.Graft(stock=stock.build, files=sorted(stock.files)) if stock else None,
            programs=plan.programs,
            checker_failed=not checker,
            web_ui=extras.web_ui_as_served(ui, served=tested["web_ui"]),
            https=tls.outcome(build),
            smoke=tested,
            built=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        return stage.publish(workspace, draft, manifest)


def _files_to_stage(build: CMakeBuild, programs: Sequence[str], stock: graft.Stock | None) -> libraries.Closure:
    """The programs, and ggml with its back ends. Their other libraries are found by following the imports."""
    folder = build.folder / "bin"
    ggml = [path for name, path in libraries_in(folder).items() if name.removeprefix("lib").startswith("ggml")]
    own = [*(folder / executable_name(name) for name in programs), *(stock.files.values() if stock else ggml)]
    folders = [folder, *build.tools.runtime_folders, *extras.openssl_folders(build)]
    needed = libraries.Closure(own, folders, libraries.read(folder / SERVER).machine, build.tools.profile.here)
    for remark in needed.passed_over:
        console.warn(f"{remark}.")
    if drivers := ", ".join(sorted(needed.absent_drivers)):
        console.warn(f"This machine lacks {drivers}, which the card's driver installs.")
    return needed
