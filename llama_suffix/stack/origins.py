"""Where an item comes from, as the user names it and as it is recorded, and taking its commits from there."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project
from llama_suffix.series import diffs
from llama_suffix.series.carried import LONGEST_NAME, Record
from llama_suffix.series.change import Change, identified
from llama_suffix.series.compose import DoesNotApply, commit_plain
from llama_suffix.stack import branches
from llama_suffix.stack.excerpts import Excerpts
from llama_suffix.stack.steps import Pick
from llama_suffix.upstream import remote

_URL = re.compile(r"\w+://|[\w.-]+@[\w.-]+:")


@dataclass(frozen=True)
class Offered:
    """One commit of an origin, in our repository."""

    step: Pick
    change: Change
    identities: list[str]  # a file's diff has one as it is written, and one as it applies


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A pull request, a branch of a repository, or a file. Paths are absolute, and a URL may hold a key."""

    pull_request: int | None = None
    repository: str | None = None
    branch: str | None = None
    since: str | None = None
    file: Path | None = None

    @classmethod
    def of_pull_request(cls, project: Project, typed: str, since: str | None) -> "Origin":
        page = re.escape(f"{_public(project.pin.url).removesuffix('.git')}/pull/")
        pattern = rf"(?:#|{page})?0*([1-9][0-9]{{0,8}})(?:\.patch|\.diff|[/#?].*)?"
        if not (found := re.fullmatch(pattern, typed.strip(), re.I)):
            raise Failure(
                f"--pr cannot be {_public(typed)[:80]!r}.",
                "Give the number or address of one of upstream's pull requests. For another repository, use --from.",
            )
        return cls(pull_request=int(found[1]), since=since)

    @classmethod
    def of_branch(cls, clone: str, branch: str | None, since: str | None) -> "Origin":
        if branch and (branch.startswith(("-", "+")) or ":" in branch):
            raise Failure(f"--branch cannot be {branch[:80]!r}.", "Give the name of a branch, or a commit.")
        if _URL.match(clone):
            return cls(repository=clone, branch=branch or "HEAD", since=since)
        folder = Path(clone).expanduser().resolve()
        checked_out = branch or Repo(folder, shielded=False).attempt("symbolic-ref", "--quiet", "--short", "HEAD")
        return cls(repository=str(folder), branch=checked_out or "HEAD", since=since)

    @classmethod
    def of_record(cls, project: Project, record: Record) -> "Origin":
        if record.pull_request:
            return cls(pull_request=record.pull_request, since=record.since)
        if record.branch and record.repository:
            place = record.repository if _URL.match(record.repository) else str(project.path(record.repository))
            return cls.of_branch(place, record.branch, record.since)
        return cls(file=project.path(record.file or ""))

    @property
    def default_name(self) -> str:
        text = f"pr-{self.pull_request}" if self.pull_request else self.file.stem if self.file else self.branch or ""
        text = re.sub(r"^\d{4}-", "", text.lower())
        return re.sub(r"[^a-z0-9_]+", "-", text).lstrip("-_")[:LONGEST_NAME].rstrip("-_")

    def record(self, project: Project, offered: list[Offered], tip: str | None, reason: str | None) -> Record:
        place = project.pin.url if self.pull_request else self.repository
        return Record(
            reason=reason,
            pull_request=self.pull_request,
            repository=place and (_public(place) if _URL.match(place) else _from_the_project(project, place)),
            branch=self.branch,
            since=self.since,
            file=_from_the_project(project, self.file) if self.file else None,
            commit=tip,
            taken=[f"{','.join(each.identities)} {each.change.subject}" for each in offered],
        )

    def fetch(self, project: Project, repo: Repo, base: str, item: str) -> tuple[list[Offered], str | None]:
        """The commits that are to go onto `base`, and the origin's own last one."""
        if self.file:
            user = Repo(project.root, shielded=False).user()
            changes, tip = diffs.read_file(repo, base, self.file, item, user)
            borrow_originals(repo, changes, local_clones(project))
            return list(_offered_diffs(repo, base, changes)), tip
        if self.pull_request:
            place, name = branches.where_pull_request_is(project.pin, self.pull_request)
        else:
            place, name = self.repository or "", self.branch or ""
            if not (_URL.match(place) or Path(place).is_dir()):
                raise Failure(f"The clone {place} is not there.", "Name it with --from.")
        with branches.opened(project.pin, place, name, self.since) as branch:
            commits = identified(repo, Excerpts(branch, repo, base, item).commits())
            return [Offered(Pick(commit=commit), each, [each.identity]) for commit, each in commits.items()], branch.tip


def _offered_diffs(repo: Repo, tip: str, changes: list[Change]) -> Iterator[Offered]:
    """A diff that applies becomes a commit at once. Any other waits for its turn, when the user can help."""
    for change in changes:
        parent, as_written = tip, change.identified_by_its_diff(repo).identity
        with suppress(DoesNotApply), repo.scratch_index(parent) as index:
            tip = commit_plain(index, parent, change)
        if tip == parent:
            yield Offered(Pick.of_diff(repo, change), change, [as_written])
        else:
            yield Offered(Pick(commit=tip), change, [as_written, identified(repo, {tip: change})[tip].identity])


def local_clones(project: Project) -> list[Path]:
    """The copies of upstream that this machine is known to have."""
    return list(filter(Path.is_dir, (project.workspace.tree, Path(remote.location(project.pin)))))


def borrow_originals(repo: Repo, changes: Sequence[Change], clones: Sequence[Path]) -> None:
    """A patch names the files that it was made from. If one of the clones has them, git can merge it."""
    named = re.findall(rb"^index (?!0+\.)(\w+)\.\.", b"".join(diff for each in changes for diff in each.diffs), re.M)
    for folder in clones:
        lender = Repo(folder, shielded=False)
        found = lender.with_env(GIT_NO_LAZY_FETCH="1").attempt("cat-file", "--batch-check", stdin=b"\n".join(named))
        if blobs := re.findall(r"^(\w+) blob ", found or "", re.M):
            lender.copy_blobs_to(repo, blobs)


def _public(url: str) -> str:
    """Without a key. An ssh user such as git@ is no secret."""
    return url if re.match(r"ssh://[^:/@]+@", url) else without_credentials(url)


def _from_the_project(project: Project, path: str | Path) -> str:
    """Relative, so that the record is of use on another machine, and does not show the user's home folder."""
    with suppress(ValueError):  # another drive
        path = os.path.relpath(path, project.root.resolve())
    return Path(path).as_posix()
