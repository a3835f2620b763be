"""Reads a line of commits as the fork's changes: fixups are folded in, and each change is in its carried item."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.series.change import Change, describe, identified
from llama_suffix.series.mail import read_commit

_FIXUP = re.compile(r"(fixup|squash|amend)! (?:(?:fixup|squash|amend)! )*(.+)")


def read_commits(repo: Repo, base: str, tip: str) -> dict[str, Change]:
    """Each commit as it is."""
    merges = repo.lines("log", "--merges", "--no-show-signature", "--format=%h (%s)", f"{base}..{tip}")
    if merges or not repo.is_ancestor(base, tip):
        why = f": commit {merges[0]} is a merge" if merges else ""
        raise Failure(
            f"The commits in {repo.path} are not a straight line on top of the pin{why}.",
            f"Make them one with `git rebase {base[:12]}` there.",
        )
    changes = identified(repo, describe(repo, f"{base}..{tip}"))
    return {commit: read_commit(repo, commit, change) for commit, change in changes.items()}


def read_branch(repo: Repo, base: str, tip: str, known: Collection[Change] = ()) -> list[Change]:
    """`known` is what the branch held before the user's work. Someone's fixup that is carried as such stays."""
    stays = {(each.item, each.subject) for each in known if each.item}
    changes: dict[str, Change] = {}
    for commit, change in read_commits(repo, base, tip).items():
        fixup = _FIXUP.fullmatch(change.subject)
        if fixup and (change.item, change.subject) not in stays:
            _fold(changes, change, *fixup.groups())
        elif change.diffs or change.template:
            changes[commit] = change
        else:
            raise Failure(
                f"{change.name} changes nothing, and `git am` stops at an empty patch.",
                f"Drop it with `git rebase -i {commit[:12]}~`.",
            )
    return list(changes.values())


def _fold(changes: dict[str, Change], fixup: Change, verb: str, wanted: str) -> None:
    matches = [key for key, each in changes.items() if each.subject == wanted]
    matches = matches or [
        key for key, each in changes.items() if each.subject.startswith(wanted) or key.startswith(wanted)
    ]
    if not matches:
        raise Failure(
            f"{fixup.name} is a fixup, but no commit of the series has that subject.",
            "Reword it with `git rebase -i base`.",
        )
    # Several items may each have a commit called "fix".
    key = next((key for key in reversed(matches) if changes[key].files & fixup.files), matches[0])
    target = changes[key]
    if verb == "squash":
        target = target.with_message(target.subject, f"{target.body}\n\n{fixup.body}")
    elif verb == "amend":
        subject, _, body = fixup.body.partition("\n")
        target = target.with_message(subject, body)
    changes[key] = replace(
        target,
        name=f"{target.name} with its fixup",
        diffs=target.diffs + fixup.diffs,
        patch_id=target.patch_id + fixup.patch_id,
    )


def sorted_into_items(changes: Sequence[Change], known: Collection[Change], named: Collection[str]) -> list[Change]:
    """Give each new commit the item that it belongs to, if any, and put the items below the series.

    `named` has the subjects that are meant for the series wherever they stand.
    """
    of_series = {*named, *(each.subject for each in known if not each.item)}
    placed: list[Change] = []
    for position, change in enumerate(changes):
        if not (change.item or change.template or change.subject in of_series):
            owners = {each.item for each in known if each.files & change.files}
            above = next((each.item for each in changes[position:] if each.item), None)
            if above and all(each.item for each in placed):
                change = replace(change, item=placed[-1].item if placed else above)
            elif len(owners) == 1:
                change = replace(change, item=owners.pop())
        placed.append(change)
    order = [*dict.fromkeys(each.item for each in placed if each.item), None]
    return sorted(placed, key=lambda each: order.index(each.item))


def refuse_edits_to_generated(repo: Repo, changes: Sequence[Change], before: Collection[Change], composed: str) -> None:
    """Each generated commit must be as it was `before`, or as it is rendered now in the range `composed`."""
    known = {each.identity for each in (*before, *identified(repo, describe(repo, composed)).values())}
    for change in changes:
        if change.template and change.template in {each.template for each in before} and change.identity not in known:
            raise Failure(
                f"{change.name} is generated, and rendering it again would lose your edit.",
                f"Make the edit in templates/{change.template} or templates/options.toml, and drop it from the commit.",
            )
