"""Puts a command into the entry's own text, and shows text of the config without the keys in it."""

import difflib
import re
from dataclasses import replace

from llama_suffix.core import console
from llama_suffix.core.command_line import blanked
from llama_suffix.core.console import URL_LOGIN
from llama_suffix.core.errors import Failure
from llama_suffix.deploy.entry_command import EntryCommand
from llama_suffix.llama.flags import SECRET
from llama_suffix.swap.config import strings
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.edits import applied

HIDDEN = "SAME-AS-PRODUCTION"

_SECRET_NAME = r"\b\w*(?:KEY|TOKEN(?!S)|SECRET|PASSW|AUTH|HEADERS|CONNECT_CODE|MCP_SERVERS_JSON|UI_CONFIG)\w*="
_SECRET_FLAG = f"(?:{'|'.join(SECRET)})[ =]+"
_SECRET_VALUE = re.compile(rf"""(?i)(?:{_SECRET_NAME}|{_SECRET_FLAG})("[^"]*"|'[^']*'|[^\s;&|]*)""")
_USE = re.compile(r"\$\{[\w.-]+\}")  # of a macro or a variable


def rewrite(file: ConfigFile, command: EntryCommand) -> str:
    """Returns the file's diff. It has no context, since the lines around may hold keys of any kind."""
    entry, before, edits, env = command.entry, replace(file), command.edits(), command.env()
    file.edit_cmd(entry.id, edits)
    file.set_env(entry.id, env)
    old = _USE.findall(blanked("\n".join([entry.fields["cmd"], *strings(entry.fields.get("env"))])))
    new = _USE.findall(blanked("\n".join([applied(entry.fields["cmd"], edits), *filter(None, env)])))
    anchors = [f"the shared {name}" for name in file.fields_set[entry.id] if not before.own(entry.id, name)]
    if unused := ", ".join([*(use for use in dict.fromkeys(old) if use not in new), *anchors]):
        keys = _keys_of(replace(command, flags=command.flags_now))  # one in --flags is meant to be written
        if len(keys.findall(file.text)) > len(keys.findall(before.text)):
            raise Failure(
                f"The entry {entry.id!r} needs its own copy of {unused}, and that would write a key out.",
                "Put the key into a macro of its own, and use that macro in its place.",
            )
        console.warn(f"The entry no longer uses {unused}, so a later edit there does not reach it.")
    lines = difflib.unified_diff(before.text.splitlines(), file.text.splitlines(), n=0, lineterm="")
    shown = [line if line.startswith("@@") else without_keys(line, command) for line in list(lines)[2:]]
    return "\n".join([f"--- {file.path}", f"+++ {file.path}", *shown])


def without_keys(text: str, command: EntryCommand) -> str:
    """`text` may spell a key in parts, around a macro, or have an old one in a comment."""
    macros = (f"{name.replace('-', '_')}={value}" for name, value in command.entry.macros.items())
    return _keys_of(command, text, *command.flags.words, *macros).sub(HIDDEN, text)


def _keys_of(command: EntryCommand, *more: str) -> re.Pattern[str]:
    """Matches each word of a key, so that no quoting or line break hides one."""
    entry, flags = command.entry, command.flags.plus(*command.flags_now.groups)
    text = "\n".join([entry.cmd, *entry.env, *more])
    values = [value for group in flags.only(SECRET.__contains__).groups for value in group[1:]]
    values += [each.partition("=")[2] for each in entry.env if re.match(_SECRET_NAME, each.upper())]
    values += [*_SECRET_VALUE.findall(text), *(login[:-1] for login in URL_LOGIN.findall(text))]
    words = {word for value in values for word in re.findall(r"""[^\s"'\\{}\[\]:,]+""", _USE.sub(" ", value))}
    either = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?:(?<![\w-])|(?<=\\[nt]))(?<!\$\{{)(?:{either})(?![\w-])")
