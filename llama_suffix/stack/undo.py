"""`undo`: takes back changes to the pin or the patches, in a change of its own."""

from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.hints import again
from llama_suffix.core.journal import Files, content_of, with_edits
from llama_suffix.core.project import Project
from llama_suffix.stack.transaction import editing, update_work_tree


@dataclass(frozen=True)
class Undoing:
    changes: dict[int, str]  # the command of each, the last one first
    files: Files  # as they are to be
    edited: list[Path]  # those with later edits that cannot stay


def plan_undo(project: Project, first: int | None = None) -> Undoing:
    """Of the changes from `first` on, or else of the last."""
    journal = project.journal
    project.workspace.require_no_rebase()
    if journal.is_unfinished:
        raise Failure("An interrupted command left its changes unfinished.", f"`{PROGRAM} apply` finishes them.")
    last = journal.last_number
    if not 0 < (first := first or last) <= last:
        known = f"The last change is number {last}." if last else f"Changes are recorded in {journal.backups}."
        raise Failure(f"There is no change {first} to take back." if first else "There is nothing to undo.", known)
    changes, edited = {}, {}
    files: Files = {}
    for change in map(journal.past, range(last, first - 1, -1)):
        changes[change.number] = change.command
        for path, after in change.after.items():
            now = files[path] if path in files else content_of(path)
            files[path], is_merged = with_edits(path, after, now, change.before[path])
            if not is_merged and now is not None:
                edited[path] = True
    return Undoing(changes, {path: new for path, new in files.items() if new != content_of(path)}, list(edited))


def undo(project: Project, first: int | None = None, *, force: bool = False) -> Undoing:
    with editing(project) as project:
        plan = plan_undo(project, first)
        if plan.edited and not force:
            names = ", ".join(path.relative_to(project.root).as_posix() for path in plan.edited)
            raise Failure(
                f"{names} changed afterwards, and an undo would replace that. Nothing was changed.",
                f"To go on, run {again(force=True)}. Your version is kept, and the undo can be taken back.",
            )
        project.journal.write("undo", plan.files)
        update_work_tree(project)
        return plan
