"""The grammar of unified diffs. `git apply` skips what it does not know, so every line is accounted for here first."""

import codecs
import re
from dataclasses import dataclass, field

from llama_suffix.core.errors import Failure

_FILE = re.compile(
    rb"(?:Index: .*\n=+\r?\n|Index: .*\n)?"
    rb"(?:diff --git (?P<both>.*?)\r?\n(?P<facts>(?:(?:(?:old|new|new file|deleted file) mode|index|rename (?:from|to)"
    rb"|copy (?:from|to)|(?:dis)?similarity index) .*\n)*)|diff -.*\n(?=--- ))?"
    rb"(?:--- (?P<old>.*)\n\+\+\+ (?P<new>.*)\n(?=@@ )|(?(both)|(?!)))"
)
_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@.*\n")
_BINARY = re.compile(rb"GIT binary patch\n(?:(?:literal|delta) \d+\n(?:[A-Za-z]\S{5,}\n)+(?:\n|\Z)){1,2}")
_SIGNATURE = re.compile(rb"-- ?\r?$|```")
_STAMP = re.compile(rb"\t.*| +\d{4}-\d\d-\d\d \d\d:.*|\r$")
_ABSENT = re.compile(rb"^/dev/null\b|\s(?:1970-01-01|1969-12-31) |:00 1970 |\(nonexistent\)")

_LACKS_BINARY = rb"Binary files? .* (?:differ|has changed)|Cannot display: "
# Lines by which programs say that something has changed, in place of a unified diff of it.
_NOTICE = re.compile(
    _LACKS_BINARY + rb"|Only in .+: .+(?<![.,:])$|(?:Files|Symbolic links) .* and .* differ|File .* while file "
    rb"|Common subdirectories: |Submodule \S+ (?:\w+\.\.|contains )|Property changes on: |\* Unmerged path |diff: "
    rb"|diff (?:--cc|--combined|--git|-\w+) |Index: \S+\r?$|\*{15}\r?$|\d+(?:,\d+)?[acd]\d+(?:,\d+)?\r?$|@@+ -\d"
    rb"|\+\+\+ \S"
)
_LIKE_A_CHANGE = re.compile(rb"\+|-(?!-*\s*$)|@@")

Name = tuple[bytes, ...]  # the parts of a path


@dataclass(frozen=True)
class Hunk:
    at: int  # where it starts in the text
    line: int  # where it starts in the file
    original: bytes  # what it expects to find there
    is_open: bool  # no unchanged line ends it, so git looks for it at the end of the file


@dataclass
class FileDiff:
    source: "Diff"
    at: int  # where it starts in that text
    old: Name
    new: Name
    facts: bytes  # git's lines on modes, blobs and renames
    body: bytes = b""
    hunks: list[Hunk] = field(default_factory=list)

    @property
    def is_new(self) -> bool:
        return b"new file mode " in self.facts

    @property
    def is_moved(self) -> bool:
        return bool(re.search(rb"^(rename|copy) to ", self.facts, re.M))

    def in_gits_form(self) -> bytes:
        old, new = _quoted(b"a", *self.old), _quoted(b"b", *self.new)
        names = {b"from": _quoted(*self.old), b"to": _quoted(*self.new)}
        facts = re.sub(rb"(?m)^(rename|copy) (\w+) .*", lambda m: b" ".join([m[1], m[2], names[m[2]]]), self.facts)
        header = b"diff --git %s %s\n%s" % (old, new, facts)
        if self.hunks:
            old, new = b"/dev/null" if self.is_new else old, b"/dev/null" if b"deleted file mode " in facts else new
            header += b"--- %s\n+++ %s\n" % (old + b"\t" * (b" " in old), new + b"\t" * (b" " in new))
        return header + self.body


