from typing import SupportsFloat

import gymnasium

from envkit.wrappers._base import Wrapper


class ClipReward(Wrapper, gymnasium.RewardWrapper):
    """Pays -1.0, 0.0 or 1.0 by the reward's sign. NaN stays NaN, so that a broken env is not hidden.

    This differs from Gymnasium's wrapper of the same name, which clamps: here 0.5 becomes 1.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)

    def reward(self, reward: SupportsFloat) -> float:
        value = float(reward)
        return 1.0 if value > 0 else -1.0 if value < 0 else abs(value)
