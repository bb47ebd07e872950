"""A scripted game with lives, for the wrappers that were made for Atari."""

import gymnasium
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

# What each frame pays, and how it changes the lives.
scripts = st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([0, 0, 0, -1, -1, 1])), min_size=1, max_size=20)


class Arcade(gymnasium.Env):
    """Observes the frame number. A game ends with its script, or on the frame after the one that takes the last life.

    `games` holds the actions of every game so far, and `scores` the score of each finished one.
    """

    observation_space = spaces.Box(0, 1000, (1,), np.int64)

    def __init__(self, script, lives=3):
        self.action_space = spaces.Discrete(3)
        self.script, self.first_lives = script, lives
        self.games, self.scores = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.games.append([])
        self.lives, self.score, self.over = self.first_lives, 0, False
        return self._observe()

    def step(self, action):
        assert not self.over, "stepped after the end"
        reward, change = self.script[len(self.games[-1])]
        self.games[-1].append(action)
        self.over = self.lives == 0 or len(self.games[-1]) == len(self.script)
        self.lives, self.score = self.lives and self.lives + change, self.score + reward
        if self.over:
            self.scores.append(self.score)
        observation, info = self._observe()
        return observation, float(reward), self.over, False, info

    def _observe(self):
        frame = len(self.games[-1])
        return np.array([frame]), {"lives": self.lives, "frame": frame}


class EndsAtFrame(gymnasium.Wrapper):
    """A user's wrapper that terminates an `Arcade` at `frame`, whatever lives are left."""

    def __init__(self, env, frame):
        super().__init__(env)
        self.frame = frame

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or info["frame"] == self.frame, truncated, info
