from typing import SupportsFloat

import gymnasium

from envkit.checks import real_number
from envkit.wrappers._base import Wrapper


class StepPenalty(Wrapper, gymnasium.RewardWrapper):
    """Subtracts `penalty` from every reward, the last included. A negative one is refused as a likely sign error."""

    def __init__(self, env: gymnasium.Env, penalty: float) -> None:
        self._penalty = real_number("penalty (which is subtracted)", penalty, minimum=0)
        super().__init__(env, penalty=self._penalty)

    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) - self._penalty
