"""The editing loop: apply, export, generate and check."""

from pathlib import Path

from invoke.context import Context

from llama_suffix.core.errors import Failure
from llama_suffix.tasks.command import command
from llama_suffix.tasks.options import JSON_HELP, SourceFlags


@command(
    help={
        "force": "Set your own commits and edits aside under a git ref.",
    }
)
def apply(
    _: Context,
    upstream: SourceFlags,
    force: bool = False,
) -> None:
    """Put the pinned source and the series into the work tree."""
    from llama_suffix.core import console
    from llama_suffix.series.apply import apply

    project = upstream.project()
    applied = apply(project, upstream.kind, force=force)
    console.out.print(f"The series is applied to {applied.source.tag} in {project.workspace.tree}")


@command(
    help={
        "from_": "Adopt a branch of this clone as the series, in place of the work tree's commits.",
        "branch": "The branch to adopt; by default the one that is checked out.",
        "force": "Overwrite patches that changed since the last apply; they are backed up.",
    }
)
def export(
    _: Context,
    upstream: SourceFlags,
    from_: str | None = None,
    branch: str | None = None,
    force: bool = False,
) -> None:
    """Write the work tree's commits to patches/."""
    from llama_suffix.series.export import adopt, export

    if branch and not from_:
        raise Failure("--branch names a branch of the clone in --from.", "Add --from CLONE.")
    project = upstream.project()
    if from_:
        _list_written(adopt(project, Path(from_).expanduser(), branch or "HEAD", upstream.kind))
    else:
        _list_written(export(project, force=force))


@command()
def generate(
    _: Context,
    upstream: SourceFlags,
) -> None:
    """Render the generated patches from templates/."""
    from llama_suffix.series.export import generate

    _list_written(generate(upstream.project(), upstream.kind))


@command(help={**JSON_HELP})
def check(_: Context, upstream: SourceFlags, json: bool = False) -> None:
    """Check that the templates, patches/ and the work tree agree."""
    from llama_suffix.core import console
    from llama_suffix.series.drift import find_drift

    drift = find_drift(upstream.project(read_only=True), upstream.kind)
    if json:
        console.emit_json({"drift": drift})
    else:
        console.out.print("\n".join(drift) or "The templates, patches/ and the work tree agree.")
    if drift:
        raise SystemExit(1)


def _list_written(paths: list[Path]) -> None:
    from llama_suffix.core import console

    lines = [f"{'wrote' if path.exists() else 'removed'} patches/{path.name}" for path in sorted(paths)]
    console.out.print("\n".join(lines) or "patches/ is up to date.")
