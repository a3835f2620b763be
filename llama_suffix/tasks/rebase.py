"""The rebase command."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from invoke.context import Context

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.arguments import JSON, SourceFlags, flag
from llama_suffix.tasks.command import command

if TYPE_CHECKING:
    from llama_suffix.rebase.attempt import RebaseReport
    from llama_suffix.rebase.dry_runs import Bisection


@command(dry_hint="Use `--onto TAG --dry-run`, which tries the rebase in a temporary folder.")
def rebase(
    _: Context,
    upstream: SourceFlags,
    onto: str | None = flag("An upstream tag such as b10825, or latest."),
    continue_: bool = flag("Continue after a conflict, a compile error or an interruption.", False),
    abort: bool = flag("Abort the rebase in progress, and restore everything.", False),
    dry_run: bool = flag("Merge, compile and test in a temporary folder, and change nothing.", False),
    bisect: bool = flag("Find the first tag, up to --onto or the latest, that the series does not fit.", False),
    json: bool = JSON,
) -> None:
    """Move the patches to another llama.cpp release."""
    from llama_suffix.measure.records.gates import mark_gate_stale
    from llama_suffix.rebase import dry_runs, resumable

    if sum((continue_, abort, bisect, onto is not None and not bisect)) != 1 or (dry_run and (continue_ or abort)):
        raise Failure(
            "`rebase` needs exactly one action.",
            "Give one of --onto TAG [--dry-run], --bisect, --continue and --abort.",
        )
    was_in_progress = upstream.project(read_only=True).workspace.rebase_state.exists()
    project, kind = upstream.project(read_only=dry_run or bisect), upstream.kind
    if (abort or continue_) and was_in_progress and not project.workspace.rebase_state.exists():
        tag = project.pin.tag
        text = f"The interrupted command was already writing its result, which is now complete. The pin is {tag}."
        data: object = {"tag": tag, "old_tag": tag, "new_tag": tag}
    elif abort:
        resumable.abort(project)
        text, data = f"The rebase is aborted, and the pin is still {project.pin.tag}.", {"tag": project.pin.tag}
    elif bisect:
        found = dry_runs.bisect(project, onto or "latest", kind)
        text, data = _describe_bisection(found), asdict(found)
    else:
        report: RebaseReport | None
        if onto is None:
            report = resumable.resume(project, mark_gate_stale)
        elif dry_run:
            report = dry_runs.dry_run(project, onto, kind)
        else:
            report = resumable.start(project, onto, kind, mark_gate_stale)
        text = _describe(report, dry_run) if report else f"The pin is {project.pin.tag} already."
        data = asdict(report) if report else {"old_tag": project.pin.tag, "new_tag": project.pin.tag}
    console.result(text, data, as_json=json)


def _describe(report: "RebaseReport", dry_run: bool) -> str:
    done = (
        f"The series fits {report.new_tag}. Nothing was changed."
        if dry_run
        else f"The pin moved from {report.old_tag} to {report.new_tag}, so earlier gates no longer count.\n"
        f"next: Run `{PROGRAM} build gate`, then commit fork.toml and patches/."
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
        return f"The series fits {found.last_good}, so there is no failing tag to find."
    return f"{found.problem}\n\nThe series fits {found.last_good}, and first fails at {found.first_bad}."
