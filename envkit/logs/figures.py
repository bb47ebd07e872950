"""Drawing without pyplot, so that no window opens. This imports matplotlib, so it is loaded only to draw."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D

from envkit.logs.runs import Run

_BANDS = {"std": "mean ± s.d.", "sem": "mean ± s.e.", "range": "mean and range"}


class NotebookFigure(Figure):
    """Jupyter shows a plain `Figure` only once pyplot has drawn something. This one brings its own picture."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=120, layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def literal(text: str, width: int = 1000) -> str:
    """Wrap a name, and keep matplotlib from reading its dollar signs as a formula."""
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n")).replace("$", r"\$")


class Panels:
    """Learning curves: a panel for each task, and a style for each method. `width` and `height` are in inches."""

    def __init__(self, runs: Sequence[Run], methods: Sequence[str], band: str) -> None:
        self.curves: dict[str, dict[str, list[Run]]] = {}
        for run in sorted(runs, key=lambda run: run.task):
            self.curves.setdefault(run.task, {}).setdefault(run.method, []).append(run)
        self._band, tasks = band, len(self.curves)
        # Beyond ten methods, colours follow the legend's order, and neighbours differ in dashes.
        self.styles: dict[str, dict[str, Any]] = {method: {"color": f"C{i}"} for i, method in enumerate(methods)}
        for i, style in enumerate(self.styles.values() if len(methods) > 10 else ()):
            style.update(color=colormaps["turbo"](0.03 + 0.94 * i / (len(methods) - 1)), ls=("-", "--", ":")[i % 3])
        self._columns = tasks if tasks <= 3 else min(math.ceil(math.sqrt(tasks)), 10)
        self._rows = math.ceil(tasks / self._columns)
        self.width = max(2.3 * self._columns, min(4 * self._columns, 11), 8)
        self.height = 4.5 if tasks == 1 else self._rows * 0.72 * self.width / self._columns + 0.5

    def labels(self, names: Sequence[str]) -> list[str]:
        """Add to each method's name its number of runs and what its band shows."""
        labels = []
        for method, name in zip(self.styles, names, strict=True):
            counts = sorted({len(panel[method]) for panel in self.curves.values() if method in panel})
            runs = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
            labels.append(name if counts == [1] else f"{name} ({runs} runs, {_BANDS[self._band]})")
        return labels

    def legend(self, labels: Sequence[str], width: float) -> tuple[dict[str, Any], float]:
        """Return the arguments for a matplotlib legend of at most that width, and its height."""
        longest = max(1, *map(len, labels))
        columns = max(1, min(len(labels), int(width / (0.65 + 0.075 * min(longest, 70)))))
        lines = [Line2D([], [], linewidth=2, **style) for style in self.styles.values()]
        legend = {"handles": lines, "labels": [literal(label, 70) for label in labels], "ncols": columns}
        height = 0.2 + 0.19 * math.ceil(longest / 70) * math.ceil(len(labels) / columns)
        return {**legend, "fontsize": "small", "handlelength": 2.5, "frameon": False}, height

    def draw(self, figure: FigureBase, x: str, window: int) -> None:
        """`x` is the label of the horizontal axis."""
        grid, small = figure.add_gridspec(self._rows, self._columns), len(self.curves) > 3
        for number, (task, panel) in enumerate(self.curves.items()):
            axes = figure.add_subplot(grid[number])
            for method, runs in panel.items():
                self._draw_method(axes, runs, self.styles[method])
            axes.set_title(literal(task, int(11 * self.width / self._columns)), size="medium" if small else "large")
            axes.locator_params(nbins=4 if small else "auto")
            axes.tick_params(labelsize="small" if small else "medium")
            if x.startswith(("Steps", "Frames", "Episodes")):
                axes.locator_params("x", integer=True, steps=[1, 2, 5, 10])
                axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
            axes.set(xlim=(0, None), xlabel=x if number + self._columns >= len(self.curves) else "")
            tidy(axes)
        y = "Return" if window == 1 else f"Return (mean of the last {window} episodes)"
        (axes.set_ylabel if len(self.curves) == 1 else figure.supylabel)(y, fontsize="medium")

    def _draw_method(self, axes: Axes, runs: Sequence[Run], style: dict[str, Any]) -> None:
        for start in [x for run in runs for x in run.starts]:
            axes.axvline(start, color=style["color"], linestyle=":", linewidth=1)
            axes.text(start, 0.99, " new start", transform=axes.get_xaxis_transform(), va="top", size=7)
        if len(runs) == 1:
            (run,) = runs
            if len(self.styles) == 1:
                axes.scatter(run.x, run.returns, s=8, alpha=0.2, linewidths=0, color=style["color"])
            axes.plot(run.x, run.curve, marker="o" if len(run.x) < 20 else None, markersize=4, **style)
            return
        for run in runs:  # Faintly, so that a run that outlasts the mean is still seen.
            alpha = 0.35 if len(runs) <= 10 else 0.15
            axes.plot(run.x, run.curve, marker="." if len(run.x) == 1 else None, linewidth=0.6, alpha=alpha, **style)
        # The mean spans the stretch that all the runs cover. Further on, it would jump.
        first, last = max(run.x[0] for run in runs), min(run.x[-1] for run in runs)
        x = np.linspace(first, last, 1000 if first <= last else 0)
        y = np.array([np.interp(x, run.x, run.curve) for run in runs])
        mean, spread = y.mean(axis=0), y.std(axis=0, ddof=1) / (np.sqrt(len(y)) if self._band == "sem" else 1)
        low, high = (y.min(axis=0), y.max(axis=0)) if self._band == "range" else (mean - spread, mean + spread)
        draw_band(axes, x, mean, low, high, style)


def draw_band(axes: Axes, x: Any, middle: Any, low: Any, high: Any, style: dict[str, Any]) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.plot(x, middle, linewidth=2, **style)


def tidy(axes: Axes) -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
