"""Recording what a policy does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from envkit.rollout.episodes import Player, drive
from envkit.rollout.policies import Policy
from envkit.rollout.trajectories import Trajectories, Trajectory
from envkit.spaces import assemble, leaves, pick

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv as SB3VecEnv


def collect(
    policy: Policy,
    envs: VectorEnv | SB3VecEnv,
    episodes: int,
    seed: int | None = None,
    *,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
) -> Trajectories:
    """Reset `envs` and record exactly `episodes` episodes of `policy`, as the agent sees them.

    `seed`, `progress` and the division of episodes among envs are as in `evaluate`. Unlike there, an episode is one
    life where the env makes it so, and normalisation statistics go on updating unless you have frozen them. An
    episode that reaches `max_episode_steps` is marked as truncated. With several agents, a trajectory holds the steps
    in which one agent acted, and ends in zeros if it left before the others. All of it is held in memory.

    Raises:
        TypeError: A space's values have no fixed shape, as with Sequence, Graph and OneOf.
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
    if not values:  # The actions of an agent that never appeared.
        return assemble(space, (np.empty((0, *(leaf.shape or ())), leaf.dtype) for _, leaf in leaves(space)))
    return assemble(space, (np.array([pick(value, path) for value in values]) for path, _ in leaves(space)))
