"""The fewest edits that turn the cmd of an entry, as its owner wrote it, into another command."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher

from llama_suffix.core import command_line
from llama_suffix.core.command_line import Word
from llama_suffix.core.errors import Failure
from llama_suffix.swap.command import OPERATOR, Unsupported, parse_command, script_words
from llama_suffix.swap.config import Entry, expand
from llama_suffix.swap.edits import Edit, applied, smallest, through_macros, through_quoting, with_macros

_FLAG = re.compile(r"--?[A-Za-z]")


def edits_for(entry: Entry, wanted: str) -> list[Edit]:
    """`wanted` has no macros. It keeps the order of the entry's flags, and has the new ones last."""
    written, windows = entry.fields["cmd"], entry.windows
    with suppress(ValueError, Unsupported):
        edits = through_macros(written, _edits(entry, wanted), entry.macros)
        result = expand(command_line.blanked(applied(written, edits)), entry.macros)
        if _meaning(result, windows) == _meaning(wanted, windows):
            return edits
    cause = f"The cmd of {entry.id!r} is written in a way that cannot be edited safely, so it was left alone."
    raise Failure(cause, "Write the program and the drafter's flags into it without macros.")


def _edits(entry: Entry, wanted: str) -> list[Edit]:
    """To the cmd with its macros filled in."""
    written, windows = entry.fields["cmd"], entry.windows
    text = command_line.blanked(with_macros(written, entry.macros) + "\n")
    now, then = (parse_command(each, windows=windows) for each in (text, wanted))
    old, new = (command_line.words(each, windows=windows) for each in (text, wanted))
    programs, gap = (now.program, then.program), _gap(written, text, old)
    if now.wrapper.script is not None:
        edits = [*_word_edits(old[:-1], new[:-1], programs), *_in_script(old[-1], new[-1], programs, windows)]
    elif now.program in (word.value for word in old):
        edits = list(_word_edits(old, new, programs, gap))
    else:  # cmd /c "...", whose quotes cannot hold others
        first, last = old[-1].start, old[-1].end - 1
        bare = command_line.words(f"{text[:first]} {text[first + 1 : last]}", windows=True)
        edits = list(_word_edits(bare, new, programs))
        edits += [Edit(at, at + 1, "") for at in (first, last) if any('"' in edit.text for edit in edits)]
    return edits


def _meaning(cmd: str, windows: bool) -> list[object]:
    command = parse_command(cmd, windows=windows)
    before = [command.leading, command.wrapper.words, (command.wrapper.script or "").split()]
    return [*before, command.program, command.arguments, command.after]


def _gap(written: str, text: str, words: Sequence[Word]) -> str:
    """What goes before a new flag. It gets a line of its own if the last one has."""
    last = max((place for place, word in enumerate(words) if _FLAG.match(word.value)), default=0)
    if not last or "\n" not in text[words[last - 1].end : words[last].start] or "\n" not in written.strip():
        return " "
    return " \\\n" if re.search(r"\\\s*\n", written) else "\n"


def _in_script(old: Word, new: Word, programs: tuple[str, str], windows: bool) -> list[Edit]:
    quote = old.written[0]
    special = "'" if quote == "'" else '"' if windows else r'["\\]'
    letter = re.compile(r"\S" if quote == "'" else rf"\\{special}|\S")
    letters = letter.finditer(old.written, 1, len(old.written) - 1)
    places = [(old.start + each.start(), old.start + each.end()) for each in letters]
    if quote not in "'\"" or len(places) != len(re.findall(r"\S", old.value)):  # it is not one quoted string
        return [Edit(old.start, old.end, new.written)]
    before, after = ([word for word in script_words(each.value) if word.written.strip()] for each in (old, new))
    edits = _word_edits(before, after, programs)
    escape = "'\"'\"'" if quote == "'" else r"\\\g<0>"
    return through_quoting(old.value, edits, places, lambda text: re.sub(special, escape, text))


def _word_edits(old: Sequence[Word], new: Sequence[Word], programs: tuple[str, str], gap: str = " ") -> Iterator[Edit]:
    roles, new_roles = _roles(old, programs[0]), _roles(new, programs[1])
    for kind, first, last, new_first, new_last in SequenceMatcher(None, roles, new_roles, False).get_opcodes():
        gone, added = old[first:last], new[new_first:new_last]
        if kind == "equal":
            changed = (pair for pair in zip(gone, added, strict=True) if pair[0].value != pair[1].value)
            yield from (_replaced(word, by, is_program=word.value == programs[0]) for word, by in changed)
            continue
        yield from (Edit(word.start, word.end, "") for word in gone)
        if added and "program" in roles[last:]:
            yield Edit(old[last].start, old[last].start, "".join(f"{word.written} " for word in added))
        elif added:
            text = "".join((gap if _FLAG.match(word.value) else " ") + word.written for word in added)
            yield Edit(old[last - 1].end, old[last - 1].end, text)


def _roles(words: Sequence[Word], program: str) -> list[str]:
    """What each word is there for, which stays the same when its value changes."""
    roles, flag = [], ""
    for word in words:
        flag = "" if OPERATOR.match(word.written) else flag
        flag = word.value if _FLAG.match(word.value) else flag and f"{flag} value"
        roles.append("program" if word.value == program else flag or word.value.partition("=")[0])
    return roles


def _replaced(old: Word, new: Word, *, is_program: bool) -> Edit:
    quote = old.written[0]
    if quote in "'\"" and old.written == f"{quote}{old.value}{quote}" and not re.search(r"""['"$`]|\\$""", new.value):
        old, new = Word(old.value, old.value, old.start + 1), Word(new.value, new.value, 0)
    return Edit(old.start, old.end, new.written) if is_program else smallest(old.written, new.written, old.start)
