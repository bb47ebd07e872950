from typing import SupportsFloat

import gymnasium

from envkit.checks import real_number
from envkit.wrappers._base import Wrapper


class ScaleReward(Wrapper, gymnasium.RewardWrapper):
    """Multiplies every reward by `scale`. A Monitor inside still logs the raw score."""

    def __init__(self, env: gymnasium.Env, scale: float) -> None:
        self._scale = real_number("scale", scale)
        super().__init__(env, scale=self._scale)

    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) * self._scale
