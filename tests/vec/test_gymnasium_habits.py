"""What loops that were written for Gymnasium's vector envs rely on."""

from contextlib import closing
from functools import partial

import gymnasium
import pytest

from envkit.testing.envs import Count
from envkit.vec import VecEnv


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
