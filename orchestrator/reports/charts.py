"""This module draws a `Chart` as SVG, with matplotlib."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from datetime import date
from statistics import median
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.dates import AutoDateLocator, DateFormatter
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from episweep.authoring.report import Chart, Row
from episweep.reports.values import MISSING, figure, is_finite, is_number
from episweep.terminal import inert

MOST_PANELS = 24
MOST_SERIES = 30
MOST_CATEGORIES = 100
_MOST_VECTOR_POINTS = 3000
# Okabe and Ito's colours, which stay apart for colour-blind readers, and three more.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#6a4c93", "#8c6d31", "#b5b800")
_MARKERS = "os^DvP"
_INK, _FAINT = "#39404e", "#e3e6ec"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    "axes.edgecolor": "#b4bac6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.labelpad": 7,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.06,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "axes.formatter.useoffset": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "figure.labelsize": 10,
}

Groups = dict[Any, list[Row]]
Styles = dict[Any, dict[str, Any]]


def svg(chart: Chart) -> str:
    """An `<svg>` element. A chart that cannot be drawn says why in its place, and spares the rest of the page."""
    with mpl.rc_context(_STYLE | {"svg.hashsalt": chart.name}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The browser, not matplotlib, must have each glyph.
        try:
            return _saved(_drawn(chart))
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it has no column {error}" if isinstance(error, KeyError) else str(error)
            return _saved(_message(f"This chart cannot be drawn: {reason}."))


def _saved(drawing: Figure) -> str:
    output = io.StringIO()
    bare = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    drawing.savefig(output, format="svg", transparent=True, dpi=160, metadata=bare)
    return output.getvalue()[output.getvalue().index("<svg") :]


def _message(text: str) -> Figure:
    drawing = Figure(figsize=(7, 0.8))
    drawing.text(0.01, 0.5, _label(text, 90), va="center")
    return drawing


def _label(value: Any, width: int = 40) -> str:
    text = MISSING if value is None else f"{value:g}" if isinstance(value, float) else inert(str(value))
    # XML has no way to write these.
    return textwrap.fill(re.sub("[\ud800-\udfff\ufffe\uffff]", "?", text), width, max_lines=3, placeholder="…")


def _groups(rows: Sequence[Row], column: str | None) -> Groups:
    groups: Groups = {}
    for row in rows:
        groups.setdefault(row[column] if column else None, []).append(row)
    return groups


def _categories(rows: Sequence[Row], column: str) -> list[Any]:
    values = list(_groups(rows, column))
    if len(values) > MOST_CATEGORIES:
        raise ValueError(f"'{column}' has {len(values):,} values, and {MOST_CATEGORIES} is the most that fit")
    return sorted(values) if all(map(is_number, values)) else values


def _drawn(chart: Chart) -> Figure:
    measure = (chart.value or "value") if chart.kind == "heatmap" else chart.y
    rows = [row for row in chart.rows if is_finite(row[measure]) and row[chart.x] is not None]
    if not rows:
        return _message("No values to draw.")
    panels = _groups(rows, chart.panel)
    shown = dict(list(panels.items())[:MOST_PANELS])
    styles = _styles(chart, rows)
    across = 1 if len(shown) == 1 else 2 if len(shown) in (2, 4) or chart.kind in ("bar", "heatmap") else 3
    down = math.ceil(len(shown) / across)
    width = 6.6 if across == 1 else 11.0
    names = [_label(name, 80) for name in list(styles)[:MOST_SERIES]] if chart.series else []
    lengths = [0.62 + 0.074 * len(name) for name in names]  # in inches
    legend_columns = max(1, len(names) if sum(lengths) < width else int(width // max(lengths)))
    height = down * _panel_height(chart, shown, across) + 0.3 + 0.22 * math.ceil(len(names) / legend_columns)
    drawing = Figure(figsize=(width, height), layout="constrained")
    for place, (name, own) in enumerate(shown.items()):
        axes = drawing.add_subplot(down, across, place + 1)
        if chart.kind == "heatmap":
            _heatmap(axes, chart, own, measure, [float(row[measure]) for row in rows])
        else:
            {"line": _lines, "bar": _bars, "scatter": _scatter}[chart.kind](axes, chart, own, styles)
        if chart.panel:
            axes.set_title(_label(name, 44), loc="left", fontweight="bold")
        x_label, y_label = _label(chart.x_label or chart.x, 44), _label(chart.y_label or chart.y, 34)
        lying = chart.kind == "bar" and _lying(chart, own)
        axes.set_xlabel((y_label if lying else x_label) if place >= len(shown) - across else "")
        axes.set_ylabel((chart.x_label and x_label if lying else y_label) if place % across == 0 else "")
    if chart.kind in ("line", "scatter"):
        _share_scale(drawing.axes)
    if names and chart.kind != "heatmap":
        handles = [_handle(chart, name, style) for name, style in list(styles.items())[:MOST_SERIES]]
        title = f"The first {MOST_SERIES} of {len(styles)} series" if len(styles) > MOST_SERIES else None
        drawing.legend(handles, names, loc="outside lower center", ncols=legend_columns, title=title)
    if len(panels) > MOST_PANELS:
        drawing.suptitle(f"The first {MOST_PANELS} of {len(panels)} panels")
    return drawing


def _share_scale(panels: Sequence[Axes]) -> None:
    """Panels invite comparison, so they get one scale, unless that would flatten most of them."""
    limits = [axes.get_ylim() for axes in panels]
    low, high = min(low for low, _ in limits), max(high for _, high in limits)
    if median(top - bottom for bottom, top in limits) > (high - low) / 5:
        for axes in panels:
            axes.set_ylim(low, high)


def _panel_height(chart: Chart, panels: Groups, across: int) -> float:
    usual = 3.3 if across == 1 else 2.8
    if chart.kind == "heatmap":
        return max(usual, *(1.6 + 0.45 * len(_categories(rows, chart.y)) for rows in panels.values()))
    if chart.kind == "bar" and (lying := [rows for rows in panels.values() if _lying(chart, rows)]):
        slots = (len(_categories(rows, chart.x)) * (0.22 + 0.15 * _crowd(chart, rows)) for rows in lying)
        return min(max(slots) + 0.9, 20)
    return usual


def _styles(chart: Chart, rows: Sequence[Row]) -> Styles:
    """Sorted, so that a model has the same colour in every chart of the same models."""
    names = list(_groups(rows, chart.series))
    coloured = [name for name in names if name not in chart.joined]
    coloured.sort(key=None if all(map(is_number, coloured)) else str)
    return {
        name: {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
        for index, name in enumerate(coloured)
    } | {name: {"color": "#7a8294", "marker": ""} for name in names if name in chart.joined}


def _handle(chart: Chart, name: Any, style: dict[str, Any]) -> Line2D:
    line, marker = chart.kind == "line" or name in chart.joined, "s" if chart.kind == "bar" else style["marker"]
    return Line2D([], [], linestyle="-" if line else "", color=style["color"], marker=marker)


def _bounds(chart: Chart, rows: Sequence[Row]) -> list[list[float]]:
    """The low and the high ends, as NaN where a row has no interval."""
    ends = ([row.get(f"{chart.y}_{end}") for row in rows] for end in ("low", "high"))
    return [[float(value) if value is not None and is_finite(value) else math.nan for value in end] for end in ends]


def _places(axes: Axes, chart: Chart, rows: Sequence[Row]) -> dict[Any, Any]:
    """Where each value of x lies: numbers and times at themselves, anything else in order of appearance."""
    values = list(_groups(rows, chart.x))
    if all(isinstance(value, date) for value in values):
        axes.axhline(0, linewidth=0)  # A rate over time needs its zero, or noise looks like a trend.
        span = (max(values) - min(values)).total_seconds()
        clock = "%H:%M:%S" if span < 600 else "%H:%M" if span < 86400 else "%b %d\n%H:%M"
        axes.xaxis.set_major_locator(AutoDateLocator(minticks=3, maxticks=7))  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(DateFormatter(clock))  # type: ignore[no-untyped-call]
        return {value: value for value in values}
    if all(map(is_number, values)):
        if chart.x.endswith("_usd"):
            axes.axvline(0, linewidth=0)  # or a difference of 1% would fill the chart
        whole = all(isinstance(value, int) for value in values)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole, steps=[1, 2, 5, 10], min_n_ticks=1))
        return {value: float(value) for value in values}
    _name_ticks(axes, _categories(rows, chart.x))
    return {value: place for place, value in enumerate(values)}


def _name_ticks(axes: Axes, values: Sequence[Any]) -> None:
    labels = [_label(value, 28) for value in values]
    if max(map(len, labels)) * len(labels) > 48:
        labels = [label.replace("/", "/\n", 1) for label in labels]
    slanted = max(len(line) for label in labels for line in label.split("\n")) * len(labels) > 52
    axes.set_xticks(range(len(labels)), labels, rotation=30 if slanted else 0, ha="right" if slanted else "center")


def _lines(axes: Axes, chart: Chart, rows: Sequence[Row], styles: Styles) -> None:
    places = _places(axes, chart, rows)
    groups = _groups(rows, chart.series)
    for name, own in groups.items():
        own.sort(key=lambda row: places[row[chart.x]])
        x, style = [places[row[chart.x]] for row in own], styles[name]
        low, high = _bounds(chart, own)
        axes.fill_between(x, low, high, color=style["color"], alpha=min(0.15, 0.4 / len(groups)), linewidth=0)
        if len(own) == 1:
            axes.vlines(x, low, high, color=style["color"], alpha=0.5)
        axes.plot(x, [float(row[chart.y]) for row in own], linewidth=1.7, markersize=4 * (len(own) <= 30), **style)


def _scatter(axes: Axes, chart: Chart, rows: Sequence[Row], styles: Styles) -> None:
    places = _places(axes, chart, rows)
    for name, own in _groups(rows, chart.series).items():
        points = [(places[row[chart.x]], float(row[chart.y])) for row in own]
        if name in chart.joined:
            x, y = zip(*sorted(points, key=lambda point: (point[0], -point[1])), strict=True)
            axes.plot(x, y, color=styles[name]["color"], linewidth=1.3, marker="o" if len(x) == 1 else "", zorder=1.8)
            continue
        dense = len(rows) > _MOST_VECTOR_POINTS
        low, high = _bounds(chart, own)
        if any(map(math.isfinite, low)):
            axes.vlines([x for x, _ in points], low, high, color=styles[name]["color"], alpha=0.45, rasterized=dense)
        # Equal points would hide each other, so they make one larger point.
        counts = Counter(points)
        sizes = [min(26 * math.sqrt(count), 220) for count in counts.values()]
        x, y = zip(*counts, strict=True)
        axes.scatter(x, y, sizes, alpha=0.7, linewidths=0, zorder=2, rasterized=dense, **styles[name])


def _lying(chart: Chart, rows: Sequence[Row]) -> bool:
    """Long names, such as those of models, read better beside horizontal bars."""
    labels = [_label(value) for value in _categories(rows, chart.x)]
    return max(map(len, labels)) * len(labels) > 40


def _crowd(chart: Chart, rows: Sequence[Row]) -> int:
    return max(map(len, _groups(rows, chart.x).values()))


def _bars(axes: Axes, chart: Chart, rows: Sequence[Row], styles: Styles) -> None:
    categories, groups, lying = _categories(rows, chart.x), _groups(rows, chart.x), _lying(chart, rows)
    thickness, order = min(0.8 / _crowd(chart, rows), 0.6), list(styles)
    places, ordered = [], []
    for place, category in enumerate(categories):
        own = sorted(groups[category], key=lambda row: order.index(row[chart.series] if chart.series else None))
        places += [place + (index - (len(own) - 1) / 2) * thickness for index in range(len(own))]
        ordered += own
    colours = [styles[row[chart.series] if chart.series else None]["color"] for row in ordered]
    low, high = _bounds(chart, ordered)
    (axes.barh if lying else axes.bar)(places, [float(row[chart.y]) for row in ordered], thickness * 0.9, color=colours)
    (axes.hlines if lying else axes.vlines)(places, low, high, color=_INK, linewidth=1.1)
    axes.grid(False, axis="y" if lying else "x")
    if lying:
        axes.set_yticks(range(len(categories)), [_label(category, 32) for category in categories])
        axes.invert_yaxis()
    else:
        axes.set_xticks(range(len(categories)), [_label(category) for category in categories])


def _heatmap(axes: Axes, chart: Chart, rows: Sequence[Row], measure: str, everything: Sequence[float]) -> None:
    columns, lines = _categories(rows, chart.x), _categories(rows, chart.y)
    if set(columns) == set(lines):
        columns = lines  # so that self-play lies on the diagonal
    values = [[math.nan] * len(columns) for _ in lines]
    least, most = min(everything), max(everything)
    signed = least < 0 < most
    # The least value keeps some colour, or it would look like a gap.
    scale = CenteredNorm(0, max(most, -least)) if signed else Normalize(least - 0.15 * (most - least or 1), most)
    for row in rows:
        x, y, value = columns.index(row[chart.x]), lines.index(row[chart.y]), float(row[measure])
        values[y][x] = value
        if len(columns) <= 12:
            shade = float(scale(value))
            dark = abs(shade - 0.5) > 0.32 if signed else shade > 0.6
            axes.text(x, y, figure(value), ha="center", va="center", color="white" if dark else "#14171f")
    colours = "RdBu" if signed else "Blues"
    mesh = axes.pcolormesh(range(len(columns)), range(len(lines)), values, cmap=colours, norm=scale, shading="nearest")
    mesh.set(edgecolor="white", linewidth=1.5)
    if len(columns) > 12:
        axes.figure.colorbar(mesh, ax=axes)
    _name_ticks(axes, columns)
    axes.set_yticks(range(len(lines)), [_label(line, 28) for line in lines])
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(lines) - 0.5, -0.5))
    axes.grid(False)
    axes.spines[:].set_visible(False)
