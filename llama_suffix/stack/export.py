"""`export`, `generate` and `check`: keeping the commits, the templates and the patch files in step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.git import AUTHOR_EMAIL, Repo
from llama_suffix.core.hints import again, typed
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.apply import apply, base_in
from llama_suffix.series.branch import read_branch, read_commits, refuse_edits_to_generated, sorted_into_items
from llama_suffix.series.change import GENERATED_TRAILER, Change, identified
from llama_suffix.series.compose import (
    DoesNotApply,
    commit_each,
    compose,
    generated_change,
    load_series,
    patch_name,
)
from llama_suffix.series.patch_folder import inputs_hash, read_groups
from llama_suffix.series.stored import Stack, format_stack, read_stack
from llama_suffix.series.worktree import BRANCH, Applied, WorkTree
from llama_suffix.stack.origins import borrow_originals
from llama_suffix.stack.transaction import Transaction
from llama_suffix.upstream.remote import upstream_masters


def export(project: Project, *, force: bool = False) -> list[Path]:
    """Write the work tree's commits to patches/ and carried/, folding in fixups. Returns the files that changed."""
    with Transaction.begin(project, "export", merges=False) as transaction:
        project = transaction.project
        tree = WorkTree(project.workspace.tree)
        if (unfinished := tree.applied()) and (unfinished.without or not unfinished.complete):
            apply(project)
        applied = tree.require_applied()
        repo, contents = tree.open(), tree.contents()
        if not applied.source.satisfies(project.pin, None):
            raise Failure(
                "The work tree is not on the pinned source.",
                f"Restore the pin. Or run `{PROGRAM} apply --force`, and cherry-pick from the ref that it names.",
            )
        if contents.edited or tree.unfinished:
            raise Failure(
                f"The work tree {tree.path} has {tree.own_work(applied, contents)}.",
                "Finish there with `git commit` or `git commit --fixup COMMIT`, then export.",
            )
        if contents.branch != BRANCH:
            raise Failure(
                f"The work tree {tree.path} is not on the branch {BRANCH}.",
                f"Run `{for_shell(['git', '-C', tree.path, 'switch', BRANCH])}`, and export again.",
            )
        base = applied.source.base
        before = read_commits(repo, base, applied.tip).values()
        named = [subject for group in read_groups(project.resource("patches")) for subject in group.patches]
        changes = sorted_into_items(read_branch(repo, base, contents.head, before), before, named)
        known = {None, *(change.template for change in [*before, *changes])}
        series = load_series(project, repo)
        added = [change for change in series.changes if change.template not in known]
        tip = compose(repo, base, replace(series, changes=[*changes, *added]))
        refuse_edits_to_generated(repo, changes, before, f"{base}..{tip}")
        if not force and applied.inputs_hash != inputs_hash(project):
            _refuse_to_overwrite(project, applied, format_stack(project, repo, base, tip))
        return transaction.write(repo, base, tip, exported=contents.head)


def adopt(project: Project, clone: Path, branch: str, kind: SourceKind | None, *, force: bool = False) -> list[Path]:
    """Make the commits that a branch of the user's clone has on top of the pin the series. Carried items stay."""
    theirs = Repo(clone.resolve(), shielded=False)
    tip = theirs.resolve(branch)
    if tip is None:
        raise Failure(f"{clone} is not a git clone with a branch {branch}.", "Check --from and --branch.")
    with Transaction.begin(project, "export", merges=False) as transaction:
        project = transaction.project
        instead = typed("carry", from_=clone, branch=branch)
        changes = read_branch(theirs, _pin_in(theirs, project.pin, tip, instead), tip)
        if not changes:
            raise Failure(
                f"{branch} in {clone} has no commits on top of {project.pin.name}.", "Name one with --branch."
            )
        repo, source = base_in(WorkTree(project.workspace.tree), project.pin, kind)
        series = load_series(project, repo)
        present = _as_stored(repo, source.base, series.changes)
        kept = [each for each in present if each.item]
        changes = [each for each in changes if not each.item and each.identity not in {one.identity for one in kept}]
        _announce_removals([each for each in present if not each.item], changes, instead, force=force)
        borrow_originals(repo, changes, [theirs.path])
        adopted = compose(repo, source.base, replace(series, changes=kept + _with_retired(changes, present)))
        refuse_edits_to_generated(repo, changes, present, f"{source.base}..{adopted}")
        return transaction.write(repo, source.base, adopted)


def generate(project: Project, kind: SourceKind | None) -> list[Path]:
    """Render the generated patches again. A template that the series lacks is added at its end."""
    with Transaction.begin(project, "generate", merges=False) as transaction:
        project = transaction.project
        repo, source = base_in(WorkTree(project.workspace.tree), project.pin, kind)
        series = load_series(project, repo)
        present = {change.template for change in series.changes}
        added = [generated_change(name) for name in series.templates.names() if name not in present]
        tip = compose(repo, source.base, replace(series, changes=[*series.changes, *added]))
        return transaction.write(repo, source.base, tip)


