"""What loops that were written for Gymnasium's vector envs rely on."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest

from envkit.testing.envs import Count
from envkit.vec import VecEnv


def test_in_next_step_mode_an_env_that_has_ended_takes_any_action(backend):
    fns = [partial(Count, 1), partial(Count, 3)]
    with closing(VecEnv(fns, backend=backend, autoreset="next_step", observation_mode="different")) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="-1 for env 0"):
            envs.step([-1, 0])
        envs.step([0, 0])
        with pytest.raises(ValueError, match="7 for env 1"):
            envs.step([-1, 7])
        assert envs.step([-1, 0])[0].tolist() == [[0], [2]]
        assert envs.step([0, 0])[2].all()
        assert envs.step(np.full(2, np.nan))[0].tolist() == [[0], [0]]


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_one_action_in_place_of_a_batch(kind):
    with closing(VecEnv([Count] * 2, backend="dummy")) as envs:
        envs.reset()
        with pytest.raises(kind, match="one action for each env"):
            envs.step(0)


def test_a_discrete_final_observation_is_an_int():
    lake = partial(gymnasium.make, "FrozenLake-v1", is_slippery=False, max_episode_steps=1)
    with closing(VecEnv([lake], backend="dummy")) as envs:
        envs.reset()
        (last,) = envs.step([2])[4]["final_obs"]
    assert type(last) is int and last == 1
