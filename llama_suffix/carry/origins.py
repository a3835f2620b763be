"""Where an item comes from, as the user names it and as it is recorded, and taking its commits from there."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.carry import branches
from llama_suffix.carry.excerpts import Excerpts
from llama_suffix.core.console import without_credentials
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project
from llama_suffix.rebase import loose
from llama_suffix.series import diffs
from llama_suffix.series.carried import LONGEST_NAME, Record
from llama_suffix.series.change import Change
from llama_suffix.upstream import remote

_URL = re.compile(r"\w+://|[\w.-]+@[\w.-]+:")


@dataclass(frozen=True)
class Fetched:
    commits: dict[str, Change]  # in our repository, to be picked in this order
    are_loose: bool
    tip: str | None  # the origin's own commit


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
        if not (
            found := re.fullmatch(
                rf"(?:#|{page})?0*([1-9][0-9]{{0,8}})(?:\.patch|\.diff|[/#?].*)?", typed.strip(), re.I
            )
        ):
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

    def record(self, project: Project, fetched: Fetched, reason: str | None) -> Record:
        place = project.pin.url if self.pull_request else self.repository
        return Record(
            reason=reason,
            pull_request=self.pull_request,
            repository=place and (_public(place) if _URL.match(place) else _from_the_project(project, place)),
            branch=self.branch,
            since=self.since,
            file=_from_the_project(project, self.file) if self.file else None,
            commit=fetched.tip,
            taken=[f"{change.essence} {change.subject}" for change in fetched.commits.values()],
        )

    def fetch(self, project: Project, repo: Repo, base: str, item: str) -> Fetched:
        if self.file:
            user = Repo(project.root, shielded=False).user()
            changes, tip = diffs.read_file(repo, base, self.file, item, user)
            loose.borrow_originals(repo, changes, local_clones(project))
            return Fetched({loose.wrap(repo, change): change for change in changes}, True, tip)
        if self.pull_request:
            place, name = branches.where_pull_request_is(project.pin, self.pull_request)
        else:
            place, name = self.repository or "", self.branch or ""
            if not (_URL.match(place) or Path(place).is_dir()):
                raise Failure(f"The clone {place} is not there.", "Name it with --from.")
        with branches.opened(project.pin, place, name, self.since) as branch:
            return Fetched(Excerpts(branch, repo, base, item).commits(), False, branch.tip)


def local_clones(project: Project) -> list[Repo]:
    """The copies of upstream that this machine is known to have."""
    folders = (project.workspace.tree, Path(remote.location(project.pin)))
    return [Repo(folder, shielded=False) for folder in folders if folder.is_dir()]


def _public(url: str) -> str:
    """Without a key. An ssh user such as git@ is no secret."""
    return url if re.match(r"ssh://[^:/@]+@", url) else without_credentials(url)


def _from_the_project(project: Project, path: str | Path) -> str:
    """Relative, so that the record is of use on another machine, and does not show the user's home folder."""
    with suppress(ValueError):  # another drive
        path = os.path.relpath(path, project.root.resolve())
    return Path(path).as_posix()
