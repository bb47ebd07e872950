import numpy as np
import pytest
import torch
from skrl.envs.wrappers.torch import wrap_env

import envkit
from envkit.adapters import to_cleanrl
from tests.rollout.envs import MODES, Ladder


@pytest.mark.parametrize("mode", MODES)
def test_it_steps_and_gets_the_next_episode_in_place_of_the_last_observation(mode):
    envs = envkit.make_vec(Ladder, 2, backend="dummy", autoreset=mode, copy=mode == "same_step")
    with envs if mode == "same_step" else to_cleanrl(envs) as envs:
        env = wrap_env(envs, wrapper="gymnasium", verbose=False)
        assert env.num_envs == 2 and env.reset()[0].tolist() == [[0, 0]] * 2
        steps = [env.step(torch.zeros((2, 1), dtype=torch.int64)) for _ in range(7)]
    assert [step[1][0].item() for step in steps] == [1, 2, 3, 1, 2, 3, 4]
    observations, _, _, truncated, infos = steps[-1]
    assert truncated.all() and observations.tolist() == [[2, 0]] * 2
    assert infos["final_obs"][0].tolist() == [1, 4]


@pytest.mark.parametrize("normalize", [False, True])
def test_it_renders(normalize):
    with envkit.make_vec("CartPole-v1", 2, render_mode="rgb_array", normalize=normalize, backend="dummy") as envs:
        env = wrap_env(envs, wrapper="gymnasium", verbose=False)
        env.reset()
        assert np.shape(env.render()) == (2, 400, 600, 3)
