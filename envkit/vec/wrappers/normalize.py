"""Scale a vector env's observations and rewards by statistics pooled over its envs."""

import os
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from envkit.errors import EnvError
from envkit.preprocessing import statistics
from envkit.preprocessing.normalizer import Normalizer
from envkit.spaces import leaves, pick
from envkit.vec.wrappers.base import VecWrapper


class _BadValue(EnvError, ValueError):
    """Caught as an env's failure, or as the `ValueError` that `Normalize` raises for the same cause."""


class VecNormalize(Normalizer, VecWrapper):
    """Standardises observations, and divides rewards by the standard deviation of the discounted return.

    The arithmetic is Stable-Baselines3's. The statistics update until `training` is set to False, and only from envs
    that moved. A NaN or an infinity raises `EnvError` with the env's index and leaves them unharmed. With several
    agents, the rows of absent ones do not enter the statistics, and still show zeros.

    Args:
        envs: Any vector env that observes a Box, or Dicts and Tuples that hold some. Other parts pass unchanged.
        obs: Whether to scale observations, or the keys of a Dict to scale. They come out as float32.
        reward: Whether to scale rewards. They come out as float32.
        gamma: The discount of the return.
        clip: Scaled values are clipped to plus or minus this.
    """

    _needs_arrays = _reuses_no_array = True

    def __init__(
        self,
        envs: VectorEnv,
        obs: bool | Collection[str] = True,
        reward: bool = True,
        gamma: float = 0.99,
        clip: float = 10.0,
    ) -> None:
        super().__init__(envs)
        space = self._prepare(envs.single_observation_space, self.num_envs, obs, reward, gamma, clip)
        if space is not envs.single_observation_space:
            self.single_observation_space, self.observation_space = space, batch_space(space, self.num_envs)

    @classmethod
    def load(cls, path: str | os.PathLike[str], envs: VectorEnv) -> "VecNormalize":
        """Wrap `envs`, of any size, with the settings and statistics that `save` wrote to `path`, frozen."""
        return cls._around(envs, *statistics.read(path), str(path))

    @classmethod
    def shared(cls, source: Any, envs: VectorEnv) -> "VecNormalize":
        """Wrap `envs`, frozen, with the live statistics of the normaliser in `source`, a single or vector env."""
        return cls._from_source(source, envs)

    def _after_either(self, *result: Any) -> Any:
        outcome = self._outcome(result)
        observations, finals, rows = outcome.observations, outcome.hidden_observations, outcome.moved | outcome.reset
        for index, final in finals.items():
            for path, name in self.names.items():
                self._check_row(pick(final, path), index, f"last {name}")
        counted, paid = rows & outcome.infos["alive"] if self.agents else rows, outcome.acted
        if outcome.ended_rows:  # An episode's last observation does not count, and the 0 of a restart is no reward.
            counted, paid = counted & (outcome.began | ~outcome.ended), paid & ~outcome.failed
        self._learn(observations, rows, counted, (outcome.rewards, paid) if outcome.is_step else None)
        self._returns[outcome.ended if outcome.is_step else outcome.reset] = 0
        scaled, lasts = self._scaled(observations), {i: self.normalize_observation(last) for i, last in finals.items()}
        if self.agents:
            left_now = outcome.ended & ~outcome.began & outcome.acted  # They show what they last saw.
            self._keep_zeros(observations, scaled, ~outcome.infos["alive"] & ~left_now)
            for index, final in finals.items():
                self._keep_zeros(final, lasts[index], ~outcome.acted[index])
        if not outcome.is_step:
            return scaled, outcome.infos
        self.raw_rewards = np.array(outcome.rewards)
        return scaled, self.normalize_reward(outcome.rewards), *outcome.changed(scaled, lasts)[2:]

    def _keep_zeros(self, raw: Any, scaled: Any, absent: np.ndarray | np.bool_) -> None:
        """Put zeros back into `scaled` for the `absent` agents whose `raw` rows are blank. One bool means no batch."""
        for path, leaf in leaves(self._space):
            if leaf.shape is not None:
                absent = absent & ~np.any(np.reshape(pick(raw, path), (*absent.shape, -1)), axis=-1)
        for path in self.names:
            pick(scaled, path)[absent] = 0

    def _refusal(self, row: int, problem: str) -> Exception:
        return _BadValue(f"Cannot normalise env {row}: {problem}. The statistics are unchanged.", row)
