"""Recorded episodes, as the imitation algorithms use them."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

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


class Demonstrations(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    termination_rate: float  # Per step.


def load_demonstrations(path: str, collector: Collector) -> Demonstrations:
    """Read a file of episodes, and refuse it if they cannot have come from the collector's env."""
    episodes, codec, seen = Trajectories.load(path), collector.codec, collector.observations
    for name, shape in ("observations", seen.shape[1:]), ("actions", codec.space.shape):
        recorded = getattr(episodes[0], name)
        if not isinstance(recorded, np.ndarray) or recorded.shape[1:] != shape:
            raise ValueError(f"The {name} in {path} do not have this env's shape, {shape}. Record them from this env.")
    observations = np.concatenate([episode.observations[:-1] for episode in episodes])
    if (observations.dtype == np.uint8) != (seen.dtype == np.uint8):
        raise ValueError(f"The observations in {path} are {observations.dtype}, but this env's are {seen.dtype}.")
    actions = codec.from_env(np.concatenate([episode.actions for episode in episodes]))
    if codec.discrete and not 0 <= actions.min() <= actions.max() < codec.size:
        raise ValueError(f"{path} holds actions outside this env's {codec.space}. Record them from this env.")
    return Demonstrations(observations, actions, sum(episode.terminated for episode in episodes) / len(actions))
