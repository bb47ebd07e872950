"""Run by test_rllib.py, in a network namespace."""

import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import ray
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import envkit
from envkit.adapters import to_rllib
from tests.ray.namespace import refuse_to_run_outside

refuse_to_run_outside()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    yield
    ray.shutdown()


class Tagged(gymnasium.Env):
    """Reports what it was built with, and its first random number."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, rank=None, level=0):
        self.rank, self.level = rank, level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {"rank": self.rank, "level": self.level, "_secret": 7}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, True, False, {}


def first_steps(name, worker_index, seed=None, evaluation=False, env_config=None, **runners):
    """The first observation and info of each env, as one of RLlib's own env runners stores them."""
    runners = {"num_env_runners": 2, "num_envs_per_env_runner": 2, "create_env_on_local_worker": True, **runners}
    config = PPOConfig().environment(name, env_config=env_config or {}).env_runners(**runners).debugging(seed=seed)
    config = config.get_evaluation_config_object() if evaluation else config
    runner = SingleAgentEnvRunner(config=config, worker_index=worker_index, num_workers=runners["num_env_runners"])
    episodes = runner.sample(num_timesteps=2, random_actions=True)[:2]
    runner.stop()
    return [(episode.get_observations(0).tolist(), episode.get_infos(0)) for episode in episodes]


def test_ppo_trains_with_two_runners_that_have_their_own_seeds_and_logs(tmp_path, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "with_rllib.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "1200", "logs"])
    runpy.run_path(script, run_name="__main__")
    assert "over 10 episodes" in capsys.readouterr().out
    logs = sorted((tmp_path / "logs").iterdir())
    assert [log.name for log in logs] == [f"{rank}.monitor.csv" for rank in range(4)]
    lengths = [tuple(envkit.load_results(log)["l"]) for log in logs]
    assert len(set(lengths)) == 4 and 800 < sum(map(sum, lengths)) <= 1300


def test_every_env_has_its_own_rank_and_stream(tmp_path):
    seed = 3  # RLlib would give runner 1's second env the same seed as runner 2's first.
    name = to_rllib(Tagged, seed=0, log_dir=tmp_path, env_kwargs=lambda rank: {"rank": rank})
    seen = [first for runner in (1, 2, 0) for first in first_steps(name, runner, seed)]
    seen += first_steps(name, 1, seed, evaluation=True)
    assert [info["rank"] for _, info in seen] == [0, 1, 2, 3, 500_000, 500_001, 1_000_000, 1_000_001]
    assert len({observation[0] for observation, _ in seen}) == 8
    assert len(list(tmp_path.glob("*.csv"))) == 6 and len(list(tmp_path.glob("evaluation/*.csv"))) == 2
    assert first_steps(name, 2, seed, gym_env_vectorize_mode="async") == seen[2:4]
    assert [info["rank"] for _, info in first_steps(name, 0, seed, num_env_runners=0)] == [0, 1]


def test_the_seed_is_that_of_make_env_and_the_configs_seed_changes_it():
    name = to_rllib(Tagged, seed=4, start_rank=10)
    expected = [envkit.make_env(Tagged, 4, rank).reset()[0].tolist() for rank in (12, 13)]
    assert [observation for observation, _ in first_steps(name, 2)] == expected
    assert first_steps(name, 2, seed=0) != first_steps(name, 2, seed=1)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first_steps(to_rllib(Tagged, log_dir="~/runs"), 1)
    assert len(list(tmp_path.glob("runs/*.csv"))) == 2


def test_without_a_seed_it_equals_rllibs_own_env():
    assert first_steps(to_rllib("CartPole-v1"), 1, seed=3) == first_steps("CartPole-v1", 1, seed=3)


def test_env_config_reaches_an_env_that_only_the_script_registered():
    gymnasium.register("Tagged-v0", Tagged)
    name = to_rllib("Tagged-v0", env_kwargs={"rank": 5, "level": 1})
    del gymnasium.registry["Tagged-v0"]
    assert first_steps(name, 1, env_config={"level": 2})[0][1] == {"rank": 5, "level": 2, "env__secret": 7}


def test_bad_arguments_are_refused_in_the_script():
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        to_rllib("CartPole-v9")
    with pytest.raises(TypeError, match="no argument 'n'"):
        to_rllib("CartPole-v1", n=4)
    with pytest.raises(TypeError, match="start_rank"):
        to_rllib("CartPole-v1", rank=4)
    with pytest.raises(ValueError, match="'sync' or 'async'"):
        first_steps(to_rllib("CartPole-v1"), 1, gym_env_vectorize_mode="vector_entry_point")
