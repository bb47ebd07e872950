"""Drawing learning curves."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.logs.curves import BANDS, GROUPINGS, X_AXES, Curve, group_runs, learning_curve, mean_and_band
from envkit.logs.figures import literal, new_figure
from envkit.logs.reader import load_results

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

_MOST_POINTS = 3000
_BAND_NAMES = {"std": "mean ± s.d.", "sem": "mean ± s.e.", "range": "mean and range"}
_TIME_UNITS = (("Hours", 3600), ("Minutes", 60), ("Seconds", 1))
_LINE_STYLES = ("-", "--", ":", "-.")


def plot_results(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    x: str = "steps",
    window: int | None = None,
    group: str = "seeds",
    band: str = "std",
    labels: Sequence[str] | None = None,
    title: str | None = None,
) -> Figure:
    """Draw smoothed returns and return the matplotlib figure. A run with no episodes is left out with a warning.

    Args:
        paths: Log files, folders of logs, or folders with such folders at any depth.
        x: "steps", "episodes" or "time".
        window: Episodes in the moving average. The default is the square root of the median run's, at most 100.
        group: Which runs make one curve. "seeds": those whose paths differ only by a seed (`ppo/3`, `ppo-seed3`,
            `ppo_s3`, `run3`). "path": those under the same one of `paths`. "all" or "none".
        band: Around a mean: the standard deviation ("std"), the standard error ("sem") or the "range" of the runs.
        labels: One for each curve. The default is the part of the path that tells it from the others.
        title: The default is the env's id.
    """
    one_of("x", x, X_AXES)
    one_of("band", band, BANDS)
    figure = new_figure(8, 4.5)
    groups = _load_groups(paths, one_of("group", group, GROUPINGS), labels)
    tables = [table for _, runs in groups for table in runs]
    if window is None:
        window = min(int(np.median([len(table) for table in tables]) ** 0.5), 100)
    window = whole_number("window", window)

    x_label, unit = x.capitalize(), 1
    if x == "time":
        longest = max(table["t"].iloc[-1] for table in tables)
        x_label, unit = next(pair for pair in _TIME_UNITS if longest >= 3 * pair[1] or pair[1] == 1)
    axes = figure.add_subplot()
    lines, names = [], []
    for number, (label, runs) in enumerate(groups):
        curves = [learning_curve(table.assign(t=table["t"] / unit), x, window) for table in runs]
        style = {"color": f"C{number % 10}", "linestyle": _LINE_STYLES[number // 10 % len(_LINE_STYLES)]}
        if len(curves) == 1:
            lines.append(_draw_run(axes, curves[0], style, episodes=len(groups) == 1))
            names.append(label)
        else:
            lines.append(_draw_mean(axes, curves, style, band))
            names.append(f"{label} ({len(curves)} runs, {_BAND_NAMES[band]})")

    axes.legend(lines, map(literal, names), loc="best", ncols=1 + (len(names) - 1) // 12, fontsize="small")
    axes.set_title(literal(", ".join(_env_ids(tables)) if title is None else title))
    axes.set(xlabel=x_label, ylabel="Return" if window == 1 else f"Return (mean of the last {window} episodes)")
    if x != "time":
        ticker = require("matplotlib.ticker", "plot")
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _load_groups(paths: Any, group: str, labels: Sequence[str] | None) -> list[tuple[str, list[pandas.DataFrame]]]:
    listed = [Path(os.path.expanduser(p)) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not listed:
        raise ValueError("paths is empty. Give at least one log or folder.")
    found = group_runs(listed, group)
    names = [label for label, _ in found]
    if labels is not None:
        labels = [labels] if isinstance(labels, str) else labels
        if len(labels) != len(found):
            raise ValueError(f"Give one label for each curve ({', '.join(names)}): {len(found)}, not {len(labels)}.")
        names = list(labels)
    groups, notes = [], []
    for name, (_, runs) in zip(names, found, strict=True):
        tables = []
        for run in runs:
            table = load_results(run)
            finite = int(np.isfinite(table["r"]).sum())
            if finite < len(table):
                notes.append(f"{run}: {len(table) - finite} returns are NaN or infinite and are left out.")
            elif not finite:
                notes.append(f"{run} has no finished episode and is left out.")
            if finite:
                tables.append(table)
        if len(_env_ids(tables)) > 1:
            notes.append(f"The curve {name} is a mean over different envs: {', '.join(_env_ids(tables))}.")
        if tables:
            groups.append((name, tables))
    if not groups:
        raise ValueError(f"There is no finished episode with a finite return in {', '.join(map(str, listed))}.")
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return groups


def _env_ids(tables: list[pandas.DataFrame]) -> list[str]:
    return sorted({str(table.attrs["env_id"]) for table in tables if table.attrs["env_id"]})


def _thinned(curve: Curve) -> np.ndarray:
    return np.linspace(0, len(curve.x) - 1, min(len(curve.x), _MOST_POINTS)).round().astype(int)


def _draw_run(axes: Any, curve: Curve, style: dict[str, Any], episodes: bool) -> Any:
    shown = _thinned(curve)
    if episodes:
        axes.scatter(curve.x[shown], curve.returns[shown], s=8, alpha=0.2, linewidths=0, color=style["color"])
    return axes.plot(curve.x[shown], curve.smooth[shown], marker="o" if len(shown) < 20 else None, **style)[0]


def _draw_mean(axes: Any, curves: list[Curve], style: dict[str, Any], band: str) -> Any:
    for curve in curves:  # Faintly, so that a run that outlasts the mean is still seen.
        shown = _thinned(curve)
        axes.plot(curve.x[shown], curve.smooth[shown], linewidth=0.6, alpha=0.35, **style)
    x, mean, low, high = mean_and_band(curves, band)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    return axes.plot(x, mean, linewidth=2, **style)[0]
