"""Compiles, stages and smoke-tests what a plan describes."""

import difflib
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from llama_suffix.build import batches, extras, graft, smoke, stage
from llama_suffix.build.plan import BuildPlan, BuildRequest
from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import temporary
from llama_suffix.llama.server_files import SERVER, executable_name, libraries_in
from llama_suffix.toolchain import libraries
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild, llama_options
from llama_suffix.toolchain.profile import Profile, requested_options

_LINKED_PROGRAM = re.compile(r"^build bin[/\\]([\w.+-]+?)(?:\.exe)?[: ].*EXECUTABLE_LINKER", re.MULTILINE)


def make_stage(plan: BuildPlan, tools: Toolchain, request: BuildRequest) -> stage.Stage:
    project, workspace, profile = plan.project, plan.workspace, plan.profile
    stock = graft.run_time_for(plan) if profile.graft else None
    ggml_changes = plan.ggml_changes

    build, jobs = CMakeBuild(workspace, profile.name, tools), request.jobs or project.config.build.jobs
    requested = requested_options(project, profile)
    tls = extras.choose_https(workspace.tree, requested, wanted=project.config.build.https)
    options = llama_options(plan.pin) | batches.cmake_options(workspace) | tls.options | requested
    build.configure(workspace.tree, options, again=request.recheck)
    checked = {name: value for name, value in requested.items() if name not in extras.BORINGSSL_OPTIONS}
    build.require_enabled(profile, checked)
    wanted = request.programs(project)
    targets = _ninja_targets(build, wanted)
    ui = extras.provide_web_ui(plan, build.folder)
    tls.compile_first(build, jobs)
    build.compile(targets, jobs)
    needed = _files_to_stage(build, profile, [*wanted, *batches.compile_checker(build)], stock)

    with temporary(workspace.stages / "partial") as draft:
        libraries.copy_into(draft, needed.files)
        if stock and not smoke.accelerator_in(draft):
            console.warn(f"The stock in {stock.folder} has only the CPU back end, and so has this stage.")
        console.note("Smoke-testing ...")
        tested = smoke.prove(
            project, draft, workspace.logs, patched=plan.patched, use_cards=request.use_cards, yes=request.yes
        )
        source = plan.applied.source
        manifest = stage.Manifest(
            tag=plan.pin.tag,
            commit=plan.pin.commit,
            described=None if plan.pin.tag else plan.pin.name,
            source=source.kind,
            archive_sha256=source.proof if source.kind == "archive" else None,
            archive=source.package,
            series_hash=plan.applied.series_hash,
            unexported=plan.unexported,
            carried=plan.applied.carried,
            without=plan.applied.without,
            ggml_changes=ggml_changes,
            profile=profile.name,
            toolchain=tools.versions,
            cmake=build.options_in_effect(),
            files={name: fingerprints.of_file(draft / name) for name in sorted(needed.files)},
            from_system=sorted(needed.from_system | needed.absent_drivers),
            graft=stage.Graft(stock=stock.build, files=sorted(stock.files)) if stock else None,
            programs=wanted,
            web_ui=extras.web_ui_as_served(ui, served=tested["web_ui"]),
            https=tls.outcome(build),
            smoke=tested,
            built=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        return stage.publish(workspace, draft, manifest)


def _files_to_stage(
    build: CMakeBuild, profile: Profile, programs: Sequence[str], stock: graft.Stock | None
) -> libraries.Closure:
    """The programs, and ggml with its back ends. Their other libraries are found by following the imports."""
    folder = build.folder / "bin"
    ggml = {name: path for name, path in libraries_in(folder).items() if name.removeprefix("lib").startswith("ggml")}
    own = {name: folder / name for name in map(executable_name, programs)} | (stock.files if stock else ggml)
    folders = [folder, *build.tools.runtime_folders, *extras.openssl_folders(build)]
    needed = libraries.Closure(own, folders, libraries.machine_of(own[SERVER]), profile.here)
    for remark in needed.passed_over:
        console.warn(f"{remark}.")
    if drivers := ", ".join(sorted(needed.absent_drivers)):
        console.warn(f"This machine lacks {drivers}, which the card's driver installs.")
    return needed


def _ninja_targets(build: CMakeBuild, programs: Sequence[str]) -> list[str]:
    known = _LINKED_PROGRAM.findall(build.ninja_rules())
    for name in programs:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=3) or sorted(known)
            raise Failure(
                f"llama.cpp has no program {name!r} in this build.",
                f"Correct --targets or build.targets. It has: {', '.join(similar)}.",
            )
    return [f"bin/{executable_name(name)}" for name in programs]
