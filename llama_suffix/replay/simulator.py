"""Compiles the replay program against the drafter's sources in the work tree, with no server build, and runs it."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import tiktoken

from llama_suffix.chats.conversations import LogSummary, read_conversations
from llama_suffix.core import process
from llama_suffix.core.files import scratch_folder
from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.replay.cost_profiles import CostProfile
from llama_suffix.replay.trace import MAX_TOKENS, Trace, load_tokenizer
from llama_suffix.series.sync import sync
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild

Policy = Literal["cost", "fixed"]
Drafter = Literal["baseline", "ngram-mod", "tuned-stock", "suffix"]
REPLAY_SOURCES = Path(__file__).parent / "native"


@dataclass(frozen=True, kw_only=True)
class Conditions:
    seed: int = 1
    slots: int = 1  # so many clients each take the next conversation
    policy: Policy = "cost"
    cache: bool = True  # of earlier replies
    suffix_window: int | None = None  # None: the server's default
    head_percent: int | None = None  # of MTP's short head; None: the server's default
    noise: float = 0.08  # the spread of the step times that the drafter sees, as between runs of a real server
    stall_ms: float = 0  # added to the first batch of each size
    misled: bool = False  # MTP's wrong guesses are the ones that copying would make too
    overconfident: bool = False  # MTP reports the cube root of its true chance
    rehearsed: bool = False  # the server has already done the same work in other words


@dataclass(frozen=True)
class Simulation:
    request_ms: list[float]  # the requests of a step share its time
    steps: int
    passes: int  # over the weights
    switches: int  # passes of another shape than the one before
    flags: str  # of tuned stock
    statistics: dict[str, Any] | None

    @property
    def total_ms(self) -> float:
        return sum(self.request_ms)


@dataclass(frozen=True)
class Programs:
    folder: Path
    env: dict[str, str]

    def path(self, name: str) -> Path:
        return self.folder / (f"{name}.exe" if sys.platform == "win32" else name)


def compile_against_tree(
    project: Project, name: str, sources: Path, options: Mapping[str, str] | None = None, kind: SourceKind | None = None
) -> Programs:
    """Build the CMake project in `sources`, which finds the work tree in its variable TREE."""
    workspace = project.workspace
    tools = Toolchain.for_cpu(project)
    build = CMakeBuild(workspace, name, tools)
    with workspace.lock():
        sync(project, kind)
        build.configure(sources, {"CMAKE_BUILD_TYPE": "Release", "TREE": workspace.tree.as_posix(), **(options or {})})
        build.compile(["all"])
    return Programs(build.folder, tools.env)


class Simulator:
    def __init__(self, project: Project, kind: SourceKind | None = None) -> None:
        self._tree = project.workspace.tree
        self.programs = compile_against_tree(project, "replay", REPLAY_SOURCES, kind=kind)

    @cached_property
    def tokenizer(self) -> tiktoken.Encoding:
        return load_tokenizer(self._tree)

    def read(self, log: Path, summary: LogSummary | None = None, limit: int = MAX_TOKENS) -> Trace:
        summary = summary or LogSummary(log.name)
        trace = Trace.of(read_conversations(log, summary), self.tokenizer, log, limit)
        summary.check_text()  # the reader does so at the log's end, which the limit may come before
        return trace

    def run(self, trace: Trace, drafter: Drafter, profile: CostProfile, conditions: Conditions) -> Simulation:
        unset_is_negative = asdict(conditions) | {"window": profile.rollback_window}
        settings = {
            **{key: value or 0 for key, value in profile.model_dump(exclude={"what"}).items()},
            **{key: -1 if value is None else value for key, value in unset_is_negative.items()},
            "drafter": drafter,
            "verify_ms": ",".join(f"{size}:{ms}" for size, ms in profile.verify_ms.items()),
        }
        arguments = [f"{key}={int(value) if isinstance(value, bool) else value}" for key, value in settings.items()]
        with scratch_folder() as folder:
            trace.write(folder / "trace")  # a relative name, since a C++ main() on Windows cannot be given every path
            done = process.run([self.programs.path("replay"), "trace", *arguments], cwd=folder, env=self.programs.env)
        return Simulation(**json.loads(done.stdout))
