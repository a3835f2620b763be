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


def flags_in(folder, typed):
    (folder / "fork.local.toml").write_text(f'# it\'s "mine"\n[measure]\nflags = {typed}  # a "comment"\n')
    return Project.at(folder).config.measure.flags


@pytest.mark.parametrize(
    "flags",
    [
        r"-t 1 --mmproj D:\tools\new.gguf",
        r"-t 1 --mmproj=.\new.gguf",
        r"-t 1 --mmproj \\nas\new\tiny.gguf",
        r"-t 1 --mmproj %USERPROFILE%\new.gguf",
        r"-t 1 --mmproj models\qwen\new.gguf",
        r"-md models\new.gguf",
        r"-md \tools\b.gguf",
        r"-md out\release",
        r"-md a\tb",
        r"--slot-save-path D:\n",
        r"--slot-save-path D:\uface",
        "--slot-save-path D:\\tmp\\",
    ],
)
def test_a_windows_path_among_flags_reads_as_typed(tmp_path, flags):
    assert flags_in(tmp_path, f'"{flags}"') == flags
    assert flags_in(tmp_path, f'["{flags}", "{flags}"]') == [flags, flags]
    assert flags_in(tmp_path, f'"""\n-c 8 \\\n  {flags} -ngl 9"""') == f"-c 8 {flags} -ngl 9"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r'"-md \"D:\my files\new.gguf\" --lora E:\b.gguf"', r'-md "D:\my files\new.gguf" --lora E:\b.gguf'),
        (r'"-t 1\n-r \"\nUser:\" caf\u00e9\u0009"', '-t 1\n-r "\nUser:" café\t'),
        (r'"models\\new.gguf"', r"models\new.gguf"),
    ],
)
def test_tomls_own_escapes_still_work_in_flags(tmp_path, typed, meant):
    assert flags_in(tmp_path, typed) == meant


def test_a_version_in_quotes_is_not_called_newer(mini):
    replace_in(mini.root / "fork.toml", "# the pin", 'version = "1"')
    with pytest.raises(Failure, match=r"The version in .*fork.toml is in quotes"):
        Project.at(mini.root)
