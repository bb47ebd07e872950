"""Envs for the rollout and adapter tests, in which every wrong transition shows."""

import os
import random

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.testing.envs import Count

MODES = ["same_step", "next_step", "disabled"]


class Ladder(gymnasium.Env):
    """Observes (episode, step) and pays the step's number.

    Even episodes terminate at step `length`, and odd ones are truncated a step later.
    """

    def __init__(self, length=3, continuous=False):
        self.observation_space = spaces.Box(0, 10_000, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(3)
        self.length, self.episode, self.t, self.steps, self.options = length, -1, 0, 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t, self.options = self.episode + 1, 0, options
        return self._observe()

    def step(self, action):
        self.t, self.steps, self.last_action = self.t + 1, self.steps + 1, action
        odd = self.episode % 2 == 1
        ended = self.t == self.length + odd
        observation, info = self._observe()
        return observation, float(self.t), ended and not odd, ended and odd, info

    def _observe(self):
        return np.array([self.episode, self.t], np.float32), {"t": self.t}


def check_ladder(observations, rewards, next_observations, terminated, truncated, length=3):
    """Assert that these are all real transitions of Ladders, and that both kinds of ending are among them."""
    observations, next_observations = np.reshape(observations, (-1, 2)), np.reshape(next_observations, (-1, 2))
    np.testing.assert_array_equal(next_observations, observations + np.array([0, 1]))
    episode, t = next_observations.T
    np.testing.assert_array_equal(np.ravel(rewards), t)
    np.testing.assert_array_equal(np.ravel(terminated), (episode % 2 == 0) & (t == length))
    np.testing.assert_array_equal(np.ravel(truncated), (episode % 2 == 1) & (t == length + 1))
    assert np.any(terminated) and np.any(truncated)


class Nested(gymnasium.Env):
    """Counts to 3 in a nested observation, and takes nested actions."""

    def __init__(self):
        count = spaces.Box(0, 3, (1,), np.float32)
        self.observation_space = spaces.Dict(t=count, pair=spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2)]))
        self.action_space = spaces.Dict(move=spaces.Discrete(3, start=1), push=spaces.Box(-1, 1, (2,), np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        return self._observe(), float(action["move"]), self.t == 3, False, {}

    def _observe(self):
        return {"t": np.array([self.t], np.float32), "pair": (self.t, np.array([self.t % 2, 1], np.int8))}


class Fragile(Count):
    """Raises at step 2 if the file `fuse` exists, which it removes unless `always`."""

    def __init__(self, fuse, always=False):
        super().__init__(4)
        self.fuse, self.always = fuse, always

    def step(self, action):
        if self.t == 1 and self.fuse.exists():
            if not self.always:
                self.fuse.unlink()
            raise RuntimeError("blown")
        return super().step(action)


class Maze(gymnasium.Env):
    """Draws its length and each observation. Pays for matching their signs, which also draws one more number."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, pay=1, render_mode=None):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
        self.pay, self.render_mode, self.resets, self.steps, self.renders = pay, render_mode, 0, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.resets, self.options = 0, self.resets + 1, options or {}
        self.length = self.options.get("length", self.np_random.integers(1, 9))
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = self.pay * self.np_random.integers(1, 9) if action == (self.sign > 0) else 0
        ended, odd, observation = self.t >= self.length, self.length % 2 == 1, self.observe()
        reward += self.options.get("bonus", 0)
        return observation, float(reward), ended and odd, ended and not odd, {"is_success": bool(reward > 4)}

    def observe(self):
        self.sign = self.np_random.uniform(-1, 1)
        return np.float32([self.sign])

    def render(self):
        self.renders += 1
        return np.full((8, 8, 3), 25 * self.t, np.uint8)


class CarelessMaze(Maze):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.rand() + random.random() + self.action_space.sample(), *rest


class Mined(Maze):
    """Ends its process once for each fuse, which names a seed and a step. Step 0 is the reset."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def observe(self):
        if (fuse := self.folder / f"{self.np_random_seed}-{self.t}").exists():
            fuse.unlink()
            os._exit(1)
        return super().observe()


class DiesWhenAsked(gymnasium.Wrapper):
    """Ends its process, once, when the score so far is read."""

    def __init__(self, env, fuse):
        super().__init__(env)
        self.fuse = fuse

    def get_wrapper_attr(self, name):
        if name == "episode_return" and self.fuse.exists():
            self.fuse.unlink()
            os._exit(1)
        return super().get_wrapper_attr(name)


def steer(observations):
    return (observations[:, 0] > 0).astype(int)


def warmed_up(envs):
    """Give the normalisers in `envs` something to go by."""
    envs.reset()
    envs.step(envs.action_space.sample())
    return envs


def constant(envs, action=0):
    return lambda observations: np.full(envs.num_envs, action)
