"""A report's figures: learning curves, interval plots of the aggregates, and performance profiles."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from envkit.extras import require
from envkit.logs import panels as drawing
from envkit.logs.aggregates import METRICS, performance_profile
from envkit.logs.figures import literal, new_figure
from envkit.reports.caveats import count
from envkit.reports.formats import printable
from envkit.reports.scores import Scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

FIGURES = ("all", "curves", "intervals", "profiles")

Aggregates = dict[str, dict[str, tuple[float, float, float]]]

_MOST_NOTES = 8


def draw(scores: Scores, aggregates: Aggregates, notes: list[str], which: str) -> Figure:
    """Stack the chosen parts above one legend and the notes."""
    if which in ("intervals", "profiles") and not aggregates:
        raise ValueError(f"There are no {which} to draw: they need reference scores for a task that all methods have.")
    methods = [method for method, tasks in scores.runs.items() if tasks]
    panels = {
        task: {method: [one.curve for one in tasks[task]] for method, tasks in scores.runs.items() if task in tasks}
        for task in scores.tasks
    }
    styles = drawing.method_styles(methods)
    *_, width, curves_height = drawing.grid_size(len(panels))
    heights = {"curves": curves_height}
    if aggregates:
        heights |= {"intervals": 1.1 + (0.35 if len(aggregates) < 10 else 0.2) * len(aggregates), "profiles": 3.8}
    if which != "all":
        heights, width = {which: heights[which]}, {"curves": width, "intervals": 10, "profiles": 6}[which]
    labels = drawing.legend_labels(panels, methods, "std") if "curves" in heights else methods
    columns, legend_height = drawing.legend_size(labels, width)
    if which != "intervals":  # Its rows are labelled.
        heights["legend"] = legend_height
    if lines := _note_lines(notes, width):
        heights["notes"] = 0.15 + 0.14 * len(lines)

    figure = new_figure(width, sum(heights.values()))
    figure.set_layout_engine("constrained", h_pad=0.08, w_pad=0.08)
    stack = figure.subfigures(len(heights), height_ratios=list(heights.values()), squeeze=False)[:, 0]
    parts = dict(zip(heights, stack, strict=True))
    if "curves" in parts:
        drawing.draw_panels(parts["curves"], panels, styles, "std", scores.x_label, scores.last)
    if "intervals" in parts:
        _draw_intervals(parts["intervals"], scores, aggregates, styles)
    if "profiles" in parts:
        margin = max(width - 8, 0.001) / 2
        grid = parts["profiles"].add_gridspec(1, 3, width_ratios=[margin, 8, margin], wspace=0)
        _draw_profiles(
            parts["profiles"].add_subplot(grid[1]), scores, {method: styles[method] for method in aggregates}
        )
    if "legend" in parts:
        drawing.draw_legend(parts["legend"], styles, labels, loc="center", ncols=columns, frameon=False)
    if "notes" in parts:
        parts["notes"].text(0.01, 0.5, literal("\n".join(lines)), va="center", fontsize=8, color="0.3")
    return figure


def _note_lines(notes: list[str], width: float) -> list[str]:
    shown = [printable(note) for note in notes[:_MOST_NOTES]]
    if len(notes) > _MOST_NOTES:
        shown.append(f"The report's text has {count(len(notes) - _MOST_NOTES, 'more note')}.")
    return [line for note in shown for line in textwrap.wrap(note, int(15 * width), max_lines=3, placeholder=" ...")]


def _draw_intervals(figure: SubFigure, scores: Scores, aggregates: Aggregates, styles: drawing.Styles) -> None:
    row = figure.subplots(1, len(METRICS), sharey=True)
    for axes, (metric, title) in zip(row, METRICS.items(), strict=True):
        axes.use_sticky_edges = False
        for y, (method, estimates) in enumerate(aggregates.items()):
            (value, low, high), color = estimates[metric], styles[method]["color"]
            if high > low:
                axes.barh(y, high - low, 0.6, low, color=color, alpha=0.7)
                axes.vlines(value, y - 0.3, y + 0.3, color="black")
            else:
                axes.plot(value, y, "o", color=color)
        axes.set_title(title, fontsize="medium")
        axes.margins(x=0.1)
        axes.xaxis.set_major_locator(require("matplotlib.ticker", "plot").MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.tick_params(left=False, labelsize="small")
        axes.grid(axis="x", alpha=0.3)
        axes.spines[["top", "right", "left"]].set_visible(False)
    names = [literal(textwrap.fill(method, 35)) for method in aggregates]
    row[0].set_yticks(range(len(names)), names)
    row[0].set_ylim(len(names) - 0.5, -0.5)
    tasks = count(len(scores.shared_tasks), "task")
    figure.supxlabel(f"{scores.unit} over {tasks}, with 95% intervals", fontsize="medium")


def _draw_profiles(axes: Axes, scores: Scores, styles: drawing.Styles) -> None:
    strata = {method: scores.strata(method) for method in styles}
    pooled = np.concatenate([task for tasks in strata.values() for task in tasks])
    # A few games score a hundred times the human, or far below random play, and would squeeze the rest into a corner.
    low, high = np.quantile(pooled, [0.02, 0.9]) if len(pooled) > 50 else (pooled.min(), pooled.max())
    low, high = min(0, max(pooled.min(), 2 * low)), max(1, min(pooled.max(), 2 * high))
    thresholds = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 200)
    for method, tasks in strata.items():
        share, lower, upper = performance_profile(tasks, thresholds)
        axes.plot(thresholds, share, linewidth=2 if len(strata) <= 10 else 1, **styles[method])
        axes.fill_between(thresholds, lower, upper, color=styles[method]["color"], alpha=0.2, linewidth=0)
    axes.axvline(1, color="0.5", linewidth=0.8)
    axes.set(xlabel=f"{scores.unit} τ", ylabel="Share of runs with a score > τ", ylim=(-0.02, 1.02))
    axes.set_title("Performance profiles, with 95% bands", fontsize="medium")
    axes.margins(x=0)
    drawing.tidy(axes)