def _as_stored(repo: Repo, base: str, changes: Sequence[Change]) -> list[Change]:
    """Each with its `patch_id`, unless the files no longer apply, which is a reason to adopt a branch."""
    with suppress(DoesNotApply):
        commits = commit_each(repo, base, changes)
        return list(identified(repo, {commit: change for change, commit in commits.items()}).values())
    return list(changes)


def _with_retired(adopted: Sequence[Change], present: Sequence[Change]) -> list[Change]:
    """No branch has the retired patches. Each goes behind the last adopted patch that was before it."""
    changes, place = list(adopted), 0
    for each in present:
        same = (n for n, one in enumerate(changes) if (one.template or one.subject) == (each.template or each.subject))
        if (found := next(same, None)) is not None:
            place = found + 1
        elif each.template and not each.diffs:
            changes.insert(place, each)
            place += 1
    return changes


def _announce_removals(series: Sequence[Change], adopted: Sequence[Change], instead: str, *, force: bool) -> None:
    series = [each for each in series if each.diffs]  # no branch has the retired ones
    removed = [each.subject for each in series if each.subject not in {one.subject for one in adopted}]
    advice = f"To keep the series and add the branch below it, run `{instead}`."
    if removed and len(removed) == len(series) and not force:
        raise Failure(
            f"That branch has none of the series' {len(series)} patches, so adopting it would remove the whole series.",
            f"{advice} To replace the series, run {again(force=True)}.",
        )
    if removed:
        console.warn("\n  ".join(["That branch lacks these patches, so they are removed:", *removed]) + f"\n{advice}")


def _refuse_to_overwrite(project: Project, applied: Applied, exported: Stack) -> None:
    """A plain patch that changed on disk since the last apply, by a pull or an editor, would be lost."""
    in_tree = format_stack(project, Repo(project.workspace.tree), applied.source.base, applied.tip)
    generated = f"\n{GENERATED_TRAILER}".encode()
    sides = (read_stack(project), in_tree, exported)
    plain = [[(path.parent, patch) for path, patch in side.items() if generated not in patch] for side in sides]
    if plain[0] not in plain[1:]:  # after an interrupted export, the files already hold what is exported
        raise Failure(
            "carried/ or patches/ changed after the work tree was made, and an export would undo that.",
            f"Run `{PROGRAM} apply --force` and cherry-pick your commits from the ref that it names, "
            f"or `{PROGRAM} export --force` to overwrite the files.",
        )


def _pin_in(clone: Repo, pin: Pin, tip: str, instead: str) -> str:
    candidates = filter(None, map(clone.resolve, [*pin.revisions, "refs/tags/base"]))
    base = next((commit for commit in candidates if clone.is_ancestor(commit, tip)), None)
    tags = clone.lines("tag", "--merged", tip, *(["--no-merged", base] if base else []), "--list", "b[0-9]*")
    newer = [tag for tag in tags if tag[1:].isdigit() and tag != pin.tag]
    for master in upstream_masters(clone, pin) if base else []:
        if (shared := clone.attempt("merge-base", tip, master)) and not clone.is_ancestor(shared, base or ""):
            newer = newer or [shared]
    if base is None or newer:
        start = max(newer, key=lambda tag: (len(tag), tag), default="")
        named = start if start in tags else f"upstream's later commit {start[:9]}"
        move = f", or move the pin first with `{typed('rebase', onto=start)}`" * bool(start)
        raise Failure(
            f"That branch of {clone.path} does not start at {pin.name}{f' but at {named}' * bool(start)}.",
            f"Rebase it onto {pin.name} there{move}. `{instead}` takes a branch from any base.",
        )
    return base


def find_drift(project: Project, kind: SourceKind | None) -> list[str]:
    """It changes none of the three."""
    if project.journal.is_unfinished:
        return [f"an interrupted command left its changes unfinished: run `{PROGRAM} apply`"]
    with project.locked() as project:
        tree = WorkTree(project.workspace.tree)
        repo, source = base_in(tree, project.pin, kind)
        series = load_series(project, repo)
        fresh = format_stack(project, repo, source.base, compose(repo, source.base, series))
        own = tree.pending_work()
    origins = {change.name: f"templates/{change.template}" for change in series.changes if change.template}
    differing = [patch_name(project, path) for path, patch in read_stack(project).items() if fresh.get(path) != patch]
    drift = [f"{name} differs from {origins.get(name, 'its export')}: run `{PROGRAM} generate`" for name in differing]
    listed = [subject for group in read_groups(project.resource("patches")) for subject in group.patches]
    in_series = [change for change in series.changes if not change.item]
    drift += [
        f"{change.name} does not say why it exists: give its commit a body"
        for change in in_series
        if not change.body and (change.subject in listed or change.email == AUTHOR_EMAIL)
    ]
    used = {change.template for change in in_series}
    drift += [
        f"templates/{name} is not in the series: run `{PROGRAM} generate`, or delete it"
        for name in series.templates.names()
        if name not in used
    ]
    subjects = {series.templates.spec(each.template).subject if each.template else each.subject for each in in_series}
    drift += [
        f"groups.toml lists {subject!r}, which no patch has as its subject"
        for subject in listed
        if subject not in subjects
    ]
    return drift + ([f"the work tree has {own}: commit, and run `{PROGRAM} export`"] if own else [])
