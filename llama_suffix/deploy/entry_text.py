"""Puts a command into the entry's own text, and shows text of the config without the keys in it."""

import difflib
import re
from collections.abc import Iterable, Sequence

from llama_suffix.core import console
from llama_suffix.core.command_line import blanked
from llama_suffix.core.console import URL_LOGIN
from llama_suffix.core.errors import Failure
from llama_suffix.deploy.entry_command import EntryCommand
from llama_suffix.llama.flags import SECRET
from llama_suffix.swap.config import ENV_MACRO
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.edits import MACRO, applied

HIDDEN = "SAME-AS-PRODUCTION"

_SECRET_NAME = r"(?i)\b\w*(?:KEY|TOKEN|SECRET|PASSW|AUTH|HEADERS|CONNECT_CODE|MCP_SERVERS_JSON|UI_CONFIG)\w*="
_SECRET_VALUE = re.compile(_SECRET_NAME + r"""("[^"]*"|'[^']*'|[^\s;&|]*)""")


def rewrite(file: ConfigFile, command: EntryCommand) -> str:
    """Returns the file's diff. It has no context, since the lines around may hold keys of any kind."""
    entry, before, edits, env = command.entry, file.text, command.edits(), command.env()
    old, new = blanked(entry.fields["cmd"]), blanked(applied(entry.fields["cmd"], edits))
    unused = ", ".join(f"${{{name}}}" for name in dict.fromkeys(MACRO.findall(old)) if f"${{{name}}}" not in new)
    keys = _keys_in(entry.cmd, command.flags_now.only(SECRET.__contains__).groups)
    if unused and len(keys.findall(new)) > len(keys.findall(old)):
        raise Failure(
            f"The entry {entry.id!r} needs its own copy of {unused}, and that would write a key out.",
            "Put the key into a macro of its own, and use that macro in its place.",
        )
    if unused:
        console.warn(f"The entry no longer uses {unused}, so a later edit there does not reach it.")
    file.edit_cmd(entry.id, edits)
    file.set_env(entry.id, env)
    lines = difflib.unified_diff(before.splitlines(), file.text.splitlines(), n=0, lineterm="")
    shown = [line if line.startswith("@@") else without_keys(line, command) for line in list(lines)[2:]]
    return "\n".join([f"--- {file.path}", f"+++ {file.path}", *shown])


def without_keys(text: str, command: EntryCommand) -> str:
    entry, flags = command.entry, command.flags.plus(*command.flags_now.groups)
    variables = [each.split("=", 1) for each in entry.env if re.match(_SECRET_NAME, each)]
    secrets = [*flags.only(SECRET.__contains__).groups, *variables]
    return _keys_in("\n".join([entry.cmd, *entry.env, *flags.words]), secrets).sub(HIDDEN, text)


def _keys_in(text: str, named: Iterable[Sequence[str]]) -> re.Pattern[str]:
    """Matches each word of a key, so that no quoting or line break hides one. `named` are flags with their values."""
    values = [value for group in named for value in group[1:]]
    values += [*_SECRET_VALUE.findall(text), *(login[:-1] for login in URL_LOGIN.findall(text))]
    words = {word for value in values for word in re.findall(r"""[^\s"'\\{}\[\]:,]+""", ENV_MACRO.sub("", value))}
    either = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<![\w-])(?<!\$\{{)(?:{either})(?![\w-])")
