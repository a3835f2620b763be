"""Real pip, in a throw-away environment, on a repository that holds this checkout's files."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from support.miniature import commit, file_url, git

pytestmark = pytest.mark.thorough

_SOURCES = ("pyproject.toml", "README.md", "LICENSE", ".gitattributes", ".git_archival.json", "fork.toml")
_FOLDERS = ("llama_suffix", "patches", "templates", "buildenv", "ci")


class Environment:
    """It has the tools that build a wheel, and borrows the tool's dependencies from the one that runs the tests."""

    def __init__(self, folder, build_requirements):
        venv.create(folder)
        paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
        self.scripts, self.site = Path(paths["scripts"]), paths["purelib"]
        self.python = shutil.which("python", path=self.scripts)
        self.pip("install", *build_requirements)

    def pip(self, *args):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([sys.executable, "-m", "pip", "--python", self.python, "-q", *args], env=env, check=True)

    def upgrade(self, what):
        self.pip("install", "--upgrade", "--no-deps", "--no-build-isolation", what)

    def built(self, source, kind):
        shutil.rmtree(source / "dist", ignore_errors=True)
        subprocess.run([self.python, "-m", "hatchling", "build", "-t", kind], cwd=source, check=True)
        return next(source.glob("dist/*"))

    def version_of(self, source):
        return subprocess.check_output([self.python, "-m", "hatchling", "version"], cwd=source, text=True).strip()

    def tool(self, folder, *args):
        env = os.environ | {"PYTHONPATH": os.pathsep.join([self.site, sysconfig.get_path("purelib")])}
        argv = [shutil.which("llama-suffix", path=self.scripts), *args]
        return subprocess.check_output(argv, cwd=folder, env=env, text=True).strip()


@pytest.fixture(scope="module")
def environment(checkout, tmp_path_factory):
    settings = tomllib.loads((checkout.root / "pyproject.toml").read_text(encoding="utf-8"))
    return Environment(tmp_path_factory.mktemp("venv"), settings["build-system"]["requires"])


@pytest.fixture
def repository(checkout, tmp_path, monkeypatch):
    """All its commits are from one second, as after a rebase."""
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2027-03-04T23:30:00-02:00")
    root = tmp_path / "repository"
    for name in _FOLDERS:
        shutil.copytree(checkout.root / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _SOURCES:
        shutil.copy(checkout.root / name, root)
    git(root, "init", "--quiet")
    commit(root, "one", {".gitignore": "/dist/\n"})
    return root


def test_pip_installs_each_newer_commit_and_status_points_to_upgrade(environment, repository, tmp_path):
    def status():
        found = json.loads(environment.tool(tmp_path / "project", "status", "--json"))
        return found["upgrade_available"], found["next"]

    environment.upgrade(environment.built(repository, "wheel"))
    environment.tool(tmp_path, "init", "--folder", "project")
    assert status() == (False, "llama-suffix build")

    patch = min(repository.glob("patches/*.patch"))
    patch.write_bytes(patch.read_bytes().replace(b"\n\n", b"\n\nA newer reason.\n\n", 1))
    commit(repository, "two", {})
    environment.upgrade(environment.built(repository, "wheel"))
    assert environment.tool(tmp_path, "--version") == "llama-suffix 2027.3.5.2"
    assert status() == (True, "llama-suffix upgrade")

    git(repository, "tag", "v1.0")
    commit(repository, "three", {})
    environment.upgrade(f"git+{file_url(repository)}")
    assert environment.tool(tmp_path, "--version") == "llama-suffix 2027.3.5.3"


def test_every_kind_of_copy_has_a_version(environment, repository, tmp_path):
    commit(repository, "two", {})
    git(tmp_path, "clone", "--quiet", "--depth=1", file_url(repository), "shallow")
    git(repository, "archive", "--output", tmp_path / "source.zip", "HEAD")
    shutil.unpack_archive(tmp_path / "source.zip", tmp_path / "zip")
    shutil.copytree(repository, tmp_path / "plain", ignore=shutil.ignore_patterns(".git"))
    versions = [environment.version_of(tmp_path / name) for name in ("shallow", "zip", "plain")]
    assert versions == ["2027.3.5.1", "2027.3.5.0", "0.2.0"]

    shutil.unpack_archive(environment.built(repository, "sdist"), tmp_path / "sdist")
    assert environment.built(next(tmp_path.glob("sdist/*")), "wheel").name.startswith("llama_suffix-2027.3.5.2-")
