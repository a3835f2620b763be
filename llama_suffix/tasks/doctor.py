"""The doctor command."""

from invoke.context import Context
from invoke.exceptions import Exit

from llama_suffix.tasks.command import JSON_HELP, command

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}


@command(help={"profile": "A profile in buildenv/; by default the one that `build` uses.", **JSON_HELP})
def doctor(_: Context, profile: str | None = None, json: bool = False) -> None:
    """Say what this machine lacks for a build, and how to get it. Installs nothing."""
    from dataclasses import asdict

    from llama_suffix import console
    from llama_suffix.build.profile import load_profile
    from llama_suffix.doctor.examine import Examination
    from llama_suffix.project import Project

    project = Project.find()
    chosen = load_profile(project, profile)
    console.note(f"Checking for the profile {chosen.name} ({chosen.description}) ...")
    findings = Examination(project, chosen, project.pin).findings
    ready = not findings.having("failed")
    if json:
        console.emit_json({"version": 1, "profile": chosen.name, "ok": ready, **asdict(findings)})
    else:
        for finding in findings.checks:
            console.out.print(f"{finding.status:<8}", style=_STYLES[finding.status], end="")
            console.out.print(f"{finding.name:<16}{finding.detail}")
            for number, line in enumerate(finding.fix.splitlines()):
                console.out.print(f"{'' if number else 'fix:':>23} {line}")
        again = "Mend what failed, open a new shell, and run this again."
        console.out.print(f"Next: invoke build --profile {chosen.name}" if ready else again)
    if not ready:
        raise Exit(code=1)
