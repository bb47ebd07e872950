from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from envkit.testing import Count, Wander
from envkit.testing.strategies import action_sequences
from envkit.vec import SubprocVecEnv
from envkit.wrappers import RecordTrajectory, ScaleReward
from tests.wrappers.playing import episode, seeds


@given(action_sequences(spaces.Box(-1, 1, (2,)), min_size=8), seeds, st.integers(0, 3))
def test_a_trajectory_is_the_raw_episode_and_nothing_before_it(actions, seed, abandoned):
    make = partial(Wander, action_space=spaces.Box(-1, 1, (2,)))
    env, plain = ScaleReward(RecordTrajectory(make()), 100), make()
    episode(env, action=actions[0], steps=abandoned)
    env.reset(seed=seed)
    observations, rewards = [plain.reset(seed=seed)[0]], []
    for action in actions:
        info = env.step(action)[4]
        observation, reward, terminated, truncated, _ = plain.step(action)
        observations.append(observation)
        rewards.append(reward)
        if terminated or truncated:
            break
        assert "trajectory" not in info
    trajectory = info["trajectory"]
    assert_array_equal(trajectory.observations, np.array(observations), strict=True)
    assert_array_equal(trajectory.actions, np.array(actions[: len(rewards)]), strict=True)
    assert trajectory.rewards.tolist() == rewards
    assert (trajectory.terminated, trajectory.truncated) == (terminated, truncated)


def test_an_env_that_reuses_its_array_and_info():
    env = RecordTrajectory(Count(3, reuse=True))
    for _ in range(2):
        infos = episode(env).infos
        assert ["trajectory" in info for info in infos] == [False, False, False, True]
        assert infos[-1]["trajectory"].observations.ravel().tolist() == [0, 1, 2, 3]


def test_nested_and_ragged_observations():
    space = spaces.Dict(word=spaces.Text(5), pair=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1, (2,))]))
    played = episode(RecordTrajectory(Wander(space)), seed=0)
    recorded = played.infos[-1]["trajectory"].observations
    assert recorded["word"] == tuple(observation["word"] for observation in played.observations)
    assert_array_equal(recorded["pair"][1], [observation["pair"][1] for observation in played.observations])


@pytest.mark.parametrize("library", ["gymnasium", "envkit"])
def test_episodes_of_unequal_length_end_together_in_a_vector_env(library):
    makers = [partial(counting, length) for length in (2, 3)]
    if library == "envkit":
        envs = SubprocVecEnv(makers, workers=1, autoreset="same_step")
    else:
        envs = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    envs.reset()
    infos = [envs.step(np.zeros(2, int))[4] for _ in range(6)][-1]
    envs.close()
    assert [len(trajectory.rewards) for trajectory in infos["final_info"]["trajectory"]] == [2, 3]


def counting(length):
    env = Count(3)
    env.length = length
    return RecordTrajectory(env)
