from functools import partial
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.spaces import assemble, is_array, leaves, named_leaves
from envkit.wrappers._base import Wrapper
from envkit.wrappers._leafwise import LeafMap


class PreviousAction(Wrapper):
    """Observes `{"observation", "action", "reward"}`: the env's observation, and the action and reward that led to it.

    This is the usual input of a recurrent or meta-learning agent. After a reset, the action and the reward are zeros.
    The action keeps its space, widened to include 0 if need be. The reward is a float32 array of shape (1,).
    The env's actions must be a Box or a discrete space, or Dicts and Tuples of those.
    """

    envkit_ignores = ("_copy",)  # It follows from the spaces.

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        for name, leaf in named_leaves(env.action_space, "action"):
            if not is_array(leaf):
                raise TypeError(f"PreviousAction needs numeric actions, but {name} is {leaf}.")
        self._copy = LeafMap(env.action_space, lambda leaf: (_with_zero(leaf), partial(_copied, leaf)))
        rewards = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        parts = [("observation", env.observation_space), ("action", self._copy.space), ("reward", rewards)]
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        zeros = assemble(self._copy.space, (np.zeros(leaf.shape or ()) for _, leaf in leaves(self._copy.space)))
        return {"observation": observation, "action": self._copy(zeros), "reward": np.zeros(1, np.float32)}, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        taken = self._copy(action)  # Before the step, because the env may write into the action.
        observation, reward, terminated, truncated, info = self.env.step(action)
        seen = {"observation": observation, "action": taken, "reward": np.array([float(reward)], np.float32)}
        return seen, reward, terminated, truncated, info


def _copied(leaf: Space[Any], value: Any) -> Any:
    array = np.array(value, leaf.dtype).reshape(leaf.shape)
    return array[()] if isinstance(leaf, spaces.Discrete) else array


def _with_zero(leaf: Space[Any]) -> Space[Any]:
    """A space like `leaf` that holds 0. It is a new one, so that sampling it does not disturb the action space."""
    if isinstance(leaf, spaces.Box):
        zeros = np.zeros_like(leaf.low)
        return spaces.Box(np.minimum(leaf.low, zeros), np.maximum(leaf.high, zeros), leaf.shape, zeros.dtype.type)
    if isinstance(leaf, spaces.Discrete):
        start = min(int(leaf.start), 0)
        typed: Any = {} if leaf.dtype == np.int64 else {"dtype": leaf.dtype}  # Early Gymnasiums have no such argument.
        return spaces.Discrete(max(int(leaf.start) + int(leaf.n), 1) - start, start=start, **typed)
    if isinstance(leaf, spaces.MultiDiscrete):
        starts = np.minimum(leaf.start, 0)
        return spaces.MultiDiscrete(np.maximum(leaf.start + leaf.nvec, 1) - starts, leaf.nvec.dtype.type, start=starts)
    assert isinstance(leaf, spaces.MultiBinary)
    return spaces.MultiBinary(leaf.n)
