import pytest

from llama_suffix.core.command_line import for_shell


@pytest.mark.parametrize(
    ("argv", "typed"),
    [
        ([r"C:\é\server.exe", "--spec-type", "suffix,draft-mtp"], r"C:\é\server.exe --spec-type suffix,draft-mtp"),
        ([r"C:\my fork\server.exe", ""], r'& "C:\my fork\server.exe" ""'),
        ([r"C:\fork(2)\server.exe", "R&D"], r'& "C:\fork(2)\server.exe" "R&D"'),
        (["git", "-C", r"\\host\c$\a`b"], r'git -C "\\host\c`$\a``b"'),
    ],
)
def test_a_hint_can_be_pasted_into_powershell(argv, typed):
    assert for_shell(argv, windows=True) == typed
