import shutil
from pathlib import Path

import pytest

from llama_suffix import clean as cleaning
from llama_suffix.build import stage
from llama_suffix.clean import clean
from llama_suffix.core import fingerprints
from llama_suffix.core.files import HALF_REMOVED
from llama_suffix.deploy.promote import promote, rollback
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.series.apply import apply
from llama_suffix.swap.promotions import all_promotions
from llama_suffix.toolchain.build_tools import Toolchain
from llama_suffix.toolchain.cmake import CMakeBuild
from llama_suffix.upstream import releases
from llama_suffix.upstream.source_cache import obtain

from support.lab import lab_fixture  # noqa: F401
from support.miniature import git, snapshot, write
from support.stages import staged

OURS = {"llama-server": "server", "libggml.so": "ggml", "mtmd.dll": "mtmd"}
THEIRS = {"model.gguf": "m", "serve.bat": "s", "slots/replies.cache": "c"}


def old_stage(mini, name="b100-cpu-1"):
    folder = mini.project.workspace.stages / name
    write(folder, OURS)
    return staged(folder, files={name: fingerprints.of_file(folder / name) for name in OURS})


def texts_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def unpacked_release(tmp_path, name):
    write(tmp_path / name, {f"{name}/{file}": text for file, text in OURS.items()})
    return releases.unpacked(Path(shutil.make_archive(tmp_path / name, "zip", tmp_path / name)))


def test_clean_keeps_a_tree_that_holds_the_users_refs(mini, cli):
    write(mini.tree, {"mine.txt": "x"})
    assert "uncommitted edits" in cli(mini.root, "clean", "--all", expect=1).stderr
    apply(mini.project, force=True)
    assert "holds refs/kept/" in cli(mini.root, "clean", "--all").stderr
    git(mini.tree, "update-ref", "-d", git(mini.tree, "for-each-ref", "--format=%(refname)", "refs/kept"))
    cli(mini.root, "clean", "--all")
    assert not mini.tree.exists()


def test_clean_leaves_the_users_files_in_shared_folders(mini, cli):
    theirs = {"ai/models/my.gguf": "m", "ai/logs/mine.log": "l", "ai/b/c/d": "", "ai/stages/x/y": ""}
    write(mini.root, theirs | {"fork.local.toml": '[build]\nwork_dir = "ai"\n'})
    env = {"LLAMA_SUFFIX_CACHE": str(mini.root / "ai")}
    cli(mini.root, "apply", env=env)
    removed = cli(mini.root, "clean", "--all", "--cache", env=env).stdout
    assert ("b100-git-" in removed, mini.tree.exists()) == (True, False)
    assert all((mini.root / name).exists() for name in theirs)


def test_an_interrupted_clean_goes_on(mini, cli, monkeypatch):
    def delete_one_file(folder):
        (folder / "notes.txt").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", delete_one_file)
        clean(mini.project, everything=True, cache=False)
    assert "uncommitted" not in cli(mini.root, "status").stdout
    cli(mini.root, "clean", "--all")
    assert [path for path in mini.project.workspace.root.iterdir() if path.is_dir()] == []


@pytest.mark.windows
def test_only_the_unchanged_files_of_a_stages_manifest_go(mini, cli):
    folder, plain = old_stage(mini).path, old_stage(mini, "b100-cpu-2").path
    theirs = THEIRS | {"libggml.so": "their own build"}
    write(folder, theirs)
    listed = cli(mini.root, "--dry", "clean").stdout
    done = cli(mini.root, "clean")
    assert (texts_in(folder), plain.exists()) == (theirs, False)
    assert "libggml.so, model.gguf, serve.bat, slots" in done.stderr
    assert done.stdout == listed.replace("would remove", "removed")
    cli(mini.root, "clean", "--all")
    assert texts_in(folder) == theirs


@pytest.mark.parametrize("manifest", ["", '{"files": {"llama-server": "0"}}', '{"version": 99}'])
def test_a_manifest_that_cannot_be_read_removes_nothing(mini, cli, manifest):
    folder, other = old_stage(mini).path, old_stage(mini, "b100-cpu-2").path
    write(folder, {stage.MANIFEST: manifest})
    assert f"Kept {folder}" in cli(mini.root, "clean").stderr
    assert (texts_in(folder), other.exists()) == (OURS | {stage.MANIFEST: manifest}, False)


def test_a_manifest_reaches_nothing_outside_its_folder(mini):
    folder = old_stage(mini).path
    staged(folder, files={"../../../fork.toml": fingerprints.of_file(mini.root / "fork.toml")})
    before = snapshot(mini.root)
    clean(mini.project, everything=False, cache=False)
    assert (snapshot(mini.root), texts_in(folder)) == (before, OURS)


