"""Small helpers for the wrappers' tests."""

from copy import deepcopy
from types import SimpleNamespace

import gymnasium
from hypothesis import strategies as st

seeds = st.integers(0, 2**31 - 1)
# Quarters add up exactly.
reward_lists = st.lists(st.integers(-20, 20).map(lambda quarters: quarters / 4), min_size=1, max_size=12)


def episode(env, seed=None, action=0, steps=1000):
    """Play one episode, or its first `steps` steps, with one action."""
    observation, info = env.reset(seed=seed)
    played = SimpleNamespace(observations=[deepcopy(observation)], rewards=[], infos=[deepcopy(info)])
    for _ in range(steps):
        observation, reward, played.terminated, played.truncated, info = env.step(action)
        played.observations.append(deepcopy(observation))
        played.rewards.append(reward)
        played.infos.append(deepcopy(info))
        if played.terminated or played.truncated:
            break
    return played


class Listen(gymnasium.Wrapper):
    """Keeps the actions that reach it."""

    def __init__(self, env):
        super().__init__(env)
        self.heard = []

    def step(self, action):
        self.heard.append(action)
        return super().step(action)
