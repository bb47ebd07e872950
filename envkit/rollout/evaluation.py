"""Scoring a policy."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.rollout.episodes import Player, drive
from envkit.rollout.policies import Policy

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv as SB3VecEnv


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. Entry `k` of each attribute comes from row `k % n`, unless an agent sat one out.

    Attributes:
        returns: The raw score of each episode.
        lengths: Its number of steps. For a finished episode this is the Monitor's count, which includes the steps
            that a wrapper outside the Monitor repeats or adds.
        capped: Whether `max_episode_steps` cut it short.
        infos: Its last info, as a dict.
        env_ids: The id of its task, or None if that has none.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray
    infos: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    env_ids: tuple[str | None, ...] = ()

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
    envs: VectorEnv | SB3VecEnv,
    episodes: int = 10,
    seed: int | None = None,
    *,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
    video: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Reset `envs` and score `policy` on exactly `episodes` whole episodes.

    Episodes are divided evenly among the envs, so that short ones are not over-counted. Scores are raw, and an Atari
    episode is a whole game. Normalisation statistics do not move during the call. An episode that a restart cut
    short is played again. Reset `envs` before you step them again.

    Args:
        policy: A function from a batch of observations to a batch of actions, with a row for every env at every step.
            If it has a parameter `episode_start`, it gets a bool for each env: whether this observation is an
            episode's first. If it has one called `infos`, it gets the infos that came with the observations. An
            object with Stable-Baselines3's `predict` is run deterministically, with its recurrent state and the
            envs' `action_masks()`.
        envs: A Gymnasium `VectorEnv` in any autoreset mode, or a Stable-Baselines3 `VecEnv`.
        episodes: How many episodes, over all envs. With several agents, each one that acts in an episode counts once.
        seed: For the reset: env `i` gets `seed + i`. With None, the envs go on with their own random streams.
        max_episode_steps: Stop an episode after this many steps and count its score so far. Without it, an episode
            that never ends makes the call run for ever.
        progress: Show a progress bar on stderr. By default, only on a terminal.
        video: Write the first episode to this `.mp4` or `.webm` file. It needs `render_mode="rgb_array"` and the
            `video` extra. In same-step mode the last frame is missing, since the env has been reset by then.

    Raises:
        EnvError: One env was restarted ten times in a row without finishing an episode.
    """
    driver = drive(envs)
    player = Player(policy, driver, episodes, max_episode_steps, record=False)
    ids = driver.env_ids()
    with driver.frozen():
        played = player.play(seed, progress, video)
    return Evaluation(
        returns=np.array([episode.raw_return for episode in played]),
        lengths=np.array([episode.length for episode in played]),
        capped=np.array([episode.capped for episode in played]),
        infos=tuple(episode.info for episode in played),
        env_ids=tuple(ids[episode.row] for episode in played),
    )
