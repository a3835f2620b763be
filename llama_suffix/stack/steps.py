"""The steps that a command asks for, and how far they have come."""

from typing import Annotated, Literal

from pydantic import Field

from llama_suffix.core.git import Repo
from llama_suffix.core.reading import Stored
from llama_suffix.core.settings import Pin
from llama_suffix.series.change import Change
from llama_suffix.upstream.source import Source

LOOSE_FILE = "diff"


class _Merged(Stored):
    commit: str
    loose: bool = False  # the commit only holds a diff in LOOSE_FILE, which is not known to apply anywhere
    contested: bool = False  # the user edited it, and its origin has changed or removed it
    wanted: bool = False  # the user chose it, although upstream or its origin has another version


class Pick(_Merged):
    """Add the commit as the next patch: merged, or rendered again if it is generated."""

    action: Literal["pick"] = "pick"

    @classmethod
    def of_diff(cls, repo: Repo, change: Change) -> "Pick":
        entry = f"100644 blob {repo.store(b''.join(change.diffs))}\t{LOOSE_FILE}\n"
        return cls(commit=change.commit(repo, repo.text("mktree", stdin=entry.encode()), None), loose=True)


class Replace(_Merged):
    """Replace the last patch by one that also has this commit's changes, and has its message."""

    action: Literal["replace"] = "replace"


class Drop(Stored):
    action: Literal["drop"] = "drop"
    commit: str


class MoveBase(Stored):
    """Start again from another commit of upstream, which becomes the pin."""

    action: Literal["move"] = "move"
    source: Source
    commit: str | None
    archive_sha256: str | None
    described: str | None = None

    @classmethod
    def to(cls, pin: Pin, source: Source) -> "MoveBase":
        return cls(source=source, commit=pin.commit, archive_sha256=pin.archive_sha256, described=pin.described)

    def pin_after(self, pin: Pin) -> Pin:
        return pin.model_copy(update=self.model_dump(exclude={"action", "source"}) | {"tag": self.source.tag})


Step = Pick | Replace | Drop | MoveBase


class Progress(Stored):
    base: str
    tip: str
    steps: list[Annotated[Step, Field(discriminator="action")]]  # those that are left
    moved: MoveBase | None = None
    conflicted: list[str] = Field(default_factory=list)  # the files in which the next step waits for the user
    disputed: int = 0  # how many steps wait for the user to choose between them and another version
    in_tree: bool = False  # the result is checked out, so that an edit there corrects it
    dropped: list[tuple[str | None, str]] = Field(default_factory=list)  # items and subjects
