from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.spaces import assemble, assemble_space, leaves, pick
from envkit.wrappers._leafwise import Leafwise


class Float32(Leafwise):
    """Makes rewards, Box and MultiBinary observations, and float Box actions float32.

    Values are not rescaled, and discrete spaces stay as they are. The env still receives actions in its own dtype.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        parts = list(leaves(env.action_space))
        self._action_dtypes = [(path, leaf.dtype if _is_other_float(leaf) else None) for path, leaf in parts]
        self._casts_actions = any(dtype is not None for _, dtype in self._action_dtypes)
        if self._casts_actions:
            self.action_space = assemble_space(env.action_space, [_action_space(leaf) for _, leaf in parts])

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._casts_actions:
            parts = [
                pick(action, path) if dtype is None else np.array(pick(action, path), dtype)
                for path, dtype in self._action_dtypes
            ]
            action = assemble(self.env.action_space, parts)
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, np.float32(float(reward)), terminated, truncated, info

    def _convert_space(self, leaf: Space[Any]) -> Space[Any] | None:
        if isinstance(leaf, spaces.MultiBinary):
            return spaces.Box(0, 1, leaf.shape, np.float32)
        return spaces.Box(*_rounded_bounds(leaf), dtype=np.float32) if isinstance(leaf, spaces.Box) else None

    def _convert(self, value: Any, leaf: Space[Any]) -> np.ndarray:
        return np.array(value, np.float32)


def _is_other_float(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and space.dtype != np.float32


def _rounded_bounds(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore"):  # The largest float64 stands for "no bound", and so does infinity.
        return box.low.astype(np.float32), box.high.astype(np.float32)


def _action_space(space: Space[Any]) -> Space[Any]:
    """Round bounds inward, so that every action of the new space is one that the env accepts."""
    if not isinstance(space, spaces.Box) or not _is_other_float(space):
        return space
    low, high = _rounded_bounds(space)
    inner_low = np.where(low < space.low, np.nextafter(low, high), low)
    inner_high = np.where(high > space.high, np.nextafter(high, inner_low), high)
    return spaces.Box(inner_low, inner_high, dtype=np.float32)
