"""The doctor command."""

from dataclasses import asdict

from invoke.context import Context
from invoke.exceptions import Exit

from llama_suffix.core import console
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.arguments import JSON, find_project, flag
from llama_suffix.tasks.command import command

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}


@command(allows_dry=True)
def doctor(
    _: Context,
    profile: str | None = flag("A profile in buildenv/; by default the one that `build` uses."),
    json: bool = JSON,
) -> None:
    """Say what this machine lacks for a build, and how to get it. Installs nothing."""
    from llama_suffix.toolchain.doctor.machine_checks import MachineChecks
    from llama_suffix.toolchain.profile import load_profile

    project = find_project(read_only=True)
    chosen = load_profile(project, profile)
    console.note(f"Checking for the profile {chosen.name} ({chosen.description}) ...")
    findings = MachineChecks(project, chosen, project.pin).findings
    ready = not findings.having("failed")
    if json:
        console.emit_json({"version": 1, "profile": chosen.name, "ok": ready, **asdict(findings)})
    else:
        for finding in findings.checks:
            console.out.print(f"{finding.status:<8}", style=_STYLES[finding.status], end="")
            console.out.print(f"{finding.name:<16}{finding.detail}")
            for number, line in enumerate(finding.fix.splitlines()):
                console.out.print(f"{'' if number else 'fix:':>23} {line}")
        again = "Fix what failed, open a new shell, and run this again."
        console.out.print(f"Next: {PROGRAM} build --profile {chosen.name}" if ready else again)
    if not ready:
        raise Exit(code=1)
