"""The carry command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llama_suffix.core import console
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.tasks.arguments import SourceFlags, StopFlags, describe_written, flag, hint_after_a_change
from llama_suffix.tasks.command import command, refusal_of_dry

if TYPE_CHECKING:
    from llama_suffix.core.project import Project
    from llama_suffix.series.carried import Listed
    from llama_suffix.stack.origins import Origin


@dataclass(frozen=True, kw_only=True)
class OriginFlags:
    pr: str | None = flag("Carry this pull request of upstream, by its number or address.")
    from_: str | None = flag("Carry a branch of this clone or URL.")
    branch: str | None = flag("That branch; by default the one that is checked out.")
    patch: str | None = flag("Carry this diff, format-patch file, or .patch from GitHub.")
    since: str | None = flag("The commit that the branch starts from; by default where it left upstream.")

    @property
    def given(self) -> bool:
        return any(each is not None for each in (self.pr, self.from_, self.branch, self.patch, self.since))

    def origin(self, project: "Project") -> "Origin":
        from llama_suffix.stack.origins import Origin

        if self.pr and not (self.from_ or self.branch or self.patch):
            return Origin.of_pull_request(project, self.pr, self.since)
        if self.from_ and not (self.pr or self.patch):
            return Origin.of_branch(self.from_, self.branch, self.since)
        if self.patch and not (self.pr or self.from_ or self.branch or self.since):
            return Origin(file=Path(self.patch).expanduser().resolve())
        raise Failure("An item has one origin.", "Give one of --pr N, --from CLONE [--branch B] and --patch FILE.")


@command(json=True)
def carry(
    dry: bool,
    named: OriginFlags,
    stop: StopFlags,
    upstream: SourceFlags,
    name: str | None = flag("What to call the new item; by default pr-N, or its branch's or file's name."),
    reason: str | None = flag("Why you carry it."),
    update: str | bool | None = flag("Take the newer commits of this item, or with no name of all.", optional=True),
    drop: str | None = flag("Remove this item."),
    refit: bool = flag("Merge all patches again, after a `git pull` left some that do not apply.", False),
) -> None:
    """Keep pull requests and your own patches in the fork, below the series. With no flags, list them."""
    from llama_suffix.series.carried import list_items

    adds = named.given and update is None
    actions = sum((adds, update is not None, drop is not None, refit, stop.count))
    describes_one = adds or isinstance(update, str)
    if actions > 1 or (name is not None and not adds) or ((reason or named.given) and not describes_one):
        raise Failure(
            "Those flags of `carry` do not go together.",
            "Give one of --pr, --from, --patch, --update, --drop, --refit, --continue, --skip and --abort. "
            "--name goes with a new item, and --reason or a new origin also with `--update NAME`.",
        )
    if not actions:
        items = list_items(upstream.project())
        console.result(_describe_items(items), {"items": items})
        return
    if dry:
        raise refusal_of_dry("carry")

    from llama_suffix.stack import carry as operations
    from llama_suffix.stack.transaction import Transaction

    project, kind, check = upstream.project(), upstream.kind, stop.check
    if ending := stop.ending(project, "carry", Transaction):
        console.result(ending, {"items": list_items(project)})
        return
    if stop.count:
        report = operations.resume(project, stop.going, check=check)
    elif adds:
        report = operations.add(project, named.origin(project), name=name, reason=reason, kind=kind, check=check)
    elif update is not None:
        origin = named.origin(project) if named.given else None
        item = update if isinstance(update, str) else None
        report = operations.update(project, item, origin, reason=reason, kind=kind, check=check)
    elif drop is not None:
        report = operations.drop(project, drop, kind=kind, check=check)
    else:
        report = operations.refit(project, kind=kind, check=check)
    lines = [
        *filter(None, [report.range_diff]),
        *(
            f"Dropped{'' if drop else ', since the fork has it already or you left nothing of it'}: {each}"
            for each in report.dropped
        ),
        *describe_written(project.root, report.changed),
    ]
    done = hint_after_a_change() if report.changed else "Nothing has changed."
    console.result("\n".join([*lines, done]), report)


def _describe_items(items: "list[Listed]") -> str:
    lines = []
    for item in items:
        lines.append(f"{item.name}: {item.origin}" + (f", at {item.commit[:9]}" if item.commit else ""))
        lines += [f"  reason: {item.reason}"] if item.reason else []
        lines += [f"  {item.folder.parent.name}/{item.folder.name}/{patch}" for patch in item.patches]
    return "\n".join(lines) or f"Nothing is carried. `{PROGRAM} carry --help` says how to add something."
