"""Timing contenders against each other on a machine whose speed drifts."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

_SETTLE_SECONDS = 0.02  # Lets the last contender's threads and workers stop spinning.


@dataclass
class Contender:
    """Something that is ready to step.

    Attributes:
        play: Takes one step of every env for each batch of actions, and leaves no work running.
    """

    play: Callable[[Sequence[Any]], None]
    close: Callable[[], None]


@dataclass
class Result:
    """Each contender's env steps a second, in each round."""

    speeds: dict[str, np.ndarray]

    def speed(self, name: str) -> float:
        return float(np.median(self.speeds[name]))

    def ratio(self, name: str, other: str) -> tuple[float, float, float]:
        """The lower quartile, the median and the upper quartile of the rounds' ratios."""
        low, middle, high = np.percentile(self.speeds[name] / self.speeds[other], [25, 50, 75])
        return float(low), float(middle), float(high)

    def hardest(self, name: str, others: Sequence[str]) -> str:
        """The one of `others` that `name` does worst against."""
        return min(others, key=lambda other: self.ratio(name, other)[1])

    def describe(self, name: str, other: str) -> str:
        low, middle, high = self.ratio(name, other)
        return f"{middle:.2f}x ({low:.2f}-{high:.2f})"


def race(
    contenders: Mapping[str, Contender], sample: Callable[[], Any], n: int, rounds: int = 20, turn_seconds: float = 0.4
) -> Result:
    """Have the contenders take short turns. In each round all play the same actions, and the order rotates.

    Args:
        contenders: By name. A turn of the first one takes about `turn_seconds`.
        sample: Returns a batch of actions.
        n: The envs that each contender steps.
        rounds: Timed rounds. A warm-up, which also sizes the turns, comes first.
        turn_seconds: Short enough that the machine's speed is the same for a whole round.
    """
    names = list(contenders)
    steps = 2
    while True:
        actions = [sample() for _ in range(steps)]
        seconds = _turn(contenders[names[0]], actions)
        for name in names[1:]:  # The others stay at the same point of their games.
            _turn(contenders[name], actions)
        if seconds > turn_seconds / 4 and steps > 2:  # The very first steps are slow.
            break
        steps *= 2
    steps = max(2, round(steps * turn_seconds / seconds))
    speeds: dict[str, list[float]] = {name: [] for name in names}
    for number in tqdm(range(rounds), unit="round", leave=False, disable=None):
        actions = [sample() for _ in range(steps)]
        first = number % len(names)
        for name in names[first:] + names[:first]:
            speeds[name].append(steps * n / _turn(contenders[name], actions))
    return Result({name: np.array(values) for name, values in speeds.items()})


def _turn(contender: Contender, actions: Sequence[Any]) -> float:
    time.sleep(_SETTLE_SECONDS)
    start = time.perf_counter()
    contender.play(actions)
    return time.perf_counter() - start
