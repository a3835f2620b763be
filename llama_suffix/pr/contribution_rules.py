"""Upstream's rules for a contribution, from its CONTRIBUTING.md, AGENTS.md, .editorconfig and .clang-format."""

import re
from collections.abc import Iterator
from pathlib import Path

import editorconfig

from llama_suffix.core import process
from llama_suffix.core.git import GitFailure, Repo
from llama_suffix.series.change import GENERATED_TRAILER

_TRACES = ("llama-suffix", "llama_suffix", "fork.toml", GENERATED_TRAILER)
_NEWEST_CLANG_FORMAT, _OLDEST_CLANG_FORMAT = 30, 16


def message_problems(message: str) -> list[str]:
    rules = {
        "the subject must read `module : title`": re.match(r"[\w./,+-]+(?:, [\w./+-]+)* : \S", message),
        "a blank line must follow the subject": not "".join(message.split("\n")[1:2]),
        "it must be ASCII": message.isascii(),
        "upstream wants `Assisted-by:`, not `Co-authored-by:`": "co-authored-by:" not in message.lower(),
    }
    return [rule for rule, holds in rules.items() if not holds]


def code_problems(repo: Repo, base: str, tip: str, clang_format: Path | None) -> list[str]:
    """`tip` must be checked out."""
    problems = list(_added_line_problems(repo, base, tip))
    try:
        repo.run("-c", "core.whitespace=tab-in-indent", "diff", "--check", base, tip)
    except GitFailure as error:
        problems += [line for line in error.output.splitlines() if not line.startswith("+")]
    for name in repo.changed_files(base, tip, "--diff-filter=A"):
        problems += (f"{name}: breaks {rule} of .editorconfig" for rule in _editorconfig_problems(repo.path / name))
        if clang_format and name.endswith((".c", ".cpp", ".h", ".hpp")):
            done = process.run([clang_format, "--dry-run", "--Werror", name], cwd=repo.path, check=False)
            problems += done.stderr.splitlines()[:1] if done.returncode else []
    return problems


def find_clang_format(tree: Path) -> Path | None:
    """One that can read upstream's .clang-format, which older versions cannot."""
    versioned = (f"clang-format-{version}" for version in range(_NEWEST_CLANG_FORMAT, _OLDEST_CLANG_FORMAT - 1, -1))
    for program in filter(None, map(process.find_program, ("clang-format", *versioned))):
        if process.run([program, "--dump-config"], cwd=tree, check=False).returncode == 0:
            return program
    return None


def _added_line_problems(repo: Repo, base: str, tip: str) -> Iterator[str]:
    for name in repo.changed_files(base, tip):
        diff = repo.text("diff", "--unified=0", "--output-indicator-new=>", base, tip, "--", name)
        for line in (line[1:] for line in diff.split("\n") if line.startswith(">")):
            if not line.isascii():
                yield f"{name}: not ASCII: {line.strip()}"
            if any(trace in line for trace in _TRACES):
                yield f"{name}: mentions this tool: {line.strip()}"


def _editorconfig_problems(path: Path) -> list[str]:
    settings, content = editorconfig.get_properties(str(path.resolve())), path.read_bytes()
    broken = {
        ("end_of_line", "lf"): b"\r" in content,
        ("insert_final_newline", "true"): content and not content.endswith(b"\n"),
        ("trim_trailing_whitespace", "true"): re.search(rb"[ \t]\r?$", content, re.M),
        ("indent_style", "space"): re.search(rb"^ *\t", content, re.M),
    }
    return [key for (key, value), found in broken.items() if found and settings.get(key) == value]
