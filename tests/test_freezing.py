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


def test_the_envs_of_a_pool_are_frozen():
    with envkit.make_pool(Noise, 2, 1, backend="dummy", wrappers=[Normalize]) as pool:
        assert envkit.set_training(pool, False) == 2
        pool.async_reset()
        pool.recv()
        assert [found["observation.count"] < 1 for found in pool.get_attr("statistics")] == [True, True]


def test_what_is_no_env_is_not_taken_for_one_without_normalisers():
    with pytest.raises(TypeError, match="not list"):
        envkit.set_training([Normalize(Noise())], False)


def test_a_restarted_env_stays_frozen_until_the_block_ends():
    class Failing(gymnasium.Wrapper):
        def step(self, action):
            raise KeyError

    with envkit.make_vec(Noise, 1, backend="dummy", wrappers=[Normalize, Failing], on_error="restart") as envs:
        envs.reset()
        with envkit.frozen(envs, raw_rewards=True):
            with pytest.warns(RuntimeWarning, match="Restarting"):
                envs.step(envs.action_space.sample())
            assert (envs.training, envs.get_attr("scales_rewards")) == (False, (False,))
            assert envs.get_attr("statistics")[0]["observation.count"] == pytest.approx(1, abs=0.01)  # The first reset.
        assert (envs.training, envs.get_attr("scales_rewards")) == (True, (True,))


def test_a_wrapper_that_forwards_attributes_hides_no_normaliser():
    class Forwarding(gymnasium.Wrapper):
        def __getattr__(self, name):
            return getattr(self.env, name)

    with envkit.make_vec(Noise, 1, backend="dummy", wrappers=[Normalize, Forwarding]) as envs:
        envs.training = False
        envs.reset()
        assert envs.get_attr("statistics")[0]["observation.count"] < 1
