import signal
import subprocess
import sys

import pytest
from invoke.program import Program

from llama_suffix.core import console
from llama_suffix.tasks import collection
from llama_suffix.tasks.line import begin_line

from support.hints import faults_in_hints


@pytest.fixture
def cli(capsys, monkeypatch):
    """As the usual one, but in this process, since these tests run some 150 commands."""

    def run(folder, *args, expect=0):
        code, argv = 0, ["invoke", *map(str, args)]
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(sys, "argv", argv)
            patch.setattr(signal, "signal", lambda *_: None)
            patch.setattr(console.out, "quiet", False)
            try:
                Program(namespace=collection()).run(argv)
            except SystemExit as stop:
                code = stop.code
            finally:
                begin_line.cache_clear()
        done = subprocess.CompletedProcess(argv, code, *capsys.readouterr())
        assert not faults_in_hints(done.stdout + done.stderr)
        assert code == expect, done.stdout + done.stderr
        return done

    return run
