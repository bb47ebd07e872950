"""Vector envs, their wrappers, and the first-ready pool."""

from envkit.vec.pool import Pool
from envkit.vec.vector_env import DummyVecEnv, SubprocVecEnv, VecEnv

__all__ = ["DummyVecEnv", "Pool", "SubprocVecEnv", "VecEnv"]

from envkit.vec.wrappers.base import VecWrapper as VecWrapper
from envkit.vec.wrappers.frame_stack import VecFrameStack as VecFrameStack
from envkit.vec.wrappers.monitor import VecMonitor as VecMonitor
from envkit.vec.wrappers.normalize import VecNormalize as VecNormalize
from envkit.vec.wrappers.transform_observation import VecTransformObservation as VecTransformObservation
