from functools import partial
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.spaces import bounds
from envkit.wrappers._leafwise import Conversion, LeafMap, Leafwise


class Float32(Leafwise):
    """Makes rewards, Box and MultiBinary observations, and float Box actions float32.

    Values are not rescaled, and discrete spaces stay as they are. The env still receives actions in its own dtype.
    """

    envkit_ignores = ("_action_parts",)  # It follows from the spaces.

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._action_parts = LeafMap(env.action_space, _action_conversion)
        if self._action_parts.converts:
            self.action_space = self._action_parts.space

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        action = self._action_parts(action) if self._action_parts.converts else action
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, np.float32(float(reward)), terminated, truncated, info

    def _conversion(self, leaf: Space[Any]) -> Conversion:
        if not isinstance(leaf, spaces.Box | spaces.MultiBinary):
            return None
        return spaces.Box(*_rounded_bounds(leaf), dtype=np.float32), partial(_cast, np.float32)


def _cast(dtype: Any, value: Any) -> np.ndarray:
    return np.array(value, dtype)


def _rounded_bounds(leaf: Space[Any]) -> tuple[np.ndarray, np.ndarray]:
    low, high = bounds(leaf)
    with np.errstate(over="ignore"):  # The largest float64 stands for "no bound", and so does infinity.
        return low.astype(np.float32), high.astype(np.float32)


def _action_conversion(leaf: Space[Any]) -> Conversion:
    """Round bounds inward, so that every action of the new space is one that the env accepts."""
    if not isinstance(leaf, spaces.Box) or leaf.low.dtype.kind != "f" or leaf.dtype == np.float32:
        return None
    low, high = _rounded_bounds(leaf)
    inner_low = np.where(low < leaf.low, np.nextafter(low, high), low)
    inner_high = np.where(high > leaf.high, np.nextafter(high, inner_low), high)
    return spaces.Box(inner_low, inner_high, dtype=np.float32), partial(_cast, leaf.dtype)
