"""A user's module of envs. Workers import it, so it imports no test tools."""

import time

from envkit.testing.envs import Count

SETTINGS = {"pay": 1.0}


class Levels(Count):
    def __init__(self):
        super().__init__(2)

    def reset(self, *, seed=None, options=None):
        self.level = options["level"]
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, SETTINGS["pay"], terminated, truncated, {"level": self.level, "note": "=a, b"}


class Saves(Count):
    def __init__(self, path, seconds):
        super().__init__(5)
        self.path, self.seconds = path, seconds

    def close(self):
        time.sleep(self.seconds)
        self.path.touch()
