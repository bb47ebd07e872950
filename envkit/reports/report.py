"""A comparison of methods, and the forms it is written in."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envkit.checks import one_of
from envkit.extras import require
from envkit.logs.aggregates import aggregate_tasks
from envkit.logs.figures import PICTURES, save_figure
from envkit.reports import formats
from envkit.reports.pictures import FIGURES, draw
from envkit.reports.scores import Scores
from envkit.system.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TABLES = (".md", ".tex", ".csv", ".txt", ".json")


class Report:
    """What `make_report` returns. Printing it gives the tables, and Jupyter shows them.

    Do not build one yourself: `scores` is internal, and `seed` is that of the bootstrap.

    Attributes:
        aggregates: For each method, what `envkit.logs.aggregate` gives, over the tasks that have reference scores and
            that all the methods share. It is empty if there are no such tasks.
        notes: A sentence for each missing task, uneven number of seeds, single seed, unfinished run and the like.
    """

    def __init__(self, scores: Scores, notes: list[str], seed: int) -> None:
        self._scores, self.notes = scores, notes
        compared = scores.compared if scores.shared_tasks else []
        self.aggregates = {method: aggregate_tasks(scores.strata(method), seed) for method in compared}

    def __repr__(self) -> str:
        return formats.text(self._document())

    def _repr_markdown_(self) -> str:
        return formats.markdown(self._document())

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain JSON data, with None for a number that does not exist.

        The keys are `methods`, `aggregated_tasks`, `last` and `notes`. A method has `tasks`, `missing` and, if it has
        aggregates, `iqm`, `median`, `mean` and `optimality_gap`, each `[value, low, high]`. A task has the mean `score`
        of its runs, their sample `std`, the mean `normalized` score, and `runs`. A run has `path`, `score`, the
        number of `episodes` in that score, `steps` and `unfinished`.
        """
        scores, methods = self._scores, {}
        for method, tasks in scores.runs.items():
            methods[method] = {
                "tasks": {task: self._task(method, task) for task in tasks},
                "missing": [task for task in scores.tasks if task not in tasks],
                **{
                    name: [None if math.isnan(number) else number for number in estimate]
                    for name, estimate in self.aggregates.get(method, {}).items()
                },
            }
        return {"methods": methods, "aggregated_tasks": scores.shared_tasks, "last": scores.last, "notes": self.notes}

    def plot(self, figure: str = "all") -> Figure:
        """Return a matplotlib figure.

        Args:
            figure: "curves" has a panel of learning curves for each task, smoothed over `last` episodes. "intervals"
                has the aggregates. "profiles" has the share of runs above each score. "all" has those that there are.
        """
        return draw(self._scores, self.aggregates, self.notes, one_of("figure", figure, FIGURES))

    def save(self, path: str | os.PathLike[str], figure: str = "all") -> None:
        """Write the whole file or nothing. Folders are created.

        Args:
            path: Its extension chooses the format: `.md`, `.tex`, `.csv`, `.txt`, `.json`, or a picture (`.png`,
                `.pdf`, `.svg`, `.jpg`, `.webp`). Names stay text in each.
            figure: What a picture shows, as in `plot`.
        """
        suffix = output_format(path)
        if suffix in PICTURES:
            return save_figure(self.plot(figure), path)
        if suffix == ".json":
            content = json.dumps(self.to_dict(), indent=2)
        elif suffix == ".csv":
            content = formats.csv(self.to_dict())
        else:
            content = {".md": formats.markdown, ".tex": formats.latex, ".txt": formats.text}[suffix](self._document())
        with atomic_write(path) as file:
            file.write(f"{content}\n".encode(errors="backslashreplace"))

    def _task(self, method: str, task: str) -> dict[str, Any]:
        scores, raw = self._scores, self._scores.raw(method, task)
        return {
            "score": float(raw.mean()),
            "std": float(raw.std(ddof=1)) if len(raw) > 1 else None,
            "normalized": float(scores.normalized(method, task).mean()) if task in scores.scales else None,
            "runs": [
                {
                    "path": str(one.run.path),
                    "score": one.score,
                    "episodes": one.episodes,
                    "steps": one.run.steps,
                    "unfinished": bool(one.unfinished),
                }
                for one in scores.runs[method][task]
            ],
        }

    def _document(self) -> formats.Document:
        return formats.layout(self.to_dict(), self._scores.tasks, self._scores.unit)


def output_format(path: str | os.PathLike[str]) -> str:
    """Return the extension of a file that a report can be written to."""
    suffix = Path(path).suffix.lower()
    if suffix in PICTURES:
        require("matplotlib", "plot")
    elif suffix not in _TABLES:
        raise ValueError(
            f"Cannot write a report to {path}: its name must end in one of {', '.join(_TABLES + PICTURES)}."
        )
    return suffix
