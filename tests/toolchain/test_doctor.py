"""The checks, on a stand-in for oneAPI in this system's own form."""

import json
import os
import shutil
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest

from llama_suffix.build.doctor import CARD, examine, require_ready
from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project, Workspace
from llama_suffix.host import oneapi, visual_studio
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild
from llama_suffix.toolchain.profile import load_profile
from llama_suffix.upstream import tested

from support import oneapi_stand_in as stand_in
from support.windows_programs import ON_WINDOWS, compile_source

pytestmark = pytest.mark.thorough

B70 = "Intel(R) Arc(TM) Pro B70 Graphics"
LEVEL_ZERO = f"[level_zero:gpu][level_zero:0] Intel(R) oneAPI Unified Runtime over Level-Zero V2, {B70} 20.2.0 [1.15]"
OPENCL = f"[opencl:gpu][opencl:1] Intel(R) OpenCL Graphics, {B70} OpenCL 3.0 NEO  [32.0.101.8000]"
CPU = "[opencl:cpu][opencl:0] Intel(R) OpenCL, AMD EPYC OpenCL 3.0 (Build 0) [2026.20.1.0.12_160000]"
ARCHITECTURES = "include/sycl/ext/oneapi/experimental/device_architecture.def"
# Like ggml-sycl at f5e6915c2, this searches only where there is no pkg-config.
FINDS_LEVEL_ZERO = """
cmake_minimum_required(VERSION 3.14)
project(toy NONE)
find_package(PkgConfig)
if (NOT PkgConfig_FOUND)
    find_path(HEADERS level_zero/ze_api.h)
endif()
"""


def library(prefix, stem, version, *links):
    if ON_WINDOWS:
        (prefix / "bin").mkdir(parents=True, exist_ok=True)
        name = f"{stem}.{version}.dll" if stem.startswith("mkl") else f"{stem}.dll"
        return Path(shutil.copy(Path(os.environ["SYSTEMROOT"], "System32", "version.dll"), prefix / "bin" / name))
    name = f"lib{stem}.so.{version}"
    return compile_source("c++", prefix / "lib" / name, "", "-shared", f"-Wl,-soname,{name},--no-as-needed", *links)


class Machine:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "Program Files (x86)" / "oneAPI"
        self.install("2026.0")
        stand_in.write(folder / "sdk" / "include" / "level_zero" / "ze_api.h")
        stand_in.write(folder / "sdk" / "include" / "level_zero" / "zes_api.h", "zesInit(")
        stand_in.write(folder / "sdk" / "lib" / ("ze_loader.lib" if ON_WINDOWS else "libze_loader.so"))
        self.configure()

    def install(self, version):
        names = ("compiler", "mkl", "dnnl", "umf")
        self.compiler, self.mkl, self.dnnl, self.umf = (
            stand_in.component(self.root, name, version, windows=ON_WINDOWS) for name in names
        )
        if ON_WINDOWS:  # any real program that answers --version
            shutil.copy(process.find_program("ninja"), self.compiler / "bin" / "icx.exe")
        stand_in.write(self.compiler / ARCHITECTURES, "intel_gpu_bmg_g31 intel_gpu_wcl intel_gpu_20_2_0")
        self.loader = library(self.compiler, "ur_loader", 0)
        library(self.compiler, "ur_adapter_level_zero", 0)
        library(self.mkl, "mkl_sycl_blas", 6)
        library(self.dnnl, "dnnl", 3)
        stand_in.write(self.mkl / "lib" / "cmake" / "mkl" / "MKLConfig.cmake")
        stand_in.write(self.dnnl / "lib" / "cmake" / "dnnl" / "dnnl-config.cmake")
        self.lists(CPU, OPENCL, LEVEL_ZERO)

    def lists(self, *lines):
        # Not in the compiler's bin, where only a real program would pass for part of the run-time.
        listing = stand_in.write(self.folder / "path" / "devices", "\n".join(lines))
        stand_in.write(listing.with_name("sycl-ls.bat"), '@type "%~dp0devices"\n')
        stand_in.write(listing.with_name("sycl-ls"), '#!/bin/sh\ncat "$(dirname "$0")/devices"\n')

    def configure(self, settings=""):
        text = f"[sycl]\noneapi_root = '{self.root}'\nlevel_zero_sdk = 'sdk'\n{settings}"
        (self.folder / "fork.local.toml").write_text(text, encoding="utf-8")
        self.project = Project.at(self.folder)
        self.profile = load_profile(self.project, "sycl")

    def check(self, **options):
        return list(examine(Toolchain(self.project, self.profile), **options))

    def toolchain(self):
        return require_ready(Toolchain(self.project, self.profile))

    def finding(self, name, status, **options):
        found = next(each for each in self.check(**options) if each.name == name)
        assert found.status == status, found
        return f"{found.detail}\n{found.fix}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("ONEAPI_DEVICE_SELECTOR", "SYCL_CACHE_PERSISTENT", "CMAKE_PREFIX_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"), prepend=os.pathsep)
    studio = visual_studio.VisualStudio("Visual Studio Build Tools 2022", (17, 14, 0), tmp_path / "Build Tools")
    stand_in.visual_studio(studio.folder)
    monkeypatch.setattr(visual_studio, "_ask_vswhere", lambda *filters: [studio])
    return Machine(tmp_path)


