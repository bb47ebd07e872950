"""Hand over each whole episode in its last info."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space

from envkit.logs.episodes import set_aside
from envkit.spaces import assemble, leaves, pick
from envkit.wrappers._base import Wrapper


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One episode of `T` steps: `actions[t]` led from `observations[t]` to `observations[t + 1]` and paid `rewards[t]`.

    `collect` and `RecordTrajectory` both make these, and `len` gives `T`. It is not a dict, because a vector env would
    try to batch a dict's arrays across episodes of unequal length.

    Attributes:
        observations: `T + 1` rows, from the reset's to the last. A Dict or Tuple space gives a dict or tuple of such
            arrays. From `RecordTrajectory`, Text, Sequence and Graph spaces give tuples.
        actions: `T` rows, in the same manner.
        rewards: `T` float64 rewards, as the agent or the recording wrapper got them.
        terminated: Whether the last observation is a terminal state.
        truncated: Whether a limit ended the episode.
        raw_return: From `collect`, the score before clipping, scaling and shaping. By default, the sum of `rewards`.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    raw_return: float = math.nan

    def __post_init__(self) -> None:
        if self.raw_return is math.nan:
            object.__setattr__(self, "raw_return", float(np.sum(self.rewards)))

    def __len__(self) -> int:
        return len(self.rewards)


class RecordTrajectory(Wrapper):
    """Puts a `Trajectory` in `info["trajectory"]` on the step that ends an episode.

    It records what passes through it, so wrappers outside it leave the record raw. The whole episode is held
    in memory, and an early reset discards it. An env's own `info["trajectory"]` moves to `info["env_trajectory"]`.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._observations: list[Any] = []
        self._actions: list[Any] = []
        self._rewards: list[float] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._observations, self._actions, self._rewards = [deepcopy(observation)], [], []
        return observation, set_aside(info, "trajectory") if "trajectory" in info else info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        taken = deepcopy(action)  # Before the step, because some envs clip an action in place.
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._observations.append(deepcopy(observation))
        self._actions.append(taken)
        self._rewards.append(float(reward))
        if "trajectory" in info:
            info = set_aside(info, "trajectory")
        if terminated or truncated:
            trajectory = Trajectory(
                _stack(self.observation_space, self._observations),
                _stack(self.action_space, self._actions),
                np.array(self._rewards),
                bool(terminated),
                bool(truncated),
            )
            info = {**info, "trajectory": trajectory}
        return observation, reward, terminated, truncated, info


def _stack(space: Space[Any], values: list[Any]) -> Any:
    parts = []
    for path, leaf in leaves(space):
        column = [pick(value, path) for value in values]
        parts.append(tuple(column) if leaf.shape is None else np.array(column))
    return assemble(space, parts)
