"""Finding programs, their libraries and the work folder on a real Windows layout."""

import subprocess
import sys
from pathlib import Path

import pytest

from llama_suffix.core import process
from llama_suffix.core.project import Project, cache_dir
from llama_suffix.llama.environment import bare_environment
from llama_suffix.toolchain import libraries

pytestmark = [pytest.mark.windows, pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")]


def test_a_deep_project_works_in_one_short_folder_however_it_is_spelt(tmp_path):
    deep = tmp_path / ("A Folder With A Long Name " * 3).strip()
    deep.mkdir()
    work = Project.at(deep).workspace.root
    assert work.parent == cache_dir()
    assert Project.at(Path(str(deep).lower())).workspace.root == work


@pytest.mark.parametrize("name", ["cmake", "git", "ninja"])
def test_a_tool_is_found_without_its_extension_and_runs(name):
    program = process.find_program(name)
    assert program.name.lower() == f"{name}.exe"
    assert "." in process.run([program, "--version"]).stdout


def test_a_program_in_the_current_folder_is_not_taken_for_a_tool(tmp_path, monkeypatch):
    (tmp_path / "ninja.bat").write_text("@echo 0.0\n")
    monkeypatch.chdir(tmp_path)
    assert process.find_program("ninja").name.lower() == "ninja.exe"


def test_a_staged_program_runs_on_the_libraries_that_its_imports_name(tmp_path):
    home = Path(sys.base_prefix)
    python = [home / "python.exe"]
    closure = libraries.Closure(python, [home, home / "Library" / "bin"], "PE AMD64")
    interpreter = "python{}{}.dll".format(*sys.version_info)
    assert {interpreter, "vcruntime140.dll"} <= closure.files.keys()
    assert "kernel32.dll" in closure.from_system
    assert not any(name.startswith(("api-ms-", "ucrtbase")) for name in closure.files)
    draft = tmp_path / "stage"
    libraries.copy_into(draft, closure.files.values())
    argv = [draft / "python.exe", "--version"]
    assert subprocess.check_output(argv, env=bare_environment()).startswith(b"Python 3")


def test_a_folder_that_path_has_in_quotes_is_searched(tmp_path):
    (tmp_path / "a tool.cmd").touch()
    assert process.find_program("a tool", {"PATH": f'"{tmp_path}"'}) == tmp_path / "a tool.cmd"
