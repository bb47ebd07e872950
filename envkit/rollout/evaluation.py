"""Scoring a policy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from envkit.rollout.drivers import drive
from envkit.rollout.episodes import Player, Policy


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. Entry `k` of each array comes from env `k % n`.

    Attributes:
        returns: The raw score of each episode.
        lengths: Its number of steps.
        capped: Whether `max_episode_steps` cut it short.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of `returns`, dividing by their number."""
        return float(np.std(self.returns))

    def __str__(self) -> str:
        capped = f", {self.capped.sum()} capped" if self.capped.any() else ""
        return f"{self.mean:.2f} +/- {self.std:.2f} over {len(self.returns)} episodes{capped}"


def evaluate(
    policy: Policy,
    envs: Any,
    episodes: int = 10,
    seed: int | None = None,
    *,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
) -> Evaluation:
    """Reset `envs` and score `policy` on exactly `episodes` whole episodes.

    Each env plays a share that is fixed beforehand, so short episodes are not favoured. Scores are raw, and an Atari
    episode is a whole game. Normalisation statistics do not move during the call. An episode that a restart cut
    short is played again. Reset `envs` before you step them again.

    Args:
        policy: Maps a batch of observations to a batch of actions.
        envs: A Gymnasium `VectorEnv` in any autoreset mode, or a Stable-Baselines3 `VecEnv`.
        episodes: How many episodes, over all envs.
        seed: For the reset: env `i` gets `seed + i`.
        max_episode_steps: Stop an episode after this many steps and count its score so far.
        progress: Show a progress bar. By default, only on a terminal.
    """
    driver = drive(envs)
    player = Player(policy, driver, episodes, max_episode_steps, record=False)
    with driver.frozen():
        played = player.play(seed, progress)
    return Evaluation(
        returns=np.array([episode.raw_return for episode in played]),
        lengths=np.array([episode.length for episode in played]),
        capped=np.array([episode.capped for episode in played]),
    )
