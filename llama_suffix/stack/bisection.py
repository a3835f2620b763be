"""`rebase --bisect`: finds the first commit of upstream that the patches do not fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llama_suffix.core import console
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.rebase import try_out
from llama_suffix.upstream import remote, tested
from llama_suffix.upstream.targets import LATEST, TagList, names_a_tag, require_revision, resolve_target, tag_number


@dataclass(frozen=True)
class Bisection:
    last_good: str
    first_bad: str | None
    problem: str | None
    tried: dict[str, bool]


def bisect(
    project: Project, onto: str, forced: SourceKind | None, start: str | None = None, *, check: bool = True
) -> Bisection:
    """The first step from `start`, or the pin, to `onto` that the patches do not fit, if they fit no later one.

    Between two tags the steps are tags, and so they are without git. Otherwise they are commits.
    """
    for wanted in filter(None, (onto, start)):
        require_revision(wanted, forced)
    ends = [start or project.pin.tag or project.pin.revisions[-1], onto]
    if all(names_a_tag(name) or tested.commit_named(name) for name in ends):
        tag_list = TagList.fetch(project, forced)
        if all(map(names_a_tag, ends)) or tag_list.kind == "archive":
            return _bisect_tags(project, tag_list, start, onto, check)
    ends = [start or project.pin.revisions[-1], onto]
    ends = [TagList.fetch(project, "git").pin(LATEST).name if name == LATEST else name for name in ends]
    with remote.all_commits(project) as commits:
        begin, *steps = commits.path(*(commits.find(tested.commit_named(name) or name) for name in ends))
        return _search(project, commits.pin(begin), steps, commits.pin, "git", check)


def _bisect_tags(project: Project, tag_list: TagList, start: str | None, onto: str, check: bool) -> Bisection:
    def pin_of(name: str) -> Pin:
        return tag_list.pin(name) if names_a_tag(name) else resolve_target(project, name, tag_list.kind)[0]

    first, last = pin_of(start) if start else project.pin, pin_of(onto)
    low, high = sorted(map(tested.position, (first, last)))
    between = [tag for tag in tag_list.tags if low < tag_number(tag) < high]
    steps = between[:: 1 if tested.position(first) == low else -1] + [last.name] * (last.name != first.name)
    return _search(project, first, steps, pin_of, tag_list.kind, check)


def _search(
    project: Project, start: Pin, steps: Sequence[str], pin_of: Callable[[str], Pin], kind: SourceKind, check: bool
) -> Bisection:
    tried: dict[str, bool] = {}
    last_good, first_bad, problem = start.name, None, None
    good, bad, trying = -1, len(steps), len(steps) - 1
    while bad - good > 1:
        pin = pin_of(steps[trying])
        try:
            try_out(project, pin, kind, check=check)
            good, last_good = trying, pin.name
        except SeriesDoesNotFit as stop:
            bad, first_bad, problem = trying, pin.name, stop.cause
        tried[pin.name] = good == trying
        console.note(f"{pin.name}: {'fits' if tried[pin.name] else 'fails'}")
        trying = (good + bad) // 2
    return Bisection(last_good, first_bad, problem, tried)
