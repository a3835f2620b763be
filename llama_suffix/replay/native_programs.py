"""Compiles small programs against the drafter's sources in the work tree, with no server build."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core.project import Project
from llama_suffix.core.settings import SourceKind
from llama_suffix.series.sync import sync
from llama_suffix.toolchain import build_tools
from llama_suffix.toolchain.cmake import CMakeBuild
from llama_suffix.toolchain.profile import load_profile

REPLAY_SOURCES = Path(__file__).parent / "native"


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
    tools = build_tools.resolve(project, load_profile(project, "cpu"))
    build = CMakeBuild(workspace, name, tools)
    with workspace.lock():
        sync(project, kind)
        build.configure(sources, {"CMAKE_BUILD_TYPE": "Release", "TREE": workspace.tree.as_posix(), **(options or {})})
        build.compile(["all"], project.config.build.jobs)
    return Programs(build.folder, tools.env)
