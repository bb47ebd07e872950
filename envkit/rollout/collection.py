"""Recording what a policy does."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.rollout.drivers import drive
from envkit.rollout.episodes import Player, Policy
from envkit.rollout.trajectories import Trajectories, Trajectory
from envkit.spaces import assemble, leaves, pick


def collect(
    policy: Policy,
    envs: Any,
    episodes: int,
    seed: int | None = None,
    *,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
) -> Trajectories:
    """Reset `envs` and record exactly `episodes` episodes of `policy`, as the agent sees them.

    The arguments and the sharing of episodes between envs are those of `evaluate`. Unlike there, an episode is one
    life where the env makes it so, and normalisation statistics go on updating unless you have frozen them. An
    episode that reaches `max_episode_steps` is marked as truncated.
    """
    driver = drive(envs)
    _check_stackable(driver.observation_space)
    _check_stackable(driver.action_space)
    played = Player(policy, driver, episodes, max_episode_steps, record=True).play(seed, progress)
    trajectories = []
    while played:
        episode = played.pop()  # Frees each episode's steps once they are stacked.
        trajectories.append(
            Trajectory(
                observations=_stack(driver.observation_space, episode.observations),
                actions=_stack(driver.action_space, episode.actions),
                rewards=np.array(episode.rewards),
                terminated=episode.terminated,
                truncated=episode.truncated,
                raw_return=episode.raw_return,
            )
        )
    return Trajectories(reversed(trajectories))


def _check_stackable(space: spaces.Space) -> None:
    for _, leaf in leaves(space):
        if leaf.shape is None and not isinstance(leaf, spaces.Text):
            raise TypeError(
                f"collect stores arrays, and values of {leaf} have no fixed shape. Wrap the env so that they have one."
            )


def _stack(space: spaces.Space, values: list[Any]) -> Any:
    return assemble(space, (np.array([pick(value, path) for value in values]) for path, _ in leaves(space)))
