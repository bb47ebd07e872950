import gymnasium
import numpy as np
import pytest

import envkit
from envkit.vec import VecFrameStack, VecNormalize
from envkit.wrappers import FrameStack, Normalize, TimeLimit
from tests.vec.wrappers.insides import INSIDES, SAME, Noise, noise, play


def test_training_on_the_outermost_vector_wrapper():
    envs = VecFrameStack(VecNormalize(noise()), 2)
    envs.training = False
    play(envs)
    assert (envs.training, envs.env.training, envs.env.statistics["return.count"] < 1) == (False, False, True)
    envs.training = True
    play(envs)
    assert envs.env.statistics["return.count"] > 1


def test_training_on_the_outermost_single_wrapper():
    env = TimeLimit(gymnasium.wrappers.ClipReward(FrameStack(Normalize(Noise())), 0, 1), 5)
    env.training = False
    env.reset()
    assert env.get_wrapper_attr("statistics")["observation.count"] < 1


@pytest.mark.parametrize("inside", ["dummy", "subproc", "sync", "async"])
def test_frozen_reaches_each_env_and_puts_each_back(inside):
    with VecNormalize(INSIDES[inside]([lambda: Normalize(Noise())] * 3, autoreset_mode=SAME)) as envs:
        envs.set_attr("training", False, [1])
        with pytest.raises(KeyError), envkit.frozen(envs, raw_rewards=True):
            np.testing.assert_equal(play(envs)[-1][1], play(noise())[-1][1])
            raise KeyError
        assert all(held["return.count"] < 1 for held in (envs.statistics, *envs.get_attr("statistics")))
        assert envs.get_attr("training") == (True, False, True)
        assert (envs.scales_rewards, *envs.get_attr("scales_rewards")) == (True,) * 4
        assert envkit.set_training(envs, False) == 4
        assert not envs.training


def test_gymnasiums_normalisers_are_frozen_too():
    env = gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(Noise()))
    assert envkit.set_training(env, False) == 2
    env.reset(), env.step(0)
    assert env.return_rms.count < 1 and env.env.obs_rms.count < 1


def test_what_cannot_be_reached_is_warned_of():
    def make():
        return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(Noise()))

    with VecFrameStack(INSIDES["async"]([make]), 2) as envs, pytest.warns(UserWarning, match="only the outermost"):
        envs.training = False


def test_with_nothing_to_freeze_the_attribute_is_not_silently_set():
    envs = VecFrameStack(noise(), 2)
    assert not hasattr(envs, "training")
    assert envkit.set_training(envs, False) == 0
    with pytest.raises(AttributeError, match="no normaliser"):
        envs.training = False
