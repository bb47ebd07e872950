from typing import Any, SupportsFloat

import gymnasium

from envkit.checks import real_number
from envkit.wrappers._console import CountsLives, lives


class LifeLossPenalty(CountsLives):
    """Subtracts `penalty` from the reward for each life that a step loses, the last one included.

    A life gained pays nothing, and a life lost inside a reset costs nothing. Lives are an Atari env's, or
    `info["lives"]`.
    """

    def __init__(self, env: gymnasium.Env, penalty: float = 1.0) -> None:
        self.penalty = real_number("penalty", penalty, minimum=0)
        super().__init__(env, penalty=self.penalty)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        before, self._lives = self._lives, lives(self.env, info)
        return observation, float(reward) - self.penalty * max(before - self._lives, 0), terminated, truncated, info
