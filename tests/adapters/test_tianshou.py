import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import envkit
from envkit.adapters import to_tianshou
from tests.rollout.envs import MODES, Ladder, Nested, check_ladder

if sys.version_info < (3, 11):
    pytest.skip("Tianshou 2 needs Python 3.11.", allow_module_level=True)

from tianshou.algorithm.algorithm_base import RandomActionPolicy
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import BaseVectorEnv, DummyVectorEnv, VectorEnvNormObs


@pytest.fixture
def make():
    """`to_tianshou(make_vec(...))`, closed after the test."""
    made = []

    def make(id, n=3, backend="dummy", **options):
        made.append(to_tianshou(envkit.make_vec(id, n, backend=backend, **options)))
        return made[-1]

    yield make
    for env in made:
        env.close()


def run(env, **amount):
    buffer = VectorReplayBuffer(600, len(env))
    collector = Collector(RandomActionPolicy(env.action_space[0]), env, buffer)
    stats = collector.collect(reset_before_collect=True, random=True, **amount)
    return buffer[buffer.sample_indices(0)], stats


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"backend": "subproc", "copy": False}])
def test_collecting_by_steps(make, mode, options):
    env = make(Ladder, autoreset=mode, **options)
    assert isinstance(env, BaseVectorEnv) and len(env) == 3 and not env.is_async
    data, _ = run(env, n_step=45)
    check_ladder(data.obs, data.rew, data.obs_next, data.terminated, data.truncated)
    assert data.obs[:15, 0].tolist() == [0] * 3 + [1] * 4 + [2] * 3 + [3] * 4 + [4]  # No episode is skipped.
    assert data.info.t.tolist() == data.obs_next[:, 1].tolist()


@pytest.mark.parametrize("mode", MODES)
def test_collecting_by_episodes_leaves_surplus_envs_still(make, mode):
    env = make(Ladder, autoreset=mode)
    data, stats = run(env, n_episode=4)
    check_ladder(data.obs, data.rew, data.obs_next, data.terminated, data.truncated)
    assert stats.returns.tolist() == [6, 6, 6, 10]
    assert sorted(env.get_env_attr("steps")) == [3, 3, 7]


@pytest.mark.parametrize("amount", [{"n_step": 120}, {"n_episode": 7}])
def test_the_buffer_equals_that_of_its_own_vector_env(make, amount):
    envs = make("CartPole-v1"), DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 3)
    assert envs[0].seed(4) == envs[1].seed(4)
    ours, theirs = (run(VectorEnvNormObs(env), **amount)[0] for env in envs)
    for key in ("obs", "act", "rew", "obs_next", "done"):
        np.testing.assert_array_equal(ours[key], theirs[key])


@pytest.mark.parametrize("mode", MODES)
def test_only_the_given_envs_move_and_in_the_given_order(make, mode):
    env = make(Ladder, autoreset=mode, normalize=False)
    assert env.reset([2, 0])[0].tolist() == [[0, 0], [0, 0]]
    env.step(np.array([1]), 2)
    observations, rewards, _, _, infos = env.step(np.array([2, 1]), [2, 0])
    assert (observations.tolist(), rewards.tolist()) == ([[0, 2], [0, 1]], [2, 1])
    assert [info["env_id"] for info in infos] == [2, 0]
    assert env.get_env_attr("steps") == [1, 0, 2] and env.get_env_attr("last_action", [2, 0]) == [2, 1]
    assert env.reset(0, options={"level": 1})[0].tolist() == [[1, 0]]
    assert env.get_env_attr("t") == [0, 0, 2] and env.get_env_attr("options", 0) == [{"level": 1}]


def test_normalisation_counts_only_the_envs_that_moved(make):
    env = make(Ladder, normalize=True)
    env.reset()
    env.step([0], [1])
    # The statistics have seen t = 0, 0, 0 and 1.
    assert env.vector_env.normalize_observation(np.array([[0, 0.25]]))[0, 1] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("mode", ["same_step", "disabled"])
def test_an_atari_game_goes_on_after_each_lost_life(make, mode):
    data, _ = run(make("Breakout", 1, seed=0, autoreset=mode), n_episode=3)
    assert data.info.lives[data.done].tolist() == [4, 3, 2]
    np.testing.assert_array_equal(data.obs_next[:, :3], data.obs[:, 1:])


def test_dict_observations_and_actions(make):
    env = make(Nested)
    env.reset()
    action = Batch(move=np.array([3, 1]), push=np.zeros((2, 2), np.float32))
    observations, rewards, *_ = env.step(action, [2, 1])
    assert rewards.tolist() == [3, 1] and Batch(obs=observations).obs.t.tolist() == [[1], [1]]


def test_random_actions_follow_the_factory_seed_and_differ_between_envs(make):
    first, second = (run(make(Ladder, seed=3), n_step=60)[0].act.reshape(3, 20) for _ in range(2))
    assert first.tolist() == second.tolist() and first[0].tolist() != first[1].tolist()


def test_attributes_and_rendering(make):
    env = make("CartPole-v1", render_mode="rgb_array")
    env.set_env_attr("gravity", 1.0, 1)
    assert env.get_env_attr("gravity") == [9.8, 1.0, 9.8] and env.spec[0].id == "CartPole-v1"
    env.reset()
    assert [frame.shape for frame in env.render()] == [(400, 600, 3)] * 3


@pytest.mark.parametrize("mode", MODES)
def test_with_reset_options_each_episode_is_reset_once(mode):
    env = to_tianshou(envkit.make_vec(partial(Ladder, 1), 2, autoreset=mode, backend="dummy"))
    env.reset(options={"level": 1})
    env.step(np.zeros(2, int))
    assert env.reset([1], options={"level": 2})[0].tolist() == [[1, 0]]
    assert env.get_env_attr("options") == [{"level": 1}, {"level": 2}]
    env.close()


def test_misuse(make):
    env = make(Ladder, env_kwargs={"length": 1})
    env.reset()
    with pytest.raises(ValueError, match="none twice"):
        env.step([0, 0], [1, 1])
    with pytest.raises(ValueError, match="each of the 2 envs"):
        env.step([0], [0, 1])
    env.step([0], 1)
    with pytest.raises(RuntimeError, match=r"envs \[1\] have ended"):
        env.step([0, 0, 0])
    assert env.get_env_attr("steps") == [0, 1, 0]
    with pytest.raises(TypeError, match="SyncVectorEnv cannot"):
        to_tianshou(SyncVectorEnv([Ladder]))
    with pytest.raises(TypeError, match="Tuple"):
        make("Blackjack-v1")
