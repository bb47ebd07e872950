"""Exact, fast and dependable environment wrappers and vector environments for reinforcement learning."""

from envkit import adapters, multi, vec, wrappers
from envkit.atari import AtariConfig
from envkit.errors import EnvError, EnvTimeout, LogError, SnapshotError
from envkit.introspection.freezing import frozen, set_training
from envkit.logs import finished_episodes, load_results
from envkit.make import make_env, make_pool, make_vec
from envkit.rollout import Evaluation, Trajectories, collect, evaluate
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
