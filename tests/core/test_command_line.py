import random

import pytest

from llama_suffix.core import command_line
from llama_suffix.core.command_line import for_shell


@pytest.mark.parametrize(
    ("argv", "typed"),
    [
        ([r"C:\é\server.exe", "--spec-type", "suffix,draft-mtp"], r"C:\é\server.exe --spec-type suffix,draft-mtp"),
        ([r"C:\my fork\server.exe", ""], r'& "C:\my fork\server.exe" ""'),
        ([r"C:\fork(2)\server.exe", "R&D"], r'& "C:\fork(2)\server.exe" "R&D"'),
        (["cmake", "-DCC=C:/cl.exe", "--log=a.txt"], 'cmake "-DCC=C:/cl.exe" --log=a.txt'),
        (["git", "-C", r"\\host\c$\a`b"], r'git -C "\\host\c`$\a``b"'),
        (["gate", "C:\\my build\\", "\u201cq\u201d"], 'gate "C:\\my build\\\\" "`\u201cq`\u201d"'),
    ],
)
def test_a_hint_can_be_pasted_into_powershell(argv, typed):
    assert for_shell(argv, windows=True) == typed


@pytest.mark.parametrize("windows", [True, False])
def test_any_words_survive_joining_and_splitting(windows):
    chance = random.Random(0)
    for _ in range(2000):
        words = ["-x", *("".join(chance.choices("a \\\"'#$é{", k=chance.randrange(6))) for _ in range(3))]
        assert command_line.split(command_line.join(words, windows=windows), windows=windows) == words
