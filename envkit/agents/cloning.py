"""Behaviour cloning, and the recorded episodes that all imitation algorithms learn from."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from envkit.agents.agent import Agent
from envkit.agents.collector import Collector
from envkit.agents.settings import Setting
from envkit.rollout import Trajectories


class Imitator(Agent):
    """Holds the steps in a file of episodes, which is refused if they cannot have come from the collector's env."""

    demos = Setting("", "episodes to imitate: a file from envkit.collect or envkit eval --save-episodes")

    @classmethod
    def choose(cls, changes: Mapping[str, Any], images: bool = False) -> dict[str, Any]:
        if not changes.get("demos"):
            raise ValueError("Imitation needs episodes: give --demos FILE, as `envkit eval --save-episodes` writes it.")
        if changes.get("normalize"):
            raise ValueError("Imitation cannot use normalize: it scales observations by those in the demos instead.")
        path = os.path.abspath(os.path.expanduser(changes["demos"]))  # A run may be resumed from another folder.
        return super().choose({**changes, "demos": path}, images)

    def __init__(self, collector: Collector, settings: dict[str, Any]) -> None:
        super().__init__(collector, settings)
        path, codec, seen = self.demos, collector.codec, collector.observations
        episodes = Trajectories.load(path)
        for name, shape in ("observations", self.shape), ("actions", codec.space.shape):
            recorded = getattr(episodes[0], name)
            if not isinstance(recorded, np.ndarray) or recorded.shape[1:] != shape:
                raise ValueError(f"The {name} in {path} do not have this env's shape, {shape}. Record them from it.")
        self.expert_observations = np.concatenate([episode.observations[:-1] for episode in episodes])
        if ((dtype := self.expert_observations.dtype) == np.uint8) != (seen.dtype == np.uint8):
            raise ValueError(f"The observations in {path} are {dtype}, but this env's are {seen.dtype}.")
        self.expert_actions = actions = codec.from_env(np.concatenate([episode.actions for episode in episodes]))
        if codec.discrete and not 0 <= actions.min() <= actions.max() < codec.size:
            raise ValueError(f"{path} holds actions outside this env's {codec.space}. Record them from this env.")
        self.expert_termination_rate = sum(episode.terminated for episode in episodes) / len(actions)  # Per step.
        self.network.inputs.fit(self.expert_observations)


class Cloning(Imitator):
    """Behaviour cloning. It steps no env, so its steps are the recorded ones that it has drawn."""

    DEFAULTS = {"n_envs": 1, "normalize": False}
    IMAGE_DEFAULTS = {"n_envs": 1, "learning_rate": 2.5e-4}

    batch_size = Setting(50, "recorded steps in a minibatch", 1)

    def advance(self) -> dict[str, float]:
        rows = self.rng.integers(len(self.expert_actions), size=self.batch_size)
        policy, _ = self.network(self.expert_observations[rows])
        loss = -policy.log_prob(self.tensor(self.expert_actions[rows])).mean()
        self.descend(loss)
        self.steps += len(rows)
        return {"policy_loss": loss.item()}
