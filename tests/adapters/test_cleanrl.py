import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import envkit
from envkit.adapters import to_cleanrl
from envkit.vec import VecMonitor
from tests.rollout.envs import MODES, Ladder, check_ladder, constant


def cleanrl_loop(envs, steps):
    """Step, log and store with the same reads of `infos` as CleanRL's off-policy scripts."""
    stored, logged = [], []
    obs, _ = envs.reset(seed=0)
    for _ in range(steps):
        next_obs, rewards, terminations, truncations, infos = envs.step(envs.action_space.sample())
        if "final_info" in infos:
            assert isinstance(infos["final_info"], list)
            assert [info is not None for info in infos["final_info"]] == (terminations | truncations).tolist()
            logged += [info["episode"]["r"] for info in infos["final_info"] if info and "episode" in info]
        real_next_obs = next_obs.copy()
        for index in np.flatnonzero(terminations | truncations):
            real_next_obs[index] = infos["final_observation"][index]
        stored.append((obs, rewards, real_next_obs, terminations, truncations))
        obs = next_obs
    return [np.array(column) for column in zip(*stored, strict=True)], logged


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{"backend": "dummy"}, {"backend": "subproc", "copy": False}])
def test_a_loop_logs_every_episode_and_stores_real_transitions(mode, options):
    lengths = {"env_kwargs": lambda i: {"length": 2 + i}}
    with to_cleanrl(envkit.make_vec(Ladder, 2, autoreset=mode, **lengths, **options)) as envs:
        assert envs.autoreset_mode is envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        stored, logged = cleanrl_loop(envs, 10)
    for i in range(2):
        check_ladder(*(column[:, i] for column in stored), length=2 + i)
    assert logged == [3, 6, 6, 3, 10, 6, 6]


def test_episodes_from_a_vector_monitor_are_logged_too():
    envs = to_cleanrl(VecMonitor(SyncVectorEnv([Ladder] * 2), None))
    stored, logged = cleanrl_loop(envs, 7)
    check_ladder(*stored)
    assert logged == [6, 6, 10, 10]


def test_final_observations_are_normalised_like_the_rest():
    with to_cleanrl(envkit.make_vec(Ladder, normalize=True, backend="dummy")) as envs:
        (_, _, after, _, _), logged = cleanrl_loop(envs, 3)
        np.testing.assert_allclose(after[-1], envs.env.normalize_observation(np.array([[0.0, 3.0]])), atol=1e-6)
    assert logged == [6]


def test_atari_logs_games_and_not_lives(tmp_path):
    with to_cleanrl(envkit.make_vec("Breakout", 1, 0, tmp_path, backend="dummy")) as envs:
        (before, _, after, terminations, _), logged = cleanrl_loop(envs, 300)
    np.testing.assert_array_equal(after[:, :, :3], before[:, :, 1:])
    assert logged == envkit.load_results(tmp_path)["r"].tolist()
    assert terminations.sum() >= 5 * len(logged) > 0


def test_evaluate_takes_the_adapted_envs():
    with to_cleanrl(envkit.make_vec(Ladder, 2, backend="dummy")) as envs:
        assert envkit.evaluate(constant(envs), envs, 3).returns.tolist() == [6, 6, 10]
