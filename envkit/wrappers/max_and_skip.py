import warnings
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.checks import switch, whole_number
from envkit.wrappers._base import Wrapper

_MOST_FRAMES = 10**6


class MaxAndSkip(Wrapper):
    """Repeats each action `skip` times, sums the rewards, and observes the maximum of the last two frames.

    Atari games draw some objects on every other frame only, and the maximum shows them all. When the episode ends
    early, the last two frames of that step are pooled, or its only one is returned. Warns if the env skips already.
    `pool=False` observes the last frame alone, which suits observations that are not pictures.
    """

    def __init__(self, env: gymnasium.Env, skip: int = 4, pool: bool = True) -> None:
        self.frame_skip, self.pool = whole_number("skip", skip, maximum=_MOST_FRAMES), switch("pool", pool)
        super().__init__(env, skip=self.frame_skip, pool=self.pool)
        if pool and not isinstance(env.observation_space, spaces.Box):
            raise TypeError(f"Only a Box can be pooled, but the env observes {env.observation_space}. Pass pool=False.")
        # The first name is that of ALE's env; the second is ours and that of Gymnasium's AtariPreprocessing.
        # The third is that of Gymnasium's MaxAndSkipObservation and of Stable-Baselines3's MaxAndSkipEnv.
        for name in ("_frameskip", "frame_skip", "_skip"):
            if self.frame_skip > 1 and env.has_wrapper_attr(name) and (inner := env.get_wrapper_attr(name)) != 1:
                warnings.warn(
                    f"This env skips frames already ({inner} a step), and MaxAndSkip multiplies that by {skip}. "
                    "Make the env with frameskip=1, or leave MaxAndSkip out.",
                    stacklevel=2,
                )

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total, previous = 0.0, None
        for left in reversed(range(self.frame_skip)):
            frame, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated or not left:
                break
            if self.pool:
                previous = np.array(frame)  # A copy: the env may draw the next frame into the same array.
        return frame if previous is None else np.maximum(previous, frame), total, terminated, truncated, info
