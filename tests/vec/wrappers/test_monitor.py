import os

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import envkit
from envkit import finished_episodes, load_results
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, SubprocVecEnv, VecMonitor
from envkit.wrappers import Monitor
from tests.logs.envs import counts


def play(envs, steps, action=None):
    found = []
    for _ in range(steps):
        actions = np.zeros(envs.num_envs, int) if action is None else action()
        _, _, terminated, truncated, infos = envs.step(actions)
        found += finished_episodes(infos)
        if envs.autoreset_mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            found += finished_episodes(envs.reset(options={"reset_mask": terminated | truncated})[1])
    return found


def logged(path):
    return [tuple(row) for row in load_results(path)[["r", "l"]].values.tolist()]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_gymnasiums_vector_envs(tmp_path, vector, mode):
    with VecMonitor(vector(counts(2, 5), autoreset_mode=mode), tmp_path) as envs:
        envs.reset()
        found = play(envs, 5)
    assert found == [(0, 2, 2), (0, 2, 2), (1, 5, 5)]
    assert logged(tmp_path / "monitor.csv") == [(2, 2), (2, 2), (5, 5)]


@pytest.mark.parametrize("mode", AutoresetMode)
@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.booleans(), min_size=2, max_size=2)), min_size=20))
def test_equal_to_a_monitor_in_each_env_under_masked_steps_and_resets(mode, script):
    outside = VecMonitor(DummyVecEnv(counts(2, 3), autoreset_mode=mode))
    inside = DummyVecEnv(counts(2, 3, wrapper=Monitor), autoreset_mode=mode)
    found = []
    for envs in (outside, inside):
        envs.reset()
        found.append([])
        for kind, mask in [*script, *[(1, [True, True])] * 4]:
            mask = np.array(mask)
            if kind:
                _, _, terminated, _, infos = envs.step_masked(np.zeros(2, int), mask)
                found[-1].append(finished_episodes(infos))
                mask = terminated & (mode is AutoresetMode.DISABLED)
            if mask.any():
                envs.reset(options={"reset_mask": mask})
    assert found[0] == found[1] and any(found[0])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_keywords_come_from_the_last_info(tmp_path, mode):
    def with_score():
        env = Count(3)
        env._observe = lambda: (np.zeros(1, np.float32), {"score": env.t * 10})
        return env

    envs = VecMonitor(SyncVectorEnv([with_score], autoreset_mode=mode), tmp_path, ["score"])
    envs.reset()
    play(envs, 3)
    assert load_results(tmp_path)["score"].tolist() == [30]


def test_same_step_reports_in_both_places():
    envs = VecMonitor(SyncVectorEnv(counts(2, 1), autoreset_mode=AutoresetMode.SAME_STEP))
    envs.reset()
    infos = envs.step(np.zeros(2, int))[4]
    for place in (infos, infos["final_info"]):
        assert place["_episode"].tolist() == place["episode"]["_r"].tolist() == [False, True]
        assert place["episode"]["l"].tolist() == [0, 1]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_monitored_envs_report_raw_scores_and_the_others_are_summed(tmp_path, mode):
    def halved(monitor):
        return lambda: gymnasium.wrappers.TransformReward(monitor(Count(4)), lambda r: r / 2)

    statistics = gymnasium.wrappers.RecordEpisodeStatistics
    monitors = [Monitor, statistics, lambda env: env, lambda env: statistics(env, stats_key="other")]
    envs = VecMonitor(VecMonitor(SyncVectorEnv(list(map(halved, monitors)), autoreset_mode=mode)), tmp_path)
    envs.reset()
    assert play(envs, 4) == [(0, 4, 4), (1, 4, 4), (2, 2, 4), (3, 2, 4)]
    assert logged(tmp_path) == [(4, 4), (4, 4), (2, 4), (2, 4)]


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
def test_space_invaders_logs_whole_games_and_raw_scores(tmp_path, mode):
    inner = envkit.make_vec("SpaceInvaders", 1, seed=0, log_dir=tmp_path / "inner", backend="dummy", autoreset=mode)
    with VecMonitor(inner, tmp_path / "outer/all") as envs:
        envs.reset()
        found = []
        while not found:
            found = play(envs, 1, envs.action_space.sample)
    ((_, score, length),) = found
    assert logged(tmp_path / "outer") == logged(tmp_path / "inner") == [(score, length)]
    assert score >= 20 and score % 5 == 0 and length > 200
    assert "SpaceInvaders" in load_results(tmp_path / "outer").attrs["env_id"]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ales_vector_env(tmp_path, mode):
    from ale_py.vector_env import AtariVectorEnv

    options = {"max_num_frames_per_episode": 40, "noop_max": 0, "use_fire_reset": False, "autoreset_mode": mode}
    with VecMonitor(AtariVectorEnv("breakout", 2, num_threads=1, **options), tmp_path) as envs:
        envs.reset(seed=0)
        assert play(envs, 21) == [(0, 0, 10), (1, 0, 10)] * 2
    assert logged(tmp_path) == [(0, 10)] * 4


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_restart_is_not_an_episode_and_both_logs_go_on(tmp_path, mode):
    class DiesOnOne(Count):
        def step(self, action):
            if action:
                os._exit(3)
            return super().step(action)

    def make():
        return Monitor(DiesOnOne(3), tmp_path / "inner/monitor.csv")

    inner = SubprocVecEnv([make, lambda: DiesOnOne(3)], workers=2, autoreset_mode=mode, on_error="restart")
    with VecMonitor(inner, tmp_path / "outer.monitor.csv") as envs:
        envs.reset()
        play(envs, 5)
        with pytest.warns(Warning, match="(?i)restart"):
            assert play(envs, 1, lambda: np.ones(2, int)) == []
        assert play(envs, 4) == [(0, 3, 3), (1, 3, 3)]
    assert logged(tmp_path / "outer.monitor.csv") == [(3, 3)] * 4
    assert logged(tmp_path / "inner/monitor.csv") == [(3, 3)] * 2


def test_a_snapshot_carries_the_totals_but_not_the_file(tmp_path):
    old, new = (VecMonitor(DummyVecEnv(counts(5)), tmp_path / name) for name in ("old", "new"))
    old.reset()
    play(old, 3)
    envkit.restore(new, envkit.snapshot(old))
    assert play(new, 2) == [(0, 5, 5)]
    assert (logged(old.path), logged(new.path)) == ([], [(5, 5)])


def test_the_envs_own_folder_is_refused(tmp_path):
    with envkit.make_vec("CartPole-v1", 2, log_dir=tmp_path, backend="dummy") as envs:
        for path in (tmp_path, tmp_path / "all"):
            with pytest.raises(ValueError, match="each episode twice"):
                VecMonitor(envs, path)
    assert sorted(os.listdir(tmp_path)) == ["0.monitor.csv", "1.monitor.csv"]


def test_clipped_sums_of_lives_do_not_pass_for_scores_unremarked(recwarn):
    VecMonitor(envkit.make_vec("Breakout", backend="dummy", monitor=False, atari="gymnasium")).close()
    assert not recwarn
    with pytest.warns(UserWarning, match="monitor=True"):
        VecMonitor(envkit.make_vec("Breakout", backend="dummy", monitor=False)).close()


def test_each_row_of_several_tasks_names_its_own(tmp_path):
    inner = envkit.make_vec(["CartPole-v1", "CartPole-v0"], 2, backend="dummy", max_episode_steps=1)
    with VecMonitor(inner, tmp_path) as envs:
        envs.reset()
        play(envs, 1)
    assert load_results(tmp_path)["env_id"].tolist() == ["CartPole-v1", "CartPole-v0"]
