import pytest

from llama_suffix.chats.conversations import read_conversations
from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.measure.workloads import load_workload
from llama_suffix.replay.cost_profiles import load_profiles
from llama_suffix.series.carried import RECORD, Item, Record, record_file


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r'"Q:\nWhat"', "Q:\nWhat"),
        (r'"A:\U0001F600"', "A:\U0001f600"),
        (r'"A:\"yes\""', 'A:"yes"'),
        (r'"A:\", he said"', 'A:", he said'),
        ('"""see "C:\\temp" there"""', 'see "C:\temp" there'),
        (r'"C:\Users\me"', r"C:\Users\me"),  # no valid TOML, so it can only be a path
    ],
)
def test_valid_toml_in_a_workload_reads_as_toml(tmp_path, typed, meant):
    (tmp_path / "w.toml").write_text(f'[[messages]]\nrole = "user"\ncontent = {typed}\n')
    assert load_workload(tmp_path / "w.toml").turns[0].messages[0].content == meant


def test_settings_tell_paths_from_escaped_quotes(tmp_path):
    env = r'{ ROOT = "C:\tools", ANSWER = "A:\"yes\"" }'
    (tmp_path / "fork.local.toml").write_text(f"[measure]\nenv = {env}\n")
    assert Project.at(tmp_path).config.measure.env == {"ROOT": r"C:\tools", "ANSWER": 'A:"yes"'}


@pytest.mark.parametrize(
    ("value", "cause"), [("[" * 100_000, "nested too deeply"), ("9" * 5000, "too many digits")], ids=["deep", "long"]
)
@pytest.mark.parametrize(
    ("key", "read"),
    [("a = ", load_workload), ('{"a": ', load_profiles), ('{"messages": ', lambda log: list(read_conversations(log)))],
    ids=["toml", "json", "log"],
)
def test_what_a_parser_chokes_on_is_refused(tmp_path, key, read, value, cause):
    (tmp_path / "file").write_text(key + value)
    with pytest.raises(Failure, match=cause):
        read(tmp_path / "file")


@pytest.mark.parametrize("text", ["a." * 100_000 + "b = 1", "max_tokens = 0x" + "f" * 5000], ids=["dotted", "hex"])
def test_so_are_tomls_own_forms_of_that(tmp_path, text):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(Failure, match=r"nested too deeply|too many digits"):
        load_workload(tmp_path / "w.toml")


@pytest.mark.parametrize("reason", ["one\ntwo\tthree", "See C:\\temp\nand Q:\nwhy", 'a "\\n" b'])
def test_a_reason_that_the_tool_wrote_reads_back(tmp_path, reason):
    (tmp_path / RECORD).write_bytes(record_file(tmp_path / RECORD, Record(reason=reason)))
    assert Item(tmp_path).record.reason == reason


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(r'"-t 1\r\n-c 5"', "-t 1\r\n-c 5"), ('"""-t 1 \\ \n  -c 5"""', "-t 1 -c 5"), (r'"a\t-5.gguf"', r"a\t-5.gguf")],
)
def test_line_breaks_among_flags_are_told_from_paths(tmp_path, typed, meant):
    (tmp_path / "fork.local.toml").write_text(f"[measure]\nflags = {typed}\n")
    assert Project.at(tmp_path).config.measure.flags == meant


def test_a_setting_with_single_and_doubled_backslashes_is_refused_by_its_key(tmp_path):
    (tmp_path / "fork.local.toml").write_text("[measure]\n" + r'flags = "-md C:\\ai\\a.gguf --mmproj D:\tools\new"')
    with pytest.raises(Failure, match="flags has both single and doubled"):
        Project.at(tmp_path)
