"""Aggregate scores and performance profiles, with stratified bootstrap intervals (Agarwal et al., 2021)."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from envkit.checks import whole_number
from envkit.extras import require

METRICS = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}


def aggregate(scores: ArrayLike, seed: int = 0) -> dict[str, tuple[float, float, float]]:
    """Summarise a method's normalised scores, as Agarwal et al. (2021) recommend and as rliable computes them.

    `scores` is an array of runs by tasks. The result has `"iqm"`, `"median"`, `"mean"` and `"optimality_gap"`, each as
    `(value, low, high)`: the 95% percentile interval of 10,000 bootstrap samples, which `seed` seeds and which redraw
    the runs of every task separately. A single run gives NaN ends, with a warning.
    """
    try:
        table = np.asarray(scores, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"scores must be numbers, with the same number of runs for each task: {error}") from None
    if table.ndim != 2 or not table.size:
        hint = " For one task, pass scores[:, None]." if table.ndim == 1 and table.size else ""
        raise ValueError(f"scores must be an array of runs by tasks, but its shape is {table.shape}.{hint}")
    for run, task in np.argwhere(~np.isfinite(table))[:1]:
        raise ValueError(f"scores[{run}, {task}] is {table[run, task]}. Leave out that run or that task.")
    seed = whole_number("seed", seed, 0)
    if len(table) == 1:
        warnings.warn("scores has a single run, so there is no interval: low and high are NaN.", stacklevel=2)
    return aggregate_tasks(list(table.T), seed)


def aggregate_tasks(tasks: Sequence[np.ndarray], seed: int = 0) -> dict[str, tuple[float, float, float]]:
    """Like `aggregate`, from one array of scores for each task. Their lengths may differ."""
    trim_mean = require("scipy.stats", "logs").trim_mean

    def estimates(samples: list[np.ndarray]) -> np.ndarray:
        pooled, means = np.concatenate(samples, -1), np.array([sample.mean(-1) for sample in samples])
        gap = 1 - np.minimum(pooled, 1).mean(-1)
        return np.array([trim_mean(pooled, 0.25, axis=-1), np.median(means, 0), means.mean(0), gap])

    rows = _with_interval(estimates, tasks, 10_000, seed).T.tolist()
    return {name: tuple(row) for name, row in zip(METRICS, rows, strict=True)}


def performance_profile(tasks: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """Return three rows: the share of runs that score above each threshold, and the two edges of its 95% band."""

    def shares(samples: list[np.ndarray]) -> np.ndarray:
        pooled = np.concatenate(samples, -1)
        return np.array([(pooled > threshold).mean(-1) for threshold in thresholds])

    return _with_interval(shares, tasks, 2000, 0)


def _with_interval(
    statistic: Callable[[list[np.ndarray]], np.ndarray], tasks: Sequence[np.ndarray], resamples: int, seed: int
) -> np.ndarray:
    value = statistic(list(tasks))
    varied = [scores for scores in tasks if len(scores) > 1]
    single = [scores for scores in tasks if len(scores) == 1]  # SciPy refuses these; every redraw gives them back.
    if not varied:
        return np.array([value, value * np.nan, value * np.nan])

    def of_redrawn(*samples: np.ndarray, axis: int) -> np.ndarray:
        return statistic([*samples, *(np.broadcast_to(one, (*samples[0].shape[:-1], 1)) for one in single)])

    # SciPy redraws each of several samples separately, which is the stratified bootstrap.
    bootstrap, rng = require("scipy.stats", "logs").bootstrap, np.random.default_rng(seed)
    batch = max(1, 1_000_000 // sum(map(len, tasks)))  # Bounds the memory.
    result = bootstrap(varied, of_redrawn, n_resamples=resamples, batch=batch, method="percentile", rng=rng)
    return np.array([value, *result.confidence_interval])
