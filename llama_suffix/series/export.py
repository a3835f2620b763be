"""From commits back to patches/, and from templates to the generated patches."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llama_suffix.core import console, journal
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.apply import apply, base_in
from llama_suffix.series.branch import read_branch, refuse_edits_to_generated
from llama_suffix.series.change import GENERATED_TRAILER, Change, format_series
from llama_suffix.series.compose import Series, compose, generated_change, load_series, load_templates
from llama_suffix.series.patch_folder import Patches, read_series, series_files, series_hash
from llama_suffix.series.sync import inputs_of
from llama_suffix.series.worktree import BRANCH, Applied, WorkTree


def export(project: Project, *, force: bool = False) -> list[Path]:
    """Write the work tree's commits to patches/, folding in fixups. Returns the files that changed."""
    project.require_editable()
    with project.workspace.lock():
        tree = WorkTree(project.workspace.tree)
        if (unfinished := tree.applied()) and not unfinished.complete:
            apply(project)
        applied = tree.require_applied()
        repo, contents = tree.open(), tree.contents()
        if not applied.source.satisfies(project.pin, None):
            raise Failure("The work tree is not on the pinned source.", f"Restore the pin, or run `{PROGRAM} apply`.")
        if contents.edited or any((tree.path / ".git" / name).exists() for name in ("rebase-merge", "rebase-apply")):
            raise Failure(
                f"The work tree {tree.path} has {tree.own_work(applied, contents) or 'an unfinished rebase'}.",
                "Finish there with `git commit` or `git commit --fixup COMMIT`, then export.",
            )
        if contents.branch != BRANCH:
            raise Failure(
                f"The work tree {tree.path} is not on the branch {BRANCH}.",
                f"Run `git switch {BRANCH}` there; `{PROGRAM} export --from` adopts any other branch.",
            )
        base = applied.source.base
        changes = read_branch(repo, base, contents.head)
        before = read_branch(repo, base, applied.tip)
        refuse_edits_to_generated(changes, before)
        known = {None, *(change.template for change in [*before, *changes])}
        changes += [change for change in load_series(project, repo).changes if change.template not in known]
        tip = compose(repo, base, _with_templates(project, changes))
        patches = format_series(repo, base, tip)
        if not force:
            _refuse_to_overwrite(project, applied, patches)
        written = _write(project, patches, backup=force)
        update = {"tip": tip, "inputs_hash": inputs_of(project), "series_hash": series_hash(patches)}
        tree.switch(applied.model_copy(update=update))
        return written


def adopt(project: Project, clone: Path, branch: str, kind: SourceKind | None) -> list[Path]:
    """Make the commits that a branch of the user's clone has on top of the pin the series."""
    project.require_editable()
    theirs = Repo(clone.resolve(), shielded=False)
    tip = theirs.resolve(branch)
    if tip is None:
        raise Failure(f"{clone} is not a git clone with a branch {branch}.", "Check --from and --branch.")
    changes = read_branch(theirs, _pin_in(theirs, project.pin, tip), tip)
    if not changes:
        raise Failure(f"{branch} in {clone} has no commits on top of {project.pin.tag}.", "Name one with --branch.")
    with project.workspace.lock():
        repo, source = base_in(WorkTree(project.workspace.tree), project.pin, kind)
        refuse_edits_to_generated(changes, load_series(project, repo).changes)
        adopted = compose(repo, source.base, _with_templates(project, changes))
        written = _write(project, format_series(repo, source.base, adopted), backup=True)
        _update_tree(project, kind)
        return written


def generate(project: Project, kind: SourceKind | None) -> list[Path]:
    """Render the generated patches again. A template that the series lacks is added at its end."""
    project.require_editable()
    with project.workspace.lock():
        tree = WorkTree(project.workspace.tree)
        repo, source = base_in(tree, project.pin, kind)
        series = load_series(project, repo)
        present = {change.template for change in series.changes}
        added = [generated_change(name) for name in series.templates.names() if name not in present]
        tip = compose(repo, source.base, replace(series, changes=[*series.changes, *added]))
        written = _write(project, format_series(repo, source.base, tip), backup=False)
        _update_tree(project, kind)
        return written


def _update_tree(project: Project, kind: SourceKind | None) -> None:
    if own := WorkTree(project.workspace.tree).pending_work():
        console.warn(f"The work tree has {own}, and stays as it is.")
    else:
        apply(project, kind)


def _with_templates(project: Project, changes: Sequence[Change]) -> Series:
    return Series(changes, load_templates(project.resource("patches"), project.resource("templates")))


def _write(project: Project, patches: dict[str, bytes], *, backup: bool) -> list[Path]:
    folder = project.resource("patches")
    files = series_files(folder, patches)
    if backup or len(patches) < len(list(folder.glob("*.patch"))):
        journal.back_up(project.root, files, project.workspace.backups)
    return journal.write_together(project.root, files)


def _refuse_to_overwrite(project: Project, applied: Applied, exported: Patches) -> None:
    """A plain patch that changed on disk since the last apply, by a pull or an editor, would be lost."""
    repo = Repo(project.workspace.tree)
    if applied.inputs_hash == inputs_of(project):
        return
    in_tree = format_series(repo, applied.source.base, applied.tip).values()
    on_disk = read_series(project.resource("patches")).values()
    generated = f"\n{GENERATED_TRAILER}".encode()
    plain = [[patch for patch in side if generated not in patch] for side in (on_disk, in_tree, exported.values())]
    if plain[0] not in plain[1:]:  # after an interrupted export, patches/ already holds what is exported
        raise Failure(
            "patches/ changed after the work tree was made from it, and an export would undo that.",
            f"Run `{PROGRAM} apply --force` and cherry-pick your commits from the ref that it names, "
            f"or `{PROGRAM} export --force` to overwrite patches/.",
        )


def _pin_in(clone: Repo, pin: Pin, tip: str) -> str:
    candidates = filter(None, map(clone.resolve, filter(None, (pin.commit, f"refs/tags/{pin.tag}", "refs/tags/base"))))
    base = next((commit for commit in candidates if clone.is_ancestor(commit, tip)), None)
    tags = clone.lines("tag", "--merged", tip, "--list", "b[0-9]*")
    newer = [tag for tag in tags if tag[1:].isdigit() and int(tag[1:]) > pin.number]
    if base and (shared := _last_upstream_commit(clone, pin, tip)) and not clone.is_ancestor(shared, base):
        newer = newer or [f"upstream's later commit {shared[:9]}"]
    if base is None or newer:
        raise Failure(
            f"That branch of {clone.path} does not start at {pin.tag}" + (f" but at {newer[-1]}." if newer else "."),
            f"Rebase it onto {pin.tag} there, or move the pin first with `{PROGRAM} rebase --onto TAG`.",
        )
    return base


def _last_upstream_commit(clone: Repo, pin: Pin, tip: str) -> str | None:
    """Where the branch left upstream's master, if the clone has upstream as a remote."""
    repository = "/".join(pin.url.removesuffix(".git").split("/")[-2:])
    for remote in clone.lines("remote"):
        if clone.text("remote", "get-url", remote).removesuffix(".git").endswith(repository):
            return clone.attempt("merge-base", tip, f"refs/remotes/{remote}/master")
    return None
