"""Changes as `git format-patch` files. A commit comes back from its file as it was, or it is refused."""

import re
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.git import Repo
from llama_suffix.core.hints import typed
from llama_suffix.series.change import EPOCH, Change, describe_one
from llama_suffix.series.hunks import Diff, FileDiff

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
# Where `git am` takes the diff, or the next patch, to begin.
_NEXT_PATCH = r"From .*\d.\d\d:\d\d[ \t]*\d\d+[^:\n]*$"
_ENDS_THE_MESSAGE = re.compile(rf"^(?=---(?:\s*$| \S)|diff -|Index: |{_NEXT_PATCH})", re.M)
_READS_AS_A_HEADER = re.compile(r"(From|Subject|Date):|>From\s|\[PATCH\]\s", re.I)
_PREFIX = re.compile(r"^\[[^\]]*\bPATCH(v\d+)?\b[^\]]*\] *")
_HAS_A_DIFF = re.compile(rb"^(diff -|@@ -)", re.M)
_NEXT_FILE = re.compile(rb"^(?=diff --git )", re.M)


def split(content: bytes, start: re.Pattern[bytes], name: str) -> dict[str, bytes]:
    """A file may hold several commits, as GitHub's .patch of a pull request does. Each gets a name for messages."""
    places = [0, *(found.start() for found in start.finditer(content)), len(content)]
    pieces = [piece for begin, end in pairwise(places) if (piece := content[begin:end].lstrip(b"\n"))]
    return {f"commit {n} of {name}" if pieces[1:] else name: piece for n, piece in enumerate(pieces or [b""], 1)}


def parse(repo: Repo, name: str, mail: bytes) -> Change:
    """Whatever the text lacks is left empty."""
    with scratch_folder() as folder:
        message, diff = folder / "message", folder / "diff"
        header = repo.text("mailinfo", "-k", "--no-scissors", "--encoding=UTF-8", message, diff, stdin=mail)
        # git says nothing if a full disk cuts those two files short. This write then fails, and gives the cause.
        (folder / "room").write_bytes(mail.ljust(len(mail) + (1 << 16)))
        body, changes = message.read_bytes().decode(errors="replace"), diff.read_bytes()
    fields = dict.fromkeys(("Author", "Email", "Subject", "Date"), "")
    for key, _, value in (line.partition(": ") for line in header.split("\n")):
        fields[key] = f"{fields[key]} {value}" if fields.get(key) else value
    diffs = (changes,) if _HAS_A_DIFF.search(changes) else ()
    blank = Change(name, "", "", diffs, fields["Author"] or fields["Email"], fields["Email"], fields["Date"] or EPOCH)
    return blank.with_message(without_tag(fields["Subject"]), body)


def without_tag(subject: str) -> str:
    return _PREFIX.sub("", subject)


def files_of(change: Change, mail: Diff) -> list[FileDiff]:
    """Those in the diff of a parsed mail, or a refusal."""
    if b"diff --git " not in b"".join(change.diffs):  # the first lines of `diff -r` may have gone into the message
        replace(mail, text=change.body.encode()).read()
    return replace(mail, text=b"".join(change.diffs)).read()[1]


def parse_patches(repo: Repo, name: str, content: bytes) -> list[Change]:
    """A stored patch is read as `git am` reads it, and is refused where that would lose or misplace a line."""
    mails = split(content, re.compile(f"^{_NEXT_PATCH}".encode(), re.M), name)
    changes = [parse(repo, *each) for each in mails.items()]
    for change in changes:
        if not (change.diffs and change.subject and change.author):
            raise Failure(
                f"{change.name} is not a `git format-patch` file: it needs From, Subject and a diff.",
                "Take it out of the patches, put it in this folder, "
                f"and run `{typed('carry', patch=PurePath(name).name)}`.",
            )
        files_of(change, Diff(name, content, content))
    return changes


def read_commit(repo: Repo, commit: str, change: Change) -> Change:
    """`change`, which describes the commit, with its diff if it has one."""
    reword = f"Reword it with `git rebase -i {commit[:12]}~`"
    if not change.subject:
        raise Failure(f"The {change.name.removesuffix(' ()')} has no message.", f"{reword}.")
    if not repo.changed_files(f"{commit}^", commit):
        return change
    if _ENDS_THE_MESSAGE.search(change.body):
        raise Failure(
            f"The message of {change.name} has a line that `git am` would take for the start of the diff.",
            f"{reword}, and indent lines that begin with ---, diff -, Index: or From.",
        )
    read = parse(repo, change.name, format_commit(repo, commit, change))
    for part in ("subject", "body", "author", "email"):
        if getattr(read, part) != getattr(change, part):
            raise Failure(
                f"A patch file cannot hold the {part} of {change.name}: it would be read as {getattr(read, part)!r}.",
                f"{reword}, or give it another author there.",
            )
    return replace(change, diffs=read.diffs)


def made_storable(change: Change) -> Change:
    """The user cannot reword someone else's commit, so what a patch file cannot hold is changed, with a notice."""
    if _ENDS_THE_MESSAGE.search(change.body):
        console.warn(f"Lines in the message of {change.name} are indented, or `git am` would take them for the diff.")
        change = replace(change, body=_ENDS_THE_MESSAGE.sub(" ", change.body))
    if change.author != change.email and ("@" in change.author or len(change.author.encode()) > 60):
        console.warn(f"The author of {change.name} is kept as {change.email}, since `git am` rejects the name.")
        change = replace(change, author=change.email)
    return change


def format_commit(repo: Repo, commit: str, change: Change | None = None) -> bytes:
    change = change or describe_one(repo, commit)
    patch = repo.run(*_STABLE_FORMAT, commit)
    if b"\r" in patch.partition(b"\ndiff --git ")[2]:
        patch = _with_binary_diffs(repo, commit, patch)
    if b"\r\n" in patch.partition(b"\ndiff --git ")[2]:
        raise Failure(
            f"{change.name} changes lines that end in CR, which `git am` would strip, and cannot be a binary patch.",
            "Remove the CRs, or the `diff` attribute that .gitattributes gives the file.",
        )
    if _READS_AS_A_HEADER.match(change.body):
        # git reads one block of headers at the top of the body. Given that, it takes the rest as text.
        patch = patch.replace(b"\n\n", f"\n\nDate: {change.date}\n\n".encode(), 1)
    return patch


def _with_binary_diffs(repo: Repo, commit: str, patch: bytes) -> bytes:
    """Plain `git am` and editors both damage CRs, so a file that has them travels as a binary patch."""
    for path in re.findall(rb"(?m)^--- /dev/null\n\+\+\+ \"?b/([^\t\n\"]*).*\n@@.*\n(?:\+.*\n)*?\+.*\r", patch):
        console.warn(f"The new file {path.decode()} has CRLF, so its patch is binary. With LF it would be readable.")
    with scratch_folder() as folder:
        (folder / "attributes").write_bytes(b"* -diff\n")
        binary = repo.run("-c", f"core.attributesFile={folder / 'attributes'}", *_STABLE_FORMAT, commit)
    by_file = zip(_NEXT_FILE.split(patch), _NEXT_FILE.split(binary), strict=True)
    return b"".join(as_binary if b"\r" in as_text else as_text for as_text, as_binary in by_file)
