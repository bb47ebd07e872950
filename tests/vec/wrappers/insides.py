"""Envs, and every kind of vector env, for the vector wrappers to wrap."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, SubprocVecEnv

MODES = list(AutoresetMode)
SAME, NEXT, DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED
INSIDES = {
    "dummy": DummyVecEnv,
    "views": partial(DummyVecEnv, copy=False),
    "subproc": partial(SubprocVecEnv, workers=2, copy=False),
    "sync": partial(SyncVectorEnv, copy=False),
    "async": AsyncVectorEnv,
}


class Noise(gymnasium.Env):
    """Random observations and rewards, and episodes of random length. `poison` replaces part of the next step."""

    def __init__(self, space=None):
        self.observation_space = space or spaces.Box(-5, 20, (3,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.poison = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward, end = self.np_random.normal(3, 2), self.np_random.random()
        poison, self.poison = self.poison, {}
        if "error" in poison:
            raise RuntimeError("poisoned")
        result = {"observation": self._observe(), "reward": reward, "terminated": end < 0.1, "truncated": end > 0.9}
        return *(result | poison).values(), {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def noise(n=3, mode=SAME, inside="dummy", space=None):
    return INSIDES[inside]([partial(Noise, space)] * n, autoreset_mode=mode)


def counts(*lengths, mode=SAME, inside="dummy"):
    def make(length):
        env = Count(9)
        env.length = length
        return env

    return INSIDES[inside]([partial(make, length) for length in lengths], autoreset_mode=mode)


def step(envs):
    return envs.step(np.zeros(envs.num_envs, int))


def play(envs, steps=30, seed=0):
    """Every result of a run, with the partial resets that disabled autoreset needs."""
    results = [envs.reset(seed=seed)[0]]
    for _ in range(steps):
        observations, rewards, terminated, truncated, infos = step(envs)
        results.append((observations, rewards, terminated, truncated, list(infos.get("final_obs", ()))))
        if envs.autoreset_mode is DISABLED and (terminated | truncated).any():
            results.append(envs.reset(options={"reset_mask": terminated | truncated})[0])
    return results
