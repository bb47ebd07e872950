from typing import Any

import gymnasium

from envkit.wrappers._base import Wrapper


class FirstSeed(Wrapper):
    """Gives `seed` to the first `reset()`, unless that brings its own. `make_env` puts this outermost.

    It is there even when `seed` is None, so that a snapshot fits an env whatever its seed.
    """

    def __init__(self, env: gymnasium.Env, seed: int | None = None) -> None:
        super().__init__(env)  # The seed belongs to one run, so `env.spec` does not hold it.
        self._pending = seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is None:  # Wrappers outside draw from `np_random`, which some envs, such as MinAtar's, never seed.
            gymnasium.Env.reset(self.unwrapped, seed=self._pending)
        result = self.env.reset(seed=self._pending if seed is None else seed, options=options)
        self._pending = None
        return result
