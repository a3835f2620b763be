"""The series' own C++ tests of the recurrent memory, linked against a stage."""

import subprocess

import pytest

from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server_files import executable_name

from support.windows_programs import ON_WINDOWS, compile_source

NEEDS_IMPORT_LIBRARIES = pytest.mark.skipif(ON_WINDOWS, reason="a stage has no import libraries")


class SeriesTest:
    def __init__(self, project, server, name, folder):
        tree, self.stage = project.workspace.tree, server.parent
        flags = [f"-I{tree}/tests", f"-I{tree}/include", f"-I{tree}/ggml/include", f"-Wl,-rpath,{self.stage}"]
        libraries = [next(self.stage.glob(f"lib{each}.so*")) for each in ("llama", "ggml")]
        source = (tree / f"tests/test-recurrent-{name}.cpp").read_text()
        self.program = compile_source("c++", folder / executable_name(name), source, *flags, *libraries)

    def run(self, *arguments, **variables):
        """Returns its log."""
        argv, env = [self.program, *map(str, arguments)], bare_environment() | variables
        done = subprocess.run(argv, cwd=self.stage, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr[-500:]
        return done.stderr
