"""Scripted envs whose right results can be worked out by hand."""

import zlib
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.checks import real_number, whole_number


class Count(gymnasium.Env[np.ndarray, Any]):
    """Observes 0 at reset and `t` at step `t`, pays 1 a step, and ends at step `length`.

    Args:
        length: Steps in an episode.
        truncate: End by truncation instead of termination.
        reuse: Return the same array and the same info dict every time, as careless envs do.
    """

    def __init__(self, length: int = 3, truncate: bool = False, reuse: bool = False) -> None:
        self.observation_space = spaces.Box(0, length, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.length, self.truncate, self.reuse = length, truncate, reuse
        self.t = 0
        self._observation = np.zeros(1, np.float32)
        self._info: dict[str, Any] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.t += 1
        ended = self.t >= self.length
        observation, info = self._observe()
        return observation, 1.0, ended and not self.truncate, ended and self.truncate, info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        self._observation[0] = self._info["t"] = self.t
        if self.reuse:
            return self._observation, self._info
        return self._observation.copy(), dict(self._info)


class Rewards(Count):
    """A `Count` that pays `rewards` in turn and ends with the last: by truncation if `truncate`, else termination."""

    def __init__(self, rewards: Iterable[float], truncate: bool = False) -> None:
        self.rewards = [real_number("rewards", reward) for reward in rewards]
        if not self.rewards:
            raise ValueError("rewards must hold at least one reward.")
        super().__init__(len(self.rewards), truncate)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = super().step(action)
        return observation, self.rewards[self.t - 1], terminated, truncated, info


class Wander(gymnasium.Env[Any, Any]):
    """Has the spaces it is given, and results that look random but follow from the seed and the actions.

    A wrong seed or a wrong action therefore shows at once. Rewards are multiples of 0.25 from -2 to 2, so their
    sums are exact. Each step terminates with probability `1 / length`, and step `length` is truncated.
    The info is `{"t": steps so far}`.

    Args:
        observation_space: Any space. By default, `Box(-1, 1, (3,))`.
        action_space: Any space that flattens to an array. By default, `Discrete(3)`.
        length: The most steps in an episode.
    """

    def __init__(
        self, observation_space: Space[Any] | None = None, action_space: Space[Any] | None = None, length: int = 8
    ) -> None:
        self.observation_space = spaces.Box(-1, 1, (3,)) if observation_space is None else deepcopy(observation_space)
        self.action_space = spaces.Discrete(3) if action_space is None else deepcopy(action_space)
        self.length = whole_number("length", length)
        self.t = 0
        self._sampler = deepcopy(self.observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        return self._observe(int(self.np_random.integers(2**32))), {"t": self.t}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.t += 1
        flat = np.asarray(spaces.flatten(self.action_space, action), "<f8")
        key = zlib.crc32(flat.tobytes(), int(self.np_random.integers(2**32)))
        rest, quarters = divmod(key, 17)
        return self._observe(key), quarters / 4 - 2, rest % self.length == 0, self.t >= self.length, {"t": self.t}

    def _observe(self, key: int) -> Any:
        self._sampler.seed(key)
        return self._sampler.sample()
