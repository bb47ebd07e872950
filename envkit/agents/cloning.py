"""Behaviour cloning, and the recorded episodes that all imitation algorithms learn from."""

import os
from dataclasses import dataclass

import numpy as np

from envkit.agents.agent import Agent
from envkit.agents.collector import Collector
from envkit.agents.settings import Settings, setting
from envkit.rollout import Trajectories


@dataclass(frozen=True)
class ImitationSettings(Settings):
    demos: str = setting("", "episodes to imitate: a file from envkit.collect or envkit eval --save-episodes")

    def __post_init__(self) -> None:
        if not self.demos:
            raise ValueError("Imitation needs episodes: give --demos FILE, as `envkit eval --save-episodes` writes it.")
        if self.normalize:
            raise ValueError("Imitation cannot use normalize: it scales observations by those in the demos instead.")
        object.__setattr__(self, "demos", os.path.abspath(self.demos))  # A run may be resumed from another folder.
        super().__post_init__()


class Demonstrations:
    """The steps in a file of episodes, which is refused if they cannot have come from the collector's env."""

    def __init__(self, path: str, collector: Collector) -> None:
        episodes, codec, seen = Trajectories.load(path), collector.codec, collector.observations
        for name, shape in ("observations", seen.shape[1:]), ("actions", codec.space.shape):
            recorded = getattr(episodes[0], name)
            if not isinstance(recorded, np.ndarray) or recorded.shape[1:] != shape:
                raise ValueError(f"The {name} in {path} do not have this env's shape, {shape}. Record them from it.")
        self.observations = np.concatenate([episode.observations[:-1] for episode in episodes])
        if ((dtype := self.observations.dtype) == np.uint8) != (seen.dtype == np.uint8):
            raise ValueError(f"The observations in {path} are {dtype}, but this env's are {seen.dtype}.")
        self.actions = codec.from_env(np.concatenate([episode.actions for episode in episodes]))
        if codec.discrete and not 0 <= self.actions.min() <= self.actions.max() < codec.size:
            raise ValueError(f"{path} holds actions outside this env's {codec.space}. Record them from this env.")
        self.termination_rate = sum(episode.terminated for episode in episodes) / len(self.actions)  # Per step.


@dataclass(frozen=True)
class CloningSettings(ImitationSettings):
    DEFAULTS = {"n_envs": 1, "normalize": False}
    IMAGE_DEFAULTS = {"n_envs": 1, "learning_rate": 2.5e-4}

    batch_size: int = setting(50, "recorded steps in a minibatch", 1)


class Cloning(Agent):
    """Behaviour cloning. It steps no env, so its steps are the recorded ones that it has drawn."""

    SETTINGS = CloningSettings

    def __init__(self, collector: Collector, settings: CloningSettings) -> None:
        super().__init__(collector, settings)
        self.expert = Demonstrations(settings.demos, collector)
        self.network.inputs.fit(self.expert.observations)

    def advance(self) -> dict[str, float]:
        rows = self.rng.integers(len(self.expert.actions), size=self.settings.batch_size)
        policy, _ = self.network(self.expert.observations[rows])
        loss = -policy.log_prob(self.tensor(self.expert.actions[rows])).mean()
        self.descend(loss)
        self.steps += len(rows)
        return {"policy_loss": loss.item()}
