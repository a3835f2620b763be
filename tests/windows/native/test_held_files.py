"""Windows refuses to rename or delete what another program holds, and locks files in its own way."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from llama_suffix.clean import clean
from llama_suffix.core import files, process
from llama_suffix.core.project import Project

pytestmark = [pytest.mark.windows, pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")]

OPEN = "held = open(sys.argv[1])"
ENTER = "os.chdir(sys.argv[1])"  # as vctip.exe does
LOCK = "from llama_suffix.core.files import locked; held = locked(Path(sys.argv[1]), 'it'); held.__enter__()"


@contextmanager
def holding(how, path):
    """Another process holds `path` until its input closes."""
    script = f"import os, sys; from pathlib import Path; {how}; print('held', flush=True); sys.stdin.read()"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as holder:
        assert holder.stdout.readline().strip() == b"held"
        yield holder


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a stage").mkdir()
    (tmp_path / "a stage" / "file").write_text("old")
    return tmp_path / "a stage"


@contextmanager
def held_until_refused(how, path):
    """The holder lets go at our first pause, so the block must have met a refusal."""
    with holding(how, path) as holder, pytest.MonkeyPatch.context() as patch:
        sleep = time.sleep
        patch.setattr(time, "sleep", lambda seconds: (holder.stdin.close(), holder.wait(), sleep(seconds)))
        yield
        assert holder.stdin.closed


def test_a_folder_is_renamed_once_its_holder_leaves(folder):
    with held_until_refused(ENTER, folder):
        files.rename(folder, folder.with_name("published"))
    assert (folder.with_name("published") / "file").read_text() == "old"


def test_a_file_is_replaced_once_its_reader_closes_it(folder):
    with held_until_refused(OPEN, folder / "file"):
        files.write_atomic(folder / "file", "new")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"file": "new"}


def test_a_folder_is_removed_once_its_file_is_closed(folder):
    with held_until_refused(OPEN, folder / "file"):
        files.remove(folder)
    assert list(folder.parent.iterdir()) == []


def test_a_file_that_stays_held_keeps_its_content_and_the_error_names_it(folder, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.2)
    with holding(OPEN, folder / "file"), pytest.raises(PermissionError) as raised:
        files.write_atomic(folder / "file", "new")
    assert raised.value.filename2 == str(folder / "file")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"file": "old"}


def test_read_only_files_are_removed(folder):
    (folder / "file").chmod(0o444)
    with pytest.raises(PermissionError):
        (folder / "file").unlink()
    files.remove(folder)
    assert list(folder.parent.iterdir()) == []


def test_a_lock_is_waited_for_and_freed_by_its_owners_death(tmp_path, monkeypatch):
    notes = []
    with holding(LOCK, tmp_path / "lock") as owner:
        monkeypatch.setattr(files.console, "note", lambda text: (notes.append(text), owner.kill()))
        with files.locked(tmp_path / "lock", "the tree"):
            assert len(notes) == 1
            assert "the tree" in notes[0]


def test_clean_keeps_a_folder_that_a_program_runs_from(tmp_path):
    (tmp_path / "fork.local.toml").write_text("[build]\nwork_dir = 'work'\n")
    project = Project.at(tmp_path)
    busy, idle = (project.workspace.build_dir(name) for name in ("busy", "idle"))
    for each in (busy, idle):
        files.write_atomic(each / "configured", "")
    program = shutil.copy(process.find_program("cmd"), busy / "Program.EXE")
    with subprocess.Popen([program, "/d", "/c", "set /p line="], stdin=subprocess.PIPE):
        assert clean(project, everything=False, cache=False) == [idle]
    assert busy.exists()


def test_a_folder_with_a_path_over_260_characters_is_removed(tmp_path):
    deep = Path(rf"\\?\{tmp_path}", "tree", *["a folder with a long name"] * 12)
    deep.mkdir(parents=True)
    (deep / "file").touch()
    files.remove(tmp_path / "tree")
    assert list(tmp_path.iterdir()) == []
