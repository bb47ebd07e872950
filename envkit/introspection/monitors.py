"""Recognising the wrappers that report `info["episode"]`, by attributes that can be asked for across processes."""

from __future__ import annotations

from typing import NamedTuple


class MonitorKind(NamedTuple):
    """`mark` is an attribute that only this kind has. `score` holds its current episode's return, or its rewards."""

    mark: str
    score: str


MONITORS = (
    MonitorKind("reports_episodes", "episode_return"),  # envkit's Monitor
    MonitorKind("return_queue", "episode_returns"),  # Gymnasium's RecordEpisodeStatistics
    MonitorKind("get_episode_rewards", "rewards"),  # Stable-Baselines3's Monitor
)
