"""envkit's vector envs and vector wrappers pass envkit's own checks, and equal their single-env twins."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from envkit.testing import Count, Wander, check_vector_env
from envkit.vec import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize, VecTransformObservation
from envkit.wrappers import FrameStack, Monitor

pytestmark = pytest.mark.parametrize("mode", AutoresetMode)

NESTED = spaces.Dict(b=spaces.Box(-1, 1, (2,)), a=spaces.Tuple([spaces.Box(1, 9, (2, 2), np.uint8)]))
wander = partial(Wander, NESTED, spaces.Box(-1, 1, (2,)), 4)
plain = partial(Wander, length=4)


def ours(mode, make):
    return DummyVecEnv([make] * 3, autoreset=mode)


def theirs(mode, make):
    return SyncVectorEnv([make] * 3, autoreset_mode=mode)


def test_dummy(mode):
    check_vector_env(partial(ours, mode, wander), reference=partial(theirs, mode, wander), examples=3)


def test_dummy_over_envs_that_reuse_their_arrays(mode):
    check_vector_env(
        partial(ours, mode, partial(Count, reuse=True)), reference=partial(theirs, mode, Count), examples=1
    )


def test_subproc(mode):
    make = partial(SubprocVecEnv, [wander] * 3, workers=1, autoreset=mode)
    # Each check starts a process, and equality with the reference implies these two.
    check_vector_env(make, reference=partial(theirs, mode, wander), examples=1, skip=["seed", "isolation"])


@pytest.mark.parametrize("base", [ours, theirs])
def test_frame_stack(mode, base):
    reference = partial(theirs, mode, lambda: FrameStack(wander(), 3))
    check_vector_env(lambda: VecFrameStack(base(mode, wander), 3), reference=reference, examples=2)


def test_monitor(mode):
    def reference():
        return VecMonitor(ours(mode, lambda: Monitor(plain())))

    check_vector_env(lambda: VecMonitor(ours(mode, plain)), reference=reference, examples=2)


def test_transform_observation(mode):
    reference = partial(theirs, mode, lambda: TransformObservation(plain(), np.negative, None))
    check_vector_env(lambda: VecTransformObservation(ours(mode, plain), np.negative), reference=reference, examples=2)


def test_normalize(mode):
    def frozen():
        envs = VecNormalize(ours(mode, plain))
        envs.training = False
        return envs

    check_vector_env(lambda: VecNormalize(ours(mode, plain)), skip=["reset", "isolation"], examples=2)
    check_vector_env(frozen, examples=2)
