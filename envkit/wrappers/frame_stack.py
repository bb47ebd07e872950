from typing import Any, SupportsFloat

import gymnasium

from envkit.preprocessing.stacking import FrameStacker
from envkit.wrappers._base import Wrapper


class FrameStack(Wrapper):
    """Observes the last `k` frames, oldest first, in a fresh array every step.

    Args:
        env: An env that observes a Box or a discrete space, or Dicts and Tuples of those, each of which is stacked.
            Text parts are passed through.
        k: Frames in a stack.
        axis: None for a new first axis, or an existing axis along which frames are joined. A Discrete has no
            axis, and always becomes a MultiDiscrete of `k` entries.
        padding: What stands in for frames from before the episode: its first frame ("reset") or
            zeros ("zero"). Zero padding widens the space's bounds to include 0.
    """

    def __init__(self, env: gymnasium.Env, k: int = 4, axis: int | None = None, padding: str = "reset") -> None:
        super().__init__(env, k=k, axis=axis, padding=padding)
        self._stacker = FrameStacker(env.observation_space, k, axis, padding)
        self.observation_space = self._stacker.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        self._stacker.reset(frame)
        return self._stacker.stacked(frame), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._stacker.push(frame)
        return self._stacker.stacked(frame), reward, terminated, truncated, info

    def envkit_snapshot(self) -> Any:
        """Save the stack as plain arrays, so that a stored snapshot depends on no class."""
        return self._stacker.stacked()

    def envkit_restore(self, state: Any) -> None:
        """Go on from the saved stack."""
        self._stacker.load(state)
