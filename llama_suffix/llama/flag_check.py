"""Has a server read its flags without loading a model, and names those that it refuses."""

import re
from collections.abc import Mapping
from pathlib import Path

from llama_suffix.core import console, process
from llama_suffix.core.errors import Failure
from llama_suffix.llama.environment import inherited_environment, is_for_measuring
from llama_suffix.llama.flags import PRODUCTION_FILES, SECRET, Flags

# Reading these would show a key, touch production's files, or connect to its RPC servers.
_BY_NAME_ONLY = SECRET | PRODUCTION_FILES | {"--rpc"}
_NOT_READ_HERE = r"[$`]|^~|%\w+%|RPC"
_DEVICES = "^--.*(device|override-tensor)|^LLAMA_ARG_.*(DEVICE|OVERRIDE_TENSOR)"
_REFUSAL = re.compile(r'error: invalid argument: (\S+)|error while handling (?:argument|environment \w+) "(\S+)": (.*)')


def refused(server: Path, flags: Flags, env: Mapping[str, str], folder: Path, *, sees_devices: bool) -> list[str]:
    """After --help, which no flag can then take as its value, a server reads them until one is bad, and exits."""
    unknown = re.compile(_NOT_READ_HERE if sees_devices else f"{_NOT_READ_HERE}|{_DEVICES}")
    env = {
        name: env[name] for name in env if is_for_measuring(name) and not any(map(unknown.search, (name, env[name])))
    }
    found, groups = [], []
    for name, group in zip(flags.names, flags.groups, strict=True):
        if name not in _BY_NAME_ONLY and not any(map(unknown.search, (name, *group))):
            groups.append(group)
        elif "--model" in flags.known and name.startswith("-") and name not in flags.known:
            found.append(f"{group[0]} (it has no such flag)")
    while True:
        argv = [str(server), "--help", *(word for group in groups for word in group)]
        ran = process.run(argv, cwd=folder, env=inherited_environment() | env, timeout=120, check=False)
        if not ran.returncode:
            return found
        if not (said := _REFUSAL.search(ran.stderr + ran.stdout)):
            cause = f"{server} could not check the entry's flags:\n{process.tail(ran.stderr + ran.stdout)}"
            if flags.known:
                raise Failure(console.without_credentials(cause), "Correct the flags.")
            console.warn(f"{server} does not start without the entry's wrapper, so its flags were not checked.")
            return found
        word, reason = said[1] or said[2], (said[3] or "it has no such flag").strip()
        culprits = [each for each in groups if word in (each[0].replace("_", "-"), *each)]
        if not culprits and word not in env:
            return [*found, f"{word} ({reason})"]
        groups = [each for each in groups if each not in culprits]
        found.append(f"{' '.join(culprits[-1]) if said[2] and culprits else word} ({reason})")
        env.pop(word, None)
