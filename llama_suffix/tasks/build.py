"""The build, smoke and doctor commands."""

from pathlib import Path
from typing import Any

from invoke.exceptions import Exit

from llama_suffix.core import console
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM
from llama_suffix.core.hints import again, typed
from llama_suffix.tasks.arguments import SourceFlags, find_project, flag, number
from llama_suffix.tasks.command import command
from llama_suffix.tasks.line import begin_line

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}


@command(json=True)
def build(
    upstream: SourceFlags,
    profile: str | None = flag("A profile in buildenv/; by default sycl on Windows and cpu elsewhere."),
    jobs: str | None = flag("How many compilers run at once."),
    targets: str | None = flag("More of llama.cpp's programs to stage, with commas between them."),
    recheck: bool = flag("Look again for the web UI and HTTPS, even if the stage is up to date.", False),
    stock: str | None = flag("For the graft profile: a stock release's folder or archive, or a stage of yours."),
    without: list[str] | None = flag(
        "Switch off this carried item for this build. It can be repeated.", repeatable=True
    ),
    cards: bool = flag("With --no-cards, the smoke test runs on the CPU alone and the stage is marked unproven.", True),
    yes: bool = flag("Unload llama-swap's models for the smoke test without asking.", False),
) -> None:
    """Fetch, patch, compile, stage and smoke-test llama-server, doing only what is out of date."""
    from llama_suffix.build import pipeline
    from llama_suffix.core.settings import Jobs

    project = upstream.project()
    stage = pipeline.build(
        project,
        upstream.kind,
        profile=profile,
        jobs=number("--jobs", jobs, Jobs),
        targets=None if targets is None else targets.replace(",", " ").split(),
        recheck=recheck,
        stock=str(Path(stock).expanduser().resolve()) if stock else None,
        without=",".join(without or []).replace(",", " ").split(),
        use_cards=cards,
        yes=begin_line() or yes,
    )
    if stage.manifest.unproven:
        console.warn(f"The server is staged, but unproven on cards. {stage.manifest.unproven}")
        console.note(f"`{PROGRAM} smoke` tests it on a machine that has the card.")
    for name, extra in {"the web UI": stage.manifest.web_ui, "HTTPS": stage.manifest.https}.items():
        if extra and extra.fix:
            console.warn(f"This stage lacks {name}. {extra.detail} {extra.fix} Then run {again(recheck=True)}.")
    if stage.manifest.unexported:
        console.warn("This stage was built with commits or edits that are not exported.")
    if stage.manifest.without:
        console.warn(
            f"This stage is without {', '.join(stage.manifest.without)}, and is the latest until you build again. "
            f"To see what that gains, run {again(without=None)} and then `{PROGRAM} gate --baseline previous`."
        )
    model = project.path(named) if (named := project.config.measure.model) else "MODEL.gguf"
    start = for_shell([stage.server, "-m", model, "--spec-type", "suffix,draft-mtp"])
    how = f"Run the server (leave out `,draft-mtp` for a model with no MTP head):\n  {start}"
    data = {"stage": stage.path, "server": stage.server, "manifest": stage.manifest.model_dump()}
    console.result(f"{_describe_smoke(stage.manifest.smoke)}\n{how}", data)


@command(json=True)
def smoke(
    stage: str | None = flag("A stage's folder; by default the one built last."),
    yes: bool = flag("Unload llama-swap's models for the smoke test without asking.", False),
) -> None:
    """Check a stage's files and smoke-test it on this machine's cards, wherever it was built."""
    from llama_suffix.build.smoke import prove_stage

    result = prove_stage(find_project(), Path(stage).expanduser().resolve() if stage else None, yes=yes)
    if "unproven" in result:
        console.warn(result["unproven"])
    console.result(_describe_smoke(result), result)


def _describe_smoke(result: dict[str, Any]) -> str:
    lines = [f"Smoke test, back end: {result.get('backend', 'cpu')}"]
    lines += [f"  {device['name']}: {device['description']}" for device in result.get("devices", [])]
    if batches := result.get("batches"):
        cases = f"batches of 1 to {batches['largest_batch']} tokens and all rollbacks"
        lines.append(f"Smoke test: {cases} agree with the CPU on {', '.join(batches['largest_error'])} weights.")
    for spec_type, drafts in result["drafters"].items():
        same = ", and the same tokens as plain decoding" if drafts["same_tokens"] else ""
        lines.append(f"Smoke test, {spec_type}: {drafts['suffix_accepted']} suffix tokens accepted{same}.")
    return "\n".join(lines)


@command(json=True, only_reads=True)
def doctor(
    profile: str | None = flag("A profile in buildenv/; by default the one that `build` uses."),
) -> None:
    """Say what this machine lacks for a build, and how to get it. Installs nothing."""
    from llama_suffix.build.doctor import examine
    from llama_suffix.toolchain.build_tools import Toolchain
    from llama_suffix.toolchain.profile import load_profile

    project = find_project()
    chosen = load_profile(project, profile)
    console.note(f"Checking for the profile {chosen.name} ({chosen.description}) ...")
    findings = list(examine(Toolchain(project, chosen)))
    ready = all(finding.status != "failed" for finding in findings)
    for finding in findings:
        console.out.print(f"{finding.status:<8}", style=_STYLES[finding.status], end="")
        console.out.print(f"{finding.name:<16}{finding.detail}")
        for index, line in enumerate(finding.fix.splitlines()):
            console.out.print(f"{'' if index else 'fix:':>23} {line}")
    build = f"Run `{typed('build', profile=chosen.name)}`."
    data = {"version": 1, "profile": chosen.name, "ok": ready, "checks": findings}
    console.result(f"next: {build if ready else f'Fix what failed, open a new shell, and run {again()}.'}", data)
    if not ready:
        raise Exit(code=1)
