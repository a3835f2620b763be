"""Compiles what the series touches and runs its tests, since a clean merge often does not compile."""

import json
import re
from pathlib import Path, PurePosixPath

from llama_suffix import console, process
from llama_suffix.build import cmake, toolchain
from llama_suffix.build.profile import load_profile
from llama_suffix.config import CMakeValue
from llama_suffix.errors import Failure
from llama_suffix.gitrepo import Repo
from llama_suffix.project import Project, Workspace
from llama_suffix.rebase.merge import Stopped

_BUILD = "check"
_TEST_SECONDS = 600
_OPTIONS: dict[str, CMakeValue] = {
    "CMAKE_PROJECT_INCLUDE": Path(__file__).with_name("check.cmake").as_posix(),
    "CMAKE_EXPORT_COMPILE_COMMANDS": True,
    "CMAKE_DISABLE_PRECOMPILE_HEADERS": True,
    "CMAKE_CXX_FLAGS_RELEASE": "",  # unoptimised compiles quickest, and keeps assertions
}


def compile_check(project: Project, workspace: Workspace, base: str, tip: str) -> list[str]:
    """Check `tip`, which the workspace's tree has checked out. Returns the tests that passed."""
    repo = Repo(workspace.tree)
    sources = _sources(workspace.tree, repo.changed_files(base, tip, "--diff-filter=d"))
    added = [name for name in repo.changed_files(base, tip, "--diff-filter=A") if name in sources]
    tests = [name for name in added if name.startswith("tests/test-")]
    new = [name for name in added if name.startswith("common/")]
    lists = {"SUFFIX_TOUCHED": sources, "SUFFIX_NEW": new, "SUFFIX_TESTS": tests}

    tools = toolchain.resolve(project, load_profile(project, "cpu"))
    options = cmake.options_for(project.pin, tools.options, _OPTIONS, {k: ";".join(v) for k, v in lists.items()})
    log = workspace.logs / "check.log"
    log.unlink(missing_ok=True)
    try:
        folder = cmake.configure(workspace, _BUILD, tools, options, log)
        known = _in_upstreams_build(workspace, folder)
        if unbuilt := [name for name in new + tests if name not in known]:
            raise cmake.CompileFailure(f"No CMakeLists.txt builds {', '.join(unbuilt)}.")
        if skipped := [name for name in sources if name not in known]:
            console.warn(f"Not checked, since the cpu profile does not compile them: {', '.join(skipped)}")
        objects = [known[name] for name in sources if name in known and name not in new + tests]
        targets = [*objects, *(["suffix-new"] if new else []), "suffix-check"]
        cmake.compile_targets(workspace, _BUILD, tools, targets, project.config.build.jobs, log)
    except cmake.CompileFailure as error:
        raise _blame(repo, base, tip, "compile error", error.cause, f"{error.cause}\n  Full log: {log}") from None

    for test in tests:
        program = folder / "check" / f"check-{PurePosixPath(test).stem}"
        try:
            process.run([program], cwd=folder, env=tools.env, timeout=_TEST_SECONDS, guarded=True)
        except Failure as error:
            raise _blame(repo, base, tip, "failing test", test, f"  {test}: {error.cause}") from None
    return [PurePosixPath(test).stem for test in tests]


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


def _blame(repo: Repo, base: str, tip: str, kind: str, evidence: str, detail: str) -> Stopped:
    """Name the file of ours that the evidence mentions first, and the last patch that touches it."""
    evidence = evidence.replace("\\", "/")
    changed = repo.changed_files(base, tip)
    files = sorted((name for name in changed if name in evidence), key=evidence.index)[:1] or changed
    patch = repo.text("log", "-1", "--format=%s", f"{base}..{tip}", "--", *files)
    return Stopped(kind, patch, files, detail)
