from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import envkit
from envkit.testing.envs import Count
from tests.rollout.envs import MODES, Fragile, Ladder, Nested, constant, warmed_up


def check_ladders(trajectories, n):
    for k, trajectory in enumerate(trajectories):
        episode = k // n
        length = 3 + episode % 2
        assert trajectory.observations.tolist() == [[episode, t] for t in range(length + 1)]
        assert trajectory.rewards.tolist() == list(range(1, length + 1))
        assert trajectory.actions.tolist() == [t % 3 for t in range(length)]
        assert (trajectory.terminated, trajectory.truncated) == (episode % 2 == 0, episode % 2 == 1)


class Careless:
    """Reuses its array of actions and writes over the observations."""

    def __init__(self, n):
        self.actions = np.zeros(n, int)

    def __call__(self, observations):
        self.actions[:] = observations[:, 1] % 3
        if observations.flags.writeable:
            observations[:] = 0
        return self.actions


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{"backend": "dummy"}, {"backend": "subproc", "copy": False}])
def test_trajectories_hold_exactly_what_happened(mode, options):
    with envkit.make_vec(Ladder, 2, autoreset=mode, **options) as envs:
        trajectories = envkit.collect(Careless(2), envs, 5)
    assert len(trajectories) == 5
    check_ladders(trajectories, 2)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasium_vector_env(mode):
    check_ladders(envkit.collect(Careless(2), SyncVectorEnv([Ladder] * 2, copy=False, autoreset_mode=mode), 5), 2)


def test_stable_baselines3_vec_env():
    from stable_baselines3.common.vec_env import DummyVecEnv

    check_ladders(envkit.collect(Careless(2), DummyVecEnv([Ladder] * 2), 5), 2)


@pytest.mark.parametrize("mode", MODES)
def test_nested_spaces(mode):
    with envkit.make_vec(Nested, 2, seed=0, autoreset=mode, backend="dummy") as envs:
        for trajectory in envkit.collect(lambda obs: envs.action_space.sample(), envs, 3):
            assert trajectory.observations["t"].tolist() == [[0], [1], [2], [3]]
            assert trajectory.observations["pair"][0].tolist() == [0, 1, 2, 3]
            assert trajectory.actions["move"].tolist() == trajectory.rewards.tolist()
            assert trajectory.actions["push"].shape == (3, 2)


@pytest.mark.parametrize("monitor", [True, False])
def test_normalisers_are_frozen_and_both_kinds_of_return_are_reported(monitor):
    with warmed_up(envkit.make_vec(partial(Count, 5), 2, normalize=True, monitor=monitor, backend="dummy")) as envs:
        before = envs.statistics
        trajectories = envkit.collect(constant(envs), envs, 4)
        np.testing.assert_equal((envs.statistics, envs.training), (before, True))
    stats = trajectories.stats()
    assert (stats["raw_return_mean"], stats["raw_return_std"], stats["steps"]) == (5, 0, 20)
    assert stats["return_max"] == max(trajectory.rewards.sum() for trajectory in trajectories) > 10


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_atari_lives_add_up_to_the_game(tmp_path, mode):
    with envkit.make_vec("SpaceInvaders", 1, 0, tmp_path, autoreset=mode, backend="dummy") as envs:
        lives = envkit.collect(constant(envs, 1), envs, 3)
    assert [lives.raw_returns.sum()] == envkit.load_results(tmp_path)["r"].tolist()
    assert lives.raw_returns.sum() > 5 * lives.returns.sum() > 0
    assert all(life.terminated and life.observations.shape == (len(life) + 1, 4, 84, 84) for life in lives)


@pytest.mark.parametrize("mode", MODES)
def test_a_capped_episode_is_truncated_and_keeps_its_last_observation(mode):
    with envkit.make_vec(partial(Count, 99), 2, autoreset=mode, backend="dummy") as envs:
        trajectories = envkit.collect(constant(envs), envs, 3, max_episode_steps=2)
    assert [t.observations.ravel().tolist() for t in trajectories] == [[0, 1, 2]] * 3
    assert all(t.truncated and not t.terminated and t.raw_return == 2 for t in trajectories)


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", MODES)
def test_nothing_of_a_restarted_episode_is_kept(tmp_path, mode):
    (fuse := tmp_path / "fuse").touch()
    with envkit.make_vec(partial(Fragile, fuse), 2, on_error="restart", autoreset=mode, backend="dummy") as envs:
        trajectories = envkit.collect(constant(envs), envs, 2)
    assert [t.observations.ravel().tolist() for t in trajectories] == [[0, 1, 2, 3, 4]] * 2
    assert not fuse.exists()


def test_spaces_without_a_shape_are_refused_before_any_step():
    env = Count()
    env.observation_space = spaces.Sequence(spaces.Discrete(2))
    envs = SyncVectorEnv([lambda: env])
    with pytest.raises(TypeError, match="no fixed shape"):
        envkit.collect(constant(envs), envs, 1)
