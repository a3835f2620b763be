"""The rebase command."""

from pathlib import Path
from typing import TYPE_CHECKING

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.hints import again
from llama_suffix.tasks.arguments import SourceFlags, StopFlags, flag, hint_after_a_change
from llama_suffix.tasks.command import command, refusal_of_dry
from llama_suffix.tasks.line import begin_line, keeps_its_pin, note_pin_of_line

if TYPE_CHECKING:
    from llama_suffix.stack.bisection import Bisection
    from llama_suffix.stack.rebase import RebaseReport


@command(json=True)
def rebase(
    dry: bool,
    upstream: SourceFlags,
    stop: StopFlags,
    onto: str | None = flag("An upstream tag, branch or commit; latest; or tested, the newest that was tested."),
    dry_run: bool = flag("Merge, compile and test in a temporary folder, and change nothing.", False),
    bisect: bool = flag(
        "Find the first tag or commit, up to --onto or the latest, that the patches do not fit.", False
    ),
    from_: str | None = flag("For --bisect: a tag, branch or commit that the patches fit; by default the pin."),
) -> None:
    """Move the patches to another llama.cpp release or commit."""
    from llama_suffix.core.project import Project
    from llama_suffix.measure.runs import note_pin
    from llama_suffix.setups import flags_removed_at_pin
    from llama_suffix.stack import bisection, rebase
    from llama_suffix.stack.releases import has_older_series
    from llama_suffix.stack.transaction import Transaction
    from llama_suffix.upstream import tested

    actions = stop.count + bisect + (onto is not None and not bisect)
    if actions != 1 or (dry_run and stop.count) or (from_ is not None and not bisect):
        raise Failure(
            "`rebase` needs exactly one action.",
            "Give one of --onto TARGET [--dry-run], --bisect [--from START], --continue, --skip and --abort.",
        )
    if dry:
        trial = f"To try it in a temporary folder, run {again(dry=False, dry_run=True)}."
        raise refusal_of_dry("rebase", "" if stop.count else trial)
    begin_line()
    project, kind = upstream.project(), upstream.kind
    stays = (follows_upstream := onto == "latest" and not (dry_run or bisect)) and keeps_its_pin()
    if onto and tested.commit_named(onto) and has_older_series(project):
        console.warn(
            f"This project's series is older than the one that was tested there. `{PROGRAM} upgrade` updates it."
        )
    if not (dry_run or bisect or stop.abort):
        with project.workspace.lock():
            note_pin(Project.at(project.root))
    if ending := stop.ending(project, "rebase", Transaction):
        name = Project.at(project.root).pin.name
        data: object
        text, data = f"{ending} The pin is {name}.", dict.fromkeys(("tag", "old_tag", "new_tag"), name)
    elif bisect:
        found = bisection.bisect(project, onto or "latest", kind, from_, check=stop.check)
        text, data = _describe_bisection(found), found
    elif onto is not None and dry_run:
        tried = rebase.dry_run(project, onto, kind, check=stop.check)
        text, data = _describe(tried, None), tried
    elif not stays and (
        report := (
            rebase.resume(project, stop.going, check=stop.check)
            if onto is None
            else rebase.start(project, onto, kind, check=stop.check)
        )
    ):
        for notice in flags_removed_at_pin(project):
            console.warn(notice)
        text, data = _describe(report, rebase.range_diff_file(project)), report
    else:
        name = Project.at(project.root).pin.name
        text, data = f"The pin is {name} already.", {"old_tag": name, "new_tag": name}
    if follows_upstream and not stays:
        note_pin_of_line()
    console.result(text, data)


def _describe(report: "RebaseReport", details: Path | None) -> str:
    """A dry run has no file of details."""
    lists = {
        "These change other lines than before, or lie beside other lines": report.changed,
        "Retired, since this upstream has no need of them. They come back by themselves where one does": report.retired,
        "Back in the series, since this upstream needs them": report.returned,
        "Dropped, since upstream has them or your resolution left nothing of them": [
            subject for subject in report.dropped if subject not in report.retired
        ],
    }
    same = report.patches - len(report.changed) - len(report.returned)
    totals = report.upstream_changes.rpartition("\n")[2].strip()
    tests = ", ".join(report.tests) or "it has none"
    lines = [
        f"Patches: {report.patches}, of which {same} make the same changes as before.",
        *("\n  ".join([f"{heading}:", *subjects]) for heading, subjects in lists.items() if subjects),
        f"Upstream's changes to the patched files: {totals or 'none'}.",
        *report.overlaps,
        f"It compiles, and its tests pass ({tests})." if report.checked else "It was not compiled.",
    ]
    if details is None:
        return "\n".join(
            [*lines, f"The series fits {report.new_tag}. Nothing was changed. --json adds the range-diff."]
        )
    lines += [
        f"The range-diff of the patches is in {details}",
        f"The pin moved from {report.old_tag} to {report.new_tag}, so earlier gates no longer count.",
        hint_after_a_change(),
    ]
    return "\n".join(lines)


def _describe_bisection(found: "Bisection") -> str:
    if found.first_bad is None:
        return f"The series fits {found.last_good}, so there is no failure to find."
    return f"{found.problem}\n\nThe series fits {found.last_good}, and first fails at {found.first_bad}."
