import io
import pickle
import random
import signal
import subprocess
import sys
import time
import zipfile

import gymnasium
import numpy as np
import pytest
import torch

import envkit
from envkit.agents import load_policy, make_envs, train
from envkit.agents.checkpoints import Checkpoint
from envkit.agents.run_folder import RunFolder
from envkit.agents.wrapper_statistics import read_statistics, statistics_in_snapshot
from tests.agents.runs import PPO, QUICK, SAMPLE, after_update, assert_same_run, crash, rows


def record(path, env_id):
    with envkit.make_vec(env_id, 1, seed=0, backend="dummy") as envs:
        envkit.collect(lambda _: envs.action_space.sample(), envs, 2).save(path)
    return path


@pytest.mark.parametrize(
    ("algorithm", "env_id", "settings"),
    [
        ("ppo", "Pendulum-v1", {"epochs": 2, "decay_steps": 2000}),
        ("ppoc", "Pendulum-v1", {"epochs": 2, "options": 3}),
        pytest.param("ppoc", "CartPole-v1", {"epochs": 2}, marks=pytest.mark.slow),
        pytest.param("a2c", "FrozenLake-v1", {}, marks=pytest.mark.slow),
        pytest.param("acktr", "Pendulum-v1", {}, marks=pytest.mark.slow),
        ("reinforce", "CartPole-v1", {}),
        ("dqn", "CartPole-v1", {"warmup_steps": 200, "replay_size": 300, "prioritized": True, "normalize": True}),
        ("bc", "Pendulum-v1", {}),
        ("vail", "Pendulum-v1", {"epochs": 2, "discriminator_steps": 2}),
    ],
)
def test_a_crashed_run_resumes_exactly(algorithm, env_id, settings, tmp_path, monkeypatch):
    if algorithm in ("bc", "vail"):
        settings = {**settings, "demos": record(tmp_path / "demos.npz", env_id)}
    train(algorithm, env_id, tmp_path / "whole", 1000, **QUICK, **settings)
    after_update(monkeypatch, algorithm, 700, crash)
    with pytest.raises(MemoryError):
        train(algorithm, env_id, tmp_path / "broken", 1000, **QUICK, **settings)
    assert rows(tmp_path / "broken")[-1]["steps"] > Checkpoint(tmp_path / "broken/latest.ckpt").header["steps"]
    train(algorithm, env_id, tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint(number, whole, tmp_path, monkeypatch):
    handler = signal.getsignal(number)
    after_update(monkeypatch, "ppo", 500, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt):
        train("ppo", "CartPole-v1", tmp_path, 4000, **PPO)
    assert signal.getsignal(number) is handler
    assert Checkpoint(tmp_path / "latest.ckpt").header["steps"] == 500
    train("ppo", "CartPole-v1", tmp_path, resume=True)
    assert_same_run(whole, tmp_path)


def test_a_killed_process_resumes_exactly_on_another_back_end(whole, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in PPO.items()]
    words = ["train", "ppo", "CartPole-v1", "--steps", "10000000", "--run-dir", str(tmp_path), *flags]
    with subprocess.Popen([sys.executable, "-m", "envkit", *words]) as process:
        try:
            while not (tmp_path / "latest.ckpt").exists():
                assert process.poll() is None
                time.sleep(0.005)
        finally:
            process.kill()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 12')
    steps = max(4000, Checkpoint(tmp_path / "latest.ckpt").header["steps"] + 400)
    if steps > 4000:  # The kill came late.
        train("ppo", "CartPole-v1", whole := tmp_path / "longer", steps, **PPO)
    train("ppo", "CartPole-v1", tmp_path, steps, resume=True, backend="subproc")
    assert_same_run(whole, tmp_path)


def test_envs_in_threads_give_the_same_run(whole, tmp_path):
    train("ppo", "CartPole-v1", tmp_path, 4000, **{**PPO, "backend": "thread"})
    assert_same_run(whole, tmp_path)


def test_an_extended_run_equals_a_longer_one(whole, tmp_path):
    train("ppo", "CartPole-v1", tmp_path, 800, **PPO)
    train("ppo", "CartPole-v1", tmp_path, 4000, resume=True, **PPO)
    assert train("ppo", "CartPole-v1", tmp_path, resume=True)["steps"] == 4000
    assert_same_run(whole, tmp_path)


def test_a_run_that_crashed_before_any_checkpoint_starts_again(whole, tmp_path, monkeypatch):
    after_update(monkeypatch, "ppo", 300, crash)
    with pytest.raises(MemoryError):
        train("ppo", "CartPole-v1", tmp_path, 4000, **PPO)
    train("ppo", "CartPole-v1", tmp_path, resume=True)
    assert_same_run(whole, tmp_path)


def test_box2d_resumes_with_its_statistics_and_a_warning(tmp_path):
    def count():
        with zipfile.ZipFile(tmp_path / "latest.ckpt") as archive, np.load(archive.open("normalize.npz")) as arrays:
            return max(float(arrays[name]) for name in arrays if "count" in name)

    train("ppo", "LunarLander-v3", tmp_path, 400, **PPO)
    with pytest.warns(UserWarning, match="not bit-exact"):
        train("ppo", "LunarLander-v3", tmp_path, 600, resume=True)
    assert [row["steps"] for row in rows(tmp_path)] == list(range(100, 700, 100))
    assert 600 < count() < 610


def test_a_run_without_snapshots_logs_each_episode_once(tmp_path, monkeypatch):
    options = {**PPO, "max_episode_steps": 10}
    after_update(monkeypatch, "ppo", 700, crash)
    with pytest.raises(MemoryError):
        train("ppo", "LunarLander-v3", tmp_path, 800, **options)
    with pytest.warns(UserWarning, match="not bit-exact"):
        train("ppo", "LunarLander-v3", tmp_path, resume=True)
    assert envkit.load_results(tmp_path)["steps"].tolist() == list(range(10, 810, 10))


@pytest.mark.parametrize("wrapper", ["Normalize", "NormalizeObservation"])
def test_a_normalising_wrapper_is_evaluated_with_the_trained_statistics(wrapper, tmp_path, backend):
    def variance(env):
        if wrapper == "Normalize":
            return env.get_wrapper_attr("statistics")["observation.var"]
        return env.get_wrapper_attr("obs_rms").var

    settings = {**PPO, "normalize": wrapper == "Normalize", "wrappers": [wrapper], "backend": backend}
    result = train("ppo", "Pendulum-v1", tmp_path, 400, **settings)
    with make_envs(tmp_path, 2) as envs:
        again = envkit.evaluate(load_policy(tmp_path, envs), envs, 1, seed=1_000_000, max_episode_steps=30)
        first, second = envs.apply(variance)
    assert again.mean == pytest.approx(result["best_mean"])
    assert first[2] == second[2] > 2  # Of the speed. Untrained, it is 1.
    with make_envs(tmp_path, wrappers=[]) as envs, pytest.raises(ValueError, match="have 0 normalisers"):
        load_policy(tmp_path, envs)


@pytest.mark.parametrize(("name", "variance"), [("normalize", 22.97579763), ("normalize-observation", 22.998728)])
def test_a_stored_run_with_statistics_only_in_its_snapshot_plays_with_them(name, variance):
    with make_envs(run := SAMPLE.with_name(f"run-v1-{name}"), 2) as envs:
        assert np.isfinite(envkit.evaluate(load_policy(run, envs), envs, 2, seed=0, max_episode_steps=3).mean)
        (found,) = read_statistics(envs)
    assert found.get("var", found.get("observation.var"))[2] == pytest.approx(variance)


def test_reading_statistics_from_a_snapshot_runs_none_of_its_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    assert statistics_in_snapshot(io.BytesIO(pickle.dumps((Toucher(), {})))) == []
    assert not (tmp_path / "touched").exists()


class Gusty(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.wind = np.random.rand()

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.wind + np.random.rand() + random.random() + torch.rand(1).item(), *rest


def test_a_run_repeats_on_an_env_that_draws_from_global_generators(tmp_path):
    for name in "ab":
        train("ppo", "CartPole-v1", tmp_path / name, 400, **PPO, wrappers=[f"{__name__}.Gusty"])
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_evaluating_does_not_change_what_is_learned(whole, tmp_path):
    train("ppo", "CartPole-v1", tmp_path, 4000, **{**PPO, "eval_every": 10**6})
    weights = [Checkpoint(run / "latest.ckpt").weights for run in (whole, tmp_path)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_folder_describes_the_run(whole):
    description = RunFolder(whole).read()
    assert (description["settings"]["seed"], description["settings"]["epochs"]) == (0, 2)
    assert description["versions"]["numpy"] == np.__version__
    assert set(description["git_commit"]) == {"envkit", "cwd"}
    assert all(rows(whole)[-1][f"{part}_seconds"] > 0 for part in ("sampling", "learning", "evaluation"))
    assert sum(row["episodes"] for row in rows(whole)) == len(envkit.load_results(whole))


def test_the_best_checkpoint_repeats_the_best_evaluation(tmp_path):
    result = train("ppo", "Pendulum-v1", tmp_path, 2000, **{**PPO, "learning_rate": 0.03})
    assert result["best_mean"] == max(row.get("eval_mean", -np.inf) for row in rows(tmp_path))
    with make_envs(tmp_path) as envs:
        again = envkit.evaluate(load_policy(tmp_path, envs), envs, 1, seed=1_000_000, max_episode_steps=30)
    assert again.mean == result["best_mean"]


def test_a_used_folder_is_refused_and_unchanged(whole):
    before = {path: path.read_bytes() for path in RunFolder(whole).files()}
    with pytest.raises(FileExistsError, match="--resume"):
        train("ppo", "CartPole-v1", whole, 100)
    with pytest.raises(ValueError, match="seed=0, so it cannot be resumed with seed=1"):
        train("ppo", "CartPole-v1", whole, resume=True, seed=1)
    with pytest.raises(ValueError, match="algorithm='ppo'"):
        train("dqn", "CartPole-v1", whole, resume=True)
    with RunFolder(whole).locked(), pytest.raises(ValueError, match="Another process"):
        train("ppo", "CartPole-v1", whole, resume=True)
    assert before == {path: path.read_bytes() for path in RunFolder(whole).files()}


def test_a_failed_start_leaves_the_folder_unused(tmp_path):
    with pytest.raises(ValueError, match="Discrete actions"):
        train("dqn", "Pendulum-v1", tmp_path, 100, **QUICK)
    with pytest.raises(ValueError, match="shape"):
        train("bc", "CartPole-v1", tmp_path, 100, demos=record(tmp_path / "demos.npz", "Pendulum-v1"))
    with pytest.raises(ValueError, match="Did you mean learning_rate"):
        train("ppo", "CartPole-v1", tmp_path, 100, learnin_rate=1)
    assert RunFolder(tmp_path).files() == []


def test_demos_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    demos = record(tmp_path / "demos.npz", "CartPole-v1")
    train("bc", "CartPole-v1", tmp_path / "run", 50, **QUICK, demos="~/demos.npz")
    assert RunFolder(tmp_path / "run").read()["settings"]["demos"] == str(demos)


def test_divergence_is_an_error_and_is_never_saved(tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        train("ppo", "Pendulum-v1", tmp_path, 400, **{**PPO, "learning_rate": 1e30, "checkpoint_seconds": 0})
    assert not (tmp_path / "latest.ckpt").exists()


def test_newer_and_damaged_checkpoints_are_refused(whole, tmp_path):
    (tmp_path / "run.json").write_bytes((whole / "run.json").read_bytes())
    (tmp_path / "latest.ckpt").write_bytes((whole / "latest.ckpt").read_bytes()[:-100])
    with zipfile.ZipFile(tmp_path / "best.ckpt", "w") as archive:
        archive.writestr("header.json", '{"version": 2}')
    with make_envs(tmp_path) as envs:
        with pytest.raises(ValueError, match="Upgrade envkit"):
            load_policy(tmp_path, envs)
        with pytest.raises(ValueError, match=r"latest\.ckpt is damaged"):
            load_policy(tmp_path, envs, "latest")


def test_a_stored_version_1_run_still_plays():
    with make_envs(SAMPLE) as envs:
        for checkpoint in ("best", "latest"):
            actions = load_policy(SAMPLE, envs, checkpoint)(np.float32([[1, 0, 0], [0, -1, 2]]))
            np.testing.assert_allclose(actions, [[0.23278688], [-0.5146911]], atol=1e-5)
    assert Checkpoint(SAMPLE / "latest.ckpt").header["steps"] == 200


def test_a_policy_refuses_other_envs():
    with envkit.make_vec("CartPole-v1", backend="dummy") as envs, pytest.raises(ValueError, match=r"shape \(3,\)"):
        load_policy(SAMPLE, envs)
