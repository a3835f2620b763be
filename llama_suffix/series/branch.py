"""Reads a line of commits as the changes of a series, with fixups folded in."""

import re
from collections.abc import Sequence
from dataclasses import replace

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.series.change import Change, read_commit

_FIXUP = re.compile(r"(fixup|squash|amend)! (?:(?:fixup|squash|amend)! )*(.+)")


def read_branch(repo: Repo, base: str, tip: str) -> list[Change]:
    if not repo.is_ancestor(base, tip) or repo.lines("rev-list", "--merges", f"{base}..{tip}"):
        raise Failure(
            f"The commits in {repo.path} are not a straight line on top of the pin.",
            f"Make them one with `git rebase {base[:12]}` there.",
        )
    changes: dict[str, Change] = {}
    for commit in repo.commits(base, tip):
        if change := read_commit(repo, commit):
            _add_or_fold(changes, commit, change)
    return list(changes.values())


def _add_or_fold(changes: dict[str, Change], commit: str, change: Change) -> None:
    fixup = _FIXUP.fullmatch(change.subject)
    if not fixup:
        changes[commit] = change
        return
    verb, wanted = fixup.groups()
    matches = [key for key, each in changes.items() if each.subject == wanted]
    matches += [key for key, each in changes.items() if each.subject.startswith(wanted) or key.startswith(wanted)]
    if not matches:
        raise Failure(
            f"{change.name} is a fixup, but no commit of the series has that subject.",
            "Reword it with `git rebase -i base`.",
        )
    target = changes[matches[0]]
    if verb == "squash":
        target = replace(target, body=f"{target.body}\n\n{change.body}".strip())
    elif verb == "amend":
        subject, _, body = change.body.partition("\n")
        target = replace(target, subject=subject, body=body.strip())
    changes[matches[0]] = replace(target, name=f"{target.name} with its fixup", diffs=target.diffs + change.diffs)


def refuse_edits_to_generated(changes: Sequence[Change], rendered: Sequence[Change]) -> None:
    known = {change.template: _essence(change) for change in rendered}
    for change in changes:
        if change.template and known.get(change.template, _essence(change)) != _essence(change):
            raise Failure(
                f"{change.name} is generated, and rendering it again would lose your edit.",
                f"Make the edit in templates/{change.template} or templates/options.toml, and drop it from the commit.",
            )


def _essence(change: Change) -> tuple[str, list[bytes]]:
    """What stays the same when a commit is merely moved."""
    lines = (line for diff in change.diffs for line in diff.split(b"\n"))
    return f"{change.subject}\n{change.body}", sorted(line for line in lines if line[:1] in (b"+", b"-"))
