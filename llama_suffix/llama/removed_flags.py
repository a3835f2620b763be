"""Flags that b10488 takes and later servers do not, and what replaces each."""

from collections.abc import Collection, Mapping
from pathlib import Path

from llama_suffix.llama.flags import Flags, long_name
from llama_suffix.llama.synonyms import flags_of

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


def notices(flags: Flags, env: Mapping[str, str], known: Collection[str]) -> list[str]:
    """A sentence for each of these flags and variables that is gone from a server which has the `known` flags."""
    found = []
    for name in dict.fromkeys(group[0] for group in flags.groups):
        if _is_gone(long_name(name), known):
            mode = _REMOVED[long_name(name)]
            found.append(
                f"{name} is gone, and " + (f"`{LOAD_MODE} {mode}` replaces it." if mode else "it did nothing.")
            )
    for name, (on, off) in _VARIABLES.items():
        if name in env and _is_gone(flag := on if env[name] in ("1", "true", "on", "enabled") else off, known):
            found.append(f"{name} is now ignored, so set LLAMA_ARG_LOAD_MODE={_REMOVED[flag]} in its place.")
    return found


def notices_for(server: Path, flags: Flags, env: Mapping[str, str]) -> list[str]:
    is_old = _REMOVED.keys() & flags.names or _VARIABLES.keys() & env.keys()
    return [f"In this llama-server, {each}" for each in notices(flags, env, flags_of(server) if is_old else ())]


def with_replacements(server: Path, flags: Flags) -> Flags:
    """The same settings, as this server spells them. Of several ways to load a model, the last one counts."""
    gone = {name for name in _REMOVED.keys() & flags.names if _is_gone(name, flags_of(server))}
    for group, name in reversed(list(zip(flags.groups, flags.names, strict=True))):
        if gone and (name == LOAD_MODE or _REMOVED.get(name)):
            last = Flags(((LOAD_MODE, _REMOVED.get(name) or group[-1]),))
            return flags.without(gone.__contains__).overridden_by(last)
    return flags.without(gone.__contains__)


def _is_gone(name: str, known: Collection[str]) -> bool:
    """Where the server's flags could not be read, nothing is known to be gone."""
    return name in _REMOVED and LOAD_MODE in known and name not in known
