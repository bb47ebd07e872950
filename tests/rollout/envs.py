"""Envs for the rollout and adapter tests, in which every wrong transition shows."""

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


def constant(envs, action=0):
    return lambda observations: np.full(envs.num_envs, action)
