"""From logs to learning curves: which runs belong together, smoothing, and the mean over seeds."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from envkit.logs.reader import find_runs

if TYPE_CHECKING:
    import pandas

GROUPINGS = ("seeds", "path", "all", "none")
BANDS = ("std", "sem", "range")
X_AXES = ("steps", "episodes", "time")

_POINTS = 1000
# A bare number inside a name is not taken for a seed: batch-32 and batch-64 are different experiments.
_SEED = re.compile(r"^\d+$|(?:^|[-_. ]+)(?:seed|run|s)[-_= ]?\d+(?=$|[-_ ])|seed[-_= ]?\d+", re.IGNORECASE)


@dataclass
class Curve:
    """One run: each episode's position and return, and the mean return of the last few episodes."""

    x: np.ndarray
    returns: np.ndarray
    smooth: np.ndarray


def group_runs(paths: Sequence[Path], group: str) -> list[tuple[str, list[Path]]]:
    """Find the runs under `paths`, and return each curve's label with its runs. A run given twice counts once."""
    given: dict[Path, Path] = {}
    for path in paths:
        for run in find_runs(path):
            given.setdefault(Path(os.path.abspath(run)), Path(os.path.abspath(path)))
    groups: dict[tuple[str, ...], list[Path]] = {}
    shared = _shared_start([run.parts for run in given])
    for run, path in given.items():
        unseeded = [_SEED.sub("", part).strip("-_. ") for part in run.parts[len(shared) :]]
        keys = {"seeds": (*shared, *filter(None, unseeded)), "path": path.parts, "all": shared, "none": run.parts}
        groups.setdefault(keys[group], []).append(run)
    return list(zip(_labels(list(groups)), groups.values(), strict=True))


def _shared_start(paths: list[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def _labels(keys: list[tuple[str, ...]]) -> list[str]:
    """Name each path by the parts that the others do not share."""
    start = min(len(_shared_start(keys)), min(map(len, keys)) - 1)
    names = [key[max(start, 0) :] for key in keys]
    while all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        names = [name[:-1] for name in names]
    return ["/".join(name) for name in names]


def learning_curve(results: pandas.DataFrame, x: str, window: int) -> Curve:
    """Smooth over the last `window` episodes, or as many as there are. Returns that are not finite are left out."""
    positions = np.arange(1, len(results) + 1) if x == "episodes" else results["t" if x == "time" else x].to_numpy()
    finite = np.isfinite(results["r"].to_numpy())
    returns, window = results["r"][finite], min(window, len(results))
    return Curve(positions[finite], returns.to_numpy(), returns.rolling(window, min_periods=1).mean().to_numpy())


def mean_and_band(curves: Sequence[Curve], band: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return x, the mean, and the band's two edges, over the stretch that every run covers (it may be empty).

    Going further would make the mean jump wherever a run starts or stops.
    """
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.linspace(first, last, _POINTS if first <= last else 0)
    runs = np.array([np.interp(x, curve.x, curve.smooth) for curve in curves])
    mean = runs.mean(axis=0)
    if band == "range":
        return x, mean, runs.min(axis=0), runs.max(axis=0)
    spread = runs.std(axis=0, ddof=1) / (np.sqrt(len(runs)) if band == "sem" else 1)
    return x, mean, mean - spread, mean + spread
