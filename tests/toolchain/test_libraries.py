import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.git import Repo
from llama_suffix.core.project import Project
from llama_suffix.toolchain import libraries
from llama_suffix.toolchain.profile import Platform, load_profile
from llama_suffix.upstream import tested
from llama_suffix.upstream.source import pin_at
from llama_suffix.upstream.source_cache import obtain

from support.first_release import first_release
from support.intel_run_times import RELEASES, intel_run_time
from support.windows_programs import Windows, compile_source, mingw

IN_IMPORT_TABLES = (
    *("sycl?.dll", "ur_win_proxy_loader.dll", "libmmd.dll", "umf.dll", "libhwloc-*.dll"),
    *("mkl_sycl_blas.*.dll", "dnnl.dll"),
)
LOADER = """
#include <windows.h>
int main(int, char ** argv) { SetErrorMode(SEM_FAILCRITICALERRORS); return !LoadLibraryA(argv[1]); }
"""


@pytest.fixture(scope="module")
def intel_dlls():
    return intel_run_time("2025.3")


@pytest.mark.thorough  # it downloads them
class TestIntelsDlls:
    @pytest.fixture
    def first(self, tmp_path):
        """A folder that is searched before Intel's."""
        (tmp_path / "first").mkdir()
        return tmp_path / "first"

    @pytest.fixture
    def gather(self, checkout, intel_dlls, first):
        rules = load_profile(checkout, "sycl").windows
        system = list(Windows().system32.glob("*.dll"))

        def run(*components):
            folders = [first, *(intel_dlls / name for name in components or ("compiler", "umf", "tcm"))]
            own = [intel_dlls / "compiler" / "sycl8.dll"]
            return libraries.Closure(own, folders, "PE AMD64", rules, system)

        return run

    def test_imports_and_files_loaded_by_name_and_nothing_else(self, gather):
        closure = gather()
        assert {name for name in closure.files if not name.endswith(".spv")} == {
            *("sycl8.dll", "ur_win_proxy_loader.dll", "libmmd.dll", "svml_dispmd.dll", "ur_loader.dll"),
            *("ur_adapter_level_zero.dll", "ur_adapter_level_zero_v2.dll", "ur_adapter_opencl.dll"),
            *("umf.dll", "libhwloc-15.dll", "tcm.dll"),  # the adapters spell it UMF.dll
        }
        assert "libsycl-fallback-bfloat16.spv" in closure.files
        assert {"kernel32.dll", "opencl.dll"} <= closure.from_system | closure.absent_drivers

    @pytest.mark.parametrize("fault", ["is empty", "is cut short", "is for PE I386", "is not a whole"])
    def test_a_bad_copy_is_passed_over_for_the_good_one(self, gather, intel_dlls, first, fault):
        good = (intel_dlls / "umf" / "umf.dll").read_bytes()
        bad = {"is empty": b"", "is cut short": good[:9000], "is not a whole": b"../../umf/latest/bin/umf.dll"}
        (first / "umf.dll").write_bytes(bad.get(fault, good.replace(b"PE\0\0\x64\x86", b"PE\0\0\x4c\x01")))
        closure = gather()
        assert closure.files["umf.dll"] == intel_dlls / "umf" / "umf.dll"
        assert fault in closure.passed_over[0]
        with pytest.raises(Failure, match=rf"no usable umf\.dll for ur_adapter_level_zero.*{fault}"):
            gather("compiler", "tcm")

    def test_an_empty_copy_further_on_is_reported_too(self, gather, intel_dlls, first):
        shutil.copy(intel_dlls / "umf" / "umf.dll", first)
        (first.parent / "later").mkdir()
        (first.parent / "later" / "umf.dll").touch()
        closure = gather("compiler", "tcm", first.parent / "later")
        assert closure.files["umf.dll"] == first / "umf.dll"
        assert "umf.dll is empty" in closure.passed_over[0]

    def test_a_missing_import_names_who_needs_it(self, gather):
        with pytest.raises(Failure, match=r"libhwloc-15\.dll is missing; it is needed by umf\.dll"):
            gather("compiler", "umf")

    def test_a_missing_adapter_is_noticed_though_nothing_imports_it(self, checkout, intel_dlls):
        rules = load_profile(checkout, "sycl").windows
        with pytest.raises(Failure, match=r"ur_adapter_level_zero\.dll or .* is missing"):
            libraries.Closure([], [intel_dlls / "umf"], "PE AMD64", rules, [])

    def test_the_newer_cpp_runtime_wins(self, intel_dlls, first, tmp_path):
        old, new = sorted(
            [intel_dlls / "umf" / "umf.dll", intel_dlls / "compiler" / "libmmd.dll"], key=libraries.file_version
        )
        assert libraries.file_version(old) < libraries.file_version(new)
        toolset, system = first / "msvcp140.dll", tmp_path / "msvcp140.dll"
        folders, rules = [first, intel_dlls / "tcm"], Platform(loaded_by_name=["msvcp140.dll"])
        others = [path for path in Windows().system32.glob("*.dll") if path.name != system.name]
        for winner, loser in ((toolset, system), (system, toolset)):
            shutil.copy(new, winner)
            shutil.copy(old, loser)
            assert libraries.Closure([], folders, "PE AMD64", rules, [*others, system]).files["msvcp140.dll"] == winner

    def test_windows_loads_level_zero_from_the_stage_but_not_with_the_empty_file(self, gather, first, tmp_path):
        (first / "umf.dll").touch()
        loader = compile_source(mingw(), tmp_path / "load.exe", LOADER, "-static")
        draft = tmp_path / "stage"
        libraries.copy_into(draft, [*gather().files.values(), loader])
        assert Windows().run(draft / "load.exe", "ur_adapter_level_zero.dll").returncode == 0
        (draft / "umf.dll").write_bytes(b"")
        assert Windows().run(draft / "load.exe", "ur_adapter_level_zero.dll").returncode == 1


