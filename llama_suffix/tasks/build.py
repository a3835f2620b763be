"""The build and smoke commands."""

from typing import Any

from invoke.context import Context

from llama_suffix.core.command_line import for_shell
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.command import command
from llama_suffix.tasks.options import JSON_HELP, SourceFlags, find_project, number

_YES_HELP = {"yes": "Unload llama-swap's models for the smoke test without asking."}


@command(
    help={
        "profile": "A profile in buildenv/; by default sycl on Windows and cpu elsewhere.",
        "jobs": "How many compilers run at once.",
        "targets": "More of llama.cpp's programs to stage, with commas between them, in place of build.targets.",
        "recheck": "Look again for the web UI and HTTPS, even if the stage is up to date.",
        "stock": "For the graft profile: a stock release's folder or archive, in place of graft.stock.",
        "cards": "With --no-cards, the smoke test runs on the CPU alone and the stage is marked unproven.",
        **_YES_HELP,
        **JSON_HELP,
    }
)
def build(
    _: Context,
    upstream: SourceFlags,
    profile: str | None = None,
    jobs: str | None = None,
    targets: str | None = None,
    recheck: bool = False,
    stock: str | None = None,
    cards: bool = True,
    yes: bool = False,
    json: bool = False,
) -> None:
    """Fetch, patch, compile, stage and smoke-test llama-server, doing only what is out of date."""
    from llama_suffix.build import pipeline
    from llama_suffix.build.plan import BuildRequest
    from llama_suffix.core import console
    from llama_suffix.core.settings import Jobs

    request = BuildRequest(
        profile=profile,
        source=upstream.kind,
        jobs=number("--jobs", jobs, Jobs),
        targets=None if targets is None else tuple(targets.replace(",", " ").split()),
        recheck=recheck,
        stock=stock,
        use_cards=cards,
        yes=yes,
    )
    stage = pipeline.build(upstream.project(), request)
    if stage.manifest.unproven:
        console.warn(f"The server is staged, but unproven. {stage.manifest.unproven}")
        console.note(f"`{PROGRAM} smoke` tests it on a machine that has the card.")
    for name, extra in {"the web UI": stage.manifest.web_ui, "HTTPS": stage.manifest.https}.items():
        if extra and extra.fix:
            console.warn(f"This stage lacks {name}. {extra.detail} {extra.fix} Then run `{PROGRAM} build --recheck`.")
    if stage.manifest.unexported:
        console.warn("This stage was built with commits or edits that are not in patches/.")
    if json:
        console.emit_json({"stage": stage.path, "server": stage.server, "manifest": stage.manifest.model_dump()})
        return
    _print_smoke(stage.manifest.smoke)
    console.out.print("Run the server (leave out `,draft-mtp` for a model with no MTP head):")
    console.out.print("  " + for_shell([stage.server, "-m", "MODEL.gguf", "--spec-type", "suffix,draft-mtp"]))


@command(help={"stage": "A stage's folder; by default the one built last.", **_YES_HELP, **JSON_HELP})
def smoke(_: Context, stage: str | None = None, yes: bool = False, json: bool = False) -> None:
    """Check a stage's files and smoke-test it on this machine's cards, wherever it was built."""
    from pathlib import Path

    from llama_suffix.build import pipeline
    from llama_suffix.core import console

    result = pipeline.prove_stage(find_project(), Path(stage).expanduser().resolve() if stage else None, yes=yes)
    if json:
        console.emit_json(result)
    else:
        _print_smoke(result)


def _print_smoke(result: dict[str, Any]) -> None:
    from llama_suffix.core import console

    names = "".join(f"\n  {device['name']}: {device['description']}" for device in result.get("devices", []))
    console.out.print(f"Smoke test, back end: {result.get('backend', 'cpu')}{names}")
    if batches := result.get("batches"):
        console.out.print(
            f"Smoke test, against the CPU: batches of 1 to {batches['largest_batch']} tokens and all rollbacks "
            f"agree on {', '.join(batches['largest_error'])} weights."
        )
    for spec_type, drafts in result["drafters"].items():
        same = ", and the same tokens as plain decoding" if drafts["same_tokens"] else ""
        console.out.print(f"Smoke test, {spec_type}: {drafts['suffix_accepted']} suffix tokens accepted{same}.")
