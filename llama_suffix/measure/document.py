"""A result as a document, which the terminal, Markdown and HTML all show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llama_suffix.core.hints import typed
from llama_suffix.core.settings import MAX_LAUNCHES
from llama_suffix.measure.intervals import Mean, Ratio
from llama_suffix.measure.metrics import Cell
from llama_suffix.measure.results import AnyResult, BenchResult, Comparison, GateResult, TuneResult
from llama_suffix.measure.runs import OVERALL

_WIDEST = 10
_INTERVALS = f"Brackets hold 95% intervals. One that reaches past {_WIDEST} times its value is shown as [wide]."
_ROUNDING = "On quantised weights, rounding can change which of two nearly equal tokens is chosen. That is normal."
OTHER_DEVICES = "The arms ran on different devices, which may be the whole difference between them."
_TONES = {"pass": "good", "faster": "good", "fail": "bad", "slower": "bad"}
_MORE_LAUNCHES = "launches of each arm"
_TITLES = {"gate": "Gate, run {}", "bench": "Benchmark, run {}", "tune": "Tuning, run {}", "compare": "Comparison"}
_PHASE_TITLES = {"cold": "Cold: text that the server has not seen", "warm": "Warm: the same requests again"}


@dataclass(frozen=True)
class Point:
    row: str
    series: str
    estimate: Mean | Ratio
    launches: Sequence[float] = ()


@dataclass(frozen=True)
class Plot:
    axis: str
    points: Sequence[Point]
    is_ratio: bool = True
    floor: float | None = None


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    plots: Sequence[Plot]


@dataclass
class Report:
    title: str
    facts: dict[str, str]
    notes: list[str]
    headline: str = ""
    tone: str = "neutral"  # or good, or bad
    stamps: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    def add_table(self, title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], *plots: Plot) -> None:
        if rows:
            self.tables.append(Table(title, columns, rows, plots))


def report_of(result: AnyResult) -> Report:
    kinds: dict[str, Callable[[Report, Any], None]] = {"gate": _gate, "bench": _bench, "tune": _tune}
    report = Report(_TITLES[result.kind].format(result.run), result.facts, list(result.notes))
    kinds.get(result.kind, _comparison)(report, result)
    return report


def _gate(report: Report, result: GateResult) -> None:
    noun = "launches" if result.launches > 1 else "launch"
    report.headline = f"{result.verdict.upper()} after {result.launches} {noun} of each server"
    if result.more_launches and result.launches + result.more_launches <= MAX_LAUNCHES:  # as old results may not be
        report.headline += f", and a verdict needs about {result.more_launches} more"
    if (speed := result.overall and result.overall.decode) and speed.high and speed.high <= _WIDEST:
        span = f"{speed.low:.2f} to {speed.high:.2f}"
        report.headline += f": the candidate decodes at {speed.ratio:.2f} times the baseline's speed ({span})"
    report.headline += "."
    report.tone, report.lines = _TONES.get(result.verdict, report.tone), result.reasons
    rows, points = [], []
    for name, each in (result.workloads | ({OVERALL: result.overall} if result.overall else {})).items():
        sides = [cell for cell in result.cells if cell.workload == name]  # the baseline's comes first
        speeds = [f"{cell.decode_tps.mean:.1f}" for cell in sides]
        accepted = " / ".join(f"{cell.acceptance.mean:.0%}" if cell.acceptance else "-" for cell in sides)
        rows.append([name, *speeds, _text(each.decode), _text(each.prompt), accepted])
        points += [Point(name, "decode", each.decode), Point(name, "prompt", each.prompt)]
    plot = Plot("the candidate's speed divided by the baseline's", points, floor=1 - result.margin)
    columns = ["Workload", "Baseline t/s", "Candidate t/s", "Decode ratio", "Prompt ratio", "Accepted"]
    report.add_table("Candidate against baseline", columns, rows, plot, _speeds(result.cells))
    rows = [
        [f"{each.workload}, turn {each.turn}", str(each.token), repr(each.baseline), repr(each.candidate)]
        for each in result.differences
    ]
    report.add_table("Where greedy text first differs", ["Reply", "After token", "Baseline", "Candidate"], rows)
    report.notes.append(_ROUNDING if rows else "Greedy text is identical.")
    report.notes.append(f"{_INTERVALS} The verdict uses wider bounds, because it is tested several times.")


def _bench(report: Report, result: BenchResult) -> None:
    report.headline = f"Only {result.reference} was measured, so there is nothing to compare it with."
    if verdict := result.verdict:
        *report.lines, report.headline = verdict.sentences
        report.tone = "good" if verdict.winner in ("fork", "official") else report.tone
        has_path = "/" in verdict.next or "\\" in verdict.next  # reports get shared
        report.lines.append(f"next: `{typed('report', result.run)}` shows it." if has_path else f"next: {verdict.next}")
    elif result.answer:
        report.headline = result.answer.sentence("On new text", _MORE_LAUNCHES)
        report.tone = _TONES.get(result.answer.verdict, report.tone)
    report.stamps += [f"GATE OVERRIDDEN: {result.gate}."] * result.gate_overridden
    report.stamps += [f"{OTHER_DEVICES} {result.facts.get('Devices')}."] * result.other_devices
    if result.over_tuned_stock and not result.verdict:
        report.lines.append(result.over_tuned_stock.sentence("Against free tuning", _MORE_LAUNCHES))
    workloads = list(dict.fromkeys([OVERALL, *(cell.workload for cell in result.cells)]))
    for phase, title in _PHASE_TITLES.items():
        shown = workloads if len(workloads) > 2 else [OVERALL]
        cells = [cell for name in shown for cell in result.cells if (cell.phase, cell.workload) == (phase, name)]
        _add_cells(report, title, cells, result.reference)
        gains = ", ".join(f"{c.arm} {_text(c.speedup)}" for c in cells if c.workload == OVERALL and c.speedup)
        if gains and not result.verdict:
            report.lines.append(f"{phase.capitalize()}, decode speed relative to {result.reference}: {gains}.")
    rows = []
    for name, arm in result.arms.items():
        drafters = ", ".join(f"{kind} {each.accepted} of {each.drafted}" for kind, each in arm.drafters.items())
        rows.append([name, arm.flags or "-", drafters or "none", str(arm.replies_unlike_reference)])
    columns = ["Arm", "Flags", "Drafters that ran, with tokens accepted", f"Replies unlike {result.reference}'s"]
    report.add_table("Arms", columns, rows)
    report.notes.append(f"{_INTERVALS} Overall speed is the geometric mean of the workloads, and times are totals.")


def _tune(report: Report, result: TuneResult) -> None:
    report.headline = f"Use {result.finalist}." if result.improved else "Nothing beat the current flags."
    report.tone = "good" if result.improved else report.tone
    if result.answer:
        opening = "On fresh launches" if result.improved else "Nothing beat the current flags: on fresh launches"
        report.headline = result.answer.sentence(opening, "launches of each")
    if result.confirmation:
        decodes = f"The fastest set decodes at {_text(result.confirmation.decode)} times the current speed"
        report.lines.append(f"{decodes}, and reads prompts at {_text(result.confirmation.prompt)} times.")
    if stock := " ".join(result.stock_flags or []):
        report.lines.append(f"The best stock flags are {stock}, and bench compares the fork with them.")
    rows = [[each.flags, str(each.launches), _text(each.speedup), each.fate] for each in result.trials]
    plot = Plot("speed over current", [Point(t.flags, "decode", t.speedup) for t in result.trials if t.speedup])
    report.add_table("Sets of flags", ["Flags", "Launches", "Over current", "Outcome"], rows, plot)
    _add_cells(report, "Confirmation", result.cells, "current")
    report.notes.append(f"{_INTERVALS} The fastest set may have been lucky, so judge it by the fresh launches.")


def _comparison(report: Report, result: Comparison) -> None:
    report.headline = f"{result.after} against {result.before}"
    columns = ["Workload", "Arm", "Before t/s", "After t/s", "Decode ratio", "Prompt ratio"]
    for phase, title in _PHASE_TITLES.items():
        own = [change for change in result.changes if change.phase == phase]
        rows = [[c.workload, c.arm, _text(c.before), _text(c.after), _text(c.decode), _text(c.prompt)] for c in own]
        points = [Point(change.workload, change.arm, change.decode) for change in own]
        report.add_table(title, columns, rows, Plot("the second run's decode speed divided by the first's", points))
    for each in (each for each in result.changes if each.workload == OVERALL):
        is_faster, is_slower = (each.decode.low or 0) > 1, (each.decode.high or 1) < 1
        direction = "faster" if is_faster else "slower" if is_slower else "no clear change"
        report.lines.append(f"{each.arm}, {each.phase}: {direction}, {_text(each.decode)}.")
    report.notes.append(_INTERVALS)


def _add_cells(report: Report, title: str, cells: Sequence[Cell], reference: str) -> None:
    rows = []
    for cell in cells:
        speed = [_text(cell.decode_tps), _text(cell.speedup)]
        times = [_text(cell.prompt_ms, ".0f"), _text(cell.wall_ms, ".0f")]
        rows.append([cell.workload, cell.arm, *speed, *times, _text(cell.acceptance, ".0%")])
    columns = ["Workload", "Arm", "Decode t/s", f"Over {reference}", "Prompt ms", "Wall ms", "Accepted"]
    report.add_table(title, columns, rows, _speeds(cells))


def _speeds(cells: Sequence[Cell]) -> Plot:
    points = [Point(cell.workload, cell.arm, cell.decode_tps, cell.decode_tps_by_launch) for cell in cells]
    return Plot("decode speed in t/s; each tick is a launch", points, is_ratio=False)


def value_of(estimate: Mean | Ratio) -> float:
    return estimate.mean if isinstance(estimate, Mean) else estimate.ratio


def _text(estimate: Mean | Ratio | None, form: str = "") -> str:
    if not estimate:
        return "-"
    value, low, high = value_of(estimate), estimate.low, estimate.high
    form = form or (".1f" if isinstance(estimate, Mean) else ".3f")
    if low is None or high is None or f"{low:{form}}" == f"{high:{form}}":
        return f"{value:{form}}"
    return f"{value:{form}} [{'wide' if high > _WIDEST * value else f'{low:{form}}, {high:{form}}'}]"
