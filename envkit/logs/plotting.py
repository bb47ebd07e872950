"""`plot_results`: from folders of logs to a figure of learning curves."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.logs.curves import BANDS, X_AXES, Curve, learning_curve
from envkit.logs.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from envkit.logs.runs import Paths, Run

_TIME_UNITS = (("Hours", 3600), ("Minutes", 60), ("Seconds", 1))


def plot_results(
    paths: Paths,
    *,
    x: str = "steps",
    window: int | None = None,
    group: str = "seeds",
    band: str = "std",
    labels: Sequence[str] | None = None,
    title: str | None = None,
    layout: str | None = None,
) -> Figure:
    """Draw smoothed returns, with a panel for each env, and return the matplotlib figure.

    A mean spans only the stretch that all its runs cover, and each run is drawn faintly in full. Runs with no episodes,
    and returns that are NaN or infinite, are left out with a warning. A dotted line marks a second start in a folder.

    Args:
        paths: Log files, folders of logs, or folders with such folders at any depth. Each folder of logs is one run.
        x: "steps", "episodes" or "time".
        window: Episodes in the moving average. The default is the square root of the median run's, at most 100.
        group: Which runs of an env make one curve. "seeds": those whose paths differ only by a seed (`ppo/3`,
            `ppo-seed3`, `ppo_s3`, `run3`). "path": those under the same one of `paths`. "all" or "none".
        band: Around a mean: the runs' sample standard deviation ("std"), its standard error ("sem") or their "range".
        labels: One for each curve. The default is the part of the path that tells it from the others.
        title: The default is the env's id.
        layout: Where the method, the task and the seed stand in the runs' paths, as in `make_report`.
    """
    from envkit.logs import panels as drawing  # Every worker imports this package, and few processes draw.
    from envkit.logs.layouts import GROUPINGS, Layout, name_runs
    from envkit.logs.runs import in_order, read_runs, x_label

    column = "t" if one_of("x", x, X_AXES) == "time" else x
    one_of("band", band, BANDS)
    one_of("group", group, GROUPINGS)
    window = None if window is None else whole_number("window", window)
    require("matplotlib", "plot")

    notes: list[str] = []
    pattern = None if layout is None else Layout(layout)
    loaded = [(run, rows[column], rows["r"], rows["start"]) for run, rows in read_runs(paths, pattern, notes)]
    runs = [run for run, *_ in loaded]
    name_runs(runs, pattern, group)
    if labels is not None:
        _relabel(runs, [labels] if isinstance(labels, str) else labels)
    label, unit = x_label(runs, notes) if x == "steps" else x.capitalize(), 1
    for note in notes:
        warnings.warn(note, stacklevel=2)
    loaded = [entry for entry in loaded if len(entry[2])]
    window = window or min(int(np.median([len(returns) for _, _, returns, _ in loaded]) ** 0.5), 100)
    if x == "time":
        longest = max(times[-1] for _, times, _, _ in loaded)
        label, unit = next(pair for pair in _TIME_UNITS if longest >= 3 * pair[1] or pair[1] == 1)

    methods = list(dict.fromkeys(run.method for run, *_ in loaded))
    methods = in_order(methods) if labels is None else methods
    panels: dict[str, dict[str, list[Curve]]] = {task: {} for task in sorted({run.task for run, *_ in loaded})}
    while loaded:  # Each run's episodes are freed as its curve is made.
        run, positions, returns, start = loaded.pop(0)
        curve = learning_curve(positions / unit, returns, start, window).thinned(3000)
        panels[run.task].setdefault(run.method, []).append(curve)

    styles, names = drawing.method_styles(methods), drawing.legend_labels(panels, methods, band)
    *_, width, height = drawing.grid_size(len(panels))
    if len(panels) > 1:
        columns, legend_height = drawing.legend_size(names, width)
        figure = new_figure(width, height + legend_height)
        placement = {"loc": "outside lower center", "ncols": columns, "frameon": False}
    elif len(names) > 5:  # Beside the panel, which it would cover.
        columns, legend_width, legend_height = drawing.side_legend_size(names)
        figure = new_figure(width + legend_width, max(height, legend_height + 0.8))
        placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": columns, "frameon": False}
    else:
        figure, placement = new_figure(width, height), {"loc": "best"}
    drawing.draw_panels(figure, panels, styles, band, label, window)
    drawing.draw_legend(figure if len(panels) > 1 else figure.axes[0], styles, names, **placement)
    if title is not None:
        (figure.axes[0].set_title if len(panels) == 1 else figure.suptitle)(literal(title))
    return figure


def _relabel(runs: list[Run], labels: Sequence[str]) -> None:
    """Take one label for each method, or one for each curve of each panel."""
    for keys in ([(run.method, "") for run in runs], [(run.method, run.task) for run in runs]):
        if len(curves := dict.fromkeys(keys)) == len(labels):
            # Equal labels in one panel get invisible spaces, so that their curves stay apart.
            pairs = [(label, task) for label, (_, task) in zip(labels, curves, strict=True)]
            unique = [f"{pair[0]}{chr(0x200B) * pairs[:i].count(pair)}" for i, pair in enumerate(pairs)]
            names = dict(zip(curves, unique, strict=True))
            for run, key in zip(runs, keys, strict=True):
                run.method = names[key]
            return
    methods = dict.fromkeys(run.method for run in runs)
    raise ValueError(f"Give one label for each curve ({', '.join(methods)}): {len(methods)}, not {len(labels)}.")
