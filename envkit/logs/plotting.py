"""`plot_results`: from folders of logs to a figure of learning curves."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.system.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

X_AXES = ("steps", "episodes", "time")
BANDS = ("std", "sem", "range")
GROUPINGS = ("seeds", "path", "all", "none")
PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def plot_results(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    x: str = "steps",
    window: int | None = None,
    group: str = "seeds",
    band: str = "std",
    labels: Sequence[str] | None = None,
    title: str | None = None,
    layout: str | None = None,
) -> "Figure":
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
    require("matplotlib", "plot")
    from envkit.logs.figures import NotebookFigure, Panels, literal  # Every worker imports this package.
    from envkit.logs.layouts import Layout, name_runs, training_folders
    from envkit.logs.runs import methods_of, read_runs, x_label

    x, band, group = one_of("x", x, X_AXES), one_of("band", band, BANDS), one_of("group", group, GROUPINGS)
    window = None if window is None else whole_number("window", window)
    notes, pattern = list[str](), None if layout is None else Layout(layout)
    runs = list(read_runs(training_folders(paths, pattern, notes), notes, x, progress=None, last_start=False))
    name_runs(runs, pattern, group)
    runs = [run for run in runs if len(run.returns)]
    label, unit = x_label(runs, notes) if x == "steps" else x.capitalize(), 1
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if x == "time":
        hours = max(run.x[-1] for run in runs) / 3600
        label, unit = ("Hours", 3600) if hours >= 3 else ("Minutes", 60) if hours >= 0.05 else ("Seconds", 1)
    window = window or min(int(np.median([len(run.returns) for run in runs]) ** 0.5), 100)
    for run in runs:
        run.x, run.starts = run.x / unit, run.starts / unit
        run.smooth(window, 3000)

    methods = methods_of(runs) if labels is None else [*dict.fromkeys(run.method for run in runs)]
    names = methods if labels is None else [labels] if isinstance(labels, str) else labels
    if len(names) != len(methods):  # They may name the curves of each panel apart.
        if len(names) != len({(run.method, run.task) for run in runs}):
            raise ValueError(f"Give one label for each curve ({', '.join(methods)}): {len(methods)}, not {len(names)}.")
        for run in runs:
            run.method += f"\0{run.task}"
        methods = [*dict.fromkeys(run.method for run in runs)]
    panels = Panels(runs, methods, band)
    legend, legend_height = panels.legend(panels.labels(names), panels.width)
    inside = len(panels.curves) == 1 and len(methods) <= 5  # A longer legend would cover the curves.
    figure = NotebookFigure(panels.width, panels.height + (0 if inside else legend_height))
    panels.draw(figure, label, window)
    if inside:
        figure.axes[0].legend(**legend | {"ncols": 1, "frameon": True}, loc="best")
    else:
        figure.legend(**legend, loc="outside lower center")
    if title is not None:
        (figure.axes[0].set_title if len(panels.curves) == 1 else figure.suptitle)(literal(title))
    return figure


def output_format(path: str | os.PathLike[str], formats: Sequence[str] = PICTURES) -> str:
    """Return the file's extension, if it is one of `formats` and what it needs is installed."""
    if (suffix := os.path.splitext(path)[1].lower()) not in formats:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(formats)}.")
    if suffix in PICTURES:
        require("matplotlib", "plot")
    return suffix


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    """Write the whole picture or nothing. Folders are created."""
    suffix = output_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=suffix[1:])
