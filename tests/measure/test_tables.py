from rich.console import Console

from llama_suffix.core import console
from llama_suffix.measure.output import print_table


def test_a_terminal_of_80_columns_breaks_no_number_and_no_name(monkeypatch, capsys):
    monkeypatch.setattr(console, "out", Console(width=80, force_terminal=True, color_system=None))
    columns = ["Workload", "Arm", "Decode t/s", "Over production", "Prompt ms", "Wall ms", "Accepted"]
    speeds = ["281.8 [144.1, 1551.1]", "2.878 [1.591, 5.206]"]
    row = ["long-context", "production", *speeds, "100 [51, 195]", "2832 [1451, 5527]", "31% [29%, 33%]"]
    print_table("Cold", columns, [row])
    assert set(" ".join(row).split()) <= set(capsys.readouterr().out.split())
