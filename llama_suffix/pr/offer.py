"""What every branch for upstream goes through: some of the fork's patches are merged onto upstream, and checked."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llama_suffix.core import console
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project
from llama_suffix.core.reading import read_text
from llama_suffix.pr.checks import Checks, message_problems
from llama_suffix.pr.clone import Clone
from llama_suffix.series.change import Change, describe
from llama_suffix.series.compose import compose, load_series
from llama_suffix.series.worktree import WorkTree
from llama_suffix.stack.merge import Merger, SeriesDoesNotFit
from llama_suffix.stack.steps import Pick, Progress
from llama_suffix.stack.transaction import Transaction
from llama_suffix.upstream import source_cache

CARRIED_PREFIX = "carried-"
_OUR_BRANCHES = ("suffix-", CARRIED_PREFIX)
UNWRITTEN = "spec : WRITE THIS MESSAGE"

_BLANK_MESSAGE = """\
# Write this branch's commit message here yourself: upstream closes pull requests with model-written messages.
# The first line reads `module : title`. Use ASCII, and disclose the model in an `Assisted-by:` line.
# Lines that start with `# ` are left out.
"""


class BranchTexts:
    """The files that go with a branch: the user's commit message and description, and our fact sheet."""

    def __init__(self, folder: Path) -> None:
        self.message_file = folder / "message.txt"
        self.description_file = folder / "description.md"
        self.facts_file = folder / "facts.md"
        lines = read_text(self.message_file).split("\n") if self.message_file.exists() else []
        self._message = "\n".join(line.rstrip() for line in lines if line.rstrip() != "#" and line[:2] != "# ").strip()

    def has_users_words(self, pr_template: bytes) -> bool:
        described = self.description_file.exists() and self.description_file.read_bytes() != pr_template
        return described or bool(self._message)

    def message(self) -> str | None:
        if self._message and (problems := message_problems(self._message)):
            raise Failure(f"{self.message_file}: {'; '.join(problems)}.", "Correct the message.")
        return self._message or None

    def write_facts(self, facts: str) -> None:
        if not self.message_file.exists():
            write_atomic(self.message_file, _BLANK_MESSAGE)
        write_atomic(self.facts_file, facts)


class Offer:
    """`repo` is temporary. Only what has passed the checks is copied from there to the user's clone."""

    def __init__(self, trial: Transaction, clone: Clone, base: str, user: tuple[str, str], texts: Path) -> None:
        self.project, self.clone, self.base, self.user, self.texts = trial.project, clone, base, user, texts
        self._tree, self.repo = trial.tree, trial.tree.open()
        self.series = load_series(self.project, self.repo)
        self.checks = Checks(self.project, trial.workspace, base)
        self.description_template = clone.repo.file_at(base, ".github/pull_request_template.md") or b""
        self.left_out: list[str] = []  # carried items by name, and patches of the series by subject

    def select(self, is_wanted: Callable[[Change], object]) -> dict[str, Change]:
        """Those patches, as commits on the pin. The others are noted as left out."""
        pin, theirs = self.project.pin, self.clone.repo
        pinned = theirs.resolve(pin.commit) if pin.commit else None
        for commit in {self.base, pinned or self.base}:
            self.repo.run("-c", "protocol.version=2", "fetch", "--quiet", "--no-tags", "--depth=1", theirs.path, commit)
        if not pinned:
            source_cache.copy_into(source := source_cache.obtain(pin), self.repo)
            pinned = source.base
        changes = describe(self.repo, f"{pinned}..{compose(self.repo, pinned, self.series)}")
        self.left_out = [*dict.fromkeys(each.item or each.subject for each in changes.values() if not is_wanted(each))]
        return {commit: change for commit, change in changes.items() if is_wanted(change)}

    def merged(self, commits: Iterable[str]) -> str:
        """Merge only those commits onto upstream. Returns the last."""
        progress = Progress(base=self.base, tip=self.base, steps=[Pick(commit=commit) for commit in commits])
        return Merger(self._tree, self.series.templates, progress).run()

    def publish(self, branch: str, commit: str, texts: BranchTexts) -> dict[str, Any]:
        """Make the branch in the clone, with a description for the user to fill in. The keys are those of --json."""
        name, previous = self.clone.update(branch, commit)
        if not texts.description_file.exists():
            write_atomic(texts.description_file, self.description_template)
        repo, is_carried = self.clone.repo, branch.startswith(CARRIED_PREFIX)
        old, new = (f"{self.base}..{each}" if is_carried else f"{each}^!" for each in (previous, commit))
        message, is_changed = self.clone.log("--format=%B", new), previous not in (None, commit)
        rebase = ["git", "-C", str(repo.path), "rebase", "--onto", commit, previous or "THE-COMMIT-BELOW-YOURS", branch]
        return {
            "name": name,
            "commit": commit,
            "message_written": not message.startswith(UNWRITTEN),
            "discloses": "assisted-by:" in message.lower(),
            "message_file": None if is_carried else texts.message_file,  # a carried item has messages of its own
            "description_file": texts.description_file,
            "facts_file": None if is_carried else texts.facts_file,
            "range_diff": repo.text("range-diff", "--creation-factor=999", old, new) if is_changed else None,
            "left_alone": None if name == branch else branch,
            "carry_over": None if name == branch else for_shell(rebase),
        }

    def how_to_submit(self, branch: str) -> dict[str, str]:
        url = console.without_credentials(self.project.pin.url)
        remote, owner = self.clone.fork(url) or ("YOUR-FORK", "YOUR-NAME")
        push = for_shell(["git", "-C", self.clone.repo.path, "push", "--force-with-lease", remote, branch])
        return {"push": push, "compare": f"{url.removesuffix('.git')}/compare/master...{owner}:{branch}?expand=1"}


@contextmanager
def offering(
    project: Project, path: Path | None, onto: str | None = None, author: str | None = None, texts: Path | None = None
) -> Iterator[Offer]:
    """For the clone at `path`, or else for the work tree."""
    with project.locked() as project, Transaction.trial(project) as trial:
        tree = WorkTree(project.workspace.tree)
        # One of our own branches may be checked out, as the fact sheets suggest.
        if tree.pending_work() and ((now := tree.contents()).edited or not now.branch.startswith(_OUR_BRANCHES)):
            tree.require_no_own_work()
        if path is None:
            tree.require_applied()
        clone, texts = Clone(path or project.workspace.tree), texts or project.workspace.pull_requests
        offer = Offer(trial, clone, clone.base(project.pin, onto), clone.author(author), texts)
        try:
            yield offer
        except SeriesDoesNotFit as stop:
            move = f"Move the patches there first with `{PROGRAM} rebase --onto {offer.base}`."
            stop.next_step = f"No branch was changed. {move if onto else 'Correct the patch.'}"
            if offer.left_out:
                stop.next_step += (
                    f" Or the patch needs one of these, which are left out: {', '.join(offer.left_out)}. "
                    "A patch of the series is published once you list its subject in patches/groups.toml."
                )
            raise
