"""status, init and clean."""

from pathlib import Path

from llama_suffix.core import console
from llama_suffix.tasks.arguments import SourceFlags, find_project, flag
from llama_suffix.tasks.command import command


@command(json=True, only_reads=True)
def status(
    upstream: SourceFlags,
    profile: str | None = flag("Report on this profile's stage; by default the one that was built last."),
    behind: bool = flag("Also ask upstream how many tags are newer than the pin.", False),
) -> None:
    """Say where things stand, and what to run next."""
    from llama_suffix.stack.pull import project_amid_pull
    from llama_suffix.status import read_status

    project = project_amid_pull(upstream.mirror) or upstream.project()
    report = read_status(project, profile)
    if behind:
        from llama_suffix.upstream.targets import TagList, last_release_number, tag_number

        ours = last_release_number(project, upstream.kind)
        newer = [tag for tag in TagList.fetch(project, upstream.kind).tags if tag_number(tag) > ours]
        report |= {"tags_behind": len(newer), "latest": newer[-1] if newer else project.pin.release or project.pin.name}
    console.result("", report)
    for key, value in report.items():
        value = ", ".join(value) or None if isinstance(value, list) else value
        shown = ("yes" if value else "no") if isinstance(value, bool) else "none" if value is None else value
        console.out.print(f"{key.replace('_', ' '):<20}{shown}")


@command()
def init(folder: str = flag("Where to write it; by default the current folder.", ".")) -> None:
    """Write an editable copy of the pin, series, templates and profiles."""
    from llama_suffix.core import project
    from llama_suffix.stack.releases import init

    init(Path(folder))
    console.out.print(f"Wrote {', '.join(project.RESOURCES)} in {Path(folder).resolve()}.")
    console.out.print("next: In that folder, run `llama-suffix build`.")


@command()
def clean(
    dry: bool,
    all: bool = flag("Also the current stages and the work trees.", False),
    cache: bool = flag("Also the per-user download cache.", False),
) -> None:
    """Remove build folders, logs and old stages, but nothing that is in use or is yours."""
    from llama_suffix.clean import clean

    removed = clean(find_project(), everything=all, cache=cache, dry=dry)
    lines = [f"{'would remove' if dry else 'removed'} {path}" for path in removed]
    console.out.print("\n".join(lines) or "There is nothing to remove.")
