import json
from pathlib import Path

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project, default_work_dir

from support.miniature import replace_in


def test_an_unknown_key_is_named_with_its_file_and_never_its_value(mini, cli):
    (mini.root / "fork.local.toml").write_text('[build]\njbos = "secret"\n')
    done = cli(mini.root, "build", "--json", expect=1)
    assert "fork.local.toml is not valid:\n  build.jbos: unknown key" in json.loads(done.stdout)["error"]
    assert "secret" not in done.stdout + done.stderr


def test_a_newer_format_is_refused(mini):
    replace_in(mini.root / "fork.toml", "# the pin", "version = 2")
    with pytest.raises(Failure, match="from a newer release"):
        Project.at(mini.root)


def test_the_local_file_overrides_key_by_key(mini):
    (mini.root / "fork.local.toml").write_text('[upstream]\nmirror = "elsewhere"\n')
    assert (mini.project.pin.tag, mini.project.pin.mirror) == ("b100", "elsewhere")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r'"C:\temp\new"', r"C:\temp\new"),
        (r'"C:\Users\me\"', "C:\\Users\\me\\"),
        (r'"C:\\temp\\new"', r"C:\temp\new"),
        (r"'C:\temp\new'", r"C:\temp\new"),
        (r"""'a "C:\b"'""", r'a "C:\b"'),
        (r'"..\build"', r"..\build"),
        (r'"\\nas\builds"', r"\\nas\builds"),
        (r'"\\\\nas\\builds"', r"\\nas\builds"),
    ],
)
def test_a_windows_path_reads_as_it_was_meant(tmp_path, typed, meant):
    (tmp_path / "fork.local.toml").write_bytes(f"\ufeff[build]\r\n\r\nwork_dir = {typed}\r\n".encode())
    assert Project.at(tmp_path).config.build.work_dir == meant


def test_a_deep_folder_on_windows_gets_a_short_work_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path))
    deep = Path("d" * 200)
    assert default_work_dir(deep, "win32").parent == tmp_path.resolve()
    assert default_work_dir(deep, "linux") == deep / ".work"


def test_a_deep_project_keeps_the_work_folder_that_the_first_release_gave_it(monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_SUFFIX_CACHE", str(tmp_path))
    spelt = Path("d" * 200)
    assert default_work_dir(spelt, "win32") == default_work_dir(spelt.resolve(), "win32")
    (tmp_path / "4e912370").mkdir()
    assert default_work_dir(spelt, "win32").name == "4e912370"
