from typing import Any

import gymnasium

from envkit.checks import whole_number
from envkit.wrappers._base import Wrapper


class DelayedReward(Wrapper):
    """Pays the sum of the rewards every `delay` steps of an episode, and 0 in between.

    The step that terminates or truncates the episode pays the rest, so returns are unchanged.
    It cannot see a TimeLimit outside it, so put it outside any limit. An early reset drops the unpaid sum.
    """

    def __init__(self, env: gymnasium.Env, delay: int) -> None:
        self._delay = whole_number("delay", delay)
        super().__init__(env, delay=self._delay)
        self._steps, self._owed = 0, 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps, self._owed = 0, 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        self._owed += float(reward)
        paid = 0.0
        if terminated or truncated or self._steps % self._delay == 0:
            paid, self._owed = self._owed, 0.0
        return observation, paid, terminated, truncated, info
