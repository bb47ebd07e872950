from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.spaces import assemble, assemble_space, describe, is_array, leaves, pick
from envkit.wrappers._base import Wrapper


class PreviousAction(Wrapper):
    """Observes `{"observation", "action", "reward"}`: the env's observation, and the action and reward that led to it.

    This is the usual input of a recurrent or meta-learning agent. After a reset, the action and the reward are zeros.
    The action keeps its space, widened to include 0 if need be. The reward is a float32 array of shape (1,).
    The env's actions must be a Box or a discrete space, or Dicts and Tuples of those.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        parts = list(leaves(env.action_space))
        for path, leaf in parts:
            if not is_array(leaf):
                raise TypeError(f"PreviousAction needs numeric actions, but {describe('action', path)} is {leaf}.")
        self._parts = [(path, leaf.shape or (), leaf.dtype) for path, leaf in parts]
        actions = assemble_space(env.action_space, [_with_zero(leaf) for _, leaf in parts])
        rewards = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.observation_space = spaces.Dict(
            [("observation", env.observation_space), ("action", actions), ("reward", rewards)]
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._joined(observation, [np.zeros(shape, dtype) for _, shape, dtype in self._parts], 0.0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        # Copied first: the env may write into the action.
        taken = [np.array(pick(action, path), dtype).reshape(shape) for path, shape, dtype in self._parts]
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._joined(observation, taken, reward), reward, terminated, truncated, info

    def _joined(self, observation: Any, parts: list[np.ndarray], reward: SupportsFloat) -> dict[str, Any]:
        space = self.env.action_space
        values = [
            part[()] if isinstance(leaf, spaces.Discrete) else part
            for part, (_, leaf) in zip(parts, leaves(space), strict=True)
        ]
        paid = np.array([float(reward)], np.float32)
        return {"observation": observation, "action": assemble(space, values), "reward": paid}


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
