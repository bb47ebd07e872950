"""A comparison of methods, and the forms it is written in."""

import json
import math
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.logs.aggregates import aggregate_tasks
from envkit.logs.layouts import Layout, Paths, name_runs, training_folders
from envkit.logs.plotting import PICTURES, output_format, save_figure
from envkit.logs.runs import read_runs
from envkit.reports import caveats, formats
from envkit.reports.reference import Reference, game_named, load_reference, own_scale
from envkit.reports.scores import Scores
from envkit.system.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = ("all", "curves", "intervals", "profiles")
FORMATS = (".md", ".tex", ".csv", ".txt", ".json", *PICTURES)


class Report:
    """What `make_report` builds from its `scores` and `seed`. Printing it gives the tables, and Jupyter shows them.

    Attributes:
        aggregates: For each method, what `envkit.logs.aggregate` gives, over the tasks that have reference scores and
            that all the methods share. It is empty if there are no such tasks.
        notes: A sentence for each missing task, uneven number of seeds, single seed, unfinished run and the like.
    """

    def __init__(self, scores: Scores, notes: list[str], seed: int) -> None:
        self._scores, self.notes = scores, notes
        self.aggregates = {method: aggregate_tasks(tasks, seed) for method, tasks in scores.strata.items()}

    def __repr__(self) -> str:
        return self._text(".txt")

    def _repr_markdown_(self) -> str:
        return self._text(".md")

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain JSON data, with None for a number that does not exist.

        The keys are `methods`, `aggregated_tasks`, `last` and `notes`. A method has `tasks`, `missing` and, if it has
        aggregates, `iqm`, `median`, `mean` and `optimality_gap`, each `[value, low, high]`. A task has the mean `score`
        of its runs, their sample `std`, the mean `normalized` score, and `runs`. A run has `path`, `score`, the
        number of `episodes` in that score, `steps` and `unfinished`.
        """
        scores, methods = self._scores, dict[str, Any]()
        for method, tasks in scores.runs.items():
            missing = [task for task in scores.tasks if task not in tasks]
            methods[method] = {"tasks": {task: self._task(method, task) for task in tasks}, "missing": missing}
            for name, estimate in self.aggregates.get(method, {}).items():
                methods[method][name] = [None if math.isnan(number) else number for number in estimate]
        return {"methods": methods, "aggregated_tasks": scores.shared, "last": scores.last, "notes": self.notes}

    def plot(self, figure: str = "all") -> "Figure":
        """Return a matplotlib `figure` of the "curves", the aggregates' "intervals", the "profiles", or "all"."""
        require("matplotlib", "plot")
        from envkit.reports.pictures import draw

        return draw(self._scores, self.aggregates, self.notes, one_of("figure", figure, FIGURES))

    def save(self, path: str | os.PathLike[str], figure: str = "all") -> None:
        """Write `path` whole: `.md`, `.tex`, `.csv`, `.txt`, `.json`, or a `figure` as `.png`, `.pdf` or `.svg`."""
        if (suffix := output_format(path, FORMATS)) in PICTURES:
            return save_figure(self.plot(figure), path)
        with atomic_write(path) as file:
            file.write(f"{self._text(suffix)}\n".encode(errors="backslashreplace"))

    def _task(self, method: str, task: str) -> dict[str, Any]:
        scores, runs = self._scores, self._scores.runs[method][task]
        raw, keys = np.array([run.score for run in runs]), ("score", "episodes", "steps")
        return {
            "score": float(raw.mean()),
            "std": float(raw.std(ddof=1)) if len(raw) > 1 else None,
            "normalized": float(scores.normalized(method, task).mean()) if task in scores.scales else None,
            "runs": [
                {"path": str(run.path), **{key: getattr(run, key) for key in keys}, "unfinished": bool(run.unfinished)}
                for run in runs
            ],
        }

    def _text(self, suffix: str) -> str:
        data = self.to_dict()
        if suffix in (".json", ".csv"):
            return json.dumps(data, indent=2) if suffix == ".json" else formats.csv(data)
        write = {".md": formats.markdown, ".tex": formats.latex, ".txt": formats.text}[suffix]
        return "\n\n".join(write(formats.tables_of(data, self._scores.tasks, self._scores.unit), self.notes))


def make_report(
    paths: Paths,
    *,
    last: int = 100,
    reference: Reference | None = None,
    seed: int = 0,
    progress: bool | None = None,
    layout: str | None = None,
) -> Report:
    """Score every folder of logs under `paths`, and compare the methods. One run's episodes are in memory at a time.

    Args:
        paths: One or more trees of Monitor logs, from envkit, Stable-Baselines3 or OpenAI Baselines.
        last: A run's score is the mean return of this many last episodes, over all its logs.
        reference: The scores that count as 0 and 1, as `{task: (low, high)}` or as a CSV file with those three
            columns. Atari games have their random and human scores unless listed. Other tasks are not aggregated.
        seed: Seeds the bootstrap.
        progress: Show a progress bar. By default, only on a terminal.
        layout: Where runs are below each of `paths`, such as `{method}/{task}/{seed}`. Common trees need none.

    Raises:
        FileNotFoundError: A path holds no logs.
        ValueError: A file cannot be read, no run has an episode, or the tree can be read in two ways.
    """
    last, seed = whole_number("last", last), whole_number("seed", seed, 0)
    require("scipy", "logs")
    own, pattern = load_reference(reference), None if layout is None else Layout(layout)
    runs, notes = [], list[str]()
    for run in read_runs(training_folders(paths, pattern, notes), notes, "steps", progress, last_start=True):
        runs.append(run)
        if len(run.returns):
            run.score, run.episodes = float(run.returns[-last:].mean()), min(last, len(run.returns))
            run.smooth(last, 1000)
    notes += name_runs(runs, pattern, "seeds", lambda n: game_named(n) or own_scale(n, own) or re.search(r"-v\d+$", n))
    scores = Scores(runs, own, last, notes)
    return Report(scores, [*caveats.describe(scores, reference is not None), *notes], seed)
