"""Wrong flags and oversized files get a short message, and hints name a command that works."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

HUGE_NUMBER = "9" * 5000


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["gate", "--launches", "1"], "--launches cannot be '1'. Give a whole number from 2 to 128."),
        (["gate", "--margin", "nan"], "--margin cannot be 'nan'. Give a number above 0 and below 0.5."),
        (["bench", "--turns", "0"], "--turns cannot be '0'. Give a whole number from 1 to 10000."),
        (["tune", "--max-tokens", "many"], "--max-tokens cannot be 'many'. Give a whole number from 2 to 65536."),
        (["build", "--jobs", HUGE_NUMBER], "9...'. Give a whole number from 1 to"),
        (["rebase", "--dry-run", "--onto", f"b{HUGE_NUMBER}"], "is not an upstream tag"),
    ],
    ids=lambda value: value[-2] if isinstance(value, list) else "",
)
@pytest.mark.thorough
def test_a_bad_number_names_its_flag_and_range(cli, tmp_path, arguments, complaint):
    error = json.loads(cli(tmp_path, *arguments, "--json", expect=1).stdout)["error"]
    assert complaint in error
    assert len(error) < 200


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["replay", "--costs"], "big.json"),
        (["replay", "--trace"], "big.jsonl"),
        (["corpus", "--from"], "big.txt"),
        (["bench", "--definition"], "big.toml"),
    ],
)
@pytest.mark.thorough
def test_a_huge_file_is_refused_unread(cli, tmp_path, arguments, name):
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(1100 << 20)
    assert f"{name} is larger than the limit" in cli(tmp_path, *arguments, name, expect=1).stderr
    (tmp_path / name).unlink()


@pytest.mark.thorough
def test_hints_name_the_program_that_was_run(cli, tmp_path, checkout):
    cli(tmp_path, "init")
    assert json.loads(cli(tmp_path, "status", "--json").stdout)["next"] == "llama-suffix build"
    assert "`llama-suffix apply`" in cli(tmp_path, "export", expect=1).stderr
    (tmp_path / "tasks.py").write_bytes((checkout.root / "tasks.py").read_bytes())
    done = subprocess.run([sys.executable, "-m", "invoke", "export"], cwd=tmp_path, capture_output=True, text=True)
    assert "`invoke apply`" in done.stderr


def test_no_message_spells_out_the_program(checkout):
    spelt_out = re.compile(r'^(?!\s*(#|"""))(.*"[^"]*\binvoke [a-z]+.*)', re.MULTILINE)
    sources = list(checkout.root.glob("llama_suffix/**/*.py"))
    assert sources
    assert [found[2] for path in sources for found in spelt_out.finditer(path.read_text(encoding="utf-8"))] == []


def test_the_oldest_python_is_stated_alike_and_can_unpack_safely(checkout):
    """tarfile's `filter` came with 3.11.4."""
    text = {name: Path(checkout.root, name).read_text(encoding="utf-8") for name in ("pyproject.toml", "README.md")}
    assert tomllib.loads(text["pyproject.toml"])["project"]["requires-python"] == ">=3.11.4"
    assert "Python 3.11.4" in text["README.md"]
    as_older = "import sys, bootstrap; sys.version_info = (3, 11, 3); bootstrap.main()"
    done = subprocess.run([sys.executable, "-c", as_older], cwd=checkout.root, capture_output=True, text=True)
    assert (done.returncode, "needs Python 3.11.4" in done.stderr) == (1, True)
