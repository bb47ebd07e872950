import zlib
from typing import Any

import gymnasium
import numpy as np

from envkit.introspection.layers import layers
from envkit.outcomes.games import finished_game, resumes_game
from envkit.wrappers._base import Wrapper, keep_report
from envkit.wrappers.first_seed import FirstSeed


class Starter(Wrapper):
    """Resets the env, and lets a subclass move it elsewhere unless the reset only began the next life of a game.

    The subclass's random numbers are a stream apart from the env's, so they do not disturb the env's own draws.
    Nor do they rely on `env.np_random`, which some envs, such as MinAtar's, never seed.
    """

    def __init__(self, env: gymnasium.Env, **arguments: Any) -> None:
        super().__init__(env, **arguments)
        self._random: np.random.Generator | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        between_lives = resumes_game(self.env, seed)
        random = self._generator(seed) if seed is not None or self._random is None else self._random
        observation, info = self.env.reset(seed=seed, options=options)
        self._random = random
        if between_lives and finished_game(self.env) is None:
            return observation, info
        observation, start_info = self._start(observation, info, options, random)
        return observation, keep_report(info, start_info)

    def _start(
        self, observation: Any, info: dict[str, Any], options: dict[str, Any] | None, random: np.random.Generator
    ) -> tuple[Any, dict[str, Any]]:
        """Move the env on from the reset that gave `observation` and `info`, and return the new ones."""
        raise NotImplementedError

    def _generator(self, seed: int | None) -> np.random.Generator:
        if seed is None:  # `make_env` may hold a seed further in, which this wrapper would never see.
            seed = next((layer._pending for layer in layers(self) if isinstance(layer, FirstSeed)), None)
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[zlib.crc32(type(self).__name__.encode())]))
