"""Reads the file in --patch as people's tools write it: its commits, their authors, and where its paths start."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import AUTHOR, AUTHOR_EMAIL, Repo, identity
from llama_suffix.core.reading import read_diff
from llama_suffix.series import mail
from llama_suffix.series.change import EPOCH, Change
from llama_suffix.series.hunks import Diff, FileDiff, Name

# How a commit begins in a mailbox, in the logs of git and jj, and in `hg export`.
_MAIL = re.compile(rb"^From (?:(?!0{40})(?P<id>[0-9a-f]{40})|\S+) .*\d\d:\d\d.*\n(?=[\w-]+:)", re.M)
_LOG = re.compile(rb"^(?:commit|Commit ID:) (?P<id>[0-9a-f]{7,64})(?:\s\(.*\))?\n(?=[\w ]+:|tree )", re.M)
_HG = re.compile(rb"^# HG changeset patch\n(?:# (?:User|Date|Node|Parent|Branch|EXP-\w+| ) .*\n)*", re.M)
_MAIL_HEADERS = re.compile(
    rb"(?i)(?:(?!Author:|Description:|Origin:|Forwarded:|Last-Update:)[\w-]+:.*\n(?:[ \t].*\n)*)+\n"
)

_AUTHOR = re.compile(r"^(?:Author *:|From:(?=.*@)|author(?=.*>)|# User) +(.+)\n", re.M)
_DATE = re.compile(r"^(?:(?:Author)?Date:|Last-Update:|# (?= )|author .*>|Author *:.*> \((?=\d)) *([^)\n]+)", re.M)
_DESCRIPTION = re.compile(r"^(?:Description|Subject): *(.*\n(?:[ \t].*\n)*)", re.M)
_NO_MESSAGE = re.compile(
    r"^(?:---|```\w*| \S.* \| +(?:\d+ ?[-+!]*|Bin.*)| \d+ files? changed.*| \w+ mode \d.*)\n", re.M
)

_Commit = tuple[Change, list[FileDiff]]  # the change has no diff yet


def read_file(repo: Repo, base: str, path: Path, item: str, user: tuple[str, str]) -> tuple[list[Change], str | None]:
    """The changes, oldest first, and the last commit that the file names. One with no author is credited to `user`.

    Each has one diff in git's own form, which plain `git apply` either puts in the right place or rejects.
    """
    content = read_diff(path).removesuffix(b"\n") + b"\n"
    if re.search(rb"^\x1b\[[\d;]*m(diff|---) ", content, re.M):
        content = re.sub(rb"\x1b\[[\d;]*m", b"", content)
    # The first commit decides the form, since a message may quote commits in another.
    starts = [found for form in (_MAIL, _LOG, _HG) if (found := form.search(content))]
    form = min(starts, key=re.Match.start).re if starts and not _is_mail(content.lstrip()) else _MAIL
    pieces = mail.split(content, form, path.name)
    commits = [_commit(repo, name, Diff(path.name, content, piece)) for name, piece in pieces.items()]
    if not any(files for _, files in commits):
        raise Failure(
            f"{path} holds no diff.", "Give --patch a unified diff, a `git format-patch` file or a .patch from GitHub."
        )
    tree, named = _Tree(repo, base), [each["id"].decode() for each in form.finditer(content) if each.lastgroup]
    if form is _LOG and _signs_of_order(commits[::-1], tree) >= _signs_of_order(commits, tree):
        commits, named = commits[::-1], named[::-1]
    tree.place([file for _, files in commits for file in files])
    changes = []
    for change, files in commits:
        if not (diff := b"".join(file.in_gits_form() for file in files)):
            console.warn(f"Left out {change.name} ({change.subject}), which changes nothing.")
            continue
        if repo.attempt("apply", "--numstat", stdin=diff) is None:
            raise files[0].source.refusal(files[0].at, "starts a diff that is damaged", "Save or download it again.")
        author, email = change.person if change.author else user if all(user) else (AUTHOR, AUTHOR_EMAIL)
        change = replace(change, subject=change.subject or path.stem, author=author, email=email)
        changes.append(mail.made_storable(replace(change, diffs=(diff,), item=item)))
    return changes, named[-1] if named else None


def _is_mail(text: bytes) -> bool:
    headers = _MAIL_HEADERS.match(text)
    return bool(_MAIL.match(text) or (headers and re.search(rb"(?im)^Subject:", headers[0])))


def _commit(repo: Repo, name: str, diff: Diff) -> _Commit:
    if _is_mail(diff.text):
        change = mail.parse(repo, name, diff.text)
        return change, mail.files_of(change, diff)
    above, files = diff.read()
    try:
        message, person, date = _told(above.decode().replace("\r\n", "\n"))
    except UnicodeDecodeError as error:
        raise diff.refusal(above.rfind(b"\n", 0, error.start) + 1, "is not UTF-8", "Save that line as UTF-8.") from None
    address = re.search(r"[^\s<>(]+@[^\s<>)]+", person)
    email = address[0] if address else "unknown@example.invalid"  # `git am` needs one
    author = re.sub(r"<.*|\(?\S+@.*|>", "", person).strip(' "') or (email if address else "")
    subject, _, body = message.strip().partition("\n")
    change = Change(name, "", "", (), author, email, _for_git(repo, date))
    return change.with_message(mail.without_tag(subject), body), files


def _told(text: str) -> tuple[str, str, str]:
    """The message, the author and the date in the text above a diff."""
    if hg := _HG.match(text.encode()):
        head = hg[0].decode()
        message = text.removeprefix(head)
    elif _LOG.match(text.encode()):
        head, _, rest = text.partition("\n\n")
        indented = re.split(r"(?m)^(?!    |$)", rest)[0].replace("    (no description set)\n", "")
        subject, _, body = re.sub(r"(?m)^    ", "", indented).partition("\n\n")
        message = " ".join(subject.split("\n")) + f"\n{body}"
    else:  # free text, which may have the fields of quilt and DEP-3, also as comments
        head = _NO_MESSAGE.sub("", text if re.search(r"(?m)^[^#\n]", text) else re.sub(r"(?m)^# ?", "", text))
        described = _DESCRIPTION.search(head)
        rest = re.sub(r"(?m)^Date:.*\d:\d\d.*\n", "", _AUTHOR.sub("", _DESCRIPTION.sub("", head, count=1), count=1))
        message = (re.sub(r"(?m)^[ \t](\.$)?", "", described[1]) + "\n" if described else "") + rest.lstrip("\n")
    person, date = _AUTHOR.search(head + "\n"), _DATE.search(head)
    return message, person[1] if person else "", date[1] if date else ""


def _for_git(repo: Repo, date: str) -> str:
    """A day with no time gets one. A date such as "2 days ago" cannot be known."""
    for each in (date, f"{date} 00:00 +0000") if date else ():
        if said := repo.with_env(**identity(AUTHOR, AUTHOR_EMAIL, each)).attempt("var", "GIT_AUTHOR_IDENT"):
            return "@" + said.rpartition("> ")[2]
    return EPOCH


def _signs_of_order(commits: Sequence[_Commit], tree: "_Tree") -> tuple[int, bool]:
    """A log has the newest commit first, but with --reverse the oldest. The blobs that it names show which."""
    known, found = {blob[:7] for blob in tree.blobs.values()}, 0
    for file in (file for _, files in commits for file in files):
        for old, new in re.findall(rb"^index (\w{7})\w*\.\.(\w{7})", file.facts, re.M):
            found += old in known and not file.is_new
            known.add(new)
    times = [int(change.date[1:].split()[0]) for change, _ in commits if change.date.startswith("@")]
    return found, times[:1] < times[-1:]


class _Tree:
    """The files of the base, which show where a diff's paths start."""

    def __init__(self, repo: Repo, base: str) -> None:
        self.repo, self.base = repo, base
        listed = re.findall(rb"(\w+)\t([^\0]+)\0", repo.run("ls-tree", "-r", "-z", base))
        self.blobs: dict[Name, bytes] = {tuple(path.split(b"/")): blob for blob, path in listed}
        self.folders = {name[:depth] for name in self.blobs for depth in range(len(name))}

    def place(self, files: Sequence[FileDiff]) -> None:
        """Give each file its path from llama.cpp's top folder, as `patch` does with the right -p."""
        had_sides = self._strip_sides(files)
        made = {file.new for file in files if file.is_new or file.is_moved}
        changed = [file for file in files if not file.is_new and file.old not in made]
        roots = sorted({name[:n] for file in files for name in (file.old, file.new) for n in range(len(name))})
        signs = {root: (sum(self._is_at(root, file) for file in changed), self._is_named(root)) for root in roots}
        root = max(roots, key=lambda each: (signs[each], -len(each)))
        for file in files:
            names = _below(root, file)
            present = {name for name in names if name in self.blobs}
            if len(names) < 1 + file.is_moved or b".." in names[-1]:
                cause = "changes a file outside llama.cpp's folder"
                raise file.source.refusal(file.at, cause, "Delete that file's part of the diff.")
            is_clear = had_sides or any(signs[root]) or names[-1][:-1][:1] in self.folders
            if not (is_clear and (file.is_moved or len(present) < 2)):
                raise file.source.refusal(
                    file.at,
                    "does not show which of llama.cpp's files it means",
                    "Write its paths as a/PATH and b/PATH, where PATH starts in llama.cpp's top folder.",
                )
            file.old, file.new = names if file.is_moved else [min(present, default=names[-1])] * 2
            if file.hunks and not file.is_new:
                self._check_end(file, is_made=file.old in made)

    def _check_end(self, file: FileDiff, *, is_made: bool) -> None:
        last = file.hunks[-1]
        if file.old not in self.blobs:
            if not (last.original or file.facts or is_made):
                file.facts = b"new file mode 100644\n"  # `patch` makes a file that is not there
        elif last.is_open and (text := self._text(file.old)).endswith(last.original):
            from_its_line = text.split(b"\n", max(0, last.line - 1))[-1]
            if from_its_line.startswith(last.original) and from_its_line != last.original:
                raise file.source.misplaced(last.at)

    def _text(self, name: Name) -> bytes:
        return self.repo.file_at(self.base, b"/".join(name).decode(errors="replace")) or b""

    def _strip_sides(self, files: Sequence[FileDiff]) -> bool:
        """Take off what tells the two sides apart: a/ and b/, and then folders such as old/ and new/."""
        before = [file.new for file in files]
        _strip(files, {(b"a",), (b"b",)})
        sides = set()
        for old, new in ((file.old, file.new) for file in files if not file.is_moved):
            depth = next((n for n in range(len(old)) if old[n:] == new[n:]), 0)
            if not {old[:depth][-1:], new[:depth][-1:]} & self.folders:
                sides |= {old[:depth], new[:depth]}
        _strip(files, sides)
        return all(file.new != name or file.is_moved for file, name in zip(files, before, strict=True))

    def _is_named(self, root: Name) -> bool:
        return root not in self.folders and root[-1].lower().startswith(b"llama.cpp")

    def _is_at(self, root: Name, file: FileDiff) -> bool:
        """Many folders have a CMakeLists.txt, so below an unknown folder a name is not enough: a hunk must fit."""
        names = [name for name in _below(root, file) if name in self.blobs]
        if not (names and root) or self._is_named(root):
            return bool(names)
        text = self._text(names[0])
        return any(hunk.original in text for hunk in file.hunks if hunk.original.strip())


def _below(root: Name, file: FileDiff) -> list[Name]:
    return [name[len(root) :] for name in (file.old, file.new) if name[:-1][: len(root)] == root]


def _strip(files: Sequence[FileDiff], folders: set[Name]) -> None:
    for file in files:
        file.old, file.new = (
            name[max((n for n in range(len(name)) if name[:n] in folders), default=0) :]
            for name in (file.old, file.new)
        )
