from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.checks import real_number
from envkit.wrappers._base import Wrapper


class RescaleAction(Wrapper, gymnasium.ActionWrapper):
    """Takes actions in `[min_action, max_action]`, maps them linearly onto the env's bounds, and clips them there.

    The arithmetic is Gymnasium's. Without the clip, its rounding can take the ends of the range just outside
    the env's action space. The env needs a float Box of actions with finite bounds.
    """

    def __init__(self, env: gymnasium.Env, min_action: float = -1.0, max_action: float = 1.0) -> None:
        low, high = real_number("min_action", min_action), real_number("max_action", max_action)
        if low >= high:
            raise ValueError(f"min_action must be below max_action, but min_action={low} and max_action={high}.")
        space = env.action_space
        if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and space.is_bounded()):
            raise TypeError(f"RescaleAction needs a float Box of actions with finite bounds, but the env has {space}.")
        if np.any(space.low == space.high):
            raise ValueError(f"RescaleAction needs each action's bounds to differ, but the env has {space}.")
        super().__init__(env, min_action=low, max_action=high)
        self._inner = space
        self.action_space = spaces.Box(low, high, space.shape, space.low.dtype.type)
        # The line from the env's actions to ours, rounded at the same places as in Gymnasium's wrapper.
        width = space.high.astype(np.longdouble) - space.low.astype(np.longdouble)
        self._slope = np.asarray((high - low) / width, space.dtype)
        self._offset = np.asarray(self._slope * -space.low + np.float64(low), space.dtype)

    def action(self, action: Any) -> np.ndarray:
        given = np.asarray(action)
        if given.shape != self._inner.shape:  # The arithmetic below would broadcast it.
            raise ValueError(f"The action has shape {given.shape}, but the action space is {self.action_space}.")
        return np.asarray(
            np.clip((given - self._offset) / self._slope, self._inner.low, self._inner.high), self._inner.dtype
        )
