"""Runs on disk. A run is a folder that grows as it is measured, so that nothing is lost when it stops."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.invocation import PROGRAM
from llama_suffix.core.project import Project
from llama_suffix.core.reading import load_json, parse_json, read_text
from llama_suffix.llama.client import Drafted

Kind = Literal["gate", "bench", "tune"]
Phase = Literal["cold", "warm"]
Line = TypeVar("Line", bound=BaseModel)

STALE = "stale"
OTHER_DEVICES = "The arms ran on different devices, which may be the whole difference between them."
UNGATED = "done without a passing gate"


class Sample(BaseModel):
    """One request."""

    attempt: int
    workload: str
    turn: int
    phase: Phase
    prompt_n: int
    prompt_ms: float
    decode_n: int
    decode_ms: float
    wall_ms: float
    drafted: int
    accepted: int
    reply_digest: str
    temperature: float = 0  # as the server reports it
    # Only the gate keeps replies, which answer our own prompts; a user's conversations stay out of the record.
    tokens: list[int] = Field(default_factory=list)
    text: str = ""


class Launch(BaseModel):
    """One server from start to stop. Its samples are stored apart, as they arrive."""

    attempt: int
    arm: str
    round: int
    void: str | None = None
    error: str | None = None
    build: str = ""
    devices: str = ""
    backend: list[str] = Field(default_factory=list)
    drafters: dict[str, Drafted] = Field(default_factory=dict)
    skipped: list[str] = Field(default_factory=list)
    judged: dict[str, str | None] = Field(default_factory=dict)  # a reply's digest, and what is wrong with it
    samples: list[Sample] = Field(default_factory=list, exclude=True)


class Subject(BaseModel):
    """Fingerprints of what was measured."""

    binary: str
    model: str
    flags: str


class Header(BaseModel):
    version: Literal[1] = 1
    kind: Kind
    started: datetime
    plan: str  # runs with the same plan continue each other
    subject: Subject
    series_hash: str | None
    facts: dict[str, str]
    finished: datetime | None = None
    outcome: str | None = None
    stale: str | None = None


@dataclass
class Run:
    folder: Path
    header: Header

    @classmethod
    def at(cls, folder: Path) -> "Run":
        return cls(folder, load_json(Header, folder / "run.json"))

    @classmethod
    def create(cls, project: Project, header: Header) -> "Run":
        taken = [int(found[0]) for path in runs_folder(project).glob("*") if (found := re.match(r"\d+", path.name))]
        run = cls(runs_folder(project) / f"{max(taken, default=0) + 1:04}-{header.kind}", header)
        run.update()
        return run

    @property
    def name(self) -> str:
        return self.folder.name

    def update(self, **changes: Any) -> None:
        self.header = self.header.model_copy(update=changes)
        write_atomic(self.folder / "run.json", self.header.model_dump_json(indent=2))

    def finish(self, outcome: str) -> None:
        self.update(finished=datetime.now(UTC), outcome=outcome)

    def append(self, line: Sample | Launch) -> None:
        path = self.folder / ("samples.jsonl" if isinstance(line, Sample) else "launches.jsonl")
        with path.open("a+b") as stream:
            if stream.tell():
                stream.seek(-1, 2)
                if stream.read(1) != b"\n":  # a killed command left half a line
                    stream.seek(0)
                    stream.truncate(stream.read().rfind(b"\n") + 1)
            stream.write(line.model_dump_json().encode() + b"\n")

    def attempts(self) -> list[Launch]:
        """Every launch that came to an end, including the discarded ones."""
        launches = {launch.attempt: launch for launch in self._lines(Launch, "launches.jsonl")}
        for sample in self._lines(Sample, "samples.jsonl"):
            if sample.attempt in launches:
                launches[sample.attempt].samples.append(sample)
        return list(launches.values())

    def next_attempt(self) -> int:
        lines: list[Sample | Launch] = [*self._lines(Sample, "samples.jsonl"), *self._lines(Launch, "launches.jsonl")]
        return max((line.attempt for line in lines), default=0) + 1

    def _lines(self, model: type[Line], name: str) -> Iterator[Line]:
        path = self.folder / name
        *whole, _torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
        for number, line in enumerate(whole, 1):
            try:
                yield model.model_validate_json(line)
            except ValidationError:
                raise Failure(f"{path}, line {number}, is damaged.", "Start a new run with --fresh.") from None


def runs_folder(project: Project) -> Path:
    return project.workspace.root / "runs"


def all_runs(project: Project, kind: Kind | None = None) -> list[Run]:
    """Newest first. A damaged run is left out, so that it cannot stop new runs."""
    runs = []
    for header in runs_folder(project).glob("*/run.json"):
        with suppress(Failure):
            runs.append(Run.at(header.parent))
    chosen = [run for run in runs if kind in (None, run.header.kind)]
    return sorted(chosen, key=lambda run: (run.header.started, run.name), reverse=True)


def find_run(project: Project, name: str) -> Run:
    """By its folder or a file in it, its name, its number, or a kind for the newest of that kind."""
    for folder in (Path(name), Path(name).parent, runs_folder(project) / name):
        if (folder / "run.json").is_file() and (Path(name).exists() or folder.name == name):
            return Run.at(folder.resolve())
    for run in all_runs(project):
        if (name == run.header.kind and run.header.finished) or name.zfill(4) == run.name.split("-")[0]:
            return run
    raise Failure(f"There is no run {name!r}.", f"List them with `{PROGRAM} runs`.")


def state_of(run: Run) -> str:
    return STALE if run.header.stale else run.header.outcome or "unfinished"


def latest_markdown(project: Project, kind: Literal["gate", "bench"], series_hash: str) -> str | None:
    """The newest finished report on a build of that series, without its title, for use in another document."""
    for run in all_runs(project, kind):
        report = run.folder / "report.md"
        if run.header.finished and run.header.series_hash == series_hash and report.exists():
            _title, _, body = read_text(report).partition("\n")
            return re.sub(r"(?m)^## (.*)", r"**\1**", body).strip() + "\n"
    return None


def stored_result(run: Run) -> object:
    path = run.folder / "result.json"
    if not run.header.finished or not path.exists():
        raise Failure(
            f"The run {run.name} is not finished.", f"Run the same `{PROGRAM} {run.header.kind}` again to go on."
        )
    return parse_json(read_text(path), path, "Measure again.")


OVERALL = "overall"
