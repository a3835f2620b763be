"""Compiles small programs against the drafter's sources in the work tree, with no server build."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llama_suffix import console, process
from llama_suffix.build import cmake, toolchain
from llama_suffix.build.profile import load_profile
from llama_suffix.config import SourceKind
from llama_suffix.errors import Failure
from llama_suffix.files import digest, remove_tree, write_atomic
from llama_suffix.project import Project
from llama_suffix.series.sync import sync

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
    tools = toolchain.resolve(project, load_profile(project, "cpu"))
    env = cmake.environment(workspace, tools)
    folder, log = workspace.build_dir(name), workspace.logs / f"{name}.log"
    values = {**tools.options, "CMAKE_BUILD_TYPE": "Release", "TREE": workspace.tree.as_posix(), **(options or {})}
    stamp, wanted = folder / "configured", digest(str(sources), sorted(values.items()), tools.fingerprint)
    with workspace.lock():
        sync(project, kind)
        log.unlink(missing_ok=True)
        if not stamp.exists() or stamp.read_text() != wanted:
            console.note(f"Compiling {name} ...")
            remove_tree(folder)
            definitions = [f"-D{key}={value}" for key, value in values.items()]
            done = process.run(
                [tools.cmake, "-S", sources, "-B", folder, "-GNinja", *definitions], env=env, check=False
            )
            if done.returncode:
                raise Failure(f"Configuring {name} failed:\n{process.tail(done.stderr)}", "Run `invoke doctor`.")
            write_atomic(stamp, wanted)
        cmake.compile_targets(workspace, name, tools, ["all"], None, log)
    return Programs(folder, env)
