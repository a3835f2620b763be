"""The flags that a server lists in its --help, its names for each, and what replaces those that are gone."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import read_text
from llama_suffix.llama.environment import inherited_environment
from llama_suffix.llama.flags import Flags, KnownFlags, chief_name
from llama_suffix.llama.server_files import binary_fingerprint

_NAMES = re.compile(r"^-[\w.-]+(?:, +-[\w.-]+)*", re.MULTILINE)
LOAD_MODE = "--load-mode"

# The value of --load-mode that each flag set at b10488. The last two already did nothing there.
_REMOVED = {
    "--mmap": "mmap",
    "--no-mmap": "none",
    "--mlock": "mlock",
    "-dio": "dio",
    "--direct-io": "dio",
    "-ndio": "none",
    "--no-direct-io": "none",
    "-dt": None,
    "--defrag-thold": None,
}
# The flag that each variable stands for when it is on, and when it is off.
_VARIABLES = {
    "LLAMA_ARG_MLOCK": ("--mlock", ""),
    "LLAMA_ARG_MMAP": ("--mmap", "--no-mmap"),
    "LLAMA_ARG_NO_MMAP": ("--no-mmap", "--no-mmap"),
    "LLAMA_ARG_DIO": ("--direct-io", "--no-direct-io"),
    "LLAMA_ARG_NO_DIO": ("--no-direct-io", "--no-direct-io"),
}


def flags_of(server: Path, fingerprint: str | None = None) -> KnownFlags:
    """A server that cannot even print its help lists nothing here, and fails later with a better message."""
    kept = cache_dir() / "flag-names" / f"{fingerprint or binary_fingerprint(server)}.txt"
    with suppress(Failure):
        if not kept.exists():
            text = process.run([server, "--help"], env=inherited_environment(), timeout=120).stdout
            write_atomic(kept, "\n".join(_NAMES.findall(text)))
        listed = read_text(kept)
        alone = {name: name for name in listed.replace(",", " ").split()}
        return alone | {name: chief_name(names) for names in synonyms_in(listed) for name in names}
    return {}


def synonyms_in(help_text: str) -> list[list[str]]:
    """A line lists a switch and then its opposite, as in `-kvo, --kv-offload, -nkvo, --no-kv-offload`."""
    groups = []
    for line in _NAMES.findall(help_text):
        names = re.split(r", +", line)
        opposite = next((place for place, name in enumerate(names) if name.startswith("--no-")), len(names))
        while 0 < opposite < len(names) and not names[opposite - 1].startswith("--"):
            opposite -= 1
        groups += [group for group in (names[:opposite], names[opposite:]) if len(group) > 1]
    return groups


def notices(flags: Flags, env: Mapping[str, str], known: Collection[str]) -> list[str]:
    """A sentence for each of these flags and variables that is gone from a server which has the `known` flags."""
    found = []
    for name in dict.fromkeys(group[0] for group in flags.groups if _is_gone(flags.long_name(group[0]), known)):
        mode = _REMOVED[flags.long_name(name)]
        found.append(f"{name} is gone, and " + (f"`{LOAD_MODE} {mode}` replaces it." if mode else "it did nothing."))
    for name, (on, off) in _VARIABLES.items():
        if name in env and _is_gone(flag := on if env[name] in ("1", "true", "on", "enabled") else off, known):
            found.append(f"{name} is now ignored, so set LLAMA_ARG_LOAD_MODE={_REMOVED[flag]} in its place.")
    return found


def with_replacements(flags: Flags, known: Collection[str]) -> Flags:
    """The same settings, as this server spells them. Of several ways to load a model, the last one counts."""
    gone = {name for name in flags.names if _is_gone(name, known)}
    for group, name in reversed(list(zip(flags.groups, flags.names, strict=True))):
        if gone and (name == LOAD_MODE or _REMOVED.get(name)):
            last = Flags(((LOAD_MODE, _REMOVED.get(name) or group[-1]),))
            return flags.without(gone.__contains__).overridden_by(last)
    return flags.without(gone.__contains__)


def _is_gone(name: str, known: Collection[str]) -> bool:
    """Where the server's flags could not be read, nothing is known to be gone."""
    return name in _REMOVED and LOAD_MODE in known and name not in known
