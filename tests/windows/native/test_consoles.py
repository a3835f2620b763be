"""Text and command lines on their way through Windows's code pages and parsers."""

import json
import os
import subprocess
import sys

import pytest

from llama_suffix.core import command_line
from llama_suffix.host import vendor_scripts

pytestmark = [pytest.mark.windows, pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")]

WORDS = [r"C:\Program Files (x86)\a.gguf", '{"a": "b c"}', "", "é中", r"\\host\share", 'x\\"y', "C:\\ends with\\"]


def test_a_path_that_the_code_page_lacks_is_printed_escaped(cli_argv, tmp_path):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*cli_argv, "init", "--folder", tmp_path / "é中"], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"\xe9\\u4e2d" in done.stdout


def test_a_program_reads_our_command_lines_as_we_do():
    line = command_line.join(WORDS)
    echo = subprocess.list2cmdline([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    assert json.loads(subprocess.check_output(f"{echo} {line}")) == command_line.split(line) == WORDS


def test_a_scripts_output_and_variables_survive_the_code_page(tmp_path):
    script = tmp_path / "é中 (x86) & more" / "vars.bat"
    script.parent.mkdir()
    script.with_name("greeting").write_text("für", encoding="oem")
    script.write_text('@type "%~dp0greeting"\n@set "Mixed_Case=%~dp0"\n@set "PATH=C:\\first;%PATH%"\n')
    captured = vendor_scripts.capture([script], os.environ | {"PATH": r'"C:\a (b)";C:\last'})
    assert captured.output.strip() == "für"
    assert captured.env["MIXED_CASE"] == f"{script.parent}\\"
    folders = captured.env["PATH"].split(";")
    assert (folders[0], *folders[-2:]) == (r"C:\first", r"C:\a (b)", r"C:\last")
