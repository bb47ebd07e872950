"""Recording what a policy does."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from gymnasium import spaces

from envkit.outcomes import Stepper, stepper_for
from envkit.rollout.player import Player
from envkit.rollout.policies import Envs, Policy
from envkit.rollout.schedule import Episode, Options, Result, Schedule
from envkit.rollout.trajectories import Trajectories
from envkit.rollout.videos import Videos
from envkit.spaces import leaves
from envkit.wrappers.record_trajectory import Trajectory, stack, success_in


def collect(
    policy: Policy,
    envs: Envs,
    episodes: int | None = None,
    seed: int | None = None,
    *,
    seeds: Iterable[int] | None = None,
    options: Options = None,
    max_episode_steps: int | None = None,
    progress: bool | None = None,
) -> Trajectories:
    """Reset `envs` and record episodes of `policy`, as the agent sees them. All of it is held in memory.

    `seed`, `options`, `progress` and the rest are as for `evaluate`, and normalisers are frozen. Where each life is
    an episode, a trajectory is one life: `episodes` counts lives, and an entry of `seeds` gives all lives of its game.
    An episode that reaches `max_episode_steps` is marked as truncated. With several agents, a trajectory holds the
    steps in which one agent acted. Text is kept in arrays of `str` objects.

    Raises:
        TypeError: A space's values have no fixed shape, as with Sequence, Graph and OneOf.
    """
    stepper = stepper_for(envs)
    for _, leaf in [*leaves(stepper.observation_space), *leaves(stepper.action_space)]:
        if isinstance(leaf, spaces.Sequence | spaces.Graph | spaces.OneOf):
            raise TypeError(f"collect stores arrays, and values of {leaf} have no fixed shape. Wrap the env.")
    schedule = Schedule(stepper, episodes, seed, seeds, options)
    played = Player(policy, stepper, schedule, max_episode_steps, Videos(stepper), keep_steps=True).play(progress)
    return Trajectories([_stacked(*each, stepper) for each in played], stepper.observation_space, stepper.action_space)


def _stacked(episode: Episode, result: Result, stepper: Stepper) -> Trajectory:
    steps, result.steps = result.steps, []  # Frees each episode's steps once they are stacked.
    objects, success = partial(np.fromiter, dtype=object), success_in(result.info)
    return Trajectory(
        observations=stack(stepper.observation_space, [step[0] for step in steps] + [result.last_observation], objects),
        actions=stack(stepper.action_space, [step[1] for step in steps], objects),
        rewards=np.array([step[2] for step in steps]),
        terminated=result.terminated,
        truncated=result.truncated,
        raw_return=result.raw_return,
        seed=episode.seed,
        success=None if success is None else bool(success),
    )