@dataclass(frozen=True)
class Diff:
    """`text` is a part of the file `whole`, unless a mail has encoded it."""

    name: str
    whole: bytes
    text: bytes

    def refusal(self, at: int, cause: str, next_step: str) -> Failure:
        start = self.whole.find(self.text)
        number = self.whole.count(b"\n", 0, start + at) + 1
        place = f"{self.name}, line {number}," if start >= 0 else self.name
        return Failure(f"{place} {cause}:\n  {self._line(at).decode(errors='replace').rstrip()[:200]}", next_step)

    def misplaced(self, at: int) -> Failure:
        return self.refusal(
            at,
            "has a hunk with no unchanged line after it, which git would put at the end of the file",
            "Make the diff again without -U0. If you have only this file, `git apply --unidiff-zero` puts it "
            "into the source that it was made from.",
        )

    def read(self) -> tuple[bytes, list[FileDiff]]:
        """The text above the first file, and the files. Refuses whatever git would leave out or misplace."""
        files: list[FileDiff] = []
        at, above, is_signed, remark = 0, b"", False, None
        while line := self._line(at):
            if header := _FILE.match(self.text, at):
                if remark is not None:
                    raise self._left_out(remark)
                file, at = self._file(header)
                if not files and re.match(rb"diff -\w*r", line) and _is_only_in(above, file):
                    raise self._left_out(file.at - len(above))
                files.append(file)
                above, is_signed = line, False
                continue
            if _NOTICE.match(line) or (files and _LIKE_A_CHANGE.match(line)):
                raise self._left_out(at)
            is_signed = is_signed or bool(_SIGNATURE.match(line))
            if files and line.strip() and not is_signed and remark is None:
                if above.strip():  # no blank line sets it off
                    raise self._left_out(at)
                remark = at
            at, above = at + len(line), line
        return self.text[: files[0].at] if files else self.text, files

    def _line(self, at: int) -> bytes:
        return self.text[at : self.text.find(b"\n", at) + 1 or None]

    def _left_out(self, at: int) -> Failure:
        if binary := re.compile(rb"(?:(?:diff|Index:|=+).*\n)*(%s)" % _LACKS_BINARY).match(self.text, at):
            next_step = "Make the diff with `git diff --binary`, or carry its branch or pull request."
            return self.refusal(binary.start(1), "lacks the content of a binary file", next_step)
        return self.refusal(
            at,
            "is in no hunk of a unified diff, so what it changes would be left out",
            "Make the diff again with `git diff` or `diff -ruN`. If you added lines to a hunk, correct the counts in "
            "its @@ line. If the line is no change, delete it.",
        )

    def _file(self, header: re.Match[bytes]) -> tuple[FileDiff, int]:
        file, at = FileDiff(self, header.start(), *_names(header), header["facts"] or b""), header.end()
        if binary := _BINARY.match(self.text, at):
            file.body = binary[0].rstrip(b"\n") + b"\n\n"
            return file, at + len(file.body) - 1
        while header["old"] and (hunk := _HUNK.match(self.text, at)):
            if file.hunks and file.hunks[-1].is_open:
                raise self.misplaced(file.hunks[-1].at)
            read, at = self._hunk(hunk)
            file.hunks.append(read)
        file.body = self.text[header.end() : at]
        if not (file.body or re.search(rb"^(new|deleted|rename|copy) ", file.facts, re.M)):
            raise self._left_out(at if self._line(at).strip() else file.at)
        if not (file.old and file.new):
            raise self.refusal(file.at, "is damaged, since it names no file", "Save or download it again.")
        if file.body and b"file mode " not in file.facts:
            if _ABSENT.search(header["old"]) and not file.hunks[0].original:
                file.facts = b"new file mode 100644\n" + file.facts
            elif _ABSENT.search(header["new"]) and re.match(rb"@@ \S+ \+0,0 ", file.body):
                file.facts = b"deleted file mode 100644\n" + file.facts
        return file, at

    def _hunk(self, header: re.Match[bytes]) -> tuple[Hunk, int]:
        start, n_old, n_new = (int(each or 1) for each in header.groups())
        old: list[bytes] = []
        added, context, is_open, at = 0, 0, True, header.end()
        while len(old) < n_old or added + context < n_new or self._line(at).startswith(b"\\ "):
            line = self._line(at)
            sign = b" " if line == b"\n" else line[:1]  # editors strip the space of an empty line
            old += [line[1:] or line] * (sign in (b" ", b"-"))
            added, context = added + (sign == b"+"), context + (sign == b" ")
            if sign not in (b" ", b"-", b"+", b"\\") or len(old) > n_old or added + context > n_new:
                raise self.refusal(
                    header.start(),
                    "is damaged: the lines of this hunk do not agree with its counts",
                    "If you edited the hunk, correct the counts. Otherwise save or download the diff again.",
                )
            is_open, at = is_open if sign == b"\\" else sign != b" ", at + len(line)
        if not context and start > min(n_old, 1):  # it does not stand for a whole file
            raise self.misplaced(header.start())
        return Hunk(header.start(), start, b"".join(old), is_open), at


def _is_only_in(line: bytes, file: FileDiff) -> bool:
    """In any language, diff's "Only in" names one of its two folders, and has a colon."""
    names_one = any(re.search(rb" %s[/: ]" % re.escape(b"".join(name[:1])), line) for name in (file.old, file.new))
    return names_one and bool(re.search("[:\uff1a]", line.decode(errors="replace")))


def _names(header: re.Match[bytes]) -> tuple[Name, Name]:
    """Where the `diff --git` line disagrees with --- and +++, as in llamafile's patches, `patch` follows those."""
    words = (header["both"] or b"").split(b" ")
    halves = [b" ".join(words[: len(words) // 2]), b" ".join(words[len(words) // 2 :])]
    if moved := re.findall(rb"^(?:rename|copy) (?:from|to) (.*)", header["facts"] or b"", re.M):
        halves = [*moved, b""][:2]
    elif header["old"]:
        named = [name for name in header.group("old", "new") if not name.startswith(b"/dev/null")] or [b""]
        is_agreed = len(named) == 1 and _STAMP.sub(b"", named[0]) in halves
        halves = halves if is_agreed else [named[0], named[-1]]
    old, new = (_parts(_STAMP.sub(b"", name), is_gits=bool(header["both"])) for name in halves)
    return old, new


def _parts(name: bytes, *, is_gits: bool) -> Name:
    if re.fullmatch(rb'"(?:[^\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*"', name):
        name = codecs.escape_decode(name[1:-1])[0]
    return tuple(part for part in re.split(rb"/" if is_gits else rb"[/\\]", name) if part not in (b"", b"."))


def _quoted(*parts: bytes) -> bytes:
    path = b"/".join(parts)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % ord(found[0]), path)
    return path if escaped == path else b'"%s"' % escaped
