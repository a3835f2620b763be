"""The editing loop of apply, export, generate and check, and the commands upgrade and undo."""

from pathlib import Path
from typing import TYPE_CHECKING

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import again
from llama_suffix.tasks.arguments import (
    SourceFlags,
    StopFlags,
    between,
    describe_written,
    flag,
    hint_after_a_change,
    number,
)
from llama_suffix.tasks.command import command, refusal_of_dry

if TYPE_CHECKING:
    from llama_suffix.stack.upgrade import UpgradeReport

_UP_TO_DATE = "The project has everything of the installed release."


@command()
def apply(
    upstream: SourceFlags,
    force: bool = flag("Set your own commits and edits aside under a git ref.", False),
) -> None:
    """Download llama.cpp into the work tree, and apply the patches as commits."""
    from llama_suffix.series.apply import apply

    project = upstream.project()
    apply(project, upstream.kind, force=force)
    console.out.print(f"The series is applied to {project.pin.name} in {project.workspace.tree}")


@command()
def export(
    upstream: SourceFlags,
    from_: str | None = flag("Adopt a branch of this clone as the series, in place of the work tree's commits."),
    branch: str | None = flag("The branch to adopt; by default the one that is checked out."),
    force: bool = flag("Overwrite patches that changed since the last apply, or let --from remove the series.", False),
) -> None:
    """Write the work tree's commits to patches/ and carried/."""
    from llama_suffix.stack.export import adopt, export

    if branch and not from_:
        raise Failure("--branch names a branch of the clone in --from.", "Add --from CLONE.")
    project = upstream.project()
    if from_:
        _list_written(
            project.root, adopt(project, Path(from_).expanduser(), branch or "HEAD", upstream.kind, force=force)
        )
    else:
        _list_written(project.root, export(project, force=force))


@command()
def generate(upstream: SourceFlags) -> None:
    """Render the generated patches from templates/."""
    from llama_suffix.stack.export import generate

    project = upstream.project()
    _list_written(project.root, generate(project, upstream.kind))


@command(json=True)
def check(upstream: SourceFlags) -> None:
    """Check that the templates, patches/ and the work tree agree."""
    from llama_suffix.stack.export import find_drift

    drift = find_drift(upstream.project(), upstream.kind)
    console.result("\n".join(drift) or "The templates, the patch files and the work tree agree.", {"drift": drift})
    if drift:
        raise SystemExit(1)


def _list_written(root: Path, paths: list[Path]) -> None:
    console.out.print("\n".join(describe_written(root, paths)) or "The patch files are up to date.")


@command(json=True)
def upgrade(
    dry: bool,
    stop: StopFlags,
    upstream: SourceFlags,
    yes: bool = flag("Go on without asking, after showing what will change.", False),
) -> None:
    """Take the installed release's series, or that of a `git pull` with conflicts, and keep your pin and edits."""
    from llama_suffix.stack import upgrade as upgrading
    from llama_suffix.stack.pull import project_amid_pull

    def agree(plan: "UpgradeReport") -> None:
        console.note(_describe_plan(plan))
        if not (yes or console.confirmed("Go on?")):
            raise Failure("The upgrade needs your consent; nothing was changed.", f"Run {again(yes=True)}.")

    if stop.count > 1:
        raise Failure("Those flags of `upgrade` do not go together.", "Give one of --continue, --skip and --abort.")
    if dry:
        if stop.count:
            raise refusal_of_dry(f"upgrade --{'abort' if stop.abort else stop.going}")
        plan = upgrading.preview(upstream.project())
        console.result(_UP_TO_DATE if plan.is_empty else _describe_plan(plan), plan)
        return
    project = (None if stop.count else project_amid_pull(upstream.mirror)) or upstream.project()
    is_written = project.journal.is_unfinished
    if ending := stop.ending(project, "upgrade", upgrading.Upgrade):
        console.result(ending, {"upgraded": is_written})
    elif stop.count:
        _show(upgrading.resume(project, stop.going, check=stop.check))
    else:
        _show(upgrading.start(project, agree, kind=upstream.kind, check=stop.check))


def _describe_plan(plan: "UpgradeReport") -> str:
    lines = ["The upgrade keeps your pin, settings, carried items and own patches. It changes this:"]
    for title, actions in (("Patches", plan.patches), ("Files", plan.files)):
        lines += [title] * bool(actions) + [f"  {name} ({action})" for name, action in actions.items()]
    return "\n".join(lines)


def _show(report: "UpgradeReport") -> None:
    lines = [f"Dropped, since the fork has it already or you left nothing of it: {each}" for each in report.dropped]
    lines.append(f"The project is upgraded.\n{hint_after_a_change()}")
    console.result("\n".join(lines) if report.upgraded else _UP_TO_DATE, report)


@command(json=True)
def undo(
    dry: bool,
    upstream: SourceFlags,
    change: str | None = flag("Take back the change with this number, and all after it."),
    force: bool = flag("Also replace files that you have edited since. Another undo brings those back.", False),
) -> None:
    """Take back the last change to the pin or the patches, which may be an undo. --dry shows what it would do."""
    from llama_suffix.stack.undo import plan_undo, undo

    project = upstream.project()
    first = number("--change", change, between(1, 999_999))
    done = plan_undo(project, first) if dry else undo(project, first, force=force)
    lines = [
        f"{'Would take' if dry else 'Took'} back change {number} ({name})." for number, name in done.changes.items()
    ]
    for path, content in sorted(done.files.items()):
        verb = ("would remove", "removed") if content is None else ("would restore", "restored")
        edited = ", which you have edited since" + "; that needs --force" * (dry and not force)
        lines.append(f"{verb[not dry]} {path.relative_to(project.root).as_posix()}{edited * (path in done.edited)}")
    changes = [{"number": number, "command": name} for number, name in done.changes.items()]
    console.result("\n".join(lines), {"undone": changes, "changed": [*done.files], "edited": done.edited})