def test_a_stage_that_was_half_removed_is_still_known(mini, monkeypatch):
    def interrupt_at_the_last_library(path, real=cleaning.remove):
        if path.name == "mtmd.dll":
            raise KeyboardInterrupt
        real(path)

    folder = old_stage(mini).path
    write(folder, THEIRS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cleaning, "remove", interrupt_at_the_last_library)
        clean(mini.project, everything=False, cache=False)
    clean(mini.project, everything=False, cache=False)
    assert texts_in(folder) == THEIRS


def test_the_users_files_neither_outdate_a_stage_nor_are_replaced_by_a_rebuild(mini):
    workspace, manifest = mini.project.workspace, old_stage(mini).manifest

    def rebuilt():
        write(workspace.stages / "partial", OURS)
        return stage.publish(workspace, workspace.stages / "partial", manifest)

    first = rebuilt()
    stage.select(workspace, first, "inputs")
    write(first.path, THEIRS)
    assert stage.built_from(workspace, "cpu", "inputs") == first == rebuilt()
    write(first.path, {"libggml.so": "their own build"})
    before = texts_in(first.path)
    assert stage.built_from(workspace, "cpu", "inputs") is None
    assert (rebuilt().path != first.path, texts_in(first.path)) == (True, before)


def test_the_stage_that_stock_named_stays_while_its_graft_is_current(mini):
    runtime, graft = old_stage(mini), old_stage(mini, "b100-graft-2")
    stage.select(mini.project.workspace, graft, "inputs", stock=str(runtime.server))
    assert clean(mini.project, everything=False, cache=False) == []


@pytest.mark.windows
def test_a_download_stays_whole_if_the_user_has_added_to_it(mini, cli, tmp_path):
    plain, added, changed, unlisted = (unpacked_release(tmp_path, name) for name in "abcd")
    source = obtain(mini.project.pin).repository
    write(added, {"b/model.gguf": "m"})
    write(changed, {"c/libggml.so": "mine"})
    write(source, {"notes.txt": "n"})
    write(tmp_path / "cache", {"models/tiny-mtp-mine.gguf": "m"})
    unlisted.with_name(f"{unlisted.name}.files.json").unlink()  # as an earlier release left it
    kept = [added, changed, unlisted, source, tmp_path / "cache/models"]
    before = [sorted(folder.rglob("*")) for folder in kept]
    said = cli(mini.root, "clean", "--cache").stderr
    assert ([sorted(folder.rglob("*")) for folder in kept], plain.exists()) == (before, False)
    assert all(name in said for name in ("b/model.gguf", "c/libggml.so", "notes.txt", f"{unlisted}: no manifest"))
    assert texts_in(unpacked_release(tmp_path, "a") / "a") == OURS


@pytest.mark.parametrize("removal", ["clean", "other options"])
def test_the_users_files_in_a_build_folder_stay(mini, cli, removal):
    program = "add_executable(app app.cpp)\nset_target_properties(app PROPERTIES RUNTIME_OUTPUT_DIRECTORY ../bin)\n"
    write(mini.tree, {"tests/CMakeLists.txt": program, "tests/app.cpp": "int main() {}"})
    build = CMakeBuild(mini.project.workspace, "cpu", Toolchain.for_cpu(mini.project))
    build.configure(mini.tree, {})
    build.compile(["app"])
    assert list(build.folder.glob("bin/app*"))
    theirs = THEIRS | {"bin/model.gguf": "m"}
    write(build.folder, theirs)
    if removal == "clean":
        assert "bin/model.gguf, model.gguf, serve.bat, slots" in cli(mini.root, "clean").stderr
        assert texts_in(build.folder) == theirs
    else:
        build.configure(mini.tree, {"CMAKE_BUILD_TYPE": "Debug"})
        assert list(build.folder.glob("bin/app*")) == []
        assert {name: (build.folder / name).read_text() for name in theirs} == theirs


def test_a_file_in_the_tree_of_stock_keeps_that_tree(mini, cli):
    tree = shutil.copytree(mini.tree, mini.project.workspace.nested("stock").tree)
    write(tree, {"mine.txt": "x"})
    assert "mine.txt" in cli(mini.root, "clean", "--all").stderr
    assert (tree / "mine.txt").exists()


@pytest.mark.thorough
def test_the_users_files_beside_a_server_that_was_rolled_back_stay(lab):
    lab.swap(watches_config=True)
    promote(
        lab.project,
        MeasureRequest(from_swap="prod", candidate=lab.server("ours"), yes=True, workloads="json"),
        skip_gate=True,
    )
    rollback(lab.project)
    folder = all_promotions(lab.project)[0].folder / "server"
    assert list(folder.iterdir())
    write(folder, THEIRS)
    clean(lab.project, everything=False, cache=False)
    assert texts_in(folder) == THEIRS


def test_backups_are_never_touched(mini):
    backups = {f"1{HALF_REMOVED}/fork.toml": "pin", "2/logs/build-cpu.log": "", "3.partial": ""}
    write(mini.project.workspace.backups, backups)
    clean(mini.project, everything=True, cache=True)
    assert texts_in(mini.project.workspace.backups).items() >= backups.items()
