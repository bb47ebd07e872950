"""Envs in other processes: starting those, giving them the user's program, and hearing what they say."""

from envkit.vec.process import output
from envkit.vec.process.child import Child, explaining_descriptors
from envkit.vec.process.launcher import START_METHODS, Launcher, WorkerEnv
from envkit.vec.process.program import Program
from envkit.vec.process.shutdown import wind_down
from envkit.vec.registry import WorkersDiffer

__all__ = [
    "START_METHODS",
    "Child",
    "Launcher",
    "Program",
    "WorkerEnv",
    "WorkersDiffer",
    "explaining_descriptors",
    "output",
    "wind_down",
]
