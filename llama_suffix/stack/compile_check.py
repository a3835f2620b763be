"""A clean merge often does not compile. This finds the patch at fault, and takes the user's corrections into it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from llama_suffix.core import console, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.settings import CMakeValue
from llama_suffix.series.branch import read_branch, read_commits, refuse_edits_to_generated, sorted_into_items
from llama_suffix.series.change import Change, describe, describe_one, series_base
from llama_suffix.series.compose import Series, compose
from llama_suffix.series.render import AnchorFailure, Templates
from llama_suffix.stack.merge import SeriesDoesNotFit
from llama_suffix.stack.steps import Progress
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
    """Compile what the patches touch and run their tests, with `tip` checked out. Returns the tests that passed."""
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
    writers = _writers_of(repo, base, tip, files[0], map(int, lines)) if lines else []
    last = repo.text("rev-list", "-1", f"{base}..{tip}", "--", *files) or tip
    return SeriesDoesNotFit(kind, writers[0] if writers else describe_one(repo, last), files, detail)


def _writers_of(repo: Repo, base: str, tip: str, file: str, lines: Iterable[int]) -> list[Change]:
    """The patches that wrote these lines of the file. Upstream's lines have none."""
    blamed = (repo.attempt("blame", "-l", "-s", f"{base}..{tip}", "--", file) or "").split("\n")
    commits = {blamed[line - 1][:40] for line in lines if 0 < line <= len(blamed)}
    return [change for commit, change in describe(repo, f"{base}..{tip}").items() if commit in commits]


def corrected_tip(repo: Repo, progress: Progress, templates: Templates) -> str:
    """Fold the edits and fixups in the work tree into the patches, and render the generated ones again."""
    base = progress.base
    repo.run("add", "--all")
    for name in repo.text("diff", "-z", "--cached", "--name-only", "--no-renames").split("\0")[:-1]:
        repo.run("commit", "--quiet", "--no-verify", "-m", f"fixup! {_patch_for_edit(repo, base, name)}", "--", name)
    before = read_commits(repo, base, progress.tip).values()
    changes = sorted_into_items(read_branch(repo, base, "HEAD", before), before, ())
    try:
        tip = compose(repo, base, Series(changes, templates))
    except AnchorFailure as error:
        patch = next(each for each in changes if each.template == error.template)
        raise SeriesDoesNotFit("missing anchor", patch, [error.file], f"  {error.cause}") from None
    refuse_edits_to_generated(repo, changes, before, f"{base}..{tip}")
    return tip


def _patch_for_edit(repo: Repo, base: str, name: str) -> str:
    """The last plain patch that touches the file, in the item or the series that wrote the edited lines."""
    hunks = re.findall(r"^@@ -(\d+)(?:,(\d+))?", repo.text("diff", "--cached", "--unified=0", "--", name), re.M)
    lines = [int(start) + offset for start, length in hunks for offset in range(int(length or 1) or 1)]
    owners = {each.item for each in _writers_of(repo, base, "HEAD", name, lines) if _is_plain(each)}
    if len(owners) > 1:
        raise Failure(
            f"The edits to {name} belong to several of the carried items and the series.",
            f"Commit each part with `git commit --fixup COMMIT` in {repo.path}, and continue.",
        )
    changes = describe(repo, f"{base}..HEAD")
    for commit in repo.lines("rev-list", f"{base}..HEAD", "--", name):
        if _is_plain(changes[commit]) and owners <= {changes[commit].item}:
            return commit
    raise Failure(
        f"{name} is edited, but no hand-written patch touches it.",
        f"If it holds generated code, edit templates/ and undo this edit; else commit it in {repo.path}.",
    )


def _is_plain(change: Change) -> bool:
    return bool(change.item) or not (change.template or change.subject.startswith(("fixup! ", "squash! ", "amend! ")))
