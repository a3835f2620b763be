"""Where the web UI comes from. test_extras.py has the real server with the real UI."""

import json
import os
import shutil
import sys

import pytest

from llama_suffix.build import extras
from llama_suffix.build.plan import BuildPlan
from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.series.sync import sync
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.profile import load_profile
from llama_suffix.upstream import releases

from support.github_stand_in import serving
from support.miniature import commit, write

ASSET = "llama-b100-ui.tar.gz"
NPM = """
import os, pathlib, sys
if sys.argv[1:] == ["run", "build"]:
    page = pathlib.Path(os.environ["LLAMA_UI_OUT_DIR"], "index.html")
    page.parent.mkdir()
    page.write_text(pathlib.Path(pathlib.Path("entry.txt").read_text()).read_text())
"""


def set_npm(monkeypatch, npm):
    find = process.find_program
    monkeypatch.setattr(process, "find_program", lambda name: npm if name == "npm" else find(name))


def plan_of(project):
    return BuildPlan(Toolchain(project, load_profile(project, "cpu")), *sync(project, None))


@pytest.fixture
def github(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        monkeypatch.setenv(releases.API_VARIABLE, server.url)
        yield server


@pytest.fixture
def provide(mini, github, tmp_path, monkeypatch):
    set_npm(monkeypatch, None)

    def run(setting="true", app="tools/ui"):
        write(mini.root, {"fork.local.toml": f"[build]\nweb_ui = {setting}\n"})
        extra = extras.provide_web_ui(plan_of(mini.project), tmp_path / "b")
        page = tmp_path / "b" / app / "dist/index.html"
        assert extra.present == page.exists()
        return extra, page.read_text() if extra.present else None

    return run


@pytest.fixture
def archive(tmp_path):
    write(tmp_path, {"llama-b100/index.html": "official"})
    return tmp_path / shutil.make_archive(tmp_path / "ui", "gztar", tmp_path, "llama-b100")


def test_the_official_one_is_downloaded_once(provide, github, archive):
    github.publish("b100", ASSET, archive.read_bytes())
    assert provide()[1] == "official"
    github.routes.clear()
    assert ASSET in provide()[0].detail


def test_without_any_source_it_says_what_is_missing_and_how_to_get_it(provide):
    extra, _ = provide()
    assert "no release b100" in extra.detail
    assert "npm is not installed" in extra.detail
    assert all(way in extra.fix for way in ("Node.js", ASSET, "build.web_ui"))


def test_the_setting_names_an_archive_or_a_folder_or_turns_it_off(provide, archive, mini, github):
    write(mini.root, {"mine/index.html": "mine"})
    assert [provide(setting)[1] for setting in (f"'{archive}'", "'mine'", "false")] == ["official", "mine", None]
    assert provide("false")[0].fix == ""
    with pytest.raises(Failure, match=r"has no index\.html"):
        provide("'patches'")
    assert github.requests == []


@pytest.mark.skipif(os.name != "posix", reason="a script stands in for npm")
@pytest.mark.parametrize(("app", "source"), [("tools/ui", "page.txt"), ("ui/apps/chat", "../../lib/ui/page.txt")])
@pytest.mark.thorough
def test_a_series_that_changes_the_ui_gets_its_own_build(
    provide, github, archive, mini, tmp_path, monkeypatch, app, source
):
    github.publish("b100", ASSET, archive.read_bytes())
    write(tmp_path, {"npm": f"#!{sys.executable}\n{NPM}"})
    (tmp_path / "npm").chmod(0o755)
    set_npm(monkeypatch, tmp_path / "npm")
    commit(mini.tree, "ui : change", {f"{app}/entry.txt": source, os.path.normpath(f"{app}/{source}"): "committed"})
    assert provide(app=app)[1] == "committed"
    write(mini.tree, {f"{app}/{source}": "edited"})
    assert provide(app=app)[1] == "edited"


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
@pytest.mark.thorough
def test_a_node_that_is_too_old_is_named(provide, mini, monkeypatch):
    set_npm(monkeypatch, shutil.which("npm"))
    package = {"name": "ui", "version": "1.0.0", "engines": {"node": ">=999"}}
    lock = {"lockfileVersion": 3, "packages": {"": package}}
    files = {"package.json": json.dumps(package), "package-lock.json": json.dumps(lock), ".npmrc": "engine-strict=true"}
    monkeypatch.setenv("npm_config_offline", "true")
    commit(mini.tree, "ui : add", {f"tools/ui/{name}": text for name, text in files.items()})
    assert "needs Node.js >=999" in provide()[0].detail


def test_an_edit_of_the_users_own_ui_makes_the_stage_out_of_date(mini):
    write(mini.root, {"mine/index.html": "one", "fork.local.toml": "[build]\nweb_ui = 'mine'\n"})
    before = plan_of(mini.project).inputs
    write(mini.root, {"mine/index.html": "another"})
    assert plan_of(mini.project).inputs != before
