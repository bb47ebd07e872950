"""Vector envs, their wrappers, and the asynchronous pool."""

from envkit.vec.pool import Pool
from envkit.vec.vector_env import DummyVecEnv, SubprocVecEnv, VecEnv
from envkit.vec.wrappers.base import VecWrapper
from envkit.vec.wrappers.frame_stack import VecFrameStack
from envkit.vec.wrappers.monitor import VecMonitor
from envkit.vec.wrappers.normalize import VecNormalize
from envkit.vec.wrappers.to_torch import VecToTorch
from envkit.vec.wrappers.transform_observation import VecTransformObservation
from envkit.vec.wrappers.video import VecVideo

__all__ = [
    "DummyVecEnv",
    "Pool",
    "SubprocVecEnv",
    "VecEnv",
    "VecFrameStack",
    "VecMonitor",
    "VecNormalize",
    "VecToTorch",
    "VecTransformObservation",
    "VecVideo",
    "VecWrapper",
]
