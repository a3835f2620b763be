"""The editing loop: apply, export, generate and check."""

from pathlib import Path

from invoke.context import Context

from llama_suffix.errors import Failure
from llama_suffix.tasks.command import JSON_HELP, SOURCE_HELP, command, source_kind


@command(help={"force": "Set your own commits and edits aside under a git ref.", **SOURCE_HELP})
def apply(_: Context, force: bool = False, source: str | None = None, mirror: str | None = None) -> None:
    """Put the pinned source and the series into the work tree."""
    from llama_suffix import console
    from llama_suffix.project import Project
    from llama_suffix.series.apply import apply

    project = Project.find().with_mirror(mirror)
    applied = apply(project, source_kind(source), force=force)
    console.out.print(f"The series is applied to {applied.source.tag} in {project.workspace.tree}")


@command(
    help={
        "from_": "Adopt a branch of this clone as the series, in place of the work tree's commits.",
        "branch": "The branch to adopt; by default the one that is checked out.",
        "force": "Overwrite patches that changed since the last apply; they are backed up.",
        **SOURCE_HELP,
    }
)
def export(
    _: Context,
    from_: str | None = None,
    branch: str | None = None,
    force: bool = False,
    source: str | None = None,
    mirror: str | None = None,
) -> None:
    """Write the work tree's commits to patches/."""
    from llama_suffix.project import Project
    from llama_suffix.series.export import adopt, export

    if branch and not from_:
        raise Failure("--branch names a branch of the clone in --from.", "Add --from CLONE.")
    project = Project.find().with_mirror(mirror)
    if from_:
        _list_written(adopt(project, Path(from_).expanduser(), branch or "HEAD", source_kind(source)))
    else:
        _list_written(export(project, force=force))


@command(help={**SOURCE_HELP})
def generate(_: Context, source: str | None = None, mirror: str | None = None) -> None:
    """Render the generated patches from templates/."""
    from llama_suffix.project import Project
    from llama_suffix.series.export import generate

    _list_written(generate(Project.find().with_mirror(mirror), source_kind(source)))


@command(help={**SOURCE_HELP, **JSON_HELP})
def check(_: Context, source: str | None = None, mirror: str | None = None, json: bool = False) -> None:
    """Fail if the templates, patches/ and the work tree have drifted apart."""
    from llama_suffix import console
    from llama_suffix.project import Project
    from llama_suffix.series.check import find_drift

    drift = find_drift(Project.find().with_mirror(mirror), source_kind(source))
    if json:
        console.emit_json({"drift": drift})
    else:
        console.out.print("\n".join(drift) or "The templates, patches/ and the work tree agree.")
    if drift:
        raise SystemExit(1)


def _list_written(paths: list[Path]) -> None:
    from llama_suffix import console

    lines = [f"{'wrote' if path.exists() else 'removed'} patches/{path.name}" for path in sorted(paths)]
    console.out.print("\n".join(lines) or "patches/ is up to date.")
