"""The patched server on the libraries of a separately built stock."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from llama_suffix.build import graft, pipeline
from llama_suffix.build.plan import with_flags
from llama_suffix.core import command_line, fingerprints
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.server_files import SERVER, libraries_in
from llama_suffix.upstream import releases

from support.github_stand_in import serving
from support.windows_programs import compile_source

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def stock(checkout):
    named = os.environ.get("LLAMA_SUFFIX_TEST_STOCK")
    return Path(named) if named else pipeline.build_stock(checkout, checkout.pin, "cpu").path


def project_on(stock, folder):
    (folder / "fork.local.toml").write_text(f"[graft]\nstock = '{stock}'\n", encoding="utf-8")
    return Project.at(folder)


def snapshot(folder):
    return {path.name: (path.stat().st_mtime_ns, fingerprints.of_file(path)) for path in folder.iterdir()}


@pytest.mark.usefixtures("staged_server")  # which has filled the compiler cache
@pytest.mark.skipif(not shutil.which("ccache"), reason="a third full build")
def test_a_graft_generates_tokens_on_stocks_back_end(cli, checkout, stock, tmp_path):
    before = snapshot(stock)
    build = ["build", "--profile", "graft", "--stock", stock, "--json"]
    result = json.loads(cli(tmp_path, *build).stdout)
    manifest, staged = result["manifest"], Path(result["stage"])
    assert manifest["smoke"]["drafters"]["suffix,draft-mtp"]["suffix_accepted"] > 0
    ggml = [name for name in manifest["files"] if "ggml" in name]
    assert set(ggml) == {name for name in libraries_in(stock) if "ggml" in name} <= set(manifest["graft"]["files"])
    assert not any((staged / name).samefile(stock / name) for name in ggml)
    assert "up to date" in cli(tmp_path, *build).stderr
    status = json.loads(cli(tmp_path, "status", "--json").stdout)
    assert (status["stock"], status["up_to_date"], status["next"]) == (str(stock), True, "llama-suffix gate")

    # An equal compiler makes equal files, so mark stock's to see which ones the stage has.
    marked = shutil.copytree(stock, tmp_path / "marked", symlinks=True)
    for name in ggml:
        with (marked / name).open("ab") as stream:
            stream.write(b"stock")
    build[4] = marked
    staged = Path(json.loads(cli(tmp_path, *build).stdout)["stage"])
    assert all((staged / name).read_bytes().endswith(b"stock") for name in ggml)

    (marked / ggml[0]).touch()
    _, *again = command_line.split(json.loads(cli(tmp_path, "status", "--json").stdout)["next"])
    assert again == ["build", "--profile", "graft", "--stock", str(marked)]
    assert json.loads(cli(tmp_path, *again, "--json").stdout)["stage"] == str(staged)

    (Project.at(tmp_path).workspace.tree / "ggml" / "src" / "ggml.c").write_text("")
    assert "changes ggml/src/ggml.c" in json.loads(cli(tmp_path, *build, expect=1).stdout)["error"]
    assert snapshot(stock) == before


@pytest.mark.slow
def test_a_graft_at_the_tested_commit(cli, tested):
    stock = pipeline.build_stock(tested, tested.pin, "cpu").path
    manifest = json.loads(cli(tested.root, "build", "--profile", "graft", "--stock", stock, "--json").stdout)[
        "manifest"
    ]
    assert manifest["smoke"]["drafters"]["suffix,draft-mtp"]["suffix_accepted"] > 0
    assert set(libraries_in(stock)) >= {name for name in manifest["graft"]["files"] if "ggml" in name} != set()


def test_stock_as_a_server_a_zip_and_a_download(stock, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path / "cache"))
    archive = Path(shutil.make_archive(tmp_path / "stock", "zip", stock))
    names = set(graft.Stock(stock, "").files)
    for place in (stock / SERVER, archive):
        project = project_on(place, tmp_path)
        assert set(graft.open_stock(project).files) == names
    (tmp_path / "fork.local.toml").unlink()
    with serving() as github:
        monkeypatch.setenv(releases.API_VARIABLE, github.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        github.publish(project.pin.tag, graft.asset_for(project.pin), archive.read_bytes())
        assert set(graft.open_stock(Project.at(tmp_path)).files) == names


def test_a_stock_with_an_empty_library_is_refused(stock, tmp_path):
    damaged = shutil.copytree(stock, tmp_path / "stock")
    (damaged / "umf.dll").touch()
    project = project_on(damaged, tmp_path)
    with pytest.raises(Failure, match=r"umf\.dll is empty"):
        graft.open_stock(project)


def test_another_tag_is_refused(stock, tmp_path):
    project = project_on(stock, tmp_path)
    with pytest.raises(Failure, match=f"is {project.pin.tag}, but the pin is b99999"):
        graft.open_stock(with_flags(project, upstream={"tag": "b99999", "commit": "f" * 40}))


@pytest.mark.skipif(sys.platform != "linux", reason="links ELF files")
def test_a_stock_with_linked_back_ends_is_refused(tmp_path):
    cpu = compile_source(
        "c++", tmp_path / "libggml-cpu.so.0", "int f() { return 0; }", "-shared", "-Wl,-soname,libggml-cpu.so.0"
    )
    (tmp_path / "libggml-cpu.so").symlink_to(cpu.name)
    compile_source("c++", tmp_path / SERVER, "int f(); int main() { return f(); }", cpu)
    project = project_on(tmp_path, tmp_path)
    with pytest.raises(Failure, match="no loadable back ends"):
        graft.open_stock(project)


def test_the_files_taken_from_the_windows_zip(tmp_path):
    theirs = ["ggml.dll", "ggml-cpu-haswell.dll", "ggml-sycl.dll", "sycl8.dll", "UMF.DLL", "libomp140.x86_64.dll"]
    theirs += ["mkl_core.2.dll", "libsycl-native-bfloat16.spv", "sycl-ls.exe"]
    for name in (*theirs, "llama.dll", "llama-cli-impl.dll", "mtmd.dll", "llama-server.exe", "model.gguf", "keys.yaml"):
        (tmp_path / name).touch()
    assert graft.Stock(tmp_path, "").files == {name: tmp_path / name for name in theirs}
