"""Vector wrappers, `evaluate` and trainers, on the rows of parallel envs."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pettingzoo")

import envkit
from envkit.logs import load_results
from envkit.vec import VecMonitor, VecNormalize, VecToTorch
from tests.multi.parallel_envs import Doubled, Market
from tests.rollout.envs import warmed_up

make = partial(envkit.make_vec, Market, 2, 0, backend="dummy")
ONES = np.ones(6, np.int64)


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
def test_evaluate_gives_the_raw_scores_of_agents_that_acted(mode, tmp_path):
    scores = []
    for options in {"log_dir": tmp_path, "wrappers": [Doubled]}, {"monitor": False}:
        with make(autoreset=mode, normalize=True, **options) as envs:
            result = envkit.evaluate(lambda _: ONES, warmed_up(envs), 24, seed=0)
        scores.append(list(zip(result.returns, result.lengths, strict=True)))
    log = load_results(tmp_path)
    assert len(scores[0]) == 24 and scores[0] == scores[1]
    assert set(scores[0]) <= set(zip(log["r"], log["l"], strict=True))


def test_evaluate_and_collect_end_though_an_agent_never_joins():
    class Closed(Market):
        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            self.agents = ["trader_1"]
            return self.observe(self.agents), {}

    with envkit.make_vec(Closed, 2, 0, backend="dummy", env_kwargs={"churn": 0}) as envs:
        assert envkit.evaluate(lambda _: ONES, envs, 5).lengths.tolist() == [9] * 5
        assert [len(each.rewards) for each in envkit.collect(lambda _: ONES, envs, 3)] == [9] * 3


@pytest.mark.parametrize("monitor", [True, False])
def test_vec_monitor_logs_what_the_envs_own_monitors_do(monitor, tmp_path):
    with make(tmp_path / "own") as own, VecMonitor(make(monitor=monitor), tmp_path / "all") as envs:
        own.reset(), envs.reset()
        for _ in range(40):
            own.step(ONES), envs.step(ONES)
    logs = (load_results(tmp_path / name)[["agent", "r", "l"]] for name in ("own", "all.monitor.csv"))
    first, second = (sorted(log.to_numpy().tolist()) for log in logs)
    assert first == second != []


def test_vec_normalize_leaves_absent_agents_out():
    with make() as raw, VecNormalize(make()) as envs:
        (observations, infos), _ = raw.reset(), envs.reset()
        seen = [observations[infos["alive"]]]
        for _ in range(30):
            (observations, *_, infos), scaled = raw.step(ONES), envs.step(ONES)[0]
            seen.append(observations[infos["alive"]])
            assert not scaled[~infos["alive"]].any()
        mean = np.concatenate(seen).mean(axis=0)
        assert envs.normalize_observation(mean) == pytest.approx(np.zeros(3), abs=1e-3)
        np.testing.assert_array_equal(envs.state(), raw.state())


def test_vec_to_torch():
    torch = pytest.importorskip("torch")
    with make() as raw, VecToTorch(make()) as envs:
        raw.reset(), envs.reset()
        for _ in range(15):
            expected, step = raw.step(ONES), envs.step(torch.ones(6, dtype=torch.int64))
            assert torch.equal(step[0], torch.from_numpy(expected[0]))
            assert step[4]["alive"].tolist() == expected[4]["alive"].tolist()
        assert envs.agents == raw.agents


def test_stable_baselines_counts_rows(tmp_path):
    pytest.importorskip("stable_baselines3")
    from envkit.adapters import to_sb3

    envs, reported = to_sb3(make(tmp_path, wrappers=[Doubled])), []
    envs.set_options([{"price": 2.0}] * 3 + [{"price": 3.0}] * 3)
    envs.reset()
    assert envs.get_attr("price") == [2] * 3 + [3] * 3 and envs.env_is_wrapped(Doubled) == [True] * 6
    envs.set_attr("fee", 1.0, indices=4)
    assert envs.get_attr("fee") == [0] * 3 + [1] * 3 and len(envs.env_method("state")) == 6
    for _ in range(30):
        *_, dones, infos = envs.step(ONES)
        assert ["terminal_observation" in info for info in infos] == dones.tolist()
        reported += [info["episode"]["r"] for info in infos if "episode" in info]
    envs.close()
    assert sorted(reported) == sorted(load_results(tmp_path)["r"]) != []


def test_the_shared_policy_example_runs():
    pytest.importorskip("stable_baselines3"), pytest.importorskip("mpe2")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "shared_policy.py"))["main"]
    at_random, trained = main(steps=1, episodes=24)
    assert -40 < at_random < -15 and trained < 0
