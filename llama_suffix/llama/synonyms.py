"""The flags that a server's own --help lists, and the names that it gives to each."""

import re
from contextlib import suppress
from pathlib import Path

from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import cache_dir
from llama_suffix.core.reading import read_text
from llama_suffix.llama.environment import inherited_environment
from llama_suffix.llama.flags import add_synonyms
from llama_suffix.llama.server_files import binary_fingerprint

_NAMES = re.compile(r"^-[\w.-]+(?:, +-[\w.-]+)*", re.MULTILINE)


def learn_synonyms(server: Path, fingerprint: str) -> None:
    add_synonyms(synonyms_in(_listed(server, fingerprint)))


def flags_of(server: Path) -> set[str]:
    return set(_listed(server, binary_fingerprint(server)).replace(",", " ").split())


def _listed(server: Path, fingerprint: str) -> str:
    """A server that cannot even print its help lists nothing here, and fails later with a better message."""
    kept = cache_dir() / "flag-names" / f"{fingerprint}.txt"
    with suppress(Failure):
        if not kept.exists():
            text = process.run([server, "--help"], env=inherited_environment(), timeout=120).stdout
            write_atomic(kept, "\n".join(_NAMES.findall(text)))
        return read_text(kept)
    return ""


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
