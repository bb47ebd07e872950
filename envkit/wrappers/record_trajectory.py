import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space

from envkit.logs.episodes import set_aside
from envkit.spaces import assemble, detached, leaves, pick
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
        seed: From `collect`, the seed that its episode started from, if it had one of its own.
        success: The last info's `is_success` or `success`, or None if it has neither.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    raw_return: float = math.nan
    seed: int | None = None
    success: bool | None = None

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
                stack(self.observation_space, self._observations, tuple),
                stack(self.action_space, self._actions, tuple),
                np.array(self._rewards),
                bool(terminated),
                bool(truncated),
                success=None if (value := success_in(info)) is None else bool(value),
            )
            info = {**info, "trajectory": trajectory}
        return observation, reward, terminated, truncated, info


def success_in(info: Mapping[str, Any]) -> float | None:
    """Return an info's `is_success`, or else its `success`, as a number. None if neither is a bool or one number."""
    for key in ("is_success", "success"):
        value = detached(info.get(key))
        number = np.asarray(value if isinstance(value, Real | np.generic | np.ndarray) else None)
        if number.size == 1 and number.dtype.kind in "biuf":
            return float(number.item())
    return None


def stack(space: Space[Any], values: list[Any], ragged: Callable[[list[Any]], Any]) -> Any:
    """Join values of `space` along a new first axis. `ragged` joins the parts that have no fixed shape."""
    parts = []
    for path, leaf in leaves(space):
        column = [pick(value, path) for value in values]
        if leaf.shape is None:
            parts.append(ragged(column))
        else:
            parts.append(np.array(column) if column else np.empty((0, *leaf.shape), leaf.dtype))
    return assemble(space, parts)
