"""One patch of the series, read from or written as a `git format-patch` file."""

import re
from dataclasses import dataclass

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import AUTHOR, AUTHOR_EMAIL, Repo, identity
from llama_suffix.core.invocation import PROGRAM

GENERATED_TRAILER = "Generated-from: templates/"
_EPOCH = "Thu, 1 Jan 2026 00:00:00 +0000"
_NAME_LENGTH = 60

# Every setting that a repository's own config could otherwise change.
_STABLE_FORMAT = (
    *("-c", "diff.noprefix=false", "-c", "diff.suppressBlankEmpty=false", "-c", "format.mboxrd=false"),
    *("-c", "core.quotePath=true", "-c", "i18n.logOutputEncoding=UTF-8", "format-patch", "--stdout", "-1"),
    *("--zero-commit", "--full-index", "--binary", "--no-signature", "--no-stat", "--no-renames", "--no-numbered"),
    *("--no-signoff", "--no-thread", "--no-attach", "--no-notes", "--no-base", "--no-cover-letter", "--no-from"),
    *("--no-to", "--no-cc", "--no-add-header", "--no-relative", "--no-ext-diff", "--no-textconv"),
    *("--encode-email-headers", "--subject-prefix=PATCH", "--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
    *("--inter-hunk-context=0", "--diff-algorithm=histogram", "--indent-heuristic"),
)


@dataclass(frozen=True)
class Change:
    name: str  # how messages refer to it
    subject: str
    body: str
    diffs: tuple[bytes, ...] = ()  # its own, then those of its fixups
    author: str = AUTHOR
    email: str = AUTHOR_EMAIL
    date: str = _EPOCH

    @property
    def template(self) -> str | None:
        """The folder of templates/ that a generated patch is rendered from."""
        found = re.search(rf"^{GENERATED_TRAILER}([\w-]+)$", self.body, re.M)
        return found[1] if found else None

    def commit(self, repo: Repo, tree: str, parent: str) -> str:
        """The same change on the same parent always gives the same commit."""
        message = f"{self.subject}\n\n{self.body}".strip() + "\n"
        as_author = repo.with_env(**identity(self.author, self.email, self.date))
        return as_author.text("commit-tree", "--no-gpg-sign", tree, "-p", parent, stdin=message.encode())


def parse_patch(repo: Repo, name: str, patch: bytes) -> Change:
    with scratch_folder() as folder:
        message, diff = folder / "message", folder / "diff"
        header = repo.text("mailinfo", "-b", "--no-scissors", "--encoding=UTF-8", message, diff, stdin=patch)
        body, changes = message.read_text(encoding="utf-8", errors="replace"), diff.read_bytes()
    fields = dict(line.split(": ", 1) for line in header.split("\n") if ": " in line)
    if not (changes and fields.get("Subject") and fields.get("Email")):
        raise Failure(
            f"{name} is not a `git format-patch` file: it needs From, Subject and a diff.",
            f"Commit the change in the work tree, and run `{PROGRAM} export`.",
        )
    author, date = fields.get("Author", fields["Email"]), fields.get("Date", _EPOCH)
    return Change(name, fields["Subject"], body.strip(), (changes,), author, fields["Email"], date)


def read_commit(repo: Repo, commit: str) -> Change | None:
    """A commit as a change; None if it changes nothing."""
    if not repo.changed_files(f"{commit}^", commit):
        return None
    subject, _, body = repo.text("log", "-1", "--no-show-signature", "--format=%s%n%b", commit).partition("\n")
    name = f"commit {commit[:9]} ({subject})"
    if not subject:
        raise Failure(f"Commit {commit[:9]} has no message.", "Give it a subject with `git rebase -i base`.")
    if re.search(r"^(---(\s*$| \S)|diff -|Index: )", body, re.M):
        raise Failure(
            f"The message of {name} has a line that `git am` would take for the start of the diff.",
            "Reword it, indenting lines that begin with ---, diff - or Index:.",
        )
    return parse_patch(repo, name, format_commit(repo, commit))


def format_commit(repo: Repo, commit: str) -> bytes:
    patch = repo.run(*_STABLE_FORMAT, commit)
    if b"\r" not in patch:
        return patch
    # Plain `git am` and editors both damage CRs, so a file that has them travels as a binary patch.
    with_cr = [
        path
        for path in repo.changed_files(f"{commit}^", commit)
        if any(b"\r" in (repo.file_at(side, path) or b"") for side in (f"{commit}^", commit))
    ]
    for path in set(with_cr) & set(repo.changed_files(f"{commit}^", commit, "--diff-filter=A")):
        console.warn(f"The new file {path} has CRLF, so its patch is binary. Save it with LF for a readable one.")
    with scratch_folder() as folder:
        attributes = folder / "attributes"
        patterns = (re.sub(r"[^A-Za-z0-9/._\x80-\U0010ffff-]", "?", path) for path in with_cr)
        attributes.write_bytes("".join(f"/{pattern} -diff\n" for pattern in patterns).encode())
        return repo.run("-c", f"core.attributesFile={attributes}", *_STABLE_FORMAT, commit)


def format_series(repo: Repo, base: str, tip: str) -> dict[str, bytes]:
    listing = (line.split(" ", 1) for line in repo.lines("log", "--reverse", "--format=%H %f", f"{base}..{tip}"))
    return {
        f"{number:04}-{slug[:_NAME_LENGTH].rstrip('-.')}.patch": format_commit(repo, commit)
        for number, (commit, slug) in enumerate(listing, 1)
    }
