from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from envkit.checks import whole_number
from envkit.spaces import named_leaves, row, split
from envkit.wrappers._base import Wrapper


class ActionChunk(Wrapper):
    """Takes `k` of the env's actions at once, and plays them in order until the episode ends.

    A step returns the sum of their rewards, with the last observation and info. Logs and time limits beneath this
    wrapper count the env's own steps, and a video shows each of them.

    Args:
        env: Any env.
        k: The actions in a chunk. Each array of an action gets a first axis of this length.
    """

    filmed_inside = True

    def __init__(self, env: gymnasium.Env, k: int) -> None:
        self.k = whole_number("k", k)
        super().__init__(env, k=self.k)
        self.action_space = batch_space(env.action_space, self.k)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._check(action)
        total = 0.0
        for index in range(self.k):
            observation, reward, terminated, truncated, info = self.env.step(row(self.env.action_space, action, index))
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info

    def _check(self, action: Any) -> None:
        parts = split(self.action_space, action, "action")
        for (name, space), part in zip(named_leaves(self.action_space, "action"), parts, strict=True):
            if space.shape is not None and np.shape(part) != space.shape:
                raise ValueError(
                    f"{name} must hold {self.k} actions, in the shape {space.shape}, but its shape is {np.shape(part)}."
                )
