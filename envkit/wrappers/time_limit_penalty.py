from typing import Any

import gymnasium

from envkit.checks import real_number
from envkit.wrappers._base import Wrapper


class TimeLimitPenalty(Wrapper):
    """Subtracts `penalty` from the last reward of an episode that is truncated and did not also terminate.

    It sees only truncations from inside, so put it outside the TimeLimit. The flags are unchanged.
    A negative penalty is refused as a likely sign error.
    """

    def __init__(self, env: gymnasium.Env, penalty: float) -> None:
        self._penalty = real_number("penalty (which is subtracted)", penalty, minimum=0)
        super().__init__(env, penalty=self._penalty)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        penalty = self._penalty if truncated and not terminated else 0.0
        return observation, float(reward) - penalty, terminated, truncated, info
