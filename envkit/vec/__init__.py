"""Vector envs, their wrappers, and the first-ready pool."""

from envkit.vec.pool import Pool
from envkit.vec.vector_env import DummyVecEnv, SubprocVecEnv, VecEnv

__all__ = ["DummyVecEnv", "Pool", "SubprocVecEnv", "VecEnv"]
