"""A `git pull` in a clone that stopped at the patches or the pin.

Patch files of two pins cannot be merged as text. `upgrade` merges them as patches, given the three sides from here.
"""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.files import scratch_folder, write_atomic
from llama_suffix.core.git import Repo
from llama_suffix.core.journal import Files
from llama_suffix.core.project import CONFIG, LOCAL_CONFIG, RESOURCES, Project, find_root
from llama_suffix.core.settings import load_config
from llama_suffix.stack.releases import Release, is_clone

_PUT_BACK = "upgrade, which set a pull aside"


@dataclass(frozen=True)
class Pull:
    repo: Repo
    conflicts: list[str]
    base: str
    users: str
    pulled: str
    ending: str  # the git command that completes it

    @classmethod
    def stopped_in(cls, root: Path) -> "Pull | None":
        if not (is_clone(root) and (root / ".git").exists()):
            return None
        repo = Repo(root, shielded=False)
        listing = repo.attempt("ls-files", "-z", "--unmerged", "--", "patches", CONFIG) or ""
        if not (conflicts := list(dict.fromkeys(entry.split("\t", 1)[1] for entry in listing.split("\0")[:-1]))):
            return None
        if base := repo.attempt("merge-base", "HEAD", "MERGE_HEAD"):
            return cls(repo, conflicts, base, "HEAD", "MERGE_HEAD", "git commit --no-edit")
        states = (repo.text("rev-parse", "--git-path", name) for name in ("rebase-merge", "rebase-apply"))
        if any((root / state).exists() for state in states) and repo.resolve("REBASE_HEAD"):
            return cls(repo, conflicts, "REBASE_HEAD^", "REBASE_HEAD", "HEAD", "git rebase --continue")
        if any(_is_from_the_stash(repo, listing, name) for name in conflicts):
            return cls(repo, conflicts, "refs/stash^", "refs/stash", "HEAD", "git stash drop")
        return None

    def release(self, commit: str) -> Release:
        names = self.repo.text("ls-tree", "-r", "-z", "--name-only", commit, "--", *RESOURCES).split("\0")[:-1]
        return {name: self.repo.file_at(commit, name) or b"" for name in names}

    @property
    def users_config(self) -> bytes | None:
        """The user's fork.toml, unless git's merge of it is whole and has their pin."""
        texts = [self.repo.file_at(commit, CONFIG) or b"" for commit in (self.base, self.pulled, self.users)]
        old, new = (tomllib.loads(text.decode("utf-8-sig")).get("upstream") for text in texts[:2])
        return texts[2] if CONFIG in self.conflicts or old != new else None

    def put_back(self, project: Project) -> None:
        """Undo what git merged into the files that `upgrade` is about to merge."""
        touched = {*self._differing("--cached", self.users), *self.conflicts}
        if self.users_config:
            console.warn(f"{CONFIG} stays as you had it, without what the pull changes in it.")
        else:
            touched.discard(CONFIG)
        users = self.release(self.users)
        self._take(project, _PUT_BACK, {project.root / name: users.get(name) for name in touched})

    def restore(self, project: Project) -> None:
        """Undo `put_back`, or a commit would record the pull as merged without its changes."""
        journal = project.journal
        if journal.last_number and (last := journal.past(journal.last_number)).command == _PUT_BACK:
            self._take(project, "upgrade --abort", last.before)

    def resolve(self, written: Iterable[Path]) -> None:
        names = (path.relative_to(self.repo.path).as_posix() for path in written)
        self._stage({*self._differing("--diff-filter=U"), *names})
        console.note(f"The conflicts in the series are resolved. `{self.ending}` completes the pull.")

    def _take(self, project: Project, command: str, files: Files) -> None:
        project.journal.write(command, files)
        names = {path.relative_to(project.root).as_posix() for path in files}
        # `git merge --abort` refuses files that differ from the index. The conflicts stay, to mark the work as undone.
        self._stage(names - set(self._differing("--diff-filter=U")))

    def _differing(self, *options: str) -> list[str]:
        return self.repo.text("diff", "-z", "--name-only", "--no-renames", *options, "--", *RESOURCES).split("\0")[:-1]

    def _stage(self, names: Iterable[str]) -> None:
        listing = "".join(f"{name}\0" for name in names).encode()
        self.repo.run("update-index", "--add", "--remove", "-z", "--stdin", stdin=listing)


def _is_from_the_stash(repo: Repo, unmerged: str, name: str) -> bool:
    """Its third side is the stashed file or, if the stash deletes it, its first side is the file before that."""
    before, stashed = (repo.attempt("rev-parse", "--verify", f"refs/stash{step}:{name}") for step in ("^", ""))
    return (f"{stashed} 3\t{name}\0" if stashed else f"{before} 1\t{name}\0") in unmerged


def project_amid_pull(mirror: str | None) -> Project | None:
    """The project with the user's pin, where a pull has replaced that or has left conflict markers in it."""
    root = find_root()
    if not ((pull := Pull.stopped_in(root)) and (config := pull.users_config)):
        return None
    with scratch_folder() as folder:
        write_atomic(folder / CONFIG, config)
        return Project(root, load_config(folder / CONFIG, root / LOCAL_CONFIG)).with_mirror(mirror)
