"""Runs the steps. They make commits in git's object store; the tree is used only where the user may have to help."""

from dataclasses import dataclass, field
from itertools import takewhile

from llama_suffix.core.errors import Failure
from llama_suffix.series.change import Change, describe_one, series_base
from llama_suffix.series.compose import commit_generated
from llama_suffix.series.render import AnchorFailure, Templates
from llama_suffix.stack import picking
from llama_suffix.stack.merge_tree import MergeTree, show_hunks, unresolved
from llama_suffix.stack.retirement import Retirement
from llama_suffix.stack.steps import LOOSE_FILE, Drop, MoveBase, Pick, Progress, Replace


class SeriesDoesNotFit(Failure):
    """The patches do not fit the new base as they are."""

    def __init__(self, kind: str, patch: Change, files: list[str], detail: str) -> None:
        super().__init__(f"{kind.capitalize()} in the patch {patch.label}:\n{detail}")
        self.kind = kind
        self.files = files


class TakenDifferently(SeriesDoesNotFit):
    def __init__(self, heading: str, patches: list[Change], files: list[str], difference: str) -> None:
        super().__init__("different version", patches[0], files, difference)
        labels = "".join(f"  {patch.label}\n" for patch in patches)
        self.cause = f"{heading}:\n{labels}{difference}"


