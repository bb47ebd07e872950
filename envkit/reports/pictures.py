"""A report's figures: learning curves, interval plots of the aggregates, and performance profiles."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from envkit.logs.aggregates import METRICS, performance_profile
from envkit.logs.figures import NotebookFigure, Panels, draw_band, literal, tidy
from envkit.reports.formats import count, printable
from envkit.reports.scores import Scores

Aggregates = dict[str, dict[str, tuple[float, float, float]]]

_MOST_NOTES = 8


def draw(scores: Scores, aggregates: Aggregates, notes: list[str], which: str) -> Figure:
    """Stack the chosen parts above one legend and the notes."""
    if which in ("intervals", "profiles") and not aggregates:
        raise ValueError(f"There are no {which} to draw: they need reference scores for a task that all methods have.")
    methods = [method for method, tasks in scores.runs.items() if tasks]
    panels = Panels(scores.scored, methods, "std")
    width, heights = {"intervals": 10, "profiles": 6}.get(which, panels.width), {"curves": panels.height}
    if aggregates:
        heights |= {"intervals": 1.1 + (0.35 if len(aggregates) < 10 else 0.2) * len(aggregates), "profiles": 3.8}
    heights = heights if which == "all" else {which: heights[which]}
    if which != "intervals":  # Its rows are labelled.
        legend, heights["legend"] = panels.legend(panels.labels(methods) if "curves" in heights else methods, width)
    if more := len(notes[_MOST_NOTES:]):
        notes = [*notes[:_MOST_NOTES], f"The report's text has {count(more, 'more note')}."]
    if lines := [line for note in notes for line in textwrap.wrap(printable(note), int(15 * width), max_lines=3)]:
        heights["notes"] = 0.15 + 0.14 * len(lines)

    figure = NotebookFigure(width, sum(heights.values()))
    figure.set_layout_engine("constrained", h_pad=0.08, w_pad=0.08)
    stack = figure.subfigures(len(heights), height_ratios=list(heights.values()), squeeze=False)[:, 0]
    for name, part in zip(heights, stack, strict=True):
        if name == "curves":
            panels.draw(part, scores.x_label, scores.last)
        elif name == "intervals":
            _draw_intervals(part, scores, aggregates, panels)
        elif name == "profiles":
            _draw_profiles(part.add_subplot(box_aspect=0.5), scores, panels)
        elif name == "legend":
            part.legend(**legend, loc="center")
        else:
            part.text(0.01, 0.5, literal("\n".join(lines)), va="center", fontsize=8, color="0.3")
    return figure


def _draw_intervals(figure: SubFigure, scores: Scores, aggregates: Aggregates, panels: Panels) -> None:
    row = figure.subplots(1, len(METRICS), sharey=True)
    for axes, (metric, title) in zip(row, METRICS.items(), strict=True):
        axes.use_sticky_edges = False
        for y, (method, estimates) in enumerate(aggregates.items()):
            (value, low, high), color = estimates[metric], panels.styles[method]["color"]
            if high > low:
                axes.barh(y, high - low, 0.6, low, color=color, alpha=0.7)
                axes.vlines(value, y - 0.3, y + 0.3, color="black")
            else:
                axes.plot(value, y, "o", color=color)
        axes.set_title(title, fontsize="medium")
        axes.locator_params("x", nbins=3)
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.tick_params(left=False, labelsize="small")
        tidy(axes)
    row[0].set_yticks(range(len(aggregates)), [literal(method, 35) for method in aggregates])
    row[0].set_ylim(len(aggregates) - 0.5, -0.5)
    figure.supxlabel(f"{scores.unit} over {count(len(scores.shared), 'task')}, with 95% intervals", fontsize="medium")


def _draw_profiles(axes: Axes, scores: Scores, panels: Panels) -> None:
    pooled = np.concatenate([task for tasks in scores.strata.values() for task in tasks])
    # A few games score a hundred times the human, or far below random play, and would squeeze the rest into a corner.
    low, high = np.quantile(pooled, [0.02, 0.9] if len(pooled) > 50 else [0, 1])
    low, high = min(0, max(pooled.min(), 2 * low)), max(1, min(pooled.max(), 2 * high))
    thresholds = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 200)
    for method, tasks in scores.strata.items():
        share, lower, upper = performance_profile(tasks, thresholds)
        draw_band(axes, thresholds, share, lower, upper, panels.styles[method])
    axes.axvline(1, color="0.5", linewidth=0.8)
    axes.set(xlabel=f"{scores.unit} τ", ylabel="Share of runs with a score > τ", ylim=(-0.02, 1.02), xmargin=0)
    axes.set_title("Performance profiles, with 95% bands", fontsize="medium")
    tidy(axes)
