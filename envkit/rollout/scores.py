"""Raw scores, and telling a lost life from the end of a game."""

from __future__ import annotations

import warnings
from numbers import Real

import numpy as np

from envkit.introspection.monitors import ENVKIT, Info, Resumes
from envkit.rollout.drivers import Driver, Ending


class Scores:
    """Knows each env's raw score in its current game.

    A monitor inside the env sees rewards before they are clipped or scaled, so it is asked first. Without one, the
    score is the sum of the rewards that reach the vector env.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._sums = np.zeros(driver.n)

    def add(self, rewards: np.ndarray, moved: np.ndarray) -> None:
        self._sums[moved] += rewards[moved]

    def clear(self, index: int | slice) -> None:
        self._sums[index] = 0

    def so_far(self, index: int) -> float:
        """The score of a game that is still going on."""
        monitor = self._driver.scoring[index].monitor
        if monitor is None or self._driver.agents is not None:
            return float(self._sums[index])
        return float(np.sum(self._driver.call("get_wrapper_attr", monitor.score, indices=[index])[0]))

    def final(self, index: int, report: Info | None) -> float:
        """The score of a game that has ended, with or without a monitor's `report`."""
        if report is not None:
            return float(report["r"])
        if self._driver.scoring[index].monitor is not None and self._driver.agents is None:
            warnings.warn(
                "A wrapper outside the monitor ended an episode or replaced its report, so the score is the sum of the "
                "agent's rewards, which may be clipped or shaped. For a raw score, limit episodes with "
                'max_episode_steps, and leave info["episode"] to the monitor.',
                stacklevel=2,
            )
        return float(self._sums[index])

    def game_goes_on(self, index: int, ending: Ending, truncated: bool, lives_before: float) -> bool:
        """Whether an episode that has ended was only one life, or another part, of a game."""
        if truncated or ending.report is not None:
            return False
        if ending.goes_on is not None:
            return ending.goes_on
        how, lives = self._driver.scoring[index], ending.info.get("lives")
        if how.monitor is ENVKIT and how.resumes is Resumes.UNTIL_GAME_OVER and lives is None:
            return bool(self._driver.call("get_wrapper_attr", "_game_goes_on", indices=[index])[0])
        if how.monitor is not None:
            # Any other ending is followed by a new game, and waiting for the monitor's report would last for ever.
            return how.lost_a_life(ending.info, lives_before)
        if isinstance(lives, Real) and float(lives) > 0:
            warnings.warn(
                "An episode ended with lives left and no monitor reports whole games, so the scores may be "
                "per life and clipped. Build the envs with envkit.make_vec and leave monitor=True.",
                stacklevel=2,
            )
        return False
