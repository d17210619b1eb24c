"""Curves, drawn as SVG."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lightning_recipes.base.console import printable
from lightning_recipes.core.pictures import Chart
from lightning_recipes.reporting.logs import Curves

_MOST_POINTS, _MOST_LABELS = 300, 12
_LEGEND_ROW = 0.16
"""In inches."""
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "text.parse_math": False}
_SPEED = {"images_per_second": "images a second", "data_wait": "share of time waiting for data"}
_TITLES = {"lr": "learning rate", **_SPEED}


def curve_charts(runs: Mapping[str, Curves], monitor: str) -> list[Chart]:
    """The monitored score comes first. One run gets a chart per metric; several get one per logged name."""
    groups: dict[str, Curves] = defaultdict(dict)
    for label, curves in runs.items():
        for name, curve in curves.items():
            if len(runs) > 1:
                groups[name][label] = curve
            else:
                metric = name.rpartition("/")[2]
                plain = metric.rpartition("_")[0]  # A variant goes beside its metric.
                groups[plain if f"{name.rpartition('/')[0]}/{plain}" in curves else metric][name] = curve
    first = monitor if len(runs) > 1 else monitor.rpartition("/")[2]
    names = [name for name, lines in groups.items() if not _is_flat(lines)]
    order = sorted(names, key=lambda name: (name != first, name.rpartition("/")[2] in _TITLES))
    return [Chart(title=_TITLES.get(name.removeprefix("train/"), name), lines=groups[name]) for name in order]


def shows_speed(chart: Chart) -> bool:
    return chart.title in _SPEED.values()


def _is_flat(lines: Curves) -> bool:
    """No line moves, as with a constant rate or a score that was measured once."""
    return all(len(set(values)) == 1 for _, values in lines.values())


def _thinned(x: list[float], y: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """A long curve averaged over runs of steps, which keeps the page small and the trend visible."""
    points = np.array([x, y])
    if len(x) > _MOST_POINTS:
        points = np.stack([part.mean(1) for part in np.array_split(points, _MOST_POINTS, axis=1)], axis=1)
    return points[0], points[1]


def draw(chart: Chart) -> str:
    """The chart as SVG in base64. It uses no pyplot, so a notebook's own figures and backend are left alone."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that matplotlib's font lacks; the browser draws the text.
        # The legend goes below the axes, with a row for each line, so that it covers no curve.
        rows = len(chart.lines) if len(chart.lines) <= _MOST_LABELS else 0
        figure = Figure(figsize=(4.2, height := 2.7 + _LEGEND_ROW * rows))
        figure.subplots_adjust(0.14, (0.5 + _LEGEND_ROW * rows) / height, 0.97, 1 - 0.19 / height)
        axes = figure.add_subplot(xlabel=chart.x_label, yscale="log" if chart.log_y else "linear")
        colours = colormaps["tab10" if len(chart.lines) <= 10 else "tab20"]
        for position, (name, curve) in enumerate(chart.lines.items()):
            style: Any = {"color": colours(position % colours.N), "marker": "o" if len(curve[0]) < 25 else None}
            axes.plot(*_thinned(*curve), label=f" {printable(name)[-44:]}", linewidth=1.3, markersize=2.5, **style)
        if chart.log_y:
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        else:
            axes.ticklabel_format(axis="y", scilimits=(-2, 5), useOffset=False)  # Longer labels would be cut off.
        if all(float(x).is_integer() for xs, _ in chart.lines.values() for x in xs):  # Such as steps.
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if rows:
            figure.legend(loc="lower left", frameon=False, fontsize=7.5, handletextpad=0.2, borderaxespad=0)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata={"Date": None})
    return base64.b64encode(file.getvalue()).decode()
