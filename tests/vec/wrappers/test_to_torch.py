import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import envkit
from envkit.testing.envs import Wander
from envkit.vec import DummyVecEnv, VecNormalize, VecToTorch, VecTransformObservation, VecWrapper
from tests.rollout.envs import Nested
from tests.vec.wrappers.insides import DISABLED, MODES, counts, noise, play


def arrays(value):
    """`value` with an array for each tensor. Anything but a tensor or None at a leaf fails."""
    if isinstance(value, dict):
        return {key: arrays(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(arrays, value))
    return None if value is None else value.numpy()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inside", ["dummy", "sync"])
def test_every_result_is_the_tensor_of_the_plain_one(mode, inside):
    space = spaces.Dict(
        a=spaces.Box(0, 1, (2,), np.float64), b=spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2)])
    )
    expected = play(VecWrapper(noise(3, mode, space=space)))
    expected = [(r[0], np.float32(r[1]), *r[2:]) if isinstance(r, tuple) else r for r in expected]
    results = play(VecToTorch(VecTransformObservation(noise(3, mode, inside, space), lambda each: each)))
    np.testing.assert_equal(arrays(results), expected)
    observations, rewards, terminated, *_ = results[1]
    assert (observations["a"].dtype, rewards.dtype, terminated.dtype) == (torch.float64, torch.float32, torch.bool)


@pytest.mark.parametrize("backend", ["dummy", "subproc"])
def test_nested_actions_with_gradients_reach_each_env_in_every_kind_of_step(backend):
    actions = {"move": torch.tensor([1, 3]), "push": torch.zeros(2, 2, requires_grad=True).bfloat16()}
    with VecToTorch(envkit.make_vec(Nested, 2, backend=backend, workers=1)) as envs:
        envs.reset()
        assert envs.step(actions)[1].tolist() == [1, 3]
        assert envs.step_masked(actions, torch.tensor([False, True]))[1].tolist() == [0, 3]
        envs.step_async(actions)
        *_, infos = envs.step_wait()
    assert envkit.finished_episodes(infos) == [(1, 9, 3)]
    assert torch.equal(infos["final_obs"][1]["t"], torch.tensor([3.0]))


def test_the_cpu_makes_no_copy():
    class Keep(VecWrapper):
        def after_reset(self, observations, infos, mask):
            self.given = observations
            return observations, infos

    envs = VecToTorch(Keep(noise()))
    assert envs.reset()[0].data_ptr() == envs.env.given.ctypes.data


def test_flipped_and_read_only_views_and_text():
    def read_only(batch):
        return np.broadcast_to(batch, batch.shape)

    for view in (lambda batch: batch[:, ::-1], read_only):
        envs = VecToTorch(VecTransformObservation(noise(), view, batched=True))
        np.testing.assert_array_equal(envs.reset(seed=0)[0], view(noise().reset(seed=0)[0]))
    observations, _ = VecToTorch(DummyVecEnv([partial(Wander, spaces.Text(4))] * 2)).reset(seed=0)
    assert [type(word) for word in observations] == [str, str]


def test_another_device_and_a_wrapper_around_it():
    assert VecToTorch(noise(), "meta").reset()[0].device.type == "meta"
    envs = VecWrapper(VecToTorch(counts(1, 2, mode=DISABLED)))
    envs.reset()
    envs.step(torch.zeros(2, dtype=torch.int64))
    assert type(envs.ended) is np.ndarray and envs.ended.tolist() == [True, False]


@pytest.mark.parametrize("mode", MODES)
def test_a_snapshot_goes_through(mode):
    def go_on(envs):
        return arrays(envs.step(torch.zeros(2, dtype=torch.int64))[:4])

    old, new = (VecToTorch(VecNormalize(counts(5, 2, mode=mode))) for _ in range(2))
    old.reset(seed=0)
    go_on(old)
    envkit.restore(new, envkit.snapshot(old))
    np.testing.assert_equal(go_on(new), go_on(old))


def test_misuse():
    with pytest.raises(ValueError, match="device='gpu'"):
        VecToTorch(noise(), "gpu")
    with pytest.raises(TypeError, match="Put VecToTorch around it"):
        VecNormalize(VecToTorch(noise()))


def test_importing_envkit_leaves_torch_and_the_video_encoder_alone():
    subprocess.run(
        [sys.executable, "-c", "import sys, envkit; assert not {'torch', 'av'} & {*sys.modules}"], check=True
    )
