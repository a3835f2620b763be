"""The rebase command."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from invoke.context import Context

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.arguments import JSON, SourceFlags, StopFlags, flag
from llama_suffix.tasks.command import command

if TYPE_CHECKING:
    from llama_suffix.rebase.attempt import RebaseReport
    from llama_suffix.rebase.dry_runs import Bisection


@command(dry_hint="Use `--onto TAG --dry-run`, which tries the rebase in a temporary folder.")
def rebase(
    _: Context,
    upstream: SourceFlags,
    stop: StopFlags,
    onto: str | None = flag("An upstream tag, branch or commit; latest; or tested, the newest that was tested."),
    dry_run: bool = flag("Merge, compile and test in a temporary folder, and change nothing.", False),
    bisect: bool = flag(
        "Find the first tag or commit, up to --onto or the latest, that the patches do not fit.", False
    ),
    from_: str | None = flag("For --bisect: a tag, branch or commit that the patches fit; by default the pin."),
    json: bool = JSON,
) -> None:
    """Move the patches to another llama.cpp release or commit."""
    from llama_suffix.measure.records.gates import mark_gate_stale
    from llama_suffix.rebase import dry_runs, resumable, session
    from llama_suffix.setups.resolution import flags_removed_at_pin

    actions = stop.count + bisect + (onto is not None and not bisect)
    if actions != 1 or (dry_run and stop.count) or (from_ is not None and not bisect):
        raise Failure(
            "`rebase` needs exactly one action.",
            "Give one of --onto TARGET [--dry-run], --bisect [--from START], --continue, --skip and --abort.",
        )
    project, was_finished = (upstream.project(read_only=True), False) if dry_run or bisect else stop.project(upstream)
    kind, name = upstream.kind, project.pin.name
    if was_finished:
        text = f"{stop.FINISHED} The pin is {name}."
        data: object = {"tag": name, "old_tag": name, "new_tag": name}
    elif stop.abort:
        session.abort(project, "rebase")
        text, data = f"The rebase is aborted, and the pin is still {name}.", {"tag": name}
    elif bisect:
        found = dry_runs.bisect(project, onto or "latest", kind, from_)
        text, data = _describe_bisection(found), asdict(found)
    else:
        report: RebaseReport | None
        if onto is None:
            report = resumable.resume(project, mark_gate_stale, stop.going)
        elif dry_run:
            report = dry_runs.dry_run(project, onto, kind)
        else:
            report = resumable.start(project, onto, kind, mark_gate_stale)
        for notice in flags_removed_at_pin(project) if report and not dry_run else []:
            console.warn(notice)
        text = _describe(report, dry_run) if report else f"The pin is {name} already."
        data = asdict(report) if report else {"old_tag": name, "new_tag": name}
    console.result(text, data, as_json=json)


def _describe(report: "RebaseReport", dry_run: bool) -> str:
    done = (
        f"The series fits {report.new_tag}. Nothing was changed."
        if dry_run
        else f"The pin moved from {report.old_tag} to {report.new_tag}, so earlier gates no longer count.\n"
        f"next: Run `{PROGRAM} build gate`, then commit fork.toml and the patch files."
    )
    parts = [
        f"How the patches changed:\n{report.range_diff or ' no patch is left'}\n",
        f"What upstream changed in the files that they patch:\n{report.upstream_changes or ' nothing'}\n",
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
        return f"The series fits {found.last_good}, so there is no failure to find."
    return f"{found.problem}\n\nThe series fits {found.last_good}, and first fails at {found.first_bad}."
