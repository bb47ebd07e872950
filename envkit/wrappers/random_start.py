from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np

from envkit.checks import whole_number
from envkit.wrappers._starts import Starter

_MOST_STEPS = 10**6


class RandomStart(Starter):
    """Takes random actions inside every reset. Their number is uniform from 0 to `max_steps`.

    The agent never sees their rewards. A TimeLimit or a Monitor inside this wrapper counts these steps like
    any others; one outside does not. If the episode ends among them, the env is reset again and fewer steps
    are drawn than it lasted, so `reset` always returns, with a live episode. `reset(seed=...)` fixes the draws.
    Where lives are episodes, only a new game gets random steps.
    """

    envkit_ignores = ("_sampler",)  # It is seeded anew before each use.

    def __init__(self, env: gymnasium.Env, max_steps: int = 30) -> None:
        self._max_steps = whole_number("max_steps", max_steps, maximum=_MOST_STEPS)
        super().__init__(env, max_steps=self._max_steps)
        self._sampler = deepcopy(env.action_space)  # The caller's `action_space.sample()` keeps its own stream.

    def _start(
        self, observation: Any, info: dict[str, Any], options: dict[str, Any] | None, random: np.random.Generator
    ) -> tuple[Any, dict[str, Any]]:
        self._sampler.seed(int(random.integers(2**31)))
        wanted, taken = random.integers(self._max_steps + 1), 0
        while taken < wanted:
            observation, _, terminated, truncated, info = self.env.step(self._sampler.sample())
            taken += 1
            if terminated or truncated:
                observation, info = self.env.reset(options=options)
                wanted, taken = random.integers(taken), 0
        return observation, info
