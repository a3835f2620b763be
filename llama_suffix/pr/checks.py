"""What a branch must pass: the rules of upstream's CONTRIBUTING.md, AGENTS.md, .editorconfig and .clang-format, and
its tests. A check that passed is kept under all that decides its result, and is not run again.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import editorconfig
from pydantic import Field

from llama_suffix.core import console, fingerprints, process
from llama_suffix.core.errors import Failure
from llama_suffix.core.files import write_atomic
from llama_suffix.core.git import GitFailure, Repo
from llama_suffix.core.project import Project, Workspace
from llama_suffix.core.reading import Stored, load_json, read_text
from llama_suffix.core.settings import CMakeOptions
from llama_suffix.series.change import GENERATED_TRAILER, series_base
from llama_suffix.series.patch_folder import Group
from llama_suffix.stack import compile_check
from llama_suffix.toolchain import cmake
from llama_suffix.toolchain.build_tools import Toolchain

_TRACES = ("llama-suffix", "llama_suffix", "fork.toml", GENERATED_TRAILER)
_NEWEST_CLANG_FORMAT, _OLDEST_CLANG_FORMAT = 30, 16

_CHECKERS = (__file__, cmake.__file__, compile_check.__file__, compile_check.SCRIPT)
_REGISTERED = re.compile(r'^\s*add_test\((?:\[=*\[|")?([^\s\]"]+)\S* "([^"]+)"', re.M)
_CORRECT = "No branch was changed. Correct the patches in the work tree or templates/, export, and try again."


@dataclass(frozen=True)
class StackedBranch:
    group: Group
    branch: str
    parent: str  # the tip of the branch below, or upstream's commit
    tip: str  # the series' own commits, of which the branch takes only the tree


def message_problems(message: str) -> list[str]:
    rules = {
        "the subject must read `module : title`": re.match(r"[\w./,+-]+(?:, [\w./+-]+)* : \S", message),
        "a blank line must follow the subject": not "".join(message.split("\n")[1:2]),
        "it must be ASCII": message.isascii(),
        "upstream wants `Assisted-by:`, not `Co-authored-by:`": "co-authored-by:" not in message.lower(),
    }
    return [rule for rule, holds in rules.items() if not holds]


def code_problems(repo: Repo, base: str, tip: str, clang_format: Path | None) -> list[str]:
    """`tip` must be checked out."""
    problems = []
    for name in repo.changed_files(base, tip):
        diff = repo.text("diff", "--unified=0", "--output-indicator-new=>", base, tip, "--", name)
        for line in (line[1:] for line in diff.split("\n") if line.startswith(">")):
            if not line.isascii():
                problems.append(f"{name}: not ASCII: {line.strip()}")
            if any(trace in line for trace in _TRACES):
                problems.append(f"{name}: mentions this tool: {line.strip()}")
    try:
        repo.run("-c", "core.whitespace=tab-in-indent", "diff", "--check", base, tip)
    except GitFailure as error:
        problems += [line for line in error.output.splitlines() if not line.startswith("+")]
    for name in repo.changed_files(base, tip, "--diff-filter=A"):
        # git has checked the other rules of .editorconfig: LF, spaces for indenting, and none at a line's end.
        needs_newline = editorconfig.get_properties(str((repo.path / name).resolve())).get("insert_final_newline")
        if needs_newline == "true" and (repo.path / name).read_bytes()[-1:] not in (b"", b"\n"):
            problems.append(f"{name}: breaks insert_final_newline of .editorconfig")
        if clang_format and name.endswith((".c", ".cpp", ".h", ".hpp")):
            done = process.run([clang_format, "--dry-run", "--Werror", name], cwd=repo.path, check=False)
            problems += done.stderr.splitlines()[:1] if done.returncode else []
    return problems


def require_flags(repo: Repo, stacked: StackedBranch) -> None:
    """The fact sheet's command must not use what only a later branch has."""
    flags = stacked.group.flags or ""
    types = [name for names in re.findall(r"--spec-type\s+(\S+)", flags) for name in names.split(",")]
    for word in re.findall(r"(?<!\S)--?[a-z][\w-]*", flags) + types:
        if repo.attempt("grep", "--quiet", "--fixed-strings", "-e", f'"{word}"', stacked.tip, "--", "common") is None:
            raise Failure(
                f"The flags of the group {stacked.group.name} name {word}, which {stacked.branch} does not have.",
                "No branch was changed. Correct `flags` in patches/groups.toml.",
            )


def find_clang_format(tree: Path) -> Path | None:
    """One that can read upstream's .clang-format, which older versions cannot."""
    versioned = (f"clang-format-{version}" for version in range(_NEWEST_CLANG_FORMAT, _OLDEST_CLANG_FORMAT - 1, -1))
    for program in filter(None, map(process.find_program, ("clang-format", *versioned))):
        if process.run([program, "--dump-config"], cwd=tree, check=False).returncode == 0:
            return program
    return None


class Passed(Stored):
    tests: list[str] = Field(default_factory=list)
    fail_without: list[str] = Field(default_factory=list)  # those that fail without the rest of the branch
    targets: list[str] = Field(default_factory=list)  # the programs that the tests need, with those of their fixtures


