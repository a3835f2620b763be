import os
import subprocess
import sys
from pathlib import Path

import pytest

from llama_suffix.core.project import Project

from support.hints import commands_in, faults_in_hints
from support.miniature import Miniature, git

pytest.register_assert_rewrite("support.back_ends")

CHECKOUT = Path(__file__).resolve().parent.parent
NAMED_SERVER = os.environ.get("LLAMA_SUFFIX_TEST_SERVER")

# The tests start Python hundreds of times. It should not compile the package, or start numpy's threads, each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if not {mark.name for mark in item.iter_markers()} & {"real", "slow", "thorough", "wine"}:
            item.add_marker("quick")
        if item.get_closest_marker("quick") and {"staged_server", "served_project", "tested"} & set(item.fixturenames):
            raise pytest.UsageError(f"{item.nodeid} needs llama.cpp, so it must be marked `real` and not `quick`.")


@pytest.fixture(scope="session")
def checkout():
    return Project.at(CHECKOUT)


@pytest.fixture(scope="session")
def tested(checkout):
    from support.tested import moved_to_tested

    return moved_to_tested(checkout)


@pytest.fixture(scope="session")
def tiny_model():
    from llama_suffix.llama.tiny_model import tiny_model

    return tiny_model()


def server_of(project):
    if NAMED_SERVER:
        return Path(NAMED_SERVER)
    from llama_suffix.build.pipeline import build

    return build(project, profile="cpu").server


@pytest.fixture(scope="session")
def staged_server(checkout):
    """The real patched server: the one that LLAMA_SUFFIX_TEST_SERVER names, else this checkout's cpu stage."""
    return server_of(checkout)


@pytest.fixture(scope="module", params=["checkout"] if NAMED_SERVER else ["checkout", "tested"])
def served_project(request):
    """A test that uses this runs at the pin, and at the newest commit that the series is tested on."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def either_server(served_project):
    return server_of(served_project)


@pytest.fixture
def cli_argv():
    return [sys.executable, "-c", "from llama_suffix.cli import main; main()"]


@pytest.fixture
def cli(cli_argv):
    """Runs `llama-suffix ARGS` in a folder, as a user would, and requires the exit code `expect`."""

    def run(folder, *args, expect=0, env=None):
        argv = [*cli_argv, *map(str, args)]
        done = subprocess.run(
            argv,
            cwd=folder,
            env=os.environ | (env or {}),
            input="",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert not faults_in_hints(done.stdout + done.stderr)
        assert expect is None or done.returncode == expect, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def follow(cli):
    """Runs, as printed, the first command of a message that has `words` in it. The message may be a finished `cli`."""

    def run(folder, message, words="", **options):
        text = message if isinstance(message, str) else message.stdout + message.stderr
        found = [argv for argv in commands_in(text) if words in " ".join(argv)]
        assert found, text
        return git(folder, *found[0][1:]) if found[0][0] == "git" else cli(folder, *found[0][1:], **options)

    return run


@pytest.fixture(scope="session")
def pristine_miniature(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path_factory.mktemp("cache")))
        return Miniature.create(tmp_path_factory.mktemp("miniature"))


@pytest.fixture
def mini(pristine_miniature, tmp_path, monkeypatch):
    """A project on a miniature upstream, with an empty cache and a home that has no git identity."""
    home = tmp_path / "home"
    home.mkdir()
    for name in ("HOME", "USERPROFILE", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path / "cache"))
    return pristine_miniature.copy_to(tmp_path / "mini")
