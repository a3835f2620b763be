"""Declaring the flags of commands, and checking their values."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import typed

if TYPE_CHECKING:
    from llama_suffix.core.project import Project
    from llama_suffix.core.settings import SourceKind
    from llama_suffix.stack.transaction import Transaction

Choice = TypeVar("Choice", bound=str)

REQUIRED = inspect.Parameter.empty  # as a default, it makes the flag a positional argument

_SHOWN_LENGTH = 40
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "and below"}


def flag(help: str, default: object = None, *, repeatable: bool = False, optional: bool = False) -> Any:
    """Declares a flag, as the default of a command's parameter or of a field in a dataclass of shared flags.

    An `optional` one is True when it is given with no value.
    """
    return field(default=default, metadata={"help": help, "repeatable": repeatable, "optional": optional})


@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    source: str | None = flag("git or archive. By default git, and the archive where git cannot be reached.")
    mirror: str | None = flag("A mirror's URL or a local clone to use in place of upstream's git.")

    @property
    def kind(self) -> "SourceKind | None":
        kinds: tuple[SourceKind, ...] = ("git", "archive")
        return None if self.source is None else one_of("--source", self.source, kinds)

    def project(self) -> "Project":
        return find_project().with_mirror(self.mirror)


@dataclass(frozen=True, kw_only=True)
class StopFlags:
    """For the commands that merge patches, and may stop for the user."""

    continue_: bool = flag("Continue after a conflict, a compile error or an interruption.", False)
    skip: bool = flag("Continue without the patches that it stopped at.", False)
    abort: bool = flag("Give up after a stop, and restore everything.", False)
    check: bool = flag("With --no-check, the result is not compiled.", True)

    @property
    def count(self) -> int:
        return self.continue_ + self.skip + self.abort

    @property
    def going(self) -> Literal["continue", "skip"]:
        return "skip" if self.skip else "continue"

    def ending(self, project: "Project", command: str, kind: "type[Transaction]") -> str | None:
        """Where these flags end the stopped command and leave nothing to merge, it is ended. Returns what to say."""
        if self.count and project.journal.is_unfinished and project.workspace.stopped_command() == command:
            with project.locked():
                return "The interrupted command was already writing its result, which is now complete."
        if self.abort:
            with kind.stopped(project, command) as transaction:
                transaction.abort()
            return f"The {command} is aborted, and the pin and the patches are as they were."
        return None


def describe_written(root: Path, paths: Sequence[Path]) -> list[str]:
    return [f"{'wrote' if path.exists() else 'removed'} {path.relative_to(root).as_posix()}" for path in sorted(paths)]


def hint_after_a_change() -> str:
    from llama_suffix.build.stage import flags_to_rebuild

    project = find_project()
    build = typed("build", **flags_to_rebuild(project.workspace, project.pin.name))
    return f"next: Run `{build} gate`, then commit the changed files."


def find_project() -> "Project":
    from llama_suffix.core.project import Project

    return Project.find()


def one_of(name: str, value: str, choices: Sequence[Choice]) -> Choice:
    for choice in choices:
        if choice == value:
            return choice
    raise _refusal(name, value, f"Use one of: {', '.join(choices)}.")


def number(name: str, value: str | None, allowed: Any) -> Any:
    """`allowed` is an annotated int or float, so that a flag and its setting share one range."""
    if value is None:
        return None
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(allowed)
    try:
        return adapter.validate_python(value)
    except ValidationError:
        schema = adapter.json_schema()
    bounds = " ".join(f"{words} {schema[key]}" for key, words in _BOUNDS.items() if key in schema)
    raise _refusal(name, value, f"Give a {'whole ' * (schema['type'] == 'integer')}number {bounds}.")


def between(least: int, most: int) -> Any:
    """The range of a whole number that is no setting."""
    from pydantic import conint

    return conint(ge=least, le=most)


def _refusal(name: str, value: str, advice: str) -> Failure:
    shown = value if len(value) <= _SHOWN_LENGTH else f"{value[:_SHOWN_LENGTH]}..."
    return Failure(f"{name} cannot be {shown!r}. {advice}", "Correct the flag, and run the command again.")
