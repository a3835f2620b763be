"""What the first release stored still opens, whole, and still builds."""

import json
import subprocess
import sys

import pytest

from llama_suffix.build.stage import current
from llama_suffix.core.project import Project
from llama_suffix.llama.server_files import SERVER
from llama_suffix.measure.runs import all_runs
from llama_suffix.series.patch_folder import read_series, series_hash
from llama_suffix.setups import SetupChoice, resolve_setup
from llama_suffix.toolchain.profile import load_profile

from support.first_release import first_release, second_release


@pytest.fixture
def root(tmp_path):
    return first_release(tmp_path)


@pytest.mark.thorough
def test_its_runs_open_with_every_key(root, cli):
    listed = json.loads(cli(root, "runs", "--json").stdout)["runs"]
    assert [each["run"] for each in listed] == ["0004-gate", "0003-tune", "0002-bench", "0001-gate"]
    assert listed[0]["state"] == "unfinished"
    for name in ("0001-gate", "0002-bench", "0003-tune"):
        stored = json.loads((root / ".work/runs" / name / "result.json").read_text())
        shown = json.loads(cli(root, "report", name, "--json").stdout)
        for arm, fields in stored.get("arms", {}).items():  # keys may be added
            shown["arms"][arm] = {key: shown["arms"][arm][key] for key in fields}
        renewed = {"files": None, "version": None}
        assert {key: shown[key] for key in stored} | renewed == stored | renewed


@pytest.mark.thorough
def test_its_own_report_template_still_renders(root, cli):
    assert json.loads(cli(root, "compare", "1", "4", "--json").stdout)["changes"]
    assert "My own footer" in (root / ".work/runs/comparisons/0001-gate-to-0004-gate/report.md").read_text()


def test_its_fingerprints_still_match(root):
    project = Project.at(root)
    [bench] = all_runs(project, "bench")
    assert bench.subject.flags in resolve_setup(project, SetupChoice()).identities()
    assert series_hash(read_series(root / "patches")) == bench.series_hash


def test_its_manifest_profiles_and_tasks_py_open(root):
    project = Project.at(root)
    manifest = current(project.workspace).manifest
    assert (manifest.tag, manifest.programs, manifest.https) == ("b10488", ["llama-server"], None)
    profiles = {path.stem: load_profile(project, path.stem) for path in root.glob("buildenv/*.toml")}
    assert "ur_loader.dll" in profiles["sycl"].windows.if_present
    assert "ur_loader.dll" not in profiles["sycl"].windows.loaded_by_name
    done = subprocess.run([sys.executable, "-m", "invoke", "status", "--json"], cwd=root, capture_output=True)
    assert json.loads(done.stdout)["patches"] == 10


@pytest.mark.real
def test_its_series_renders_as_it_did_and_its_drafter_replays(root, cli):
    cli(root, "check")
    assert json.loads(cli(root, "replay", "--json").stdout)["speedup"]["suffix"] > 1.2


@pytest.mark.slow
def test_it_builds_with_its_own_profile(root, cli):
    manifest = json.loads(cli(root, "build", "--json").stdout)["manifest"]
    assert (manifest["profile"], SERVER in manifest["files"]) == ("mine", True)
    assert manifest["smoke"]["drafters"]["suffix,draft-mtp"]["same_tokens"]


@pytest.mark.real
def test_the_second_releases_series_renders_as_it_did_and_its_drafter_replays(tmp_path, cli):
    root = second_release(tmp_path)
    cli(root, "check")
    assert json.loads(cli(root, "replay", "--json").stdout)["speedup"]["suffix"] > 1.2


@pytest.mark.slow
def test_the_second_releases_project_builds(tmp_path, cli):
    manifest = json.loads(cli(second_release(tmp_path), "build", "--json").stdout)["manifest"]
    assert manifest["smoke"]["drafters"]["suffix,draft-mtp"]["same_tokens"]
