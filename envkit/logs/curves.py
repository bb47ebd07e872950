"""From episodes to learning curves: smoothing, and the mean over seeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from envkit.extras import require

BANDS = ("std", "sem", "range")
X_AXES = ("steps", "episodes", "time")

_POINTS = 1000


@dataclass
class Curve:
    """One run: each episode's position and return, and the mean return of the last few episodes.

    `starts` has the positions at which later runs began in the same folder.
    """

    x: np.ndarray
    returns: np.ndarray
    smooth: np.ndarray
    starts: Sequence[float] = ()

    def thinned(self, points: int) -> Curve:
        """Keep at most that many episodes, evenly spread, with the first and the last."""
        kept = np.linspace(0, len(self.x) - 1, min(len(self.x), points)).round().astype(int)
        return Curve(self.x[kept], self.returns[kept], self.smooth[kept], self.starts)


def learning_curve(x: np.ndarray, returns: np.ndarray, start: np.ndarray, window: int) -> Curve:
    """Smooth over the last `window` episodes of the same start, or as many as there are."""
    firsts, series = np.flatnonzero(np.diff(start)) + 1, require("pandas", "logs").Series
    smooth = [series(part).rolling(min(window, len(part)), min_periods=1).mean() for part in np.split(returns, firsts)]
    return Curve(x, returns, np.concatenate(smooth), x[firsts].tolist())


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
