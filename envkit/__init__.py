"""Exact, fast and dependable environment wrappers and vector environments for reinforcement learning."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "AtariConfig": "atari",
    "EnvError": "common.errors",
    "EnvTimeout": "common.errors",
    "SnapshotError": "common.errors",
    "Evaluation": "rollout",
    "Trajectories": "rollout",
    "collect": "rollout",
    "evaluate": "rollout",
    "finished_episodes": "logs",
    "frozen": "common.freezing",
    "load_results": "logs",
    "make_env": "make",
    "make_pool": "make",
    "make_vec": "make",
    "restore": "snapshots",
    "set_training": "common.freezing",
    "snapshot": "snapshots",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'envkit' has no attribute {name!r}")
    return getattr(import_module(f"envkit.{_HOMES[name]}"), name)
