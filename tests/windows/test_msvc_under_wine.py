"""The main job from end to end, by a Windows Python with real MSVC: build, build stock, graft, and gate.

LLAMA_SUFFIX_TEST_MSVC names a folder that holds Visual Studio's `VC` and `Windows Kits`.
LLAMA_SUFFIX_TEST_CCACHE may name a ccache.exe, which saves two of the three compiles.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from llama_suffix.core.fingerprints import of_file
from llama_suffix.core.project import cache_dir
from llama_suffix.toolchain import libraries
from llama_suffix.upstream.source_cache import obtain

from support.wine import python, visual_studio
from support.wine.machine import started
from support.wine.parts import CHECKOUT, windows_path

MSVC, CCACHE = (os.environ.get(f"LLAMA_SUFFIX_TEST_{name}") for name in ("MSVC", "CCACHE"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not MSVC, reason="needs Wine and LLAMA_SUFFIX_TEST_MSVC"),
]

SETTINGS = """
[build]
jobs = {jobs}
https = false  # BoringSSL is a download
web_ui = "web-ui"

[build.cmake]
# CMake's trial builds are Debug ones, for which cl needs mspdbsrv.exe; under Wine that fails with C1902.
CMAKE_TRY_COMPILE_CONFIGURATION = "Release"
"""
BUILD_STOCK = """
from llama_suffix.build.pipeline import build_stock
from llama_suffix.core.project import Project
project = Project.find()
print(build_stock(project, project.pin, "cpu").path)
"""


class Developer:
    """Someone at a plain prompt in a fresh checkout, with Build Tools installed and no network."""

    def __init__(self, machine, checkout):
        self.machine = machine
        self.env = visual_studio.install(machine, Path(MSVC).resolve())
        self.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": windows_path(python.wheels(checkout.root))}
        if CCACHE:
            self.env["WINEPATH"] = f"{machine.env['WINEPATH']};{windows_path(Path(CCACHE).resolve().parent)}"
        (machine.root / "fork.local.toml").write_text(SETTINGS.format(jobs=os.cpu_count()))
        [stamp] = checkout.workspace.build_dir("cpu").glob("**/dist.source")  # its place depends on the pin
        shutil.copytree(stamp.with_name("dist"), machine.root / "web-ui")
        for stages in machine.cache.glob("*/**/stages"):  # only compiled objects are kept from an earlier run
            shutil.rmtree(stages)
        source = obtain(checkout.pin).repository
        if not (copy := machine.cache / source.relative_to(cache_dir())).exists():
            shutil.copytree(source, copy)

    def output(self, program, *words, codes=(0,)):
        done = self.machine.run(program, *words, env=self.env, capture=True, timeout=4 * 3600)
        assert done.returncode in codes, done.stdout
        return done.stdout.strip()

    def bootstrap(self, *words, **options):
        return json.loads(self.output(self.machine.bare_python, "bootstrap.py", *words, "--json", **options))


@pytest.fixture(scope="module")
def developer(checkout, staged_server):
    """The build on this side has made the web UI, which the Windows one then embeds."""
    with started(checkout.root, "msvc") as machine:
        yield Developer(machine, checkout)


@pytest.fixture(scope="module")
def built(developer):
    return developer.bootstrap("build", "--profile", "cpu")


@pytest.fixture(scope="module")
def stock(developer, built):
    return developer.output(rf"{CHECKOUT}\.venv\Scripts\python.exe", "-c", BUILD_STOCK)


@pytest.fixture(scope="module")
def grafted(developer, stock):
    return developer.bootstrap("build", "--profile", "graft", "--stock", stock)


def assert_accepts_suffix_drafts(smoke):
    for spec_type in ("suffix", "suffix,draft-mtp"):
        assert smoke["drafters"][spec_type]["suffix_accepted"] > 0
        assert smoke["drafters"][spec_type]["same_tokens"]


def test_the_build_ends_with_a_windows_server_that_accepts_suffix_drafts(developer, built):
    manifest = built["manifest"]
    assert "Microsoft (R) C/C++" in manifest["toolchain"]["cxx"]
    assert libraries.read(developer.machine.path(built["server"])).machine == "PE AMD64"
    assert {"llama-server.exe", "ggml-base.dll", "msvcp140.dll", "vcomp140.dll"} <= manifest["files"].keys()
    assert manifest["web_ui"]["present"]
    assert_accepts_suffix_drafts(manifest["smoke"])
    assert_accepts_suffix_drafts(developer.bootstrap("smoke", "--stage", built["stage"]))


def test_the_graft_drafts_on_stocks_ggml(developer, stock, grafted):
    files, folder = grafted["manifest"]["files"], developer.machine.path(stock)
    ggml = {path.name: of_file(path) for path in folder.glob("ggml*.dll")}
    assert any(name.startswith("ggml-cpu") for name in ggml)
    assert {name: hashed for name, hashed in files.items() if name.startswith("ggml")} == ggml
    ours = developer.machine.path(grafted["stage"])
    assert [b"--spec-suffix-n-max" in (each / "llama-common.dll").read_bytes() for each in (folder, ours)] == [
        False,
        True,
    ]
    assert_accepts_suffix_drafts(grafted["manifest"]["smoke"])


def test_the_gate_sees_mtp_and_the_same_text_on_both_sides(developer, stock, grafted):
    short = ("--workloads", "counting,json", "--max-tokens", "128", "--launches", "2", "--flags=-t 1", "--fresh")
    # The verdict is left open, since it rests on timings.
    result = developer.bootstrap("gate", "--baseline", stock, *short, codes=(0, 2, 3))
    assert result["baseline"]["path"] == rf"{stock}\llama-server.exe"
    assert result["candidate"]["path"] == grafted["server"]
    assert result["bounds"], result["reasons"]  # without them, a fault ended the run before any timing
    assert (result["mode"], result["differences"]) == ("draft-mtp", [])
    assert {cell["arm"] for cell in result["cells"]} == {"baseline", "candidate"}
    assert all(cell["acceptance"]["mean"] > 0.5 for cell in result["cells"])
