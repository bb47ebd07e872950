"""What only a machine with a GPU can check."""

import os
from importlib import import_module

import numpy as np
import pytest
import torch

import envkit
from envkit.vec import VecToTorch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_GPU = """
import torch
from envkit.testing import Count

def pay():
    return torch.ones(3, device="cuda").sum().item()

class Simulator(Count):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, pay(), *rest
"""


@pytest.mark.parametrize("id", ["CartPole-v1", "Breakout"])
def test_tensors_that_are_kept_equal_the_arrays_while_the_gpu_lags(id, backend):
    work = torch.ones(4096, 4096, device="cuda")
    options = {"n": 8, "seed": 0, "max_episode_steps": 9, "backend": backend}
    with VecToTorch(envkit.make_vec(id, **options), "cuda") as envs, envkit.make_vec(id, **options) as plain:
        kept, expected = [envs.reset()[:1]], [plain.reset()[:1]]
        for step in range(40):
            actions = plain.action_space.sample()
            work @ work
            kept.append(envs.step(torch.as_tensor(actions, device="cuda") if step % 4 == 0 else actions)[:4])
            expected.append(plain.step(actions)[:4])
    assert all(tensor.is_cuda for result in kept for tensor in result)
    np.testing.assert_equal([[tensor.cpu().numpy() for tensor in result] for result in kept], list(map(list, expected)))


@pytest.mark.parametrize("at_import", [False, True])
def test_workers_use_the_gpu_beside_a_caller_that_does(at_import, tmp_path, monkeypatch):
    (tmp_path / f"on_gpu_{at_import}.py").write_text(ON_GPU + "pay()" * at_import)
    monkeypatch.syspath_prepend(tmp_path)
    module = import_module(f"on_gpu_{at_import}")
    assert module.pay() == 3
    with envkit.make_vec(module.Simulator, 2, seed=0, backend="subproc", workers=2) as envs:
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [3, 3]
        assert (set(envs.apply(lambda env: os.getppid())) == {os.getpid()}) == at_import


def test_each_worker_sees_its_own_gpus():
    with envkit.make_vec("CartPole-v1", 2, workers=2, worker_env=lambda k: {"CUDA_VISIBLE_DEVICES": "0" * k}) as envs:
        assert envs.apply(lambda env: torch.cuda.device_count()) == (0, 1)
