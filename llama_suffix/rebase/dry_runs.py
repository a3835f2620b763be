"""Attempts that change nothing: `--dry-run` and `--bisect`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llama_suffix.core import console
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.settings import SourceKind
from llama_suffix.rebase.attempt import Attempt, RebaseReport
from llama_suffix.rebase.merge import SeriesDoesNotFit
from llama_suffix.upstream.tags import TagList, require_tag_name, resolve_target, tag_number


@dataclass(frozen=True)
class Bisection:
    last_good: str
    first_bad: str | None
    problem: str | None
    tried: dict[str, bool]


@contextmanager
def trial_workspace(project: Project) -> Iterator[Workspace]:
    """A temporary workspace that knows the remembered resolutions."""
    remembered = project.workspace.nested("rebase").tree / ".git" / "rr-cache"
    with scratch_folder() as folder:
        workspace = Workspace(folder)
        if remembered.exists():
            shutil.copytree(remembered, workspace.tree / ".git" / "rr-cache")
        yield workspace


def dry_run(project: Project, onto: str, forced: SourceKind | None) -> RebaseReport:
    target, kind = resolve_target(project, onto, forced)
    with trial_workspace(project) as workspace:
        try:
            return Attempt.prepare(project, workspace, target, kind).run()
        except SeriesDoesNotFit as stop:
            stop.next_step = f"Nothing was changed. Run `{PROGRAM} rebase --onto {target.tag}` to resolve it."
            raise


def bisect(project: Project, onto: str, forced: SourceKind | None) -> Bisection:
    """The first tag between the pin and `onto` that the series does not fit, assuming that later ones do not either."""
    require_tag_name(onto)
    tag_list = TagList.fetch(project, forced)
    start, end = project.pin.number, tag_list.pin(onto).number
    between = [tag for tag in tag_list.tags if min(start, end) <= tag_number(tag) <= max(start, end)]
    tags = [project.pin.tag, *(tag for tag in between[:: 1 if start < end else -1] if tag != project.pin.tag)]
    problems: dict[str, str | None] = {}

    def fits(tag: str) -> bool:
        with trial_workspace(project) as workspace:
            try:
                Attempt.prepare(project, workspace, tag_list.pin(tag), tag_list.kind).run()
                problems[tag] = None
            except SeriesDoesNotFit as stop:
                problems[tag] = stop.cause
        console.note(f"{tag}: {'fails' if problems[tag] else 'fits'}")
        return problems[tag] is None

    good, bad = 0, len(tags) - 1
    if bad == 0 or fits(tags[bad]):
        return Bisection(tags[bad], None, None, dict.fromkeys(problems, True))
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if fits(tags[middle]) else (good, middle)
    return Bisection(tags[good], tags[bad], problems[tags[bad]], {tag: not why for tag, why in problems.items()})
