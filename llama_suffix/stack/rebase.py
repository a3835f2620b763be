"""`rebase`: the steps that move the patches to another pin, and the report of what that did to them."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.files import write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.hints import again
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.change import describe, identified
from llama_suffix.series.compose import compose, load_series
from llama_suffix.series.options import Option
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.steps import MoveBase, Pick
from llama_suffix.stack.transaction import Going, Transaction
from llama_suffix.upstream import remote, source_cache, tested
from llama_suffix.upstream.targets import LATEST, last_release_number, resolve_target

_COMMITS_SHOWN = 20


@dataclass(frozen=True)
class RebaseReport:
    old_tag: str  # of a pin with no tag, its name
    new_tag: str
    dropped: list[str]
    retired: list[str]  # those of the dropped patches that are generated, and come back where they are needed
    returned: list[str]
    changed: list[str]  # those whose lines, or the lines next to them, are not as before
    patches: int
    overlaps: list[str]
    checked: bool
    tests: list[str]
    range_diff: str
    upstream_changes: str  # a diffstat of the files that the fork patches
    merge_seconds: float
    check_seconds: float


def range_diff_file(project: Project) -> Path:
    return project.workspace.logs / "rebase-range-diff.txt"


def start(project: Project, onto: str, forced: SourceKind | None = None, *, check: bool = True) -> RebaseReport | None:
    """None when the pin is there already."""
    with Transaction.begin(project, "rebase") as transaction:
        project = transaction.project
        target, kind = resolve_target(project, onto, forced)
        if target.name == project.pin.name or (onto == LATEST and target.number <= last_release_number(project, kind)):
            return None
        return _written(transaction, _move(transaction, target, kind, check=check))


def resume(project: Project, going: Going = "continue", *, check: bool = True) -> RebaseReport:
    with Transaction.stopped(project, "rebase") as transaction:
        return _written(transaction, _merged(transaction, time.monotonic(), going, check=check))


def dry_run(project: Project, onto: str, forced: SourceKind | None = None, *, check: bool = True) -> RebaseReport:
    return try_out(project, *resolve_target(project, onto, forced), check=check)


def try_out(project: Project, target: Pin, kind: SourceKind, *, check: bool = True) -> RebaseReport:
    """It changes nothing."""
    with Transaction.trial(project) as transaction:
        try:
            return _move(transaction, target, kind, check=check)
        except SeriesDoesNotFit as stop:
            for_real = again(onto=target.tag or target.commit, dry_run=False)
            stop.next_step = f"Nothing was changed. To resolve it, run {for_real}."
            raise


def _move(transaction: Transaction, target: Pin, kind: SourceKind, *, check: bool) -> RebaseReport:
    project = transaction.project
    new, old = source_cache.obtain(target, kind), source_cache.obtain_any(project.pin, kind)
    started, repo = time.monotonic(), transaction.tree.open(old, new)
    for overlap in overlaps(repo, new.base, transaction.templates.options()):
        console.warn(overlap)
    # Applied on their own base first, the patches have every blob that a three-way merge needs.
    old_tip = compose(repo, old.base, load_series(project, repo))
    picks = [Pick(commit=commit) for commit in repo.commits(old.base, old_tip)]
    transaction.plan(old.base, old_tip, [MoveBase.to(target, new), *picks], check=check)
    return _merged(transaction, started)


def _merged(
    transaction: Transaction, started: float, going: Going | None = None, *, check: bool = True
) -> RebaseReport:
    try:
        transaction.merge(going, check=check)
    except SeriesDoesNotFit as stop:
        stop.cause = f"At {transaction.new_pin.name}: {stop.cause}\n{_history(transaction, stop.files)}"
        raise
    merge_seconds = time.monotonic() - started - transaction.check_seconds
    repo, state = transaction.tree.repo, transaction.state
    base, tip = state.progress.base, state.progress.tip
    ranges, patched = (
        (f"{state.old_base}..{state.old_tip}", f"{base}..{tip}"),
        repo.changed_files(state.old_base, state.old_tip),
    )
    before, after = (_identities(repo, each) for each in ranges)
    differing = [subject for subject in after if before.get(subject, after[subject]) != after[subject]]
    retired = [subject for subject in differing if not after[subject]]
    return RebaseReport(
        old_tag=transaction.project.pin.name,
        new_tag=transaction.new_pin.name,
        dropped=transaction.dropped + retired,
        retired=retired,
        returned=[subject for subject in differing if not before[subject]],
        changed=[subject for subject in differing if before[subject] and after[subject]],
        patches=sum(map(len, after.values())),
        overlaps=overlaps(repo, base, transaction.templates.options()),
        checked=state.progress.in_tree,
        tests=transaction.tests,
        range_diff=repo.text("range-diff", "--creation-factor=200", *ranges) if tip != base and patched else "",
        upstream_changes=repo.text("diff", "--stat=100", state.old_base, base, "--", *patched) if patched else "",
        merge_seconds=round(merge_seconds, 2),
        check_seconds=round(transaction.check_seconds, 2),
    )


def _written(transaction: Transaction, report: RebaseReport) -> RebaseReport:
    write_atomic(range_diff_file(transaction.project), f"{report.range_diff}\n\n{report.upstream_changes}\n")
    transaction.write_merged()
    return report


def _identities(repo: Repo, revisions: str) -> dict[str, list[str]]:
    """Of the patches with each subject. A retired patch has none."""
    found: dict[str, list[str]] = {}
    for change in identified(repo, describe(repo, revisions)).values():
        found.setdefault(change.subject, []).extend([change.identity] if change.patch_id else [])
    return found


def overlaps(repo: Repo, base: str, options: Sequence[Option]) -> list[str]:
    """Where upstream now has what the series adds."""
    found = []
    header = (repo.file_at(base, "common/common.h") or b"").decode(errors="replace")
    if types := re.findall(r"COMMON_SPECULATIVE_TYPE_\w*SUFFIX\w*", header):
        found.append(f"Upstream has a suffix drafter of its own ({types[0]}): compare it before you keep this series.")
    arguments = (repo.file_at(base, "common/arg.cpp") or b"").decode(errors="replace")
    found += [
        f"Upstream now defines {name}: a server with both will not start, so rename ours in templates/options.toml."
        for option in options
        for name in (option.flag, option.env)
        if f'"{name}"' in arguments
    ]
    return found


def _history(transaction: Transaction, files: list[str]) -> str:
    """Upstream's commits to those of the files that are its own, and to its headers that they include."""
    repo, moved, candidates = transaction.tree.repo, transaction.state.progress.moved, list(files)
    assert moved
    for path in filter(Path.is_file, (repo.path / name for name in files)):
        for header in re.findall(r'#include "([^"]+)"', path.read_text(encoding="utf-8", errors="replace")):
            candidates += [f"{folder}/{header}" for folder in ("common", "include")]
    theirs = repo.lines("ls-tree", "--name-only", moved.source.base, "--", *candidates)
    theirs = theirs or sorted({name.split("/")[0] for name in files})
    older, newer = sorted((transaction.project.pin, transaction.new_pin), key=tested.position)
    with remote.between(older, newer, moved.source.kind) as span:
        if span is None:
            return "Upstream's history is not available, so the commits that changed this cannot be listed."
        commits = span.log(f"-{_COMMITS_SHOWN}", "--format=%h %s", files=theirs).splitlines()
    return "\n  ".join([f"Upstream commits that touched {', '.join(theirs)}:", *(commits or ["none"])])
