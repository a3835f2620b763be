"""Plots as SVG images that a page can carry inside itself."""

import base64
import io
import warnings
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from llama_suffix.measure.document import Plot, value_of

# Okabe and Ito's colours, which stay distinct with colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
# Text stays text, so that the browser finds a font for any script and no "$" starts a formula.
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "plots", "font.size": 9}


def data_url(plot: Plot) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _figure(plot).savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _figure(plot: Plot) -> Figure:
    rows = list(dict.fromkeys(point.row for point in plot.points))
    series = list(dict.fromkeys(point.series for point in plot.points))
    figure = Figure(figsize=(8, 0.6 + len(rows) * (0.14 + 0.14 * len(series))))
    axes = figure.subplots()
    height = 0.8 / len(series)
    handles: dict[str, Artist] = {}
    for point in plot.points:
        index = series.index(point.series)
        colour = _COLOURS[index % len(_COLOURS)]
        y = rows.index(point.row) + (index - (len(series) - 1) / 2) * height
        value, low, high = value_of(point.estimate), point.estimate.low, point.estimate.high
        if plot.is_ratio:
            (handles[point.series],) = axes.plot(value, y, "o", color=colour, markersize=5)
        else:
            handles[point.series] = axes.barh(y, value, height * 0.9, color=colour, alpha=0.55)[0]
            axes.plot(point.launches, [y] * len(point.launches), "|", color="#222222", markersize=5)
        if low is not None and high is not None:
            axes.hlines(y, low, high, color=colour if plot.is_ratio else "#222222", linewidth=1)
    if plot.is_ratio:
        axes.axvline(1, color="#555555", linewidth=0.8)
    if plot.floor:
        handles[f"required overall: {plot.floor:g}"] = axes.axvline(plot.floor, color="#b00020", ls="--", lw=0.8)
    # The wide interval of a short run must not squeeze everything else into a corner.
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, 0), min(right, 2 * max(1, *(value_of(point.estimate) for point in plot.points))))
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(plot.axis)
    axes.grid(axis="x", color="#e3e3e3")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if len(handles) > 1:
        axes.legend(handles.values(), handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return figure
