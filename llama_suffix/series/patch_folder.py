"""patches/ on disk: `git format-patch` files, their order in `series`, and their groups in `groups.toml`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from llama_suffix.core import fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.core.reading import Strict, load_toml, read_diff, read_text, saved_like
from llama_suffix.series.carried import read_items
from llama_suffix.series.change import GENERATED_TRAILER

ORDER = "series"
_HEADER = "# series format 1"
_FORMAT_PREFIX = _HEADER[:-1]

# A generated patch that renders to nothing on the pin has no file, since `git am` stops at an empty patch.
# A line that other tools take for a comment keeps its place.
_RETIRED = "# retired: {name} from templates/{template}"
_ENTRY = re.compile(r"(?:# retired: (\S+) from templates/([\w-]+)|(.*?))((?:^|\s+)#.*)?")

Patches = Mapping[str, bytes]


class Group(Strict):
    """One branch of the stack that is offered upstream."""

    name: str = Field(pattern=r"^[a-z][a-z0-9-]*$")
    patches: list[str] = Field(default_factory=list)  # subjects, which survive renumbering
    alone: bool = False  # its branch starts at upstream's commit, and the stack leaves it out
    after: str | None = None  # with `alone`: it starts at the branch of this earlier group instead
    fix: bool = False  # one of its tests must fail without the rest of it
    flags: str | None = None  # the server's flags to try it with
    facts: list[str] = Field(default_factory=list)  # what its fact sheet says beyond the checks
    related: dict[PositiveInt, str] = Field(default_factory=dict)  # how it differs from upstream's pull requests


class _Groups(Strict):
    version: Literal[1] = 1
    group: list[Group] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for number, each in enumerate(self.group):
            if each.after and not (each.alone and each.after in (other.name for other in self.group[:number])):
                raise ValueError(f"`after` of {each.name} needs `alone`, and must name an earlier group")
        return self


def read_groups(folder: Path) -> list[Group]:
    path = folder / "groups.toml"
    return load_toml(_Groups, path).group if path.exists() else [Group(name="core")]


def retired_patch(template: str) -> bytes:
    """What stands for the content of a retired patch."""
    return f"\n{GENERATED_TRAILER}{template}".encode()


def retired_template(patch: bytes) -> str | None:
    return patch.removeprefix(start).decode() if patch.startswith(start := retired_patch("")) else None


def _entry(line: str) -> tuple[str, str | None, str]:
    """A line's patch, its template if it is retired, and the comment."""
    found = _ENTRY.fullmatch(line.rstrip())
    assert found
    return found[1] or found[3].strip(), found[2], found[4] or ""


def read_series(folder: Path) -> dict[str, bytes]:
    order = folder / ORDER
    lines = [line.strip() for line in read_text(order).splitlines()]
    if any(line.startswith(_FORMAT_PREFIX) and line != _HEADER for line in lines):
        raise Failure(f"{order} is in a newer format.", "Update llama-suffix.")
    entries = [(name, template) for name, template, _ in map(_entry, lines) if name]
    names = [name for name, template in entries if not template]
    present = {path.name for path in folder.glob("*.patch")}
    problems = [
        *(f"{name} is listed twice" for name in set(names) if names.count(name) > 1),
        *(f"{name} is listed but missing" for name in names if name not in present),
        *(f"{name} is not listed" for name in sorted(present - set(names))),
    ]
    if problems:
        raise Failure(f"{order}: {'; '.join(problems)}.", "List each patch file once, in order.")
    return {name: retired_patch(template) if template else read_patch(folder / name) for name, template in entries}


def series_files(folder: Path, patches: Patches) -> dict[Path, bytes | None]:
    """What to write, or with None to delete, for `folder` to hold exactly `patches`."""
    files: dict[Path, bytes | None] = dict.fromkeys(folder.glob("*.patch"))
    files |= {folder / name: content for name, content in patches.items() if not retired_template(content)}
    return files | {
        folder / ORDER: saved_like(folder / ORDER, _order_with_comments(read_text(folder / ORDER), patches))
    }


def without_number(name: str) -> str:
    return re.sub(r"^\d+-", "", name)


def _order_with_comments(before: str, patches: Patches) -> str:
    """A comment stays above or beside its patch. If the patch is gone, the comment stays where the patch was."""
    names = list(patches)
    above: list[list[str]] = [[] for _ in range(len(names) + 1)]
    beside: dict[int, str] = {}
    waiting: list[str] = []
    after_last = 0
    for line in before.rstrip().splitlines():
        name, _, comment = _entry(line)
        if not name:
            waiting += [comment] * (comment.strip() != _HEADER)
            continue
        same = (n for n, new in enumerate(names) if n not in beside and without_number(new) == without_number(name))
        if (place := next(same, None)) is None:
            above[after_last] += waiting + ([comment.strip()] if comment else [])
        else:
            above[place] += waiting
            beside[place], after_last = comment, place + 1
        waiting = []
    entries = (
        _RETIRED.format(name=name, template=template) if (template := retired_template(patch)) else name
        for name, patch in patches.items()
    )
    lines = [line for n, entry in enumerate(entries) for line in (*above[n], entry + beside.get(n, ""))]
    return "".join(f"{line}\n" for line in [_HEADER, *lines, *above[-1], *waiting])


def series_hash(patches: Mapping[str, bytes] | Mapping[Path, bytes]) -> str:
    return fingerprints.of_bytes([b"\0".join(patch for patch in patches.values() if not retired_template(patch))])


def generators_in(templates: Path) -> list[Path]:
    """The files that the generated patches are made from."""
    of_patches = [path for spec in templates.glob("*/patch.toml") for path in spec.parent.rglob("*")]
    return sorted(filter(Path.is_file, [*of_patches, templates / "options.toml", *templates.glob("upstream/*")]))


def inputs_hash(project: Project) -> str:
    """A fingerprint of everything that the applied series is made from."""
    carried = [path for item in read_items(project) for path in item.patches]
    files = sorted(
        filter(Path.is_file, [*project.resource("patches").glob("*"), *generators_in(project.resource("templates"))])
    )
    named = [(path.name, path) for path in files] + [(f"{path.parent.name}/{path.name}", path) for path in carried]
    return fingerprints.of_bytes(name.encode() + b"\0" + path.read_bytes() for name, path in named)


def read_patch(path: Path) -> bytes:
    return read_diff(path).lstrip(b"\r\n")
