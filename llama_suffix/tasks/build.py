"""The build and smoke commands."""

from typing import Any

from invoke.context import Context

from llama_suffix.errors import Failure
from llama_suffix.tasks.command import JSON_HELP, SOURCE_HELP, command, source_kind

_YES_HELP = {"yes": "Take the cards from a configured llama-swap for the smoke test without asking."}


@command(
    help={
        "profile": "A profile in buildenv/; by default sycl on Windows and cpu elsewhere.",
        "jobs": "How many compilers run at once.",
        "stock": "For the graft profile: a stock release's folder or archive, in place of graft.stock.",
        "cards": "With --no-cards, the smoke test runs on the CPU alone and the stage is marked unproven.",
        **_YES_HELP,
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
    stock: str | None = None,
    cards: bool = True,
    yes: bool = False,
    json: bool = False,
) -> None:
    """Fetch, patch, compile, stage and smoke-test llama-server, doing only what is out of date."""
    from llama_suffix import console
    from llama_suffix.build import pipeline
    from llama_suffix.project import Project

    if jobs is not None and not (jobs.isdecimal() and int(jobs)):
        raise Failure(f"--jobs cannot be {jobs!r}.", "Give a whole number above 0.")
    request = pipeline.BuildRequest(
        profile=profile,
        source=source_kind(source),
        jobs=int(jobs) if jobs else None,
        stock=stock,
        use_cards=cards,
        yes=yes,
    )
    stage = pipeline.build(Project.find().with_mirror(mirror), request)
    if stage.manifest.unproven:
        console.warn(f"Staged, but unproven. {stage.manifest.unproven}")
        console.note("`invoke smoke` proves it on a machine with the card.")
    if stage.manifest.unexported:
        console.warn("This stage holds commits or edits that are not in patches/; its manifest says so.")
    if json:
        console.emit_json({"stage": stage.path, "server": stage.server, "manifest": stage.manifest.model_dump()})
        return
    _print_smoke(stage.manifest.smoke)
    console.out.print("Run the server (leave out `,draft-mtp` for a model with no MTP head):")
    console.out.print(
        "  " + console.command_line([stage.server, "-m", "MODEL.gguf", "--spec-type", "suffix,draft-mtp"])
    )


@command(help={"stage": "A stage's folder; by default the one built last.", **_YES_HELP, **JSON_HELP})
def smoke(_: Context, stage: str | None = None, yes: bool = False, json: bool = False) -> None:
    """Check a stage's files and smoke-test it on this machine's cards, wherever it was built."""
    from pathlib import Path

    from llama_suffix import console
    from llama_suffix.build import pipeline
    from llama_suffix.project import Project

    result = pipeline.prove_stage(Project.find(), Path(stage).expanduser().resolve() if stage else None, yes=yes)
    if json:
        console.emit_json(result)
    else:
        _print_smoke(result)


def _print_smoke(result: dict[str, Any]) -> None:
    from llama_suffix import console

    names = "".join(f"\n  {device['name']}: {device['description']}" for device in result.get("devices", []))
    console.out.print(f"Smoke test, back end: {result.get('backend', 'cpu')}{names}")
    for spec_type, drafts in result["drafters"].items():
        same = ", and the same tokens as plain decoding" if drafts["same_tokens"] else ""
        console.out.print(f"Smoke test, {spec_type}: {drafts['suffix_accepted']} suffix tokens accepted{same}.")
