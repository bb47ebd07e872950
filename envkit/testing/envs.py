"""Scripted envs whose right results can be worked out by hand."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Count(gymnasium.Env[np.ndarray, int]):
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
