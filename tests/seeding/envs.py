"""Envs that take their rewards from any mix of the generators that users' envs draw from."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces

MODULE = np.random.default_rng(2**100 + 7)
LEGACY = np.random.RandomState(3)
TWISTER = random.Random(4)
GOALS = spaces.Box(0, 1, (1,))


def _torch():
    import torch

    return torch.rand(1).item() + torch.randn(1, dtype=torch.float64).item()


def _reseeding(env):
    np.random.seed(env.np_random.integers(2**32)), random.seed(int(env.np_random.integers(2**32)))
    return 0.0


SOURCES = {
    "np_random": lambda env: env.np_random.random(),
    "numpy": lambda env: np.random.rand() + np.random.randn(),  # A normal draw makes two numbers, and keeps one.
    "a whole block": lambda env: np.random.rand(312).sum() + random.getrandbits(624 * 32) % 9,
    "python": lambda env: random.random() + random.gauss(0, 1),
    "reseeding": _reseeding,
    "torch": lambda env: _torch(),
    "observation space": lambda env: env.observation_space.sample()[0],
    "action space": lambda env: env.action_space.sample(),
    "other space": lambda env: env.noise.sample()[0],
    "module's space": lambda env: env.goals.sample()[0],
    "entropy": lambda env: np.random.default_rng().random() + env.unseeded.random(),
    "argument": lambda env: env.rng.random(),
    "module": lambda env: MODULE.random(),
    "legacy": lambda env: LEGACY.randn(),
    "twister": lambda env: TWISTER.gauss(0, 1),
    "class": lambda env: env.dice.random(),
}


class Mixed(gymnasium.Env):
    """Pays the sum of a draw from each of `sources`, in its steps, and observes one in its resets."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,), np.float64)
    action_space = spaces.Discrete(2**30)
    dice = np.random.default_rng(5)

    def __init__(self, sources=(), rng=None, render_mode=None):
        self.sources, self.rng, self.render_mode = tuple(sources), rng, render_mode
        self.noise, self.goals, self.unseeded = spaces.Box(0, 1, (1,)), GOALS, np.random.default_rng()

    def draw(self):
        return float(sum(SOURCES[source](self) for source in self.sources))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array([self.draw() % 1]), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1), self.draw(), self.t == 3, False, {}

    def render(self):
        return str(np.random.rand() + random.random())


def run(envs, steps=7):
    """Each step's first observations and rewards."""
    results = [envs.step(np.zeros(envs.num_envs, int)) for _ in range(steps)]
    return [(observations[:, 0].tolist(), rewards.tolist()) for observations, rewards, *_ in results]
