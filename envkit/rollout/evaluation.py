"""Scoring a policy."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from envkit.outcomes import stepper_for
from envkit.rollout.player import Player
from envkit.rollout.policies import Envs, Policy
from envkit.rollout.schedule import Options, Schedule
from envkit.rollout.videos import Videos
from envkit.wrappers.record_trajectory import success_in


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. Each attribute has an entry for each episode, or for each agent that acted in it.

    Attributes:
        returns: The raw score.
        lengths: The number of steps. A Monitor counts the env's own, however a wrapper outside it groups them.
        capped: Whether `max_episode_steps` cut it short.
        infos: The last info, as a dict.
        env_ids: The id of the task, or None if that has none.
        seeds: The seed of its reset, or None if it had none of its own.
        options: The options that were given for its reset, or None.
        videos: The path of its video, or None.
        numbers: The episode's number, which its agents share.
        agents: The agent, or None in a single-agent env.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray
    infos: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    env_ids: tuple[str | None, ...] = ()
    seeds: tuple[int | None, ...] = ()
    options: tuple[Mapping[str, Any] | None, ...] = field(default=(), repr=False)
    videos: tuple[Path | None, ...] = field(default=(), repr=False)
    numbers: tuple[int, ...] = field(default=(), repr=False)
    agents: tuple[Any, ...] = field(default=(), repr=False)

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of `returns`, dividing by their number."""
        return float(np.std(self.returns))

    @property
    def successes(self) -> np.ndarray | None:
        """Each last info's `is_success` or `success`, as a number: 0 if it has neither, and None if none has either."""
        found = [success_in(info) for info in self.infos]
        return None if all(each is None for each in found) else np.array([each or 0.0 for each in found])

    @property
    def success_rate(self) -> float | None:
        """The mean of `successes`, or None."""
        return None if (successes := self.successes) is None else float(np.mean(successes))

    def __str__(self) -> str:
        capped = f", {self.capped.sum()} capped" if self.capped.any() else ""
        success = "" if (rate := self.success_rate) is None else f", success rate {rate:.1%}"
        return f"{self.mean:.2f} +/- {self.std:.2f} over {len(self.returns)} episodes{capped}{success}"


def evaluate(
    policy: Policy,
    envs: Envs,
    episodes: int | None = None,
    seed: int | None = None,
    *,
    seeds: Iterable[int] | None = None,
    options: Options = None,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
    video: str | os.PathLike[str] | None = None,
    record: str | int = "all",
) -> Evaluation:
    """Reset `envs` and score `policy` on whole episodes.

    Scores are raw, and an Atari episode is a whole game. Normalisation statistics do not move during the call. An
    episode that a restart cut short is played again. Reset `envs` before you step them again.

    Args:
        policy: A function from a batch of observations to a batch of actions, with a row for every env at every step.
            If it has parameters of these names, it gets `episode_start` (for each env, whether this observation is an
            episode's first), `infos` (those that came with the observations) and `action_masks`. An object with
            Stable-Baselines3's `predict` is run deterministically, with its recurrent state and the masks.
        envs: A Gymnasium `VectorEnv` in any autoreset mode, or a Stable-Baselines3 `VecEnv`.
        episodes: How many, over all envs. Default: the length of `seeds` or `options`, or else 10. With several agents,
            each one that acts in an episode counts once.
        seed: On envkit's vector envs, episode `k` starts from a seed that depends only on this and `k`, on whichever
            env is free, and plays task `k % len(tasks)`. On others, env `i` is first reset with `seed + i`. There, and
            without a seed, episodes are divided evenly among the envs.
        seeds: In place of `seed`, the exact seed of each episode. Only for envkit's vector envs, as is `options`.
        options: The options of each episode's reset, or one dict for all.
        max_episode_steps: Stop an episode after this many of the policy's steps and count its score so far. Without
            it, an episode that never ends makes the call run for ever.
        progress: Show a progress bar on stderr. By default, only on a terminal.
        video: A folder for videos, or a `.mp4` or `.webm` file for the first episode alone. It needs
            `render_mode="rgb_array"` and the `video` extra.
        record: The episodes that get a video in the folder: "all", "failures", or how many of the first.

    Raises:
        ValueError: The envs have a `Normalize` or `VecNormalize` whose statistics have seen nothing.
        EnvError: One env was restarted ten times in a row without finishing an episode.
    """
    stepper = stepper_for(envs)
    schedule = Schedule(stepper, episodes, seed, seeds, options)
    ids, agents = stepper.env_ids, stepper.agents or [None] * stepper.n
    played = Player(policy, stepper, schedule, max_episode_steps, Videos(stepper, video, record), False).play(progress)
    return Evaluation(
        returns=np.array([result.raw_return for _, result in played]),
        lengths=np.array([result.length for _, result in played]),
        capped=np.array([result.capped for _, result in played]),
        infos=tuple(result.info for _, result in played),
        env_ids=tuple(ids[result.row] for _, result in played),
        seeds=tuple(episode.seed for episode, _ in played),
        options=tuple(episode.options for episode, _ in played),
        videos=tuple(episode.video for episode, _ in played),
        numbers=tuple(episode.number for episode, _ in played),
        agents=tuple(agents[result.row] for _, result in played),
    )
