"""Runs on disk. A run is a folder that grows as it is measured, so that nothing is lost when it stops."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.hints import Invocation, typed
from llama_suffix.core.project import Project
from llama_suffix.core.reading import StoredFile, read_text
from llama_suffix.llama.client import Drafted
from llama_suffix.setups import Setup

Kind = Literal["gate", "bench", "tune"]
Phase = Literal["cold", "warm"]
Outcome = Literal["pass", "fail", "inconclusive", "done", "ungated", "improved", "nothing better", "failed"]
LogEnd = tuple[int, str]  # how many conversations a log had, and a fingerprint of the requests taken from them
Line = TypeVar("Line", bound=BaseModel)

HEADER, RESULT = "run.json", "result.json"
OVERALL = "overall"
WORTH_WAITING = timedelta(days=2)  # after that, unfinished work gives way to newer releases and requests
STALE, UNFINISHED, UNREADABLE = "stale", "unfinished", "unreadable"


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
    replies: dict[str, list[int]] = Field(default_factory=dict)  # greedy and untimed, to our own prompts
    faults: dict[str, list[str]] = Field(default_factory=dict)  # what it found in those of each other arm
    seconds: float = 0
    samples: list[Sample] = Field(default_factory=list, exclude=True)
    requests: int = 1  # it has at least so many samples


class Subject(BaseModel):
    """Fingerprints of what was measured."""

    binary: str
    model: str
    flags: str


class Run(StoredFile):
    format_name: ClassVar[str] = "run"
    version: Literal[2] = 2
    kind: Kind
    started: AwareDatetime
    plan: str  # runs with the same plan continue each other
    subject: Subject
    pin: str | None  # the project's at the time, where that is known
    series_hash: str | None
    facts: dict[str, str]
    release: str | None = None  # the tag of the official release that it measures
    search: str | None = None  # if it seeks that server's best flags, a fingerprint of what they are for
    log_ends: list[LogEnd] = Field(default_factory=list)
    invocation: Invocation | None = None  # of the command that last worked on it
    finished: AwareDatetime | None = None
    outcome: Outcome | None = None

    @property
    def name(self) -> str:
        return self.folder.name

    def command(self, **changes: object) -> str:
        """The one that goes on with this run, as far as that was noted."""
        noted = self.invocation or Invocation(self.kind, {})
        return typed(noted.name, **{**noted.flags, "fresh": False, "json": False, **changes})

    def is_of(self, setup: Setup) -> bool:
        return self.subject.model == setup.facts.fingerprint and self.subject.flags in setup.identities()

    def state(self, project: Project) -> str:
        """A gate says nothing about another pin, however the pin came to move."""
        if self.kind == "gate" and self.pin not in (None, project.pin.name):
            return STALE
        return "done without a passing gate" if self.outcome == "ungated" else self.outcome or UNFINISHED

    def finish(self, outcome: Outcome) -> None:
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
        if any(len(each.samples) < each.requests for each in launches.values() if not (each.void or each.error)):
            raise Failure(f"The run {self.name} has lost some of its samples.", self._start_anew)
        return list(launches.values())

    @property
    def _start_anew(self) -> str:
        return f"Start a new run with `{self.command(fresh=True)}`."

    def last_round(self) -> int:
        return max((launch.round for launch in self.attempts()), default=0)

    def last_attempt(self) -> int:
        lines: list[Sample | Launch] = [*self._lines(Sample, "samples.jsonl"), *self._lines(Launch, "launches.jsonl")]
        return max((line.attempt for line in lines), default=0)

    def _lines(self, model: type[Line], name: str) -> list[Line]:
        path = self.folder / name
        *whole, _torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
        try:
            return [model.model_validate_json(line) for line in whole]
        except ValidationError:
            raise Failure(f"{path} is damaged.", self._start_anew) from None


def runs_folder(project: Project) -> Path:
    return project.workspace.root / "runs"


def new_folder(project: Project, kind: Kind) -> Path:
    return runs_folder(project) / f"{max(map(_number, runs_folder(project).glob('*')), default=0) + 1:04}-{kind}"


def run_folders(project: Project) -> dict[Path, Run | None]:
    """Newest first, with None for a run whose header cannot be read."""
    runs: dict[Path, Run | None] = {}
    for folder in sorted(runs_folder(project).glob("*/"), key=_number, reverse=True):
        if re.fullmatch(r"\d+-(gate|bench|tune)", folder.name) or (folder / HEADER).exists():
            try:
                runs[folder] = Run.at(folder / HEADER)
            except Failure:
                runs[folder] = None
    return runs


def all_runs(project: Project, kind: Kind | None = None) -> list[Run]:
    """Those that can be read, newest first."""
    return [run for run in run_folders(project).values() if run and kind in (None, run.kind)]


def note_pin(project: Project) -> None:
    """Before the pin moves, tie to it the gates for which an earlier release noted none."""
    for run in all_runs(project, "gate"):
        if run.pin is None:
            run.update(pin=project.pin.name)


def unreadable_after(project: Project, run: Run) -> Path | None:
    """A run of its kind that cannot be read and may contradict it, since it was started or continued later."""
    for folder, other in run_folders(project).items():
        is_later = _number(folder) > _number(run.folder) or _measured_at(folder) > _measured_at(run.folder)
        if is_later and not other and folder.name.endswith(run.kind):
            return folder
    return None


def find_run(project: Project, name: str) -> Run:
    """By its folder or a file in it, its name, its number, or a kind for the newest of that kind."""
    for folder in (Path(name), Path(name).parent):
        if (folder / HEADER).is_file() and Path(name).exists():
            return Run.at(folder.resolve() / HEADER)
    for folder, run in run_folders(project).items():
        is_of_kind = name == run.kind and run.finished if run else folder.name.endswith(f"-{name}")
        if is_of_kind or name == folder.name or name.zfill(4) == folder.name.split("-")[0]:
            return Run.at(folder / HEADER)
    raise Failure(f"There is no run {name!r}.", f"List them with `{PROGRAM} runs`.")


def latest_markdown(project: Project, kind: Kind, series_hash: str) -> str | None:
    """The newest finished report on a build of that series, without its title, for use in another document."""
    run = next((e for e in all_runs(project, kind) if e.finished and e.series_hash == series_hash), None)
    if not run or unreadable_after(project, run) or not (run.folder / "report.md").exists():
        return None
    _title, _, body = read_text(run.folder / "report.md").partition("\n")
    body = re.sub(r"(?m)^next: .*\n+", "", body)
    return re.sub(r"(?m)^## (.*)", r"**\1**", body).strip() + "\n"


def _number(folder: Path) -> int:
    return int(found[0]) if (found := re.match(r"\d+", folder.name)) else 0


def _measured_at(folder: Path) -> float:
    return max((path.stat().st_mtime for path in folder.glob("launches.jsonl")), default=0)