@dataclass
class Merger:
    """Advances `progress`, which after a SeriesDoesNotFit says what waits for the user."""

    tree: MergeTree
    templates: Templates
    progress: Progress
    retirement: Retirement | None = None
    _changes: dict[str, Change] = field(default_factory=dict)

    def run(self) -> str:
        """Returns the last commit."""
        progress = self.progress
        while progress.steps:
            match step := progress.steps[0]:
                case MoveBase():
                    progress.moved, progress.base = step, step.source.base
                    self._advance(step.source.base)
                case Drop():
                    self._note_dropped(step.commit)
                    self._advance(progress.tip)
                case _ if self._change(step.commit).template:
                    self._render(self._change(step.commit))
                case _:
                    self._require_no_rival(step)
                    self._drop(taken) if (taken := self._count_retired(step)) else self._pick(step)
        return progress.tip

    def take_answer(self) -> None:
        """Go on from a stop with the user's resolution, or with their version of the disputed patches."""
        progress = self.progress
        for step in self._waiting[: progress.disputed]:
            step.wanted = True
        progress.disputed = 0
        if progress.conflicted:
            step = self._waiting[0]
            if files := unresolved(self.tree.path, progress.conflicted):
                raise self._conflict(step, files)
            self._commit(step, self.tree.resolution(), is_checked_out=True)

    def skip(self) -> None:
        """Leave out what it stopped at."""
        self._drop(self.progress.disputed or 1)
        self.progress.conflicted, self.progress.disputed = [], 0

    def _render(self, change: Change) -> None:
        repo, tip = self.tree.repo, self.progress.tip
        upstream = series_base(repo, self.progress.base, tip)
        try:
            with repo.scratch_index(tip) as index:
                self._advance(commit_generated(index, upstream, tip, change, self.templates))
        except AnchorFailure as error:
            raise SeriesDoesNotFit("missing anchor", change, [error.file], f"  {error.cause}") from None

    def _pick(self, step: Pick | Replace) -> None:
        repo, tip, subject = self.tree.repo, self.progress.tip, self._change(step.commit).subject
        if step.loose:
            self.tree.check_out(tip)
            conflicts = self.tree.apply(subject, repo.run("cat-file", "blob", f"{step.commit}:{LOOSE_FILE}"))
        elif tree := picking.clean_merge(repo, tip, f"{step.commit}^", step.commit):
            return self._commit(step, tree, is_checked_out=False)
        elif taken := self._count_squashed():
            return self._drop(taken)
        else:
            self.tree.check_out(tip)
            conflicts = self.tree.merge(subject, "cherry-pick", "--no-commit", step.commit)
        if conflicts:
            self.progress.conflicted = conflicts
            raise self._conflict(step, conflicts)
        return self._commit(step, repo.text("write-tree"), is_checked_out=True)

    def _commit(self, step: Pick | Replace, tree: str, *, is_checked_out: bool) -> None:
        repo, tip = self.tree.repo, self.progress.tip
        if isinstance(step, Replace):
            tip = repo.text("rev-parse", f"{tip}^")
        if tree != repo.tree_of(tip):
            tip = self._change(step.commit).commit(repo, tree, tip)
        elif isinstance(step, Pick):
            self._note_dropped(step.commit)
        if is_checked_out:
            repo.run("update-ref", "--no-deref", "HEAD", tip)
        self._advance(tip)

    def _drop(self, count: int) -> None:
        """What was only to go into another patch is not reported as a dropped one."""
        steps = self.progress.steps
        steps[:count] = [Drop(commit=step.commit) for step in steps[:count] if isinstance(step, Pick)]

    def _note_dropped(self, commit: str) -> None:
        change, steps = self._change(commit), self.progress.steps
        self.progress.dropped.append((change.item, change.subject))
        if steps[1:] and isinstance(steps[1], Replace):  # with nothing to go into, it is a patch of its own
            steps[1] = Pick(**steps[1].model_dump(exclude={"action"}))

    def _advance(self, tip: str) -> None:
        self.progress.tip, self.progress.conflicted = tip, []
        del self.progress.steps[0]

    def _conflict(self, step: Pick | Replace, files: list[str]) -> SeriesDoesNotFit:
        return SeriesDoesNotFit("conflict", self._change(step.commit), files, show_hunks(self.tree.path, files))

    def _require_no_rival(self, step: Pick | Replace) -> None:
        """What the origin had before is not stored, so only the user can tell their edits from its old lines."""
        if not step.contested or step.wanted:
            return
        repo, tip = self.tree.repo, self.progress.tip
        tree, conflicts = picking.forced_pick(repo, tip, step.commit)
        if conflicts or tree != repo.tree_of(tip):
            lines = ["This is what yours would change in the origin's version:"]
            lines += picking.show_difference(repo, tip, tree, conflicts)
            heading = "The origin has changed or removed a commit that you have edited or ported"
            self.progress.disputed = 1
            shown = "\n".join(f"  {line}" for line in lines)
            raise TakenDifferently(heading, [self._change(step.commit)], conflicts, shown)

    def _count_retired(self, step: Pick | Replace) -> int:
        """How many patches of a carried item upstream has taken, from this one on."""
        if not (self.retirement and self._change(step.commit).item) or step.wanted:
            return 0
        patches = {commit: self._change(commit) for commit in self._rest_of_item()}
        taken = self.retirement.examine(self.progress.tip, patches)
        if taken and taken.difference:
            self.progress.disputed = taken.count
            disputed = list(patches.values())[: taken.count]
            raise TakenDifferently("Upstream has taken a different version of", disputed, taken.files, taken.difference)
        return taken.count if taken else 0

    def _count_squashed(self) -> int:
        """Upstream may have merged several patches as one, after which the first alone conflicts."""
        repo, tip, commits = self.tree.repo, self.progress.tip, self._rest_of_item()
        for count in range(len(commits), 1, -1):
            ends = f"{commits[0]}^", commits[count - 1]
            if repo.commits(*ends) == commits[:count] and picking.clean_merge(repo, tip, *ends) == repo.tree_of(tip):
                return count
        return 0

    def _rest_of_item(self) -> list[str]:
        """The commits that are left of the item, or of the series, that comes next."""
        item = self._change(self._waiting[0].commit).item
        steps = takewhile(lambda step: not step.loose and self._change(step.commit).item == item, self._waiting)
        return [step.commit for step in steps]

    @property
    def _waiting(self) -> list[Pick | Replace]:
        return [step for step in self.progress.steps if isinstance(step, Pick | Replace)]

    def _change(self, commit: str) -> Change:
        if commit not in self._changes:
            self._changes[commit] = describe_one(self.tree.repo, commit)
        return self._changes[commit]
