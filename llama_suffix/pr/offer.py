"""What every branch for upstream goes through: some of the fork's patches are merged onto upstream, and checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.reading import read_text
from llama_suffix.core.templates import render
from llama_suffix.pr.checks import Checks, message_problems
from llama_suffix.pr.clone import Clone, Update
from llama_suffix.series.change import Change, describe
from llama_suffix.series.compose import Series, compose, load_series
from llama_suffix.series.render import Templates
from llama_suffix.series.worktree import WorkTree
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.transaction import Transaction
from llama_suffix.upstream import source_cache

CARRIED_PREFIX = "carried-"
UNWRITTEN = "spec : WRITE THIS MESSAGE"

_BLANK_MESSAGE = """\
# Write this branch's commit message here yourself: upstream closes pull requests with model-written messages.
# The first line reads `module : title`. Use ASCII, and disclose the model in an `Assisted-by:` line.
# Lines that start with `# ` are left out.
"""


@dataclass(frozen=True, kw_only=True)
class PrRequest:
    clone: Path | None = None
    onto: str | None = None
    author: str | None = None
    folder: Path | None = None
    squash: bool = False
    branch: str | None = None


@dataclass(frozen=True)
class Branch:
    name: str
    commit: str
    message_written: bool
    discloses: bool  # its message has an Assisted-by line
    message_file: Path | None  # a carried item has messages of its own, and no fact sheet
    description_file: Path
    facts_file: Path | None
    range_diff: str | None  # against the last run, if it changed
    left_alone: str | None
    carry_over: str | None  # the command that puts the user's commits on the new branch


@dataclass(frozen=True)
class Outcome:
    clone: Path
    base: str
    branches: list[Branch]
    push: str
    compare: str
    left_out: list[str]  # carried items by name, and patches of the series by subject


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

    def write_facts(self, templates: Path, facts: dict[str, object]) -> None:
        if not self.message_file.exists():
            write_atomic(self.message_file, _BLANK_MESSAGE)
        write_atomic(self.facts_file, render(templates / "pr-facts.md.j2", facts))


@dataclass
class Offer:
    project: Project
    workspace: Workspace  # temporary
    clone: Clone
    base: str
    user: tuple[str, str]
    texts: Path
    series: Series
    left_out: list[str]

    @property
    def repo(self) -> Repo:
        return Repo(self.workspace.tree)

    @property
    def templates(self) -> Templates:
        return self.series.templates

    @cached_property
    def checks(self) -> Checks:
        return Checks(self.project, self.workspace, self.base)

    def select(self, is_wanted: Callable[[Change], object]) -> dict[str, Change]:
        """Those patches, as commits on the pin. The others are noted as left out."""
        pinned = self._fetch_bases()
        changes = describe(self.repo, f"{pinned}..{compose(self.repo, pinned, self.series)}")
        wanted = {commit: change for commit, change in changes.items() if is_wanted(change)}
        others = (change for commit, change in changes.items() if commit not in wanted)
        self.left_out = list(dict.fromkeys(change.item or change.subject for change in others))
        return wanted

    def _fetch_bases(self) -> str:
        pin, theirs = self.project.pin, self.clone.repo
        pinned = theirs.resolve(pin.commit) if pin.commit else None
        for commit in {self.base, pinned or self.base}:
            self.repo.run("-c", "protocol.version=2", "fetch", "--quiet", "--no-tags", "--depth=1", theirs.path, commit)
        if pinned:
            return pinned
        source = source_cache.obtain(pin)
        source_cache.copy_into(source, self.repo)
        return source.base

    @property
    def description_template(self) -> bytes:
        return self.repo.file_at(self.base, ".github/pull_request_template.md") or b""

    def branch(self, update: Update, texts: BranchTexts, message: str, *, is_carried: bool = False) -> Branch:
        """Reports a branch that was made, and gives it a description for the user to fill in."""
        if not texts.description_file.exists():
            write_atomic(texts.description_file, self.description_template)
        repo, old, new = self.clone.repo, update.previous, update.commit
        ranges = (f"{self.base}..{commit}" if is_carried else f"{commit}^!" for commit in (old, new))
        rebase = ["git", "-C", str(repo.path), "rebase", "--onto", new, old or "THE-COMMIT-BELOW-YOURS"]
        return Branch(
            name=update.branch,
            commit=new,
            message_written=not message.startswith(UNWRITTEN),
            discloses="assisted-by:" in message.lower(),
            message_file=None if is_carried else texts.message_file,
            description_file=texts.description_file,
            facts_file=None if is_carried else texts.facts_file,
            range_diff=None if old in (None, new) else repo.text("range-diff", "--creation-factor=999", *ranges),
            left_alone=update.left_alone,
            carry_over=for_shell([*rebase, update.left_alone]) if update.left_alone else None,
        )

    def outcome(self, branches: list[Branch]) -> Outcome:
        url, folder = console.without_credentials(self.project.pin.url), self.clone.repo.path
        remote, owner = self.clone.fork(url) or ("YOUR-FORK", "YOUR-NAME")
        first = branches[0].left_alone or branches[0].name
        push = for_shell(["git", "-C", folder, "push", "--force-with-lease", remote, first])
        compare = f"{url.removesuffix('.git')}/compare/master...{owner}:{first}?expand=1"
        return Outcome(folder, self.base, branches, push, compare, self.left_out)


@contextmanager
def offering(project: Project, request: PrRequest) -> Iterator[Offer]:
    with project.locked() as project, Transaction.trial(project) as trial:
        _require_exported(WorkTree(project.workspace.tree))
        clone = Clone.at(request.clone, project.workspace.tree)
        base, user = clone.base(project.pin, request.onto), clone.author(request.author)
        series = load_series(project, trial.tree.open())
        offer = Offer(
            project, trial.workspace, clone, base, user, request.folder or project.workspace.pull_requests, series, []
        )
        try:
            yield offer
        except SeriesDoesNotFit as stop:
            stop.next_step = f"No branch was changed. Move the patches there first with `{PROGRAM} rebase --onto`."
            if offer.left_out:
                stop.next_step += (
                    f" Or the patch needs one of these, which are left out: {', '.join(offer.left_out)}. "
                    "A patch of the series is published once you list its subject in patches/groups.toml."
                )
            raise


def _require_exported(tree: WorkTree) -> None:
    """One of our own branches may be checked out, as the fact sheets suggest."""
    if tree.pending_work():
        contents = tree.contents()
        if contents.edited or not contents.branch.startswith(("suffix-", CARRIED_PREFIX)):
            tree.require_no_own_work()
