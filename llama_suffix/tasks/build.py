"""The build command."""

from invoke.context import Context

from llama_suffix.errors import Failure
from llama_suffix.tasks.command import JSON_HELP, SOURCE_HELP, command, source_kind


@command(
    help={
        "profile": "A profile in buildenv/; by default sycl on Windows and cpu elsewhere.",
        "jobs": "How many compilers run at once.",
        **SOURCE_HELP,
        **JSON_HELP,
    }
)
def build(
    _: Context,
    profile: str | None = None,
    source: str | None = None,
    mirror: str | None = None,
    jobs: str | None = None,
    json: bool = False,
) -> None:
    """Fetch, patch, compile, stage and smoke-test llama-server, doing only what is out of date."""
    from llama_suffix import console
    from llama_suffix.build import pipeline
    from llama_suffix.project import Project

    if jobs is not None and not (jobs.isdecimal() and int(jobs)):
        raise Failure(f"--jobs cannot be {jobs!r}.", "Give a whole number above 0.")
    request = pipeline.BuildRequest(profile=profile, source=source_kind(source), jobs=int(jobs) if jobs else None)
    stage = pipeline.build(Project.find().with_mirror(mirror), request)
    if stage.manifest.unexported:
        console.warn("This stage holds commits or edits that are not in patches/; its manifest says so.")
    if json:
        console.emit_json({"stage": stage.path, "server": stage.server, "manifest": stage.manifest.model_dump()})
        return
    for spec_type, result in stage.manifest.smoke["drafters"].items():
        same = ", and the same tokens as plain decoding" if result["same_tokens"] else ""
        console.out.print(f"Smoke test, {spec_type}: {result['suffix_accepted']} suffix tokens accepted{same}.")
    console.out.print("Run the server (leave out `,draft-mtp` for a model with no MTP head):")
    console.out.print(
        "  " + console.command_line([stage.server, "-m", "MODEL.gguf", "--spec-type", "suffix,draft-mtp"])
    )
