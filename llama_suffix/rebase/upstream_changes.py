"""What upstream did between two pins that matters to the series."""

import re
from collections.abc import Sequence
from pathlib import Path

from llama_suffix.core.git import Repo
from llama_suffix.core.settings import Pin, SourceKind
from llama_suffix.series.options import Option
from llama_suffix.upstream import remote, tested

_COMMITS_SHOWN = 20


def overlaps(repo: Repo, base: str, options: Sequence[Option]) -> list[str]:
    """Where upstream now has what the series adds."""
    found = []
    header = (repo.file_at(base, "common/common.h") or b"").decode(errors="replace")
    if types := re.findall(r"COMMON_SPECULATIVE_TYPE_\w*SUFFIX\w*", header):
        found.append(f"Upstream has a suffix drafter of its own ({types[0]}): compare it before you keep this series.")
    arguments = (repo.file_at(base, "common/arg.cpp") or b"").decode(errors="replace")
    found += [
        f"Upstream now defines {name}: a server with both will not start, so rename ours in templates/options.toml."
        for option in options
        for name in (option.flag, option.env)
        if f'"{name}"' in arguments
    ]
    return found


def related_upstream_files(repo: Repo, base: str, files: Sequence[str]) -> list[str]:
    """Those of the files that are upstream's, and upstream's headers that they include; else its whole folders."""
    candidates = list(files)
    for path in filter(Path.is_file, (repo.path / name for name in files)):
        for header in re.findall(r'#include "([^"]+)"', path.read_text(encoding="utf-8", errors="replace")):
            candidates += [f"{folder}/{header}" for folder in ("common", "include")]
    theirs = repo.lines("ls-tree", "--name-only", base, "--", *candidates)
    return theirs or sorted({name.split("/")[0] for name in files})


def commits_touching(old: Pin, new: Pin, kind: SourceKind, files: list[str]) -> list[str] | None:
    """Upstream's commits between two pins that touch the files, newest first; None where there is no history."""
    older, newer = sorted((old, new), key=tested.position)
    with remote.between(older, newer, kind) as span:
        return span.log(f"-{_COMMITS_SHOWN}", "--format=%h %s", files=files).splitlines() if span else None
