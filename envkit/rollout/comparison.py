"""Telling whether one policy beats another."""

from typing import NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envkit.extras import require
from envkit.rollout.evaluation import Evaluation

_RESAMPLES = 9999
_DRAWS_AT_ONCE = 10**6


class Difference(NamedTuple):
    """A mean difference, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def compare(a: Evaluation, b: Evaluation) -> dict[str, Difference | None]:
    """Return the mean of `a` minus `b` in "return" and in "success", each as `(value, low, high)`.

    The 95% interval is SciPy's percentile bootstrap of the episodes' differences, widened as Student's t widens the
    normal interval, since it is otherwise too narrow for few episodes. Agents that shared an episode are drawn
    together. The same evaluations always give the same interval. "success" is None unless both report it. Needs the
    `logs` extra.

    Raises:
        ValueError: `a` and `b` are not of the same episodes, or are of only one.
    """
    for each in (a, b):
        if not isinstance(each, Evaluation):
            raise TypeError(f"compare takes two results of envkit.evaluate, not {each!r:.80}.")
        if not each.seeds or None in each.seeds:
            raise ValueError("compare needs fixed episodes. Give evaluate envkit's vector envs, and seed= or seeds=.")
    if len(a.seeds) != len(b.seeds):
        raise ValueError(f"compare needs the same episodes, but a has {len(a.seeds)} and b has {len(b.seeds)}.")
    for name in ("seeds", "env_ids", "options", "agents"):
        for k, (ours, theirs) in enumerate(zip(getattr(a, name), getattr(b, name), strict=True)):
            if not data_equivalence(ours, theirs, exact=True):
                raise ValueError(
                    f"compare needs the same episodes, but {name}[{k}] is {ours!r:.80} in a and {theirs!r:.80} in b."
                )
    groups = np.unique(a.numbers or range(len(a.seeds)), return_inverse=True)[1]
    if not groups.any():
        raise ValueError("compare needs at least two episodes to give an interval.")
    first, second = a.successes, b.successes
    return {
        "return": _difference(a.returns - b.returns, groups),
        "success": None if first is None or second is None else _difference(first - second, groups),
    }


def _difference(differences: np.ndarray, groups: np.ndarray) -> Difference:
    stats = require("scipy.stats", "logs")
    totals, sizes = np.bincount(groups, differences), np.bincount(groups)
    n = len(sizes)
    low, high = stats.bootstrap(
        (totals, sizes),
        lambda totals, sizes, axis: totals.sum(axis) / sizes.sum(axis),
        paired=True,
        method="percentile",
        confidence_level=1 - 2 * stats.norm.sf(stats.t.ppf(0.975, n - 1) * np.sqrt(n / (n - 1))),
        n_resamples=_RESAMPLES,
        batch=max(1, _DRAWS_AT_ONCE // n),
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Difference(float(differences.mean()), float(low), float(high))
