"""status, init, clean and test."""

import sys
from dataclasses import asdict
from pathlib import Path

from invoke.context import Context

from llama_suffix.errors import Failure
from llama_suffix.tasks.command import JSON_HELP, SOURCE_HELP, command, source_kind


@command(
    help={
        "profile": "Report on this profile's stage; by default the one that was built last.",
        "behind": "Also ask upstream how many tags are newer than the pin.",
        **SOURCE_HELP,
        **JSON_HELP,
    }
)
def status(
    _: Context,
    profile: str | None = None,
    behind: bool = False,
    source: str | None = None,
    mirror: str | None = None,
    json: bool = False,
) -> None:
    """Say where things stand, and what to run next."""
    from llama_suffix import console
    from llama_suffix.project import Project
    from llama_suffix.status import read_status

    project = Project.find().with_mirror(mirror)
    report = asdict(read_status(project, profile))
    if behind:
        from llama_suffix.rebase.tags import Catalogue, number

        newer = [tag for tag in Catalogue.fetch(project, source_kind(source)).tags if number(tag) > project.pin.number]
        report |= {"tags_behind": len(newer), "latest": newer[-1] if newer else project.pin.tag}
    if json:
        console.emit_json(report)
        return
    for key, value in report.items():
        shown = ("yes" if value else "no") if isinstance(value, bool) else "none" if value is None else value
        console.out.print(f"{key.replace('_', ' '):<20}{shown}")


@command(help={"folder": "Where to write it; by default the current folder."})
def init(_: Context, folder: str = ".") -> None:
    """Write an editable copy of the pin, series, templates and profiles."""
    from llama_suffix import console, project

    project.init(Path(folder))
    console.out.print(f"Wrote {', '.join(project.RESOURCES)} in {Path(folder).resolve()}. Next: `llama-suffix build`.")


@command(help={"all": "Also the current stages and the work trees.", "cache": "Also the per-user download cache."})
def clean(_: Context, all: bool = False, cache: bool = False) -> None:
    """Remove build folders, logs and old stages, but nothing that is in use or is yours."""
    from llama_suffix import cleanup, console
    from llama_suffix.project import Project

    removed = cleanup.clean(Project.find(), everything=all, cache=cache)
    console.out.print("\n".join(f"removed {folder}" for folder in removed) or "There was nothing to remove.")


@command(help={"quick": "Leave out everything that needs a compiled llama.cpp."})
def test(_: Context, quick: bool = False) -> None:
    """Run ruff, mypy, the drift check, the real build and the tests."""
    from llama_suffix import console, process
    from llama_suffix.project import Project

    root = Project.find().root
    if not (root / "tests").is_dir():
        raise Failure(f"{root} has no tests.", "Run `invoke test` in a checkout of llama-suffix.")
    real = [["invoke", "check"], ["invoke", "build", "--profile", "cpu"]]
    pytest = ["pytest", "-n", "auto", "--dist", "loadfile", *(["-m", "not real and not slow"] if quick else [])]
    for step in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], *([] if quick else real), pytest):
        console.note(f"$ {' '.join(step)}")
        with process.spawn([sys.executable, "-m", *step], cwd=root, stdout=sys.stdout.buffer) as child:
            if child.wait():
                raise Failure(f"{' '.join(step)} failed.", "Correct what it reports above.")
