"""Compiles, stages and smoke-tests what a plan describes."""

from datetime import UTC, datetime

from llama_suffix import console
from llama_suffix.build import cmake, stage, toolchain
from llama_suffix.build.plan import Plan
from llama_suffix.build.smoke import smoke_test


def make_stage(plan: Plan, jobs: int | None) -> stage.Stage:
    workspace, profile, settings = plan.workspace, plan.profile, plan.project.config.build
    tools = toolchain.resolve(plan.project, profile)
    options = cmake.options_for(plan.pin, tools.options, profile.cmake, settings.cmake)
    log = workspace.logs / f"build-{profile.name}.log"
    log.unlink(missing_ok=True)
    folder = cmake.configure(workspace, profile.name, tools, options, log)
    cmake.compile_targets(workspace, profile.name, tools, ["llama-server"], jobs or settings.jobs, log)

    with stage.assembling(workspace, stage.server_files(folder / "bin")) as (draft, hashes):
        console.note("Smoke-testing ...")
        smoke = smoke_test(draft / stage.SERVER, workspace.logs, patched=plan.patched, exact=True)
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
            smoke=smoke,
            built=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        return stage.publish(workspace, draft, manifest)
