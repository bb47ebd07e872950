"""Exact, fast and dependable environment wrappers and vector environments for reinforcement learning."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from envkit import adapters, multi, vec, wrappers
from envkit.atari import AtariConfig
from envkit.errors import EnvError, EnvTimeout, LogError, SnapshotError
from envkit.logs import finished_episodes, load_results
from envkit.make import make_env, make_pool, make_vec
from envkit.preprocessing.freezing import frozen, set_training
from envkit.rollout import Evaluation, Trajectories, collect, compare, evaluate
from envkit.snapshots import restore, snapshot
from envkit.version import VERSION

__version__ = VERSION

__all__ = [
    "AtariConfig",
    "EnvError",
    "EnvTimeout",
    "Evaluation",
    "LogError",
    "SnapshotError",
    "Trajectories",
    "adapters",
    "collect",
    "compare",
    "evaluate",
    "finished_episodes",
    "frozen",
    "load_results",
    "make_env",
    "make_pool",
    "make_vec",
    "multi",
    "restore",
    "set_training",
    "snapshot",
    "vec",
    "wrappers",
]

if not _TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        """Import the heavier packages when they are first used."""
        if name not in ("agents", "reports", "testing"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _import_module(f"{__name__}.{name}")
