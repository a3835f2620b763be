"""Renaming and removing wait for a program that holds the file. tests/windows has the same with real handles."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from llama_suffix.core import files
from llama_suffix.core.journal import Journal
from llama_suffix.swap.config_editor import ConfigFile


def held(real, times):
    attempts = itertools.count(1)

    def change(*args, **options):
        if (attempt := next(attempts)) <= times:
            raise PermissionError(errno.EACCES, f"held, attempt {attempt}")
        return real(*args, **options)

    return change


def test_a_folder_appears_and_goes_once_it_is_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "replace", held(Path.replace, 3))
    monkeypatch.setattr(shutil, "rmtree", held(shutil.rmtree, 3))
    with files.appearing(tmp_path / "release") as draft:
        draft.mkdir()
        assert not (tmp_path / "release").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["release"]
    files.remove(tmp_path / "release")
    assert list(tmp_path.iterdir()) == []


def test_the_first_error_is_reported_when_the_wait_and_the_clean_up_both_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.15)
    monkeypatch.setattr(Path, "replace", held(Path.replace, 1000))
    with pytest.raises(PermissionError, match=r"attempt 1$"), files.appearing(tmp_path / "release") as draft:
        draft.mkdir()


def test_a_failing_clean_up_does_not_hide_what_went_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(shutil, "rmtree", held(shutil.rmtree, 1000))
    with pytest.raises(ZeroDivisionError), files.appearing(tmp_path / "release") as draft:
        draft.mkdir()
        raise ZeroDivisionError


def killed_while_writing(path):
    script = "import os, sys; from llama_suffix.core import files; files.rename = lambda *_: os._exit(9); "
    subprocess.run([sys.executable, "-c", script + "files.write_atomic(files.Path(sys.argv[1]), 'new')", path])
    [draft] = path.parent.glob("*.partial")
    return draft


def test_the_draft_of_a_killed_command_goes_with_the_next_write_beside_it(tmp_path):
    killed_while_writing(tmp_path / "one.patch")
    kept = {"mine.partial", f".busy.patch.{os.getppid()}.partial"}
    for name in kept:
        (tmp_path / name).touch()
    files.write_atomic(tmp_path / "other.patch", "")
    assert {path.name for path in tmp_path.iterdir()} == kept | {"other.patch"}


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes, and links need a privilege")
class TestAFileKeepsWhatItIs:
    @pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
    def test_its_mode(self, tmp_path, mode):
        (path := tmp_path / "settings").touch()
        path.chmod(mode)
        files.write_atomic(path, "new")
        assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)

    def test_its_draft_is_never_more_open(self, tmp_path, monkeypatch):
        (path := tmp_path / "settings").touch(0o600)
        monkeypatch.setattr(shutil, "copymode", lambda *_: None)  # so the file shows how its draft began
        files.write_atomic(path, "secret")
        assert stat.S_IMODE(path.stat().st_mode) == 0o600

    def test_its_copy_in_the_journal_is_private(self, tmp_path, monkeypatch):
        monkeypatch.setattr(Journal, "_replace_files", lambda *_: None)  # as if it were killed there
        Journal(tmp_path, tmp_path / "backups", tmp_path / "state").write("rebase", {tmp_path / "settings": b"secret"})
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(".*.json")] == [0o600]

    def test_a_link(self, tmp_path):
        files.write_atomic(tmp_path / "dotfiles/real", "old")
        (tmp_path / "link").symlink_to("dotfiles/real")
        files.write_atomic(tmp_path / "link", "new")
        assert ((tmp_path / "link").is_symlink(), (tmp_path / "dotfiles/real").read_text()) == (True, "new")

    def test_a_link_to_llama_swaps_config_also_after_a_kill(self, tmp_path, monkeypatch):
        files.write_atomic(real := tmp_path / "dotfiles/real.yaml", "old")
        real.chmod(0o600)
        (tmp_path / "link").symlink_to(real)
        config = ConfigFile.read(tmp_path / "link")
        with monkeypatch.context() as killed:
            killed.setattr(files, "rename", lambda *_: None)
            killed.setattr(files, "remove", lambda _: None)
            config.back_up()
        config.write(b"new")
        assert ((tmp_path / "link").is_symlink(), list(real.parent.iterdir())) == (True, [real])
        assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", 0o600)
