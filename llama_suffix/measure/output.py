"""Showing a result: in the terminal, and as JSON, Markdown and HTML files."""

import re
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from llama_suffix.core import console, templates
from llama_suffix.core.files import write_atomic
from llama_suffix.core.project import Project
from llama_suffix.measure.document import report_of
from llama_suffix.measure.results import FILES, AnyResult, BenchResult

_STYLES = {"good": "bold green", "bad": "bold red", "neutral": "bold"}
_WIDTH_OF_A_PIPE = 160


def write_reports(project: Project, folder: Path, result: AnyResult) -> None:
    from llama_suffix.measure.plots import data_url

    result.files = {kind: str(folder / name) for kind, name in FILES.items()}
    write_atomic(folder / FILES["json"], result.model_dump_json(indent=2))
    for name in (FILES["markdown"], FILES["html"]):
        template = project.resource("templates") / "reports" / f"{name}.j2"
        text = templates.render(template, {"report": report_of(result)}, {"md": _markdown_text, "data_url": data_url})
        write_atomic(folder / name, text)


def show(result: AnyResult) -> None:
    console.result("", result.model_dump(mode="json"))
    report, out = report_of(result), console.out
    if not (verdict := result.verdict if isinstance(result, BenchResult) else None):
        out.print(report.headline, style=_STYLES[report.tone])
    for stamp in report.stamps:
        out.print(stamp, style=_STYLES["bad"])
    for line in [] if verdict else report.lines:
        out.print(line)
    out.print(f"\n{report.title}", style="bold")
    for name, value in report.facts.items():
        out.print(f"  {name}: {value}")
    for table in report.tables:
        print_table(table.title, table.columns, table.rows)
    for note in report.notes:
        out.print(note, style="dim")
    out.print(f"Report: {result.files['html']}")
    if verdict:  # it is what stays on the screen
        out.print("\n".join(["", *verdict.sentences[:-1]]))
        out.print(report.headline, style=_STYLES[report.tone])
        out.print(f"next: {verdict.next}")


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for cells in zip(columns, *rows, strict=True):
        is_narrow = max(map(len, cells)) <= len("long-context")  # a narrow terminal breaks the others, at their spaces
        table.add_column(Text(cells[0]), overflow="fold", no_wrap=is_narrow)
    for row in rows:
        table.add_row(*map(Text, row))
    if not console.out.is_terminal:
        console.out.width = _WIDTH_OF_A_PIPE
    console.out.print(f"\n{title}", style="bold")
    console.out.print(table, soft_wrap=False)


def _markdown_text(text: str) -> str:
    """Text that stays text, also in a table and on GitHub, where an @ would notify somebody."""
    one_line = " ".join(text.splitlines())
    return re.sub(r"[\\`*<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]", r"\\\g<0>", one_line)
