"""Drawing learning curves: a panel for each task, and one legend."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from envkit.extras import require
from envkit.logs.curves import Curve, mean_and_band
from envkit.logs.figures import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

Panels = Mapping[str, Mapping[str, Sequence[Curve]]]  # Each task's runs, by method.
Styles = Mapping[str, dict[str, Any]]

_BAND_NAMES = {"std": "mean ± s.d.", "sem": "mean ± s.e.", "range": "mean and range"}
_LONGEST_LABEL = 70


def method_styles(methods: Sequence[str]) -> Styles:
    """Give each method its colour. Beyond ten, colours follow the legend's order, and neighbours differ in dashes."""
    if len(methods) <= 10:
        return {method: {"color": f"C{i}", "linestyle": "-"} for i, method in enumerate(methods)}
    turbo = require("matplotlib", "plot").colormaps["turbo"]
    return {
        method: {"color": turbo(0.03 + 0.94 * i / (len(methods) - 1)), "linestyle": ("-", "--", ":")[i % 3]}
        for i, method in enumerate(methods)
    }


def legend_labels(panels: Panels, methods: Sequence[str], band: str) -> list[str]:
    """Each method's name, with its number of runs and what its band shows."""
    labels = []
    for method in methods:
        counts = sorted({len(runs[method]) for runs in panels.values() if method in runs})
        runs = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        labels.append(method if counts == [1] else f"{method} ({runs} runs, {_BAND_NAMES[band]})")
    return labels


def grid_size(tasks: int) -> tuple[int, int, float, float]:
    """Return the rows and columns of panels, and their width and height in inches."""
    square = min(math.ceil(math.sqrt(tasks)), 10)
    columns = tasks if tasks <= 3 else min(range(square, square + 1 + square // 4), key=lambda n: -tasks % n)
    rows = math.ceil(tasks / columns)
    width = max(2.3 * columns, min(4 * columns, 11), 8)
    return rows, columns, width, 4.5 if tasks == 1 else rows * 0.72 * width / columns + 0.5


def legend_size(labels: Sequence[str], width: float) -> tuple[int, float]:
    """Return the columns of a legend that fits that many inches, and its height."""
    entry_width, entry_height = _entry_size(labels)
    columns = max(1, min(len(labels), int(width / entry_width)))
    return columns, 0.2 + entry_height * math.ceil(len(labels) / columns)


def side_legend_size(labels: Sequence[str]) -> tuple[int, float, float]:
    """Return the columns of a legend that stands beside a panel, and its width and height in inches."""
    entry_width, entry_height = _entry_size(labels)
    columns = min(math.ceil(len(labels) / 25), 6)
    return columns, columns * entry_width, entry_height * math.ceil(len(labels) / columns)


def _entry_size(labels: Sequence[str]) -> tuple[float, float]:
    longest = max(1, *map(len, labels))
    return 0.65 + 0.075 * min(longest, _LONGEST_LABEL), 0.19 * math.ceil(longest / _LONGEST_LABEL)


def draw_legend(where: Figure | SubFigure | Axes, styles: Styles, labels: Sequence[str], **placement: Any) -> None:
    """Add the legend of all methods to a figure or to a panel."""
    lines = [require("matplotlib.lines", "plot").Line2D([], [], linewidth=2, **style) for style in styles.values()]
    texts = [literal(textwrap.fill(label, _LONGEST_LABEL)) for label in labels]
    where.legend(lines, texts, fontsize="small", handlelength=2.5, **placement)


def draw_panels(figure: Figure | SubFigure, panels: Panels, styles: Styles, band: str, x: str, window: int) -> None:
    """Draw each task's curves. `x` is the label of the horizontal axis."""
    ticker = require("matplotlib.ticker", "plot")
    rows, columns, width, _ = grid_size(len(panels))
    grid, small = figure.add_gridspec(rows, columns), len(panels) > 3
    for number, (task, by_method) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[number])
        for method, curves in by_method.items():
            _draw_curves(axes, curves, styles[method], band, episodes=len(styles) == 1, points=1000 if small else 3000)
        axes.set_title(literal(textwrap.fill(task, int(11 * width / columns))), fontsize="medium" if small else "large")
        counts = x.startswith(("Steps", "Frames", "Episodes"))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4 if small else "auto", steps=[1, 2, 5, 10], integer=counts))
        if counts:
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if small:
            axes.yaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
            axes.tick_params(labelsize="small")
        if number + columns >= len(panels):
            axes.set_xlabel(x)
        axes.set_xlim(left=0)
        tidy(axes)
    y = "Return" if window == 1 else f"Return (mean of the last {window} episodes)"
    if len(panels) == 1:
        axes.set_ylabel(y)
    else:
        figure.supylabel(y, fontsize="medium")


def tidy(axes: Axes) -> None:
    """A faint grid, and no box."""
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_curves(axes: Axes, curves: Sequence[Curve], style: dict, band: str, episodes: bool, points: int) -> None:
    shown = [curve.thinned(points) for curve in curves]
    for start in [x for curve in curves for x in curve.starts]:
        axes.axvline(start, color=style["color"], linestyle=":", linewidth=1)
        axes.text(start, 0.99, " new start", transform=axes.get_xaxis_transform(), va="top", size=7)
    if len(shown) == 1:
        if episodes:
            axes.scatter(shown[0].x, shown[0].returns, s=8, alpha=0.2, linewidths=0, color=style["color"])
        axes.plot(shown[0].x, shown[0].smooth, marker="o" if len(shown[0].x) < 20 else None, markersize=4, **style)
        return
    for curve in shown:  # Faintly, so that a run that outlasts the mean is still seen.
        alpha = 0.35 if len(shown) <= 10 else 0.15
        axes.plot(curve.x, curve.smooth, marker="." if len(curve.x) == 1 else None, linewidth=0.6, alpha=alpha, **style)
    x, mean, low, high = mean_and_band(curves, band)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.plot(x, mean, linewidth=2, **style)
