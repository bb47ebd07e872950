"""Random numbers for a wrapper's own use."""

from __future__ import annotations

import zlib

import gymnasium
import numpy as np


def generator_after_reset(
    wrapper: gymnasium.Wrapper, current: np.random.Generator | None, seed: int | None
) -> np.random.Generator:
    """Return the generator that `wrapper` draws from, now that the env inside has been reset with `seed`.

    The stream is apart from the env's, so the wrapper does not disturb the env's own draws. It does not rely on
    `env.np_random` either, which some envs, such as MinAtar's, never seed.
    """
    if seed is None:
        if current is not None:
            return current
        # A wrapper further in may have supplied a seed that this one never saw. -1 stands for an unknown one.
        inner = wrapper.unwrapped._np_random_seed
        seed = inner if isinstance(inner, int) and inner >= 0 else None
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[zlib.crc32(type(wrapper).__name__.encode())]))
