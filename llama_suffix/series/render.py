"""Generated patches: Jinja templates placed into upstream's files by anchors that match exactly once."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import jinja2
from pydantic import Field, model_validator

from llama_suffix.core import templates
from llama_suffix.core.errors import Failure
from llama_suffix.core.reading import Strict, load_toml
from llama_suffix.series.options import Option, Options

ReadFile = Callable[[str], bytes | None]


class Fact(Strict):
    """True where upstream's file holds the text: how a template tells one API from another."""

    file: str
    contains: str
    then: str | None = None  # with this, the fact stands for one of two texts
    otherwise: str = ""

    def value(self, upstream: ReadFile) -> bool | str:
        holds = self.contains.encode() in (upstream(self.file) or b"")
        return holds if self.then is None else self.then if holds else self.otherwise


class _SharedFacts(Strict):
    version: Literal[1] = 1
    facts: dict[str, Fact] = Field(default_factory=dict)


class Edit(Strict):
    file: str
    after: str | None = None
    before: str | None = None
    replace: str | None = None
    create: bool = False
    within: str | None = None
    template: str | None = None
    text: str | None = None
    when: str = "true"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.after, self.before, self.replace, self.create))) != 1:
            raise ValueError("give exactly one of after, before, replace and create")
        if (self.template is None) == (self.text is None):
            raise ValueError("give exactly one of template and text")
        return self


class GeneratedPatch(Strict):
    version: Literal[1] = 1
    subject: str
    reason: str
    group: str | None = None
    takes_options: bool = False
    when: str = "true"
    facts: dict[str, Fact] = Field(default_factory=dict)
    edit: list[Edit]


class AnchorFailure(Failure):
    def __init__(self, spec: Path, file: str, problem: str) -> None:
        super().__init__(f"{spec}: {problem}", f"Look at what {file} holds now, and correct the anchor there.")
        self.template = spec.parent.name
        self.file = file


@dataclass(frozen=True)
class Templates:
    """templates/, and the names of the groups in patches/groups.toml."""

    folder: Path
    known_groups: Collection[str]

    def names(self) -> list[str]:
        return sorted(spec.parent.name for spec in self.folder.glob("*/patch.toml"))

    def spec_path(self, name: str) -> Path:
        return self.folder / name / "patch.toml"

    def spec(self, name: str) -> GeneratedPatch:
        return load_toml(GeneratedPatch, self.spec_path(name))

    def options(self) -> list[Option]:
        return load_toml(Options, self.folder / "options.toml").option

    def _options_of(self, spec: GeneratedPatch) -> list[Option]:
        """Those of its group. A private patch gets the ones that no published patch takes."""
        if spec.group:
            return [each for each in self.options() if each.group == spec.group]
        taken = {other.group for other in map(self.spec, self.names()) if other.takes_options}
        return [each for each in self.options() if each.group not in taken]

    def _shared_facts(self) -> dict[str, Fact]:
        path = self.folder / "upstream" / "facts.toml"
        return load_toml(_SharedFacts, path).facts if path.exists() else {}

    def render(self, name: str, upstream: ReadFile, current: ReadFile) -> dict[str, bytes]:
        """The new content of each file that the patch touches."""
        spec, path = self.spec(name), self.spec_path(name)
        if spec.group and spec.group not in self.known_groups:
            raise Failure(
                f"{path}: the patch is in the unknown group {spec.group!r}.", "Add it to patches/groups.toml."
            )
        jinja = self._environment(path, spec, upstream)
        files: dict[str, bytes] = {}
        for edit in spec.edit:
            with templates.rendering(f"{edit.template or edit.file} for {path}"):
                if not jinja.compile_expression(f"({spec.when}) and ({edit.when})", undefined_to_none=False)():
                    continue
                template = jinja.get_template(edit.template) if edit.template else jinja.from_string(edit.text or "")
                text = template.render()
                anchor = jinja.from_string(edit.after or edit.before or edit.replace or "").render()
            files[edit.file] = _place(path, edit, files.get(edit.file) or current(edit.file), anchor, text)
        return files

    def _environment(self, path: Path, spec: GeneratedPatch, upstream: ReadFile) -> jinja2.Environment:
        def capture(file: str, pattern: str) -> str:
            found = re.findall(pattern, (upstream(file) or b"").decode(errors="replace"))
            if len(found) != 1:
                raise AnchorFailure(path, file, f"the pattern {pattern!r} matches {len(found)} times in {file}.")
            return str(found[0])

        filters: templates.Filters = {"cpp": cpp_literal, "cpp_comment": cpp_comment, "cell": markdown_cell}
        jinja = templates.environment(path.parent, {**filters, "capture": capture})
        jinja.globals.update(
            options=self.options(),
            own_options=self._options_of(spec) if spec.takes_options else [],
            groups=set(self.known_groups),
            facts={name: fact.value(upstream) for name, fact in (self._shared_facts() | spec.facts).items()},
        )
        return jinja


def _place(spec: Path, edit: Edit, old: bytes | None, anchor_text: str, new_text: str) -> bytes:
    if edit.create != (old is None):
        problem = "is to be created, but exists already" if edit.create else "is to be edited, but does not exist"
        raise AnchorFailure(spec, edit.file, f"{edit.file} {problem}.")
    if old is None:
        return new_text.encode()
    newline = b"\r\n" if old.partition(b"\n")[0].endswith(b"\r") else b"\n"
    anchor, new = (text.encode().replace(b"\n", newline) for text in (anchor_text, new_text))

    def only_place(text: bytes, begin: int = 0, end: int | None = None) -> int:
        if (count := old.count(text, begin, end)) != 1:
            found = f"matches {count} times in" if count else "is missing from"
            raise AnchorFailure(spec, edit.file, f"the anchor {text.decode()!r} {found} {edit.file}.")
        return old.index(text, begin, end)

    # A definition reaches from the text of `within` to the next closing brace at the start of a line.
    begin = only_place(edit.within.encode()) if edit.within else 0
    start = only_place(anchor, begin, old.find(b"\n}", begin) + 1 or None) if edit.within else only_place(anchor)
    if edit.replace:
        return old[:start] + new + old[start + len(anchor) :]
    at = old.rfind(b"\n", 0, start) + 1 if edit.before else old.find(b"\n", start + len(anchor) - 1) + 1 or len(old)
    return old[:at] + new + (newline if new and not new.endswith(b"\n") else b"") + old[at:]


def cpp_literal(value: bool | int | float | str | list[str]) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value!r}f" if isinstance(value, float) else str(value)
    if isinstance(value, list):
        return "{ " + ", ".join(map(cpp_literal, value)) + " }" if value else "{}"
    escaped = (
        f"\\{chr(byte)}" if chr(byte) in '"\\?' else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in value.encode()
    )
    return f'"{"".join(escaped)}"'


def cpp_comment(text: str) -> str:
    """One ASCII line that cannot continue onto the next."""
    return " ".join(text.split()).encode("ascii", "replace").decode().rstrip("\\ ")


def markdown_cell(text: object) -> str:
    return re.sub(r"([\\|<`*\[])", r"\\\1", " ".join(str(text).split()))
