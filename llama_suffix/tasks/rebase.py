"""The rebase command."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from invoke.context import Context

from llama_suffix.errors import Failure
from llama_suffix.tasks.command import JSON_HELP, SOURCE_HELP, command, source_kind

if TYPE_CHECKING:
    from llama_suffix.rebase.attempt import Report
    from llama_suffix.rebase.trial import Bisection


@command(
    help={
        "onto": "An upstream tag such as b10825, or latest.",
        "continue_": "Go on after a conflict, a compile error or a kill.",
        "abort": "Give up the rebase in progress, and restore everything.",
        "dry_run": "Merge, compile and test in a temporary folder, and change nothing.",
        "bisect": "Find the first tag, up to --onto or the latest, that the series does not fit.",
        **SOURCE_HELP,
        **JSON_HELP,
    }
)
def rebase(
    _: Context,
    onto: str | None = None,
    continue_: bool = False,
    abort: bool = False,
    dry_run: bool = False,
    bisect: bool = False,
    source: str | None = None,
    mirror: str | None = None,
    json: bool = False,
) -> None:
    """Move the series and the pin to another upstream tag."""
    from llama_suffix import console
    from llama_suffix.project import Project
    from llama_suffix.rebase import session, trial

    if sum((continue_, abort, bisect, onto is not None and not bisect)) != 1 or (dry_run and (continue_ or abort)):
        raise Failure("Say what to do.", "Give one of --onto TAG [--dry-run], --bisect, --continue and --abort.")
    project, kind = Project.find().with_mirror(mirror), source_kind(source)
    if abort:
        session.abort(project)
        text, data = f"The rebase is given up; the pin is {project.pin.tag}.", {"tag": project.pin.tag}
    elif bisect:
        found = trial.bisect(project, onto or "latest", kind)
        text, data = _describe_bisection(found), asdict(found)
    else:
        run = trial.dry_run if dry_run else session.start
        report = run(project, onto, kind) if onto is not None else session.resume(project)
        text = _describe(report, dry_run) if report else f"The pin is {project.pin.tag} already."
        data = asdict(report) if report else {"old_tag": project.pin.tag, "new_tag": project.pin.tag}
    if json:
        console.emit_json(data)
    else:
        console.out.print(text)


def _describe(report: "Report", dry_run: bool) -> str:
    done = (
        f"The series fits {report.new_tag}. Nothing was changed."
        if dry_run
        else f"The pin moved from {report.old_tag} to {report.new_tag}, and gate records are stale.\n"
        "next: Run `invoke build gate`, then commit fork.toml and patches/."
    )
    parts = [
        f"How the series changed:\n{report.range_diff or ' no patch is left'}\n",
        f"What upstream changed in the files that it patches:\n{report.upstream_changes or ' nothing'}\n",
        *(
            f"Dropped, since upstream has it or your resolution left nothing of it: {subject}"
            for subject in report.dropped
        ),
        *report.overlaps,
        f"It compiles, and its tests pass ({', '.join(report.tests) or 'it has none'}).",
        done,
    ]
    return "\n".join(parts)


def _describe_bisection(found: "Bisection") -> str:
    if found.first_bad is None:
        return f"The series fits {found.last_good}; there is no break to find."
    return f"{found.problem}\n\nThe series fits {found.last_good}, and first fails at {found.first_bad}."
