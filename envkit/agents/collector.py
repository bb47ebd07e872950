"""The one place where agents step envs."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envkit.logs import finished_episodes


class Transitions(NamedTuple):
    """One step of each env, as `[env, ...]`, or several, as `[time, env, ...]`."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray  # At an ending, the episode's final observation.
    terminated: np.ndarray
    truncated: np.ndarray

    def gae(self, values: np.ndarray, next_values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
        """Generalised advantage estimates over several steps, given the worth of the observations before and after.

        A termination has no future, even when it is also a truncation. A truncation and the last row bootstrap from
        `next_values`. Nothing flows back across either kind of ending.
        """
        advantages = self.rewards + gamma * np.where(self.terminated, 0.0, next_values) - values
        carried = gamma * lam * ~(self.terminated | self.truncated)
        for t in reversed(range(len(advantages) - 1)):
            advantages[t] += carried[t] * advantages[t + 1]
        return advantages


def stacked(steps: Sequence[Transitions]) -> Transitions:
    return Transitions(*map(np.stack, zip(*steps, strict=True)))


class ActionCodec:
    """Converts between a network's actions (from 0 if discrete; flat and around [-1, 1] if not) and an env's."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space: Any = space
        self.discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.size = int(space.n)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.size = space.low.size
            bounded = space.bounded_below & space.bounded_above
            low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
            self.middle, self.radius = (high + low) / 2, np.where(high > low, (high - low) / 2, 1.0)
        else:
            raise ValueError(f"The agents need Discrete actions or a Box of floats, but this env has {space}.")

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        if self.discrete:
            return actions + self.space.start
        scaled = self.middle + self.radius * actions.reshape(-1, *self.space.shape)
        return scaled.clip(self.space.low, self.space.high).astype(self.space.dtype)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        if self.discrete:
            return (actions - self.space.start).astype(np.int64)
        return ((actions - self.middle) / self.radius).reshape(len(actions), -1).astype(np.float32)


class Collector:
    """Steps a same-step vector env, and turns what it returns into true transitions."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.codec = ActionCodec(envs.single_action_space)
        self.observations, _ = envs.reset()
        self.scores: list[float] = []  # Raw, of the episodes finished since the list was last cleared.
        self.seconds = 0.0  # Spent choosing actions and stepping.

    def step(self, policy: Callable[[np.ndarray], np.ndarray], mask: np.ndarray | None = None) -> Transitions:
        """Step every env, or those in `mask`. The rows of the others mean nothing."""
        started = time.perf_counter()
        before = self.observations
        actions = policy(before)
        sent = self.codec.to_env(actions)
        result = self.envs.step(sent) if mask is None else self.envs.step_masked(sent, mask)
        self.observations, rewards, terminated, truncated, infos = result
        after = self.observations
        if "final_obs" in infos:
            after = after.copy()
            for index in np.flatnonzero(terminated | truncated):
                after[index] = infos["final_obs"][index]
            self.scores += [float(episode.r) for episode in finished_episodes(infos)]
        self.seconds += time.perf_counter() - started
        return Transitions(before, actions, rewards.astype(np.float32), after, terminated, truncated)
