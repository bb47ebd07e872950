import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from scipy import stats

import envkit
from envkit.rollout import comparison
from tests.rollout.envs import Maze, constant, steer


def scores(returns, **fields):
    n = len(returns)
    return envkit.Evaluation(
        np.asarray(returns, float), np.ones(n), np.zeros(n, bool), **{"seeds": (*range(n),)} | fields
    )


def test_two_policies_on_the_same_episodes():
    with envkit.make_vec(Maze, 2, backend="dummy") as few, envkit.make_vec(Maze, 5, backend="dummy") as many:
        a, b = envkit.evaluate(steer, few, 60, seed=0), envkit.evaluate(constant(many), many, 60, seed=0)
    result = envkit.compare(a, b)
    assert result == envkit.compare(a, b)
    assert result["success"].value == pytest.approx(a.success_rate - b.success_rate)
    usual = stats.ttest_rel(a.returns, b.returns).confidence_interval()
    assert result["return"] == pytest.approx((a.mean - b.mean, *usual), abs=(usual.high - usual.low) / 10)
    assert envkit.compare(a, a) == {"return": (0, 0, 0), "success": (0, 0, 0)}


@pytest.mark.parametrize(("episodes", "agents"), [(10, 1), (50, 1), (20, 3)])
def test_the_interval_covers_the_truth_95_times_in_100(episodes, agents, monkeypatch):
    monkeypatch.setattr(comparison, "_RESAMPLES", 999)
    rng, hits = np.random.default_rng(0), []
    numbers = tuple(np.arange(episodes).repeat(agents))
    for _ in range(400):
        difficulty, gain = (10 * rng.normal(size=episodes), rng.normal(0.5, size=episodes))
        a, b = (scores(each.repeat(agents), numbers=numbers) for each in (difficulty + gain, difficulty))
        _, low, high = envkit.compare(a, b)["return"]
        hits.append(low <= 0.5 <= high)
    assert 0.92 <= np.mean(hits) <= 0.98  # The standard error is 0.011.


def test_so_does_the_interval_of_the_success_rate(monkeypatch):
    monkeypatch.setattr(comparison, "_RESAMPLES", 999)
    hits = []
    for luck in np.random.default_rng(0).random((300, 2, 50)):
        infos = [tuple({"success": won} for won in wins) for wins in luck < [[0.7], [0.5]]]
        _, low, high = envkit.compare(*(scores(np.zeros(50), infos=each) for each in infos))["success"]
        hits.append(low <= 0.2 + 1e-9 and high >= 0.2 - 1e-9)
    assert 0.92 <= np.mean(hits) <= 0.99


def test_other_evaluations_are_refused():
    a = scores([1, 2], env_ids=("A", "A"), options=({"goal": np.ones(2)}, None))
    assert envkit.compare(a, replace(a, options=({"goal": np.ones(2)}, None)))["success"] is None
    for b, text in [
        (replace(a, seeds=(0, 5)), r"seeds\[1\] is 1 in a and 5 in b"),
        (replace(a, seeds=(None, None)), "seed= or seeds="),
        (replace(a, env_ids=("A", "B")), r"env_ids\[1\]"),
        (replace(a, options=({"goal": np.zeros(2)}, None)), r"options\[0\]"),
        (scores([1, 2, 3]), "a has 2 and b has 3"),
    ]:
        with pytest.raises(ValueError, match=text):
            envkit.compare(a, b)
    with pytest.raises(ValueError, match="at least two"):
        envkit.compare(scores([1]), scores([2]))
    with pytest.raises(TypeError, match="results of envkit"):
        envkit.compare(a, [1, 2])


def test_the_parking_example(tmp_path, monkeypatch, capsys):
    import highway_env  # noqa: F401

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDL_VIDEODRIVER")
    monkeypatch.setattr(sys, "argv", ["parking.py", "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "parking.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"Difference in success: \+[\d.]+ \(95% interval", printed)
    (path, *_) = paths = re.findall(r"failed: (.+)", printed)
    assert sorted(map(str, (tmp_path / "failures").iterdir())) == paths
    with av.open(path) as video:
        assert next(video.decode(video=0)).to_ndarray(format="rgb24").std() > 5
