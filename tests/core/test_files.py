"""Renaming and removing wait for a program that holds the file. tests/windows has the same with real handles."""

import errno
import itertools
import shutil
from pathlib import Path

import pytest

from llama_suffix.core import files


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