@pytest.mark.parametrize("profile", ["shipped", "written by the first release"])
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.thorough
def test_each_oneapi_release_is_staged_and_windows_loads_it(checkout, tmp_path, release, profile):
    folders = [intel_run_time(release) / name for name in ("compiler", "umf", "tcm")]
    rules = load_profile(checkout, "sycl").windows
    if profile != "shipped":
        rules = load_profile(Project.at(first_release(tmp_path)), "sycl").windows
    [sycl] = folders[0].glob("sycl?.dll")
    files = libraries.Closure([sycl], folders, "PE AMD64", rules, list(Windows().system32.glob("*.dll"))).files
    assert ("ur_loader.dll" in files) == (release != "2026.2")
    assert not [name for name in files if name.endswith(("zerod.dll", "v2d.dll"))]  # debug builds
    loader = compile_source(mingw(), tmp_path / "load.exe", LOADER, "-static")
    draft = tmp_path / "stage"
    libraries.copy_into(draft, [*files.values(), loader])
    for name in (sycl.name, "ur_adapter_level_zero.dll"):
        assert Windows().run(draft / "load.exe", name).returncode == 0, name


@pytest.mark.real
@pytest.mark.parametrize("commit", ["pinned", "tested"])
def test_the_sycl_profile_stages_every_library_that_upstreams_windows_release_ships(checkout, commit):
    source = obtain(checkout.pin if commit == "pinned" else pin_at(checkout, None, tested.record().newest, None))
    workflow = Repo(source.repository).file_at(source.base, ".github/workflows/release.yml").decode()
    shipped = re.findall(r'cp "[^"]*ONEAPI_ROOT[^"]*/([^/"]+\.(?:dll|spv))"', workflow)
    rules = load_profile(checkout, "sycl").windows
    patterns = "|".join([*rules.loaded_by_name, *rules.if_present, *IN_IMPORT_TABLES]).split("|")
    assert "ur_adapter_level_zero.dll" in shipped
    assert [name for name in shipped if not any(fnmatch(name, pattern) for pattern in patterns)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="ELF")
def test_an_elf_stage_runs_on_its_own_copies(tmp_path):
    tools = tmp_path / "tool chain"
    library = ["-shared", "-fPIC", f"-Wl,-rpath,{tools}"]
    deep = compile_source(
        "c++", tools / "libdeep.so.3", "int deep() { return 7; }", *library, "-Wl,-soname,libdeep.so.3"
    )
    source = "int deep(); int mid() { return deep(); }"
    mid = compile_source("c++", tools / "libmid.so.1", source, deep, *library, "-Wl,-soname,libmid.so.1")
    program = compile_source("c++", tmp_path / "run", "int mid(); int main() { return mid(); }", mid, library[-1])
    (tools / "libc.so.6").touch()
    closure = libraries.Closure([program], [tools], libraries.read(program).machine)
    assert set(closure.files) == {"run", "libmid.so.1", "libdeep.so.3"}
    assert "libc.so.6" in closure.from_system
    draft = tmp_path / "stage"
    libraries.copy_into(draft, closure.files.values())
    assert subprocess.run([draft / "run"], env={"PATH": os.defpath}).returncode == 7
    (draft / "libdeep.so.3").unlink()  # the toolchain still has it, and must not be asked
    assert b"libdeep.so.3" in subprocess.run([draft / "run"], env={}, capture_output=True).stderr
