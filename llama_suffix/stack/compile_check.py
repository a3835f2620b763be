"""Compiles what the series touches and runs its tests, since a clean merge often does not compile."""

import json
import re
from pathlib import Path, PurePosixPath

from llama_suffix.core import console, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.settings import CMakeValue
from llama_suffix.series.change import describe_one, series_base
from llama_suffix.stack.corrections import writers_of
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild, CompileFailure, llama_options

TEST_SECONDS = 600
SCRIPT = Path(__file__).with_name("check.cmake")

_OPTIONS: dict[str, CMakeValue] = {
    "CMAKE_PROJECT_INCLUDE": SCRIPT.as_posix(),
    "LLAMA_BUILD_EXAMPLES": False,
    "CMAKE_EXPORT_COMPILE_COMMANDS": True,
    "CMAKE_DISABLE_PRECOMPILE_HEADERS": True,
    "CMAKE_CXX_FLAGS_RELEASE": "",  # unoptimised compiles quickest, and keeps assertions
}


def compile_check(project: Project, workspace: Workspace, base: str, tip: str) -> list[str]:
    """Check `tip`, which the workspace's tree has checked out. Returns the tests that passed."""
    repo = Repo(workspace.tree)
    sources = _sources(workspace.tree, repo.changed_files(base, tip, "--diff-filter=d"))
    # Only the series' new files are written to link by themselves. Carried ones are parsed like upstream's.
    added = [
        name for name in repo.changed_files(series_base(repo, base, tip), tip, "--diff-filter=A") if name in sources
    ]
    tests = [name for name in added if name.startswith("tests/test-") and not _needs_libllama(workspace.tree / name)]
    new = [name for name in added if name.startswith("common/")]
    lists = {"SUFFIX_TOUCHED": sources, "SUFFIX_NEW": new, "SUFFIX_TESTS": tests}

    tools = Toolchain.for_cpu(project)
    build = CMakeBuild(workspace, "check", tools)
    try:
        listed = {variable: ";".join(names) for variable, names in lists.items()}
        build.configure(workspace.tree, llama_options(project.pin) | _OPTIONS | listed)
        folder = build.folder
        known = _in_upstreams_build(workspace, folder)
        if unbuilt := [name for name in new + tests if name not in known]:
            raise CompileFailure(f"No CMakeLists.txt builds {', '.join(unbuilt)}.")
        if skipped := [name for name in sources if name not in known]:
            console.warn(f"Not checked, since the cpu profile does not compile them: {', '.join(skipped)}")
        objects = [known[name] for name in sources if name in known and name not in new + tests]
        targets = [*objects, *(["suffix-new"] if new else []), "suffix-check"]
        build.compile(targets)
    except CompileFailure as error:
        raise _blame(repo, base, tip, "compile error", error.cause, f"{error.cause}\n  Full log: {build.log}") from None

    for test in tests:
        program = folder / "check" / f"check-{PurePosixPath(test).stem}"
        try:
            process.run([program], cwd=folder, env=tools.env, timeout=TEST_SECONDS, guarded=True)
        except Failure as error:
            raise _blame(repo, base, tip, "failing test", test, f"  {test}: {error.cause}") from None
    return [PurePosixPath(test).stem for test in tests]


def _needs_libllama(test: Path) -> bool:
    """Such a test is only parsed, like upstream's own files: building the library would take minutes."""
    return b'#include "llama.h"' in test.read_bytes()


def _sources(tree: Path, changed: list[str]) -> list[str]:
    """The changed sources, and the source that belongs to each changed header."""
    names = {re.sub(r"\.(h|hpp)$", ".cpp", name) for name in changed}
    return sorted(name for name in names if name.endswith((".c", ".cpp")) and (tree / name).exists())


def _in_upstreams_build(workspace: Workspace, folder: Path) -> dict[str, str]:
    """Ninja's name for the object of each source that upstream's own targets compile."""
    tree = workspace.tree.resolve()
    entries = json.loads((folder / "compile_commands.json").read_bytes())
    objects = {}
    for entry in entries:
        source, output = Path(entry["file"]).resolve(), (folder / entry["output"]).resolve()
        target = output.relative_to(folder.resolve()).as_posix()
        if source.is_relative_to(tree) and not target.startswith(("CMakeFiles/suffix-", "CMakeFiles/check-")):
            objects[source.relative_to(tree).as_posix()] = target
    return objects


def _blame(repo: Repo, base: str, tip: str, kind: str, evidence: str, detail: str) -> SeriesDoesNotFit:
    """Name the file of ours that the evidence mentions first, and the patch that wrote the line, or else the last."""
    evidence = evidence.replace("\\", "/")
    changed = repo.changed_files(base, tip)
    files = sorted((name for name in changed if name in evidence), key=evidence.index)[:1] or changed
    lines = re.findall(rf"{re.escape(files[0])}[:(](\d+)", evidence)[:1] if files else []
    writers = writers_of(repo, base, tip, files[0], map(int, lines)) if lines else []
    last = repo.text("rev-list", "-1", f"{base}..{tip}", "--", *files) or tip
    return SeriesDoesNotFit(kind, writers[0] if writers else describe_one(repo, last), files, detail)
