"""The editing loop: apply, export, generate and check."""

from pathlib import Path

from invoke.context import Context

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.tasks.arguments import JSON, SourceFlags, flag
from llama_suffix.tasks.command import command


@command()
def apply(
    _: Context,
    upstream: SourceFlags,
    force: bool = flag("Set your own commits and edits aside under a git ref.", False),
) -> None:
    """Download llama.cpp into the work tree, and apply the patches as commits."""
    from llama_suffix.series.apply import apply

    project = upstream.project()
    applied = apply(project, upstream.kind, force=force)
    console.out.print(f"The series is applied to {applied.source.tag} in {project.workspace.tree}")


@command()
def export(
    _: Context,
    upstream: SourceFlags,
    from_: str | None = flag("Adopt a branch of this clone as the series, in place of the work tree's commits."),
    branch: str | None = flag("The branch to adopt; by default the one that is checked out."),
    force: bool = flag("Overwrite patches that changed since the last apply; they are backed up.", False),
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
def generate(_: Context, upstream: SourceFlags) -> None:
    """Render the generated patches from templates/."""
    from llama_suffix.series.export import generate

    _list_written(generate(upstream.project(), upstream.kind))


@command()
def check(_: Context, upstream: SourceFlags, json: bool = JSON) -> None:
    """Check that the templates, patches/ and the work tree agree."""
    from llama_suffix.series.drift import find_drift

    drift = find_drift(upstream.project(read_only=True), upstream.kind)
    console.result(
        "\n".join(drift) or "The templates, patches/ and the work tree agree.", {"drift": drift}, as_json=json
    )
    if drift:
        raise SystemExit(1)


def _list_written(paths: list[Path]) -> None:

    lines = [f"{'wrote' if path.exists() else 'removed'} patches/{path.name}" for path in sorted(paths)]
    console.out.print("\n".join(lines) or "patches/ is up to date.")
