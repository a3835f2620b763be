"""A result as a document, which the terminal, Markdown and HTML all show."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_suffix.measure.intervals import Mean, Ratio
from llama_suffix.measure.metrics import Cell
from llama_suffix.measure.results import (
    OTHER_DEVICES,
    TUNED_STOCK,
    AnyResult,
    BenchResult,
    Comparison,
    GateResult,
    TuneResult,
)
from llama_suffix.measure.runs import OVERALL

_WIDEST = 10
_INTERVALS = f"Brackets hold 95% intervals. One that reaches past {_WIDEST} times its value is shown as [wide]."
_ROUNDING = "On quantised weights, rounding can change which of two nearly equal tokens is chosen. That is normal."
_MORE_LAUNCHES = "launches of each arm"
_PHASE_TITLES = {"cold": "Cold: text that the server has not seen", "warm": "Warm: the same requests again"}


@dataclass(frozen=True)
class Point:
    row: str
    series: str
    value: float
    low: float | None
    high: float | None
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
    plots: Sequence[Plot] = ()


@dataclass(frozen=True)
class Report:
    title: str
    headline: str
    tone: str  # good, bad or neutral
    lines: Sequence[str]
    tables: Sequence[Table]
    facts: dict[str, str]
    notes: Sequence[str]
    stamps: Sequence[str] = field(default_factory=list)


def report_of(result: AnyResult) -> Report:
    match result:
        case GateResult():
            return _gate(result)
        case BenchResult():
            return _bench(result)
        case TuneResult():
            return _tune(result)
        case Comparison():
            return _comparison(result)


def _gate(result: GateResult) -> Report:
    ratios = result.workloads | ({OVERALL: result.overall} if result.overall else {})
    cells = {(cell.arm, cell.workload): cell for cell in result.cells}
    rows = [
        [
            name,
            *(f"{cells[side, name].decode_tps.mean:.1f}" for side in ("baseline", "candidate")),
            _ratio(each.decode),
            _ratio(each.prompt),
            " / ".join(_percent(cells[side, name].acceptance, interval=False) for side in ("baseline", "candidate")),
        ]
        for name, each in ratios.items()
    ]
    points = [_point(name, "decode", each.decode) for name, each in ratios.items()]
    points += [_point(name, "prompt", each.prompt) for name, each in ratios.items()]
    plots = [
        Plot("the candidate's speed divided by the baseline's", points, floor=1 - result.margin),
        _speeds(result.cells),
    ]
    columns = ["Workload", "Baseline t/s", "Candidate t/s", "Decode ratio", "Prompt ratio", "Accepted"]
    differences = [
        [f"{each.workload}, turn {each.turn}", str(each.token), repr(each.baseline), repr(each.candidate)]
        for each in result.differences
    ]
    tables = [
        Table("Candidate against baseline", columns, rows, plots),
        Table("Where greedy text first differs", ["Reply", "After token", "Baseline", "Candidate"], differences),
    ]
    text = _ROUNDING if differences else "Greedy text is identical."
    return Report(
        f"Gate, run {result.run}",
        _gate_headline(result),
        {"pass": "good", "fail": "bad"}.get(result.verdict, "neutral"),
        result.reasons,
        [table for table in tables if table.rows],
        result.facts,
        [*result.notes, text, f"{_INTERVALS} The verdict uses wider bounds, because it is tested several times."],
    )


def _bench(result: BenchResult) -> Report:
    tables = []
    lines = [each.sentence("Against free tuning", _MORE_LAUNCHES) for each in [result.over_tuned_stock] if each]
    order = list(dict.fromkeys(cell.workload for cell in result.cells if cell.workload != OVERALL))
    for phase, title in _PHASE_TITLES.items():
        cells = [cell for cell in result.cells if cell.phase == phase]
        cells.sort(key=lambda cell: [OVERALL, *order].index(cell.workload))
        shown = cells if len(order) > 1 else [cell for cell in cells if cell.workload == OVERALL]
        tables.append(_cell_table(title, shown, result.reference))
        overall = [f"{cell.arm} {_ratio(cell.speedup)}" for cell in cells if cell.workload == OVERALL and cell.speedup]
        lines += [f"{phase.capitalize()}, decode speed relative to {result.reference}: {', '.join(overall)}."] * bool(
            overall
        )
    rows = [
        [
            name,
            arm.flags or "-",
            ", ".join(f"{kind} {each.accepted} of {each.drafted}" for kind, each in arm.drafters.items()) or "none",
            str(arm.replies_unlike_reference),
        ]
        for name, arm in result.arms.items()
    ]
    columns = ["Arm", "Flags", "Drafters that ran, with tokens accepted", f"Replies unlike {result.reference}'s"]
    alone = f"Only {result.reference} was measured, so there is nothing to compare it with."
    return Report(
        f"Benchmark, run {result.run}",
        result.answer.sentence("On new text", _MORE_LAUNCHES) if result.answer else alone,
        {"faster": "good", "slower": "bad"}.get(result.answer.verdict if result.answer else "", "neutral"),
        lines,
        [table for table in [*tables, Table("Arms", columns, rows)] if table.rows],
        result.facts,
        [*result.notes, f"{_INTERVALS} Overall speed is the geometric mean of the workloads, and times are totals."],
        [f"GATE OVERRIDDEN: {result.gate}."] * result.gate_overridden
        + [f"{OTHER_DEVICES} {result.facts.get('Devices')}."] * result.other_devices,
    )


def _gate_headline(result: GateResult) -> str:
    launches = f"{result.launches} launch{'es' * (result.launches > 1)} of each server"
    speed = result.overall.decode if result.overall else None
    if speed is None or speed.low is None or speed.high is None or speed.high > _WIDEST:
        found = ""
    else:
        found = f": the candidate decodes at {speed.ratio:.2f} times the baseline's speed"
        found += f" ({speed.low:.2f} to {speed.high:.2f})"
    more = f", and a verdict needs about {result.more_launches} more" if result.more_launches else ""
    return f"{result.verdict.upper()} after {launches}{more}{found}."


def _tune_headline(result: TuneResult) -> str:
    if not result.answer:
        return f"Use {result.finalist}." if result.improved else "Nothing beat the current flags."
    opening = "On fresh launches" if result.improved else "Nothing beat the current flags: on fresh launches"
    return result.answer.sentence(opening, "launches of each")


def _tune(result: TuneResult) -> Report:
    lines = []
    if result.confirmation:
        decode, prompt = _ratio(result.confirmation.decode), _ratio(result.confirmation.prompt)
        lines.append(
            f"The fastest set decodes at {decode} times the current speed, and reads prompts at {prompt} times."
        )
    if result.stock_flags:
        lines.append(f"The best stock flags are {' '.join(result.stock_flags)}, and bench shows them as {TUNED_STOCK}.")
    rows = [[each.flags, str(each.launches), _ratio(each.speedup), each.fate] for each in result.trials]
    points = [_point(each.flags, "decode", each.speedup) for each in result.trials if each.speedup]
    tables = [
        Table(
            "Sets of flags",
            ["Flags", "Launches", "Over current", "Outcome"],
            rows,
            [Plot("speed over current", points)],
        ),
        _cell_table("Confirmation", result.cells, "current"),
    ]
    return Report(
        f"Tuning, run {result.run}",
        _tune_headline(result),
        "good" if result.improved else "neutral",
        lines,
        [table for table in tables if table.rows],
        result.facts,
        [*result.notes, f"{_INTERVALS} The fastest set may have been lucky, so judge it by the fresh launches."],
    )


def _comparison(result: Comparison) -> Report:
    tables = []
    for phase, title in _PHASE_TITLES.items():
        changes = [each for each in result.changes if each.phase == phase]
        rows = [
            [each.workload, each.arm, _mean(each.before), _mean(each.after), _ratio(each.decode), _ratio(each.prompt)]
            for each in changes
        ]
        plot = Plot(
            "the second run's decode speed divided by the first's",
            [_point(c.workload, c.arm, c.decode) for c in changes],
        )
        columns = ["Workload", "Arm", "Before t/s", "After t/s", "Decode ratio", "Prompt ratio"]
        tables += [Table(title, columns, rows, [plot])] * bool(rows)
    lines = [
        f"{each.arm}, {each.phase}: {_direction(each.decode)}, {_ratio(each.decode)}."
        for each in result.changes
        if each.workload == OVERALL
    ]
    headline = f"{result.after} against {result.before}"
    return Report("Comparison", headline, "neutral", lines, tables, result.facts, [*result.notes, _INTERVALS])


def _cell_table(title: str, cells: Sequence[Cell], reference: str) -> Table:
    rows = [
        [
            cell.workload,
            cell.arm,
            _mean(cell.decode_tps),
            _ratio(cell.speedup),
            _mean(cell.prompt_ms, digits=0),
            _mean(cell.wall_ms, digits=0),
            _percent(cell.acceptance),
        ]
        for cell in cells
    ]
    columns = ["Workload", "Arm", "Decode t/s", f"Over {reference}", "Prompt ms", "Wall ms", "Accepted"]
    return Table(title, columns, rows, [_speeds(cells)])


def _speeds(cells: Sequence[Cell]) -> Plot:
    points = [
        Point(c.workload, c.arm, c.decode_tps.mean, c.decode_tps.low, c.decode_tps.high, c.decode_tps_by_launch)
        for c in cells
    ]
    return Plot("decode speed in t/s; each tick is a launch", points, is_ratio=False)


def _point(row: str, series: str, ratio: Ratio) -> Point:
    return Point(row, series, ratio.ratio, ratio.low, ratio.high)


def _direction(ratio: Ratio) -> str:
    if ratio.low is not None and ratio.low > 1:
        return "faster"
    return "slower" if ratio.high is not None and ratio.high < 1 else "no clear change"


def _with_interval(value: float, low: float | None, high: float | None, form: str) -> str:
    if low is None or high is None:
        return f"{value:{form}}"
    return f"{value:{form}} [{'wide' if high > _WIDEST * value else f'{low:{form}}, {high:{form}}'}]"


def _ratio(ratio: Ratio | None) -> str:
    return _with_interval(ratio.ratio, ratio.low, ratio.high, ".3f") if ratio else "-"


def _mean(mean: Mean, digits: int = 1) -> str:
    return _with_interval(mean.mean, mean.low, mean.high, f".{digits}f")


def _percent(share: Mean | None, *, interval: bool = True) -> str:
    if share is None:
        return "-"
    varies = interval and share.low is not None and f"{share.low:.0%}" != f"{share.high:.0%}"
    return _with_interval(share.mean, share.low if varies else None, share.high, ".0%")
