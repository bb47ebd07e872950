import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import envkit
from envkit.agents import load_policy, make_envs, train

# Evaluations do not change what is learned, so these tests train with the defaults that users get.
BRIEF_EVALUATION = {"eval_episodes": 1, "eval_max_steps": 1}


def score(run_dir, cap=None):
    """Of the final weights, since the best of several evaluations can be luck."""
    with make_envs(run_dir, 10) as envs:
        return envkit.evaluate(load_policy(run_dir, envs, "latest"), envs, seed=0, max_episode_steps=cap).mean


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    path = tmp_path_factory.mktemp("demos") / "cartpole.npz"
    with envkit.make_vec("CartPole-v1", 5, backend="dummy") as envs:
        episodes = envkit.collect(lambda seen: (seen @ [0.1, 0.5, 10, 2] > 0).astype(int), envs, 5, seed=100)
    assert episodes.returns.min() == 500
    episodes.save(path)
    return str(path)


@pytest.mark.parametrize(
    ("algorithm", "steps", "changes"),
    [
        pytest.param("reinforce", 9000, {}, marks=pytest.mark.slow),
        pytest.param("a2c", 25_000, {}, marks=pytest.mark.slow),
        pytest.param("acktr", 20_000, {}, marks=pytest.mark.slow),
        ("ppo", 15_000, {}),
        ("ppoc", 9000, {"seed": 2}),  # The untrained weights of seed 0 happen to balance the pole.
        ("dqn", 6000, {}),
        pytest.param("dqn", 6000, {"prioritized": True}, marks=pytest.mark.slow),
        ("bc", 5000, {}),
        pytest.param("gail", 4000, {}, marks=pytest.mark.slow),
        ("vail", 4000, {}),
    ],
)
def test_it_learns_cartpole(algorithm, steps, changes, demos, tmp_path):
    settings = {**BRIEF_EVALUATION, **changes}
    if algorithm in ("bc", "gail", "vail"):
        settings["demos"] = demos
    train(algorithm, "CartPole-v1", tmp_path / "untrained", 1, **settings, learning_rate=0.0)
    train(algorithm, "CartPole-v1", tmp_path / "trained", steps, **settings)
    assert score(tmp_path / "untrained", 300) < 100
    assert score(tmp_path / "trained", 300) > 150


@pytest.mark.slow
def test_ppo_learns_continuous_actions_from_a_sparse_reward(tmp_path):
    train("ppo", "MountainCarContinuous-v0", tmp_path, 30_000, **BRIEF_EVALUATION)
    assert score(tmp_path) > 50  # Standing still scores 0.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "loss", "settings"),
    [
        # On the first pass every ratio is 1 and the advantages sum to 0, so the loss is only rounding error.
        ("ppo", "policy_loss", {"rollout_steps": 125, "epochs": 2}),
        ("acktr", "policy_loss", {"rollout_steps": 250}),
        ("dqn", "q_loss", {"warmup_steps": 400, "train_every": 50, "prioritized": True}),
    ],
)
def test_losses_are_finite_on_breakout(algorithm, loss, settings, tmp_path):
    quick = {"n_envs": 2, "backend": "dummy", "log_every": 500, "eval_episodes": 1, "eval_max_steps": 20}
    train(algorithm, "Breakout", tmp_path, 2000, **quick, **settings)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows] == [500, 1000, 1500, 2000]
    for row in rows:
        assert 1e-6 < abs(row[loss]) < math.inf
    assert sum(row["episodes"] for row in rows) == len(envkit.load_results(tmp_path)) > 0


def test_value_and_policy_iteration_agree_on_frozen_lake(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "frozen_lake.py"))
    with envkit.make_env("FrozenLake-v1", env_kwargs={"is_slippery": False}) as env:
        model = example["read_model"](env)
    values = example["value_iteration"](*model)[1]
    assert values[0] == pytest.approx(0.99**5)  # The goal is six moves away.
    np.testing.assert_allclose(example["policy_iteration"](*model)[1], values)
    example["main"]()
    assert capsys.readouterr().out.count("the start is worth 0.5420") == 2