class Checks:
    def __init__(self, project: Project, temporary: Workspace, base: str) -> None:
        self.project, self.workspace, self.base, self.repo = project, temporary, base, Repo(temporary.tree)
        self._tools = Toolchain.for_cpu(project)
        # The cpu profile's options, so that ccache has the objects that the branch shares with a build.
        system: CMakeOptions = {"LLAMA_OPENSSL": project.config.build.https}
        if sys.platform == "win32":  # upstream leaves out its model fixture where it makes DLLs
            system = {"BUILD_SHARED_LIBS": False, "GGML_BACKEND_DL": False}
        self._options = system | self._tools.profile.cmake | {"LLAMA_BUILD_TESTS": True}

    @cached_property
    def clang_format(self) -> Path | None:
        self.repo.attempt("restore", f"--source={self.base}", "--", ".clang-format")  # nothing is checked out yet
        if not (found := find_clang_format(self.workspace.tree)):
            console.warn("Formatting is not checked: no clang-format on PATH can read upstream's .clang-format.")
        return found

    def rules(self, branch: str, tip: str) -> None:
        def check() -> Passed:
            if problems := code_problems(self.repo, self.base, tip, self.clang_format):
                raise Failure("\n  ".join([f"{branch} would break upstream's rules:", *problems]), _CORRECT)
            return Passed()

        self._once(f"the form of {branch}", tip, check, self.clang_format and fingerprints.stamp(self.clang_format))

    def compiles(self, branch: str, tip: str) -> Passed:
        def check() -> Passed:
            tests = compile_check.compile_check(self.project, self.workspace, self.base, tip)
            return Passed(tests=tests, targets=tests)

        carried = self.repo.tree_of(series_base(self.repo, self.base, tip))  # whose tests are not run
        return self._once(f"that {branch} compiles", tip, check, carried, self._tools.fingerprint, self._options)

    def tests(self, stacked: StackedBranch) -> Passed:
        """Upstream's own build runs the branch's tests that the quick check cannot, and all those of a fix."""
        quick, is_fix = self.compiles(stacked.branch, stacked.tip), stacked.group.fix
        changed = self.repo.changed_files(stacked.parent, stacked.tip, "--diff-filter=d")
        own = [PurePosixPath(name).stem for name in changed if re.fullmatch(r"tests/test-[^/]+\.c(pp)?", name)]
        if is_fix and not own:
            raise Failure(f"{stacked.branch} is a fix, and upstream wants a test with every fix.", _CORRECT)
        if not (programs := [name for name in own if is_fix or name not in quick.tests]):
            return quick
        inputs = programs, is_fix, self.repo.tree_of(stacked.parent), self._tools.fingerprint, self._options
        full = self._once(f"the tests of {stacked.branch}", stacked.tip, lambda: self._ctest(stacked, programs), inputs)
        tests, targets = sorted({*quick.tests, *full.tests}), sorted({*quick.targets, *full.targets})
        return Passed(tests=tests, fail_without=full.fail_without, targets=targets)

    def _once(self, what: str, tip: str, check: Callable[[], Passed], *inputs: object) -> Passed:
        trees = [self.repo.tree_of(commit) for commit in (self.base, tip)]
        key = fingerprints.of_values(trees, inputs, [fingerprints.of_file(Path(each)) for each in _CHECKERS])
        record = self.project.workspace.pull_requests / ".passed" / f"{key[:32]}.json"
        if record.exists():
            return load_json(Passed, record)
        console.note(f"Checking {what} ...")
        self.repo.run("checkout", "--quiet", "--force", "--detach", tip)
        passed = check()
        write_atomic(record, passed.model_dump_json())
        return passed

    def _ctest(self, stacked: StackedBranch, programs: list[str]) -> Passed:
        tools, build = self._tools, cmake.CMakeBuild(self.workspace, "cpu", self._tools)
        build.configure(self.workspace.tree, cmake.llama_options(self.project.pin) | self._options, again=True)

        def ctest(tests: Sequence[str], *options: str) -> tuple[bool, str]:
            chosen = ["-R", f"^({'|'.join(tests)})$", "--timeout", str(compile_check.TEST_SECONDS)]
            argv: process.Argv = [tools.program("cmake").with_stem("ctest"), *chosen, *options]
            done = process.run(argv, cwd=build.folder, env=tools.env, check=False, guarded=True)
            return done.returncode == 0, done.stdout

        program_of = _registered_programs(build.folder)
        if unknown := [name for name in programs if name not in program_of.values()]:
            raise Failure(f"tests/CMakeLists.txt of {stacked.branch} does not run {', '.join(unknown)}.", _CORRECT)
        tests = [test for test, program in program_of.items() if program in programs]
        with_fixtures = [each["name"] for each in json.loads(ctest(tests, "--show-only=json-v1")[1])["tests"]]
        targets = sorted({program_of[test] for test in with_fixtures if test in program_of})
        build.compile(targets)
        passed, output = ctest(tests, "--output-on-failure")
        if not passed:
            raise Failure(f"A test of {stacked.branch} fails:\n{process.tail(output, 40)}", _CORRECT)
        if not stacked.group.fix:
            return Passed(tests=tests, targets=targets)

        console.note("Checking that a test fails without the fix ...")
        fix = [name for name in self.repo.changed_files(stacked.parent, stacked.tip) if not name.startswith("tests/")]
        if fix:
            self.repo.run("restore", f"--source={stacked.parent}", "--staged", "--worktree", "--", *fix)
        build.compile(programs)
        # The fixtures have run, and one that failed now would be taken for the test.
        if failing := [test for test in tests if not ctest([test], "--fixture-exclude-any", ".*")[0]]:
            return Passed(tests=tests, fail_without=failing, targets=targets)
        raise Failure(
            f"{stacked.branch} is a fix, but without the fix its tests still pass: {', '.join(tests)}.",
            "No branch was changed. If upstream has fixed the fault, drop the patch. Otherwise correct the test.",
        )


def _registered_programs(folder: Path) -> dict[str, str]:
    """The target that each test starts. ctest itself names only programs that are built already."""
    script = folder / "tests" / "CTestTestfile.cmake"
    commands = _REGISTERED.findall(read_text(script)) if script.exists() else []
    return {test: Path(program).stem for test, program in commands if Path(program).is_relative_to(folder)}
