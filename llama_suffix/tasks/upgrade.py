"""The upgrade command."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from invoke.context import Context

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.tasks.arguments import JSON, SourceFlags, StopFlags, flag
from llama_suffix.tasks.command import command, is_dry

if TYPE_CHECKING:
    from llama_suffix.housekeeping.upgrade.command import UpgradeReport

_UP_TO_DATE = "The project has everything of the installed release."


@command(allows_dry=True)
def upgrade(
    context: Context,
    stop: StopFlags,
    upstream: SourceFlags,
    yes: bool = flag("Go on without asking, after showing what will change.", False),
    check: bool = flag("With --no-check, the result is not compiled.", True),
    json: bool = JSON,
) -> None:
    """Take the installed release's series, or that of a `git pull` with conflicts, and keep your pin and edits."""
    from llama_suffix.housekeeping.pull import project_amid_pull
    from llama_suffix.housekeeping.upgrade import command as upgrading

    def agree(plan: "UpgradeReport") -> None:
        console.note(_describe_plan(plan))
        if not (yes or console.confirmed("Go on?")):
            raise Failure("The upgrade needs your consent; nothing was changed.", "Run it again with --yes.")

    if stop.count > 1:
        raise Failure("Those flags of `upgrade` do not go together.", "Give one of --continue, --skip and --abort.")
    if is_dry(context):
        if stop.count:
            raise Failure("That cannot be run with --dry, so nothing was done.", "Run it without --dry.")
        plan = upgrading.preview(upstream.project(read_only=True))
        console.result(_UP_TO_DATE if plan.is_empty else _describe_plan(plan), asdict(plan), as_json=json)
        return
    amid_pull = None if stop.count else project_amid_pull(upstream.mirror)
    project, was_finished = (amid_pull, False) if amid_pull else stop.project(upstream)
    if was_finished:
        console.result(stop.FINISHED, {"upgraded": True}, as_json=json)
    elif stop.abort:
        upgrading.abort(project)
        console.result("The upgrade is aborted, and the project is as it was.", {"upgraded": False}, as_json=json)
    elif stop.count:
        _show(upgrading.resume(project, stop.going, check=check), as_json=json)
    else:
        _show(upgrading.start(project, agree, kind=upstream.kind, check=check), as_json=json)


def _describe_plan(plan: "UpgradeReport") -> str:
    lines = ["The upgrade keeps your pin, settings, carried items and own patches. It changes this:"]
    for title, actions in (("Patches", plan.patches), ("Files", plan.files)):
        lines += [title] * bool(actions) + [f"  {name} ({action})" for name, action in actions.items()]
    return "\n".join(lines)


def _show(report: "UpgradeReport", *, as_json: bool) -> None:
    lines = [f"Dropped, since the fork has it already or you left nothing of it: {each}" for each in report.dropped]
    lines.append(f"The project is upgraded.\nnext: Run `{PROGRAM} build gate`, then commit the changed files.")
    console.result("\n".join(lines) if report.upgraded else _UP_TO_DATE, asdict(report), as_json=as_json)
