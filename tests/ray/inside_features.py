"""What has to cross to an actor and back, beyond plain steps. Run by test_clusters.py."""

import logging
import os
import time
from functools import partial

import numpy as np
import psutil
import pytest

import envkit
from envkit.vec import VecEnv
from tests.multi.parallel_envs import Market
from tests.ray import envs as own
from tests.ray.namespace import refuse_to_run_outside
from tests.vec.envs import Faulty
from tests.vec.same import assert_same

refuse_to_run_outside()


def test_an_ordered_pool_with_settings_options_and_log_columns(backend, tmp_path, monkeypatch):
    monkeypatch.setitem(own.SETTINGS, "pay", 5.0)
    options = {"reset_options": lambda rank: {"level": 10 * rank}, "info_keywords": ["level", "note"]}
    with envkit.make_pool(
        own.Levels, 4, 2, ordered=True, log_dir=tmp_path, backend=backend, workers=2, **options
    ) as pool:
        pool.async_reset()
        for turn in range(8):
            _, rewards, _, _, infos = pool.recv()
            assert infos["env_id"].tolist() == [[0, 1], [2, 3]][turn % 2]
            assert rewards.tolist() == [5.0 * (turn > 1)] * 2
            if turn == 2:
                pool.set_reset_options({"level": 7}, 0)
            pool.send([0, 0], infos["env_id"])

        (board,) = pool.apply(lambda env: np.zeros(1_000_000), 0)
        board[0] = 1  # What comes back is the caller's to change.
    for rank, levels in enumerate([[0, 7], [10, 10], [20, 20], [30, 30]]):
        log = envkit.load_results(tmp_path / f"{rank}.monitor.csv")
        assert log[["r", "l", "level", "note"]].values.tolist() == [[10, 2, level, "=a, b"] for level in levels]


def test_a_timeout_shows_the_line(backend):
    with VecEnv([Faulty, partial(Faulty, "hang with the GIL", 1)], backend=backend, workers=1, timeout=1) as envs:
        envs.reset()
        with pytest.raises(envkit.EnvTimeout, match=r"(?s)Env 1 failed in step.*envs\.py\", line \d+ in misbehave"):
            envs.step([0, 0])


def test_close_waits_for_an_env_that_saves_and_not_for_a_stuck_step(backend, tmp_path):
    envs = VecEnv([partial(own.Saves, tmp_path / "saved", 4), partial(Faulty, "hang", 1)], backend=backend, workers=2)
    envs.reset()
    envs.step_async([0, 0])
    start = time.monotonic()
    with pytest.warns(RuntimeWarning, match="Env 1 was still in step, and was given up after 3 s") as caught:
        envs.close()
    assert time.monotonic() - start > 4 and len(caught) == 1
    assert (tmp_path / "saved").exists()


def test_agents_get_rows_and_logs(backend, tmp_path):
    make = partial(envkit.make_vec, Market, 2, seed=0, workers=1)
    with make(log_dir=tmp_path / "a", backend=backend) as envs, make(log_dir=tmp_path / "b", backend="dummy") as twin:
        assert_same(envs.reset(), twin.reset())
        for _ in range(20):
            actions = twin.action_space.sample()
            ours, theirs = envs.step(actions), twin.step(actions)
            assert_same(ours[:4], theirs[:4])
            assert_same(ours[4].get("final_obs"), theirs[4].get("final_obs"))
        assert_same(envs.state(), twin.state())
    logs = [sorted(envkit.load_results(tmp_path / name)[["agent", "r", "l"]].values.tolist()) for name in "ab"]
    assert logs[0] == logs[1] and len(logs[0]) > 4


def test_output_and_variables_cross_and_only_ray_listens(backend, capsys, caplog):
    def speak(env):
        print("from", os.environ["SEAT"])
        logging.getLogger("sim").warning("careful")
        return os.getpid(), os.getppid()

    with VecEnv([Faulty] * 2, backend=backend, workers=2, worker_env=lambda number: {"SEAT": number}) as envs:
        (shard, actor), _ = envs.apply(speak)
        assert "from 0\nfrom 1\n" in capsys.readouterr().out and caplog.messages == ["careful"] * 2
        ports = [[c for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"] for pid in (shard, actor)]
        assert [len(each) for each in ports] == [0, 1]


def test_a_log_that_cannot_be_written_costs_the_others_no_row(backend, tmp_path):
    options = {"reset_options": {"level": 0}, "log_dir": tmp_path, "backend": backend, "workers": 1}
    with envkit.make_vec(own.Levels, 2, **options) as envs:
        envs.reset()
        envs.step([0, 0])
        (tmp_path / "0.monitor.csv").unlink()
        (tmp_path / "0.monitor.csv").mkdir()
        with pytest.raises(envkit.LogError, match=r"0\.monitor\.csv"):
            envs.step([0, 0])
    assert envkit.load_results(tmp_path / "1.monitor.csv")["l"].tolist() == [2]
