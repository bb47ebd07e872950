"""From episodes to learning curves: smoothing, and the mean over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from envkit.extras import require

BANDS = {"std": "mean ± s.d.", "sem": "mean ± s.e.", "range": "mean and range"}


class Curve(NamedTuple):
    """One run: episodes' positions and returns, their moving average, and where later starts in its folder began."""

    x: np.ndarray
    returns: np.ndarray
    smooth: np.ndarray
    starts: np.ndarray


def learning_curve(x: np.ndarray, returns: np.ndarray, start: np.ndarray, window: int, points: int) -> Curve:
    """Smooth over the last `window` episodes of the same start, then keep at most `points`, evenly spread."""
    firsts, series = np.flatnonzero(np.diff(start)) + 1, require("pandas", "logs").Series
    smooth = [series(part).rolling(min(window, len(part)), min_periods=1).mean() for part in np.split(returns, firsts)]
    kept = np.linspace(0, len(x) - 1, min(len(x), points)).round().astype(int)
    return Curve(x[kept], returns[kept], np.concatenate(smooth)[kept], x[firsts])


def mean_and_band(curves: Sequence[Curve], band: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return x, the mean and the band's edges, where all the runs overlap. Further on, the mean would jump."""
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.linspace(first, last, 1000 if first <= last else 0)
    runs = np.array([np.interp(x, curve.x, curve.smooth) for curve in curves])
    mean, spread = runs.mean(axis=0), runs.std(axis=0, ddof=1) / (np.sqrt(len(runs)) if band == "sem" else 1)
    return (x, mean, runs.min(axis=0), runs.max(axis=0)) if band == "range" else (x, mean, mean - spread, mean + spread)
