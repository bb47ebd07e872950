"""Timing contenders against each other on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm


@dataclass
class Contender:
    """`play` takes one step of every env for each batch of actions, and leaves no work running."""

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

    `sample` returns a batch for `n` envs. A warm-up sizes the turns so that the first contender's take `turn_seconds`,
    which must be short enough that the machine's speed is the same for a whole round.
    """
    names, steps = list(contenders), 2
    while True:
        actions = [sample() for _ in range(steps)]
        seconds, *_ = [_turn(contender, actions) for contender in contenders.values()]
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
    time.sleep(0.02)  # Lets the last contender's threads and workers stop spinning.
    start = time.perf_counter()
    contender.play(actions)
    return time.perf_counter() - start
