from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from envkit.preprocessing import statistics
from envkit.preprocessing.normalizer import Normalizer
from envkit.spaces import assemble, pick
from envkit.wrappers._base import Wrapper

_ROW = np.ones(1, bool)


class Normalize(Normalizer, Wrapper):
    """Standardises observations, and divides rewards by the standard deviation of the discounted return.

    The statistics update until `training` is set to False. A NaN or an infinity raises `ValueError` and leaves them
    unharmed. In a vector env each such wrapper has statistics of its own; `VecNormalize` pools them.

    Args:
        env: An env that observes a Box, or Dicts and Tuples that hold some. Other parts pass unchanged.
        obs: Whether to scale observations, or the keys of a Dict to scale. They come out as float32.
        reward: Whether to scale rewards.
        gamma: The discount of the return.
        clip: Scaled values are clipped to plus or minus this.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        obs: bool | Collection[str] = True,
        reward: bool = True,
        gamma: float = 0.99,
        clip: float = 10.0,
    ) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self.observation_space = self._prepare(env.observation_space, 1, obs, reward, gamma, clip)

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: gymnasium.Env) -> Normalize:
        """Wrap `env` with the settings and statistics that `save` wrote to `path`, frozen."""
        return cls._around(env, *statistics.read(path), str(path))

    @classmethod
    def shared(cls, source: Any, env: gymnasium.Env) -> Normalize:
        """Wrap `env`, frozen, with the live statistics of the normaliser in `source`, a single or vector env."""
        return cls._from_source(source, env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._returns[:] = 0
        self._learn(self._batch(observation), _ROW, _ROW, None)
        return self._scaled(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        counted = ~_ROW if terminated or truncated else _ROW
        self._learn(self._batch(observation), _ROW, counted, ([float(reward)], _ROW))
        self.raw_rewards = reward
        return self._scaled(observation), float(self.normalize_reward(reward)), terminated, truncated, info

    def _batch(self, observation: Any) -> Any:
        return assemble(self._space, ([pick(observation, path)] for path in self._paths))

    def _refusal(self, row: int, problem: str) -> Exception:
        return ValueError(f"Cannot normalise {self.unwrapped}: {problem}. The statistics are unchanged.")
