import unittest
from functools import partial

import gymnasium
import numpy as np
import pytest
from dm_env import StepType, specs, test_utils
from gymnasium import spaces

import envkit
from envkit.adapters import to_dm_env
from envkit.testing.envs import Count
from tests.rollout.envs import Ladder, Nested


class TestLadder(test_utils.EnvironmentTestMixin, unittest.TestCase):
    """dm_env's own contract. Each env ends at least one episode within the mixin's 20 steps."""

    env_id = Ladder

    def make_object_under_test(self):
        return to_dm_env(envkit.make_env(type(self).env_id, seed=0, max_episode_steps=8))


class TestNested(TestLadder):
    env_id = Nested


class TestPendulum(TestLadder):
    env_id = "Pendulum-v1"


class TestFrozenLake(TestLadder):
    env_id = "FrozenLake-v1"


class TestBreakout(TestLadder):
    env_id = "Breakout"


def test_step_types_and_discounts():
    env = to_dm_env(Ladder(1))
    steps = [env.step(np.array(0)) for _ in range(5)]
    first, mid, last = StepType.FIRST, StepType.MID, StepType.LAST
    assert [step.step_type for step in steps] == [first, last, first, mid, last]
    assert [step.discount for step in steps] == [None, 0, None, 1, 1]
    assert [step.observation.tolist() for step in steps] == [[0, 0], [0, 1], [1, 0], [1, 1], [1, 2]]
    assert env.get_info() == {"t": 2}


def test_observations_are_not_reused():
    env = to_dm_env(Count(reuse=True))
    assert [step.observation.item() for step in [env.step(0) for _ in range(4)]] == [0, 1, 2, 3]


def test_the_seed_is_for_the_first_reset():
    env, plain = to_dm_env(gymnasium.make("CartPole-v1"), seed=3), gymnasium.make("CartPole-v1")
    assert env.reset().observation.tolist() == plain.reset(seed=3)[0].tolist()
    assert env.reset().observation.tolist() == plain.reset()[0].tolist()


def with_observations(space):
    env = Count()
    env.observation_space = space
    return env


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Discrete(3), specs.DiscreteArray(3, np.int64)),
        (spaces.Discrete(3, start=-1), specs.BoundedArray((), np.int64, -1, 1)),
        (spaces.MultiDiscrete([2, 5], start=[0, 1]), specs.BoundedArray((2,), np.int64, [0, 1], [1, 5])),
        (spaces.MultiBinary(4), specs.BoundedArray((4,), np.int8, 0, 1)),
        (spaces.Tuple([spaces.Text(3)]), (specs.StringArray(()),)),
    ],
)
def test_specs(space, spec):
    assert to_dm_env(with_observations(space)).observation_spec() == spec


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (partial(with_observations, spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))), r"observation\['a'\]"),
        (partial(gymnasium.vector.SyncVectorEnv, [Count]), "make_env"),
    ],
)
def test_refusals(make, text):
    with pytest.raises(TypeError, match=text):
        to_dm_env(make())
