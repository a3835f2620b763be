"""`build` on real llama.cpp, in a second checkout that lives off the first one's ccache."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from llama_suffix.build import smoke
from llama_suffix.build.smoke import smoke_test
from llama_suffix.core import process
from llama_suffix.core.errors import Failure
from llama_suffix.llama.environment import bare_environment
from llama_suffix.llama.server_files import executable_name
from llama_suffix.stack.releases import init

from support.miniature import git, replace_in, snapshot

pytestmark = pytest.mark.real

BUILD = ("build", "--profile", "cpu")
INDEX = ".work/tree/common/suffix-tree.cpp"


@pytest.fixture(scope="module")
def second_checkout(staged_server, tmp_path_factory):
    if not process.find_program("ccache"):
        pytest.skip("without ccache this would be a second cold build")
    root = tmp_path_factory.mktemp("build") / "my fork (é)"
    init(root)
    (root / "fork.local.toml").write_text('[build]\nwork_dir = ".work"\n')  # also under a long path on Windows
    return root


@pytest.fixture
def built(second_checkout, cli):
    cli(second_checkout, "apply", "--force")
    cli(second_checkout, *BUILD)
    return second_checkout


def status(cli, root):
    return json.loads(cli(root, "status", "--json").stdout)


def compiled(root):
    log = (root / ".work/logs/build-cpu.log").read_text(encoding="utf-8")
    return re.findall(r"Building C(?:XX)? object \S*/(\S+)\.o(?:bj)?$", log, re.M)


def append(path, text):
    path.write_bytes(path.read_bytes() + text.encode())


def test_a_killed_build_is_picked_up_by_two_at_once(second_checkout, cli, cli_argv):
    start = {"cwd": second_checkout, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*cli_argv, *BUILD], **start) as killed:
        assert any(line.startswith("Compiling") for line in killed.stderr)
        children = psutil.Process(killed.pid).children()
        killed.kill()
    assert status(cli, second_checkout)["server"] is None
    rivals = [subprocess.Popen([*cli_argv, *BUILD, "--json"], **start) for _ in range(2)]
    outputs = [rival.communicate() for rival in rivals]
    assert [rival.returncode for rival in rivals] == [0, 0], outputs
    assert {json.loads(out)["server"] for out, _ in outputs} == {status(cli, second_checkout)["server"]}
    assert sum("Smoke-testing" in err for _, err in outputs) == 1
    assert [each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []


def test_the_stage_matches_its_manifest_and_runs_from_any_folder(built, cli, tmp_path, checkout):
    now = status(cli, built)
    assert (now["tag"], now["up_to_date"], now["next"]) == (checkout.pin.tag, True, "llama-suffix gate")
    assert Path(now["tree"]).is_absolute()
    moved = Path(shutil.copytree(now["stage"], tmp_path / "else where"))
    manifest = json.loads((moved / "manifest.json").read_text())
    files = {name: hashlib.sha256(content).hexdigest() for name, content in snapshot(moved).items()}
    assert files.keys() - manifest["files"].keys() == {"manifest.json"}
    assert manifest["files"].items() <= files.items()
    hidden = (built / ".work").rename(built / "hidden")
    try:
        result = smoke_test(moved / Path(now["server"]).name, tmp_path, patched=True)
    finally:
        hidden.rename(built / ".work")
    assert all(each["suffix_accepted"] > 0 and each["same_tokens"] for each in result["drafters"].values())


def test_an_edit_compiles_one_file_and_marks_the_stage_also_after_a_commit(built, cli, follow):
    assert "up to date" in cli(built, *BUILD).stderr
    append(built / INDEX, "// edited\n")
    assert json.loads(cli(built, *BUILD, "--json").stdout)["manifest"]["unexported"]
    assert compiled(built) == ["suffix-tree.cpp"]
    append(built / INDEX, "// edited again\n")
    git(built / ".work/tree", "commit", "--all", "-m", "common : edit")
    follow(built, status(cli, built)["next"], "build")
    assert compiled(built) == ["suffix-tree.cpp"]


def test_more_programs_are_staged_on_request_and_only_then(built, cli, tiny_model):
    assert "did you mean 'bin/llama-bench" in cli(built, *BUILD, "--targets", "lama-bench", expect=1).stderr
    plain = json.loads(cli(built, *BUILD, "--json").stdout)["manifest"]["files"]
    result = json.loads(cli(built, *BUILD, "--targets", "llama-gguf-split,llama-simple", "--json").stdout)
    assert result["manifest"]["programs"] == ["llama-server", "llama-gguf-split", "llama-simple"]
    simple = Path(result["stage"], executable_name("llama-simple"))
    assert "decoded 4 tokens" in process.run([simple, "-m", tiny_model, "-n", "4", "w1"], env=bare_environment()).stderr
    assert "up to date" in cli(built, *BUILD).stderr
    assert json.loads(cli(built, *BUILD, "--recheck", "--json").stdout)["manifest"]["files"] == plain
    append(built / "fork.local.toml", 'targets = ["llama-simple"]\n')
    try:
        assert not status(cli, built)["up_to_date"]
        assert "llama-simple" in json.loads(cli(built, *BUILD, "--json").stdout)["manifest"]["programs"]
    finally:
        replace_in(built / "fork.local.toml", 'targets = ["llama-simple"]\n', "")


def test_a_compile_error_is_shown_and_the_last_stage_stays(built, cli):
    before = snapshot(built / ".work/stages")
    append(built / INDEX, "int broken = no_such_name;\n")
    assert re.search(r"suffix-tree\.cpp.*error.*no_such_name", cli(built, *BUILD, expect=1).stderr)
    assert snapshot(built / ".work/stages") == before


def test_a_missing_compiler_is_named_and_the_last_stage_stays(built, cli):
    before = snapshot(built / ".work/stages")
    complaint = cli(built, *BUILD, expect=1, env={"CXX": "no-such-compiler"}).stderr
    assert "no-such-compiler" in complaint
    assert "next:" in complaint
    assert snapshot(built / ".work/stages") == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_named_and_the_last_stage_stays(built, cli_argv):
    before = snapshot(built / ".work/stages")
    append(built / INDEX, "// edited\n")
    onto_a_full_disk = (
        "import shutil; copy = shutil.copyfile; shutil.copyfile = lambda a, *_, **__: copy(a, '/dev/full'); "
    )
    done = process.run([*cli_argv[:-1], onto_a_full_disk + cli_argv[-1], *BUILD], cwd=built, check=False)
    assert (done.returncode, "error: The disk is full" in done.stderr) == (1, True)
    assert snapshot(built / ".work/stages") == before


def test_the_smoke_test_fails_when_no_suffix_draft_is_accepted(staged_server, tmp_path, monkeypatch):

    monkeypatch.setattr(
        smoke, "_FLAGS", (*smoke._FLAGS, "--spec-suffix-min-match-len", "64", "--spec-suffix-n-min", "200")
    )
    with pytest.raises(Failure, match="accepted no suffix draft"):
        smoke_test(staged_server, tmp_path, patched=True)


@pytest.mark.parametrize(
    ("flags", "env", "complaint"),
    [
        (["--spec-suffix-n-max", "100000"], {}, "between"),
        (["--spec-suffix-n-max", "8x"], {}, "whole number"),
        (["--spec-suffix-min-prob", "nan"], {}, "between"),
        (["--spec-suffix-n-min", "9", "--spec-suffix-n-max", "8"], {}, "must not exceed"),
        ([], {"LLAMA_ARG_SPEC_SUFFIX_POLICY": "guess"}, "must be one of"),
    ],
)
def test_the_generated_arguments_check_their_values(staged_server, monkeypatch, flags, env, complaint):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    done = process.run([staged_server, "-m", "none.gguf", *flags], check=False, timeout=120)
    assert done.returncode != 0
    assert complaint in done.stderr
