"""Raw scores, and telling a lost life from the end of a game."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from envkit.rollout.drivers import Driver


def reports(info: dict[str, Any]) -> bool:
    """Whether `info` holds a monitor's report. Some envs use the same key for a counter."""
    return isinstance(info.get("episode"), dict) and {"r", "l"} <= info["episode"].keys()


class Scores:
    """Knows each env's raw score in its current game.

    A monitor inside the env sees rewards before they are clipped or scaled, so it is asked first. Without one, the
    score is the sum of the rewards that reach the vector env.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._monitor = driver.monitor()
        self._sums = np.zeros(driver.n)
        # When a reset continues the game. envkit's EpisodicLife does so after a lost life only. Stable-Baselines3's
        # does until the game is over, and so may an env of the user's that keeps its own totals.
        self._resumes_after_a_life = driver.has("between_lives").any()
        own_totals = driver.has("finished_game").any() and not driver.has("atari_config").any()
        self._resumes_always = driver.has("was_real_done").any() or own_totals

    def add(self, rewards: np.ndarray, moved: np.ndarray) -> None:
        self._sums[moved] += rewards[moved]

    def clear(self, index: int | slice) -> None:
        self._sums[index] = 0

    def so_far(self, index: int) -> float:
        """The score of a game that is still going on."""
        if self._monitor is None:
            return float(self._sums[index])
        return float(np.sum((self._driver.call("get_wrapper_attr", self._monitor.score) or ())[index]))

    def final(self, index: int, info: dict[str, Any]) -> float:
        """The score of a game that ended with `info`."""
        if reports(info):
            return float(info["episode"]["r"])
        if self._monitor is not None:
            warnings.warn(
                "A wrapper outside the monitor ended an episode, so its score is the sum of the agent's rewards, which "
                "may be clipped or shaped. For a raw score, limit episodes with max_episode_steps.",
                stacklevel=2,
            )
        return float(self._sums[index])

    def game_goes_on(self, info: dict[str, Any], truncated: bool, lives_before: float) -> bool:
        """Whether an episode that ended with `info` was only one life of a game."""
        if truncated or reports(info) or info.get("lives", 0) <= 0:
            return False
        if "terminated" in info:  # EnvPool's flag for the real end of the game.
            return not info["terminated"]
        if self._monitor is None:
            warnings.warn(
                "An episode ended with lives left and no monitor reports whole games, so the scores may be "
                "per life and clipped. Build the envs with envkit.make_vec and leave monitor=True.",
                stacklevel=2,
            )
            return False
        # Any other ending is followed by a new game, and waiting for the monitor's report would last for ever.
        return bool(self._resumes_always or (self._resumes_after_a_life and info["lives"] < lives_before))
