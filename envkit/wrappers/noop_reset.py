from typing import Any

import gymnasium

from envkit.checks import whole_number
from envkit.wrappers._base import Wrapper
from envkit.wrappers._console import button

MOST_NOOPS = 108_000  # The frames in a whole game of Atari.


class NoopReset(Wrapper):
    """Takes from 1 to `noop_max` NOOP steps in every reset, drawn from the env's own generator.

    If the episode ends meanwhile, the env is reset again and the remaining steps are taken there, so `reset` always
    returns a live episode. The rewards of these steps are dropped. NOOP is action 0 unless the env names its actions.
    `noop_max` may be from 0, which draws no number, to 108,000.
    """

    def __init__(self, env: gymnasium.Env, noop_max: int = 30) -> None:
        self.noop_max = whole_number("noop_max", noop_max, 0, MOST_NOOPS)
        super().__init__(env, noop_max=self.noop_max)
        self._noop = button(env, "NOOP", 0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        gymnasium.Env.reset(self.unwrapped, seed=seed)  # Some envs, such as MinAtar's, never seed `np_random`.
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, self.noop_max + 1) if self.noop_max else 0):
            observation, _, terminated, truncated, step_info = self.env.step(self._noop)
            info = {**info, **step_info}
            if terminated or truncated:
                observation, info = self.env.reset(seed=seed, options=options)
        return observation, info