@pytest.mark.windows
@pytest.mark.quick
def test_a_complete_machine_gets_the_compilers_of_upstreams_release(machine):
    assert {each.name for each in machine.check() if each.status != "ok"} <= {"compiler cache"}
    tools = machine.toolchain()
    names = [Path(tools.options[f"CMAKE_{language}_COMPILER"]).stem.lower() for language in ("C", "CXX")]
    assert names == (["cl", "icx"] if ON_WINDOWS else ["icx", "icpx"])
    assert Path(tools.env["MKLROOT"]) == machine.mkl
    assert Path(tools.env["LEVEL_ZERO_V1_SDK_PATH"]) == (machine.folder / "sdk").resolve()
    assert B70 in machine.finding("devices", "ok")


@pytest.mark.skipif(ON_WINDOWS, reason="the stand-in for pkg-config is a shell script")
def test_a_pkg_config_on_the_path_does_not_hide_the_level_zero_sdk(machine):
    stand_in.write(machine.folder / "path" / "pkg-config", '#!/bin/sh\n[ "$1" = --version ] && echo 1.8.1\n')
    workspace = Workspace(machine.folder / "work")
    stand_in.write(workspace.tree / "CMakeLists.txt", FINDS_LEVEL_ZERO)
    build = CMakeBuild(workspace, "toy", machine.toolchain())
    build.configure(workspace.tree, {})
    assert Path(build.cache()["HEADERS"]) == machine.folder / "sdk" / "include"


def test_a_level_zero_without_zes_init_stops_only_the_pins_that_call_it(machine):
    sysman = stand_in.write(machine.folder / "sdk" / "include" / "level_zero" / "zes_api.h", "zesDeviceGetProperties(")
    machine.configure(f'[upstream]\ntag = "b10488"\ncommit = "{"1" * 40}"\n')
    machine.finding("Level Zero", "ok")
    machine.configure(f'[upstream]\ntag = ""\narchive_sha256 = ""\ncommit = "{tested.record().newest}"\n')
    assert "it has no zesInit" in machine.finding("Level Zero", "failed")
    stand_in.write(sysman, "zesInit(")
    machine.finding("Level Zero", "ok")


@pytest.mark.quick
def test_windows_never_builds_for_the_cpu_unasked(machine, monkeypatch):
    monkeypatch.setattr("llama_suffix.toolchain.profile.sys", SimpleNamespace(platform="win32"))
    assert load_profile(machine.project).name == "sycl"


@pytest.mark.quick
def test_a_compiler_that_does_not_know_battlemage_stops_the_build(machine):
    stand_in.write(machine.compiler / ARCHITECTURES, "intel_gpu_bmg_g21")
    with pytest.raises(Failure, match="does not know intel_gpu_bmg_g31, intel_gpu_wcl") as raised:
        machine.toolchain()
    assert raised.value.next_step.startswith(oneapi.INSTALL)


def test_a_card_newer_than_the_compiler(machine):
    machine.lists(LEVEL_ZERO.replace("20.2.0", "35.1.0"))
    assert "35.1.0" in machine.finding("card support", "warning")


def test_a_missing_library_fails_unless_it_is_turned_off(machine):
    shutil.rmtree(machine.dnnl)
    assert "onednn = false" in machine.finding("oneDNN", "failed")
    for setting in ("onednn = false", "[build.cmake]\nGGML_SYCL_DNN = 'OFF'"):
        machine.configure(setting)
        assert "turned off" in machine.finding("oneDNN", "ok")
    shutil.rmtree(machine.mkl)
    assert oneapi.INSTALL in machine.finding("oneMKL", "failed")


@pytest.mark.skipif(
    any(Path(prefix, "include/level_zero").exists() for prefix in ("/usr", "/usr/local")),
    reason="the system has Level Zero's headers",
)
@pytest.mark.quick
def test_level_zero_without_its_headers(machine):
    shutil.rmtree(machine.folder / "sdk" / "include")
    assert "ze_api.h" in machine.finding("Level Zero", "failed")


@pytest.mark.skipif(ON_WINDOWS, reason="links a library")
def test_onemkl_of_another_version(machine, tmp_path):
    library(machine.mkl, "mkl_sycl_blas", 6, library(tmp_path / "elsewhere", "sycl", 8))
    library(machine.compiler, "sycl", 9)
    assert "another version than icx: libsycl.so.8 is missing" in machine.finding("oneMKL", "failed")


@pytest.mark.windows
def test_an_empty_library_is_caught_before_the_compile(machine):
    machine.loader.write_bytes(b"")
    machine.lists(CPU, OPENCL)
    assert f"{machine.loader.name} is empty" in machine.finding("run-time", "failed")
    library(machine.umf, "ur_loader", 0)
    assert "used instead" in machine.finding("run-time", "warning")
    assert "smoke test decides" in machine.finding("devices", "warning")


def test_cards_that_only_opencl_sees(machine, monkeypatch):
    machine.lists(CPU, OPENCL)
    assert "under opencl only" in machine.finding("devices", "warning")
    machine.finding("devices", "ok", use_cards=False)
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "opencl:gpu")
    machine.finding("devices", "ok")
    machine.lists(CPU)
    assert "no card" in machine.finding("devices", "warning")


def test_settings_become_cmake_options(machine):
    assert machine.profile.cmake["GGML_SYCL_F16"] is True
    machine.configure("fp16 = false\naot = 'bmg-g31, acm-g10'\ncmake = { GGML_SYCL_GRAPH = false }")
    options = [machine.profile.cmake[f"GGML_SYCL_{name}"] for name in ("F16", "DEVICE_ARCH", "GRAPH")]
    assert options == [False, "bmg-g31,acm-g10", False]
    assert "needs ocloc" in machine.finding("kernels", "failed")


def test_another_toolchain_has_another_fingerprint(machine):
    def fingerprint():
        return Toolchain(machine.project, machine.profile).fingerprint

    before = fingerprint()
    assert fingerprint() == before
    machine.install("2026.1")
    assert fingerprint() != before
    assert "also there: 2026.0" in machine.finding("oneAPI", "ok")
    machine.configure("oneapi_version = 2026.0")
    assert fingerprint() == before


@pytest.mark.skipif(ON_WINDOWS, reason="a shell script stands in for ccache")
@pytest.mark.parametrize(("version", "used"), [("4.10.2", False), ("4.11", True)])
def test_an_old_ccache_is_kept_from_icx(machine, version, used):
    stand_in.write(machine.folder / "path" / "ccache", f"#!/bin/sh\necho ccache version {version}\n")
    assert ("CMAKE_CXX_COMPILER_LAUNCHER" in machine.toolchain().options) == used


def test_a_full_disk(machine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2e8))
    assert "0.2 GB free" in machine.finding("disk", "failed")


def test_without_oneapi_doctor_and_build_both_offer_the_graft(cli, tmp_path):
    (tmp_path / "fork.local.toml").write_text("[sycl]\noneapi_root = 'nowhere'\n")
    report = json.loads(cli(tmp_path, "doctor", "--profile", "sycl", "--json", expect=1).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["ok"], checks["oneAPI"]["status"], checks["oneMKL"]["status"]) == (False, "failed", "skipped")
    assert "--profile graft" in checks["oneAPI"]["fix"]
    assert [path.name for path in tmp_path.iterdir()] == ["fork.local.toml"]
    assert "--profile graft" in cli(tmp_path, "build", "--profile", "sycl", expect=1).stderr
    assert not Project.at(tmp_path).workspace.tree.exists()


@pytest.mark.skipif(sys.platform == "win32" and not os.environ.get("CI"), reason="needs Visual Studio")
@pytest.mark.quick
def test_this_machine_can_build_for_the_cpu(cli, tmp_path):
    assert "next: Run `llama-suffix build --profile cpu`." in cli(tmp_path, "doctor", "--profile", "cpu").stdout


@pytest.mark.parametrize(
    "selected", ["[level_zero:gpu][level_zero:0]", "[level_zero:gpu]", "[ext_oneapi_level_zero:gpu:0]"]
)
@pytest.mark.quick
def test_each_form_of_sycl_ls(selected):
    text = (
        f"INFO: Output filtered.\r\n\r\n{LEVEL_ZERO.replace('[level_zero:gpu][level_zero:0]', selected)}\r\n{CPU}\r\n"
    )
    assert CARD.findall(text) == [("level_zero", f"{B70} 20.2.0")]


@pytest.mark.windows
@pytest.mark.skipif(not ON_WINDOWS, reason="the flag that ccache misses is icx's on Windows")
@pytest.mark.quick
def test_no_ccache_is_used_with_icx_on_windows(machine):
    stand_in.write(machine.folder / "path" / "ccache.bat", "@echo ccache version 4.14\n")
    assert "CMAKE_CXX_COMPILER_LAUNCHER" not in machine.toolchain().options


def test_a_release_without_a_separate_loader_builds(machine):
    machine.loader.unlink()
    machine.finding("run-time", "ok")


def test_an_empty_library_later_in_the_search_order_does_not_stop_the_build(machine):
    library(machine.umf, "ur_loader", 0).write_bytes(b"")
    machine.lists(CPU, OPENCL)
    assert "is empty" in machine.finding("run-time", "warning")
    assert [each for each in machine.check() if each.status == "failed"] == []
