import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import envkit
from envkit.extras import opencv, require
from envkit.introspection.layers import layers
from envkit.system.resources import usable_cpus
from envkit.testing.envs import Count
from envkit.wrappers import FrameStack


def episode_length(env, most=400):
    env.reset()
    return next((t for t in range(1, most) if any(env.step(env.action_space.sample())[2:4])), None)


@pytest.mark.parametrize("id", ["CartPole-v1", "Breakout"])
def test_each_slot_equals_make_env(backend, id):
    singles = [envkit.make_env(id, seed=5, rank=rank) for rank in (3, 4)]
    with envkit.make_vec(id, 2, np.int64(5), backend=backend, workers=2, start_rank=np.int32(3)) as envs:
        np.testing.assert_array_equal(envs.reset()[0], [env.reset()[0] for env in singles])
        assert envs.apply(lambda env: env.action_space.sample(), 1)[0] == singles[1].action_space.sample()
        endings = 0
        for _ in range(80):
            observations, rewards, *_ = envs.step([1, 1])
            for index, env in enumerate(singles):
                observation, reward, terminated, truncated, _ = env.step(1)
                endings += terminated
                np.testing.assert_array_equal(observations[index], env.reset()[0] if terminated else observation)
                assert rewards[index] == reward and not truncated
        assert endings
        for action in (99, -1):
            with pytest.raises(ValueError, match=f"{action} for env 1"):
                envs.step([0, action])


def test_the_seed_fixes_the_batched_action_space(backend):
    with envkit.make_vec(Count, 16, 1, backend=backend) as envs:
        sample = envs.action_space.sample().tolist()
    assert sample == envkit.make_vec(Count, 16, 1, backend="dummy").action_space.sample().tolist()
    assert sample != envkit.make_vec(Count, 16, 2, backend="dummy").action_space.sample().tolist()


def test_runs_share_no_env_and_an_explicit_seed_wins():
    starts = {tuple(row) for seed in range(4) for row in envkit.make_vec("CartPole-v1", 4, seed).reset()[0]}
    assert len(starts) == 16
    expected = [gymnasium.make("CartPole-v1").reset(seed=seed)[0] for seed in (9, 10)]
    np.testing.assert_array_equal(envkit.make_vec("CartPole-v1", 2, 0).reset(seed=9)[0], expected)
    env = envkit.make_env("CartPole-v1", seed=0)
    np.testing.assert_array_equal(env.reset(seed=9)[0], expected[0])
    assert tuple(env.reset()[0]) not in starts


@pytest.mark.parametrize(
    "id",
    [
        "CartPole",
        "gymnasium.envs:CartPole-v1",
        gymnasium.spec("CartPole-v1"),
        envkit.make_env("CartPole-v1").spec,
        lambda: gymnasium.make("CartPole-v1"),
    ],
)
def test_ways_to_name_an_env(id):
    assert envkit.make_env(id).unwrapped.spec.id == "CartPole-v1"


@pytest.mark.parametrize("id", ["Pendulum-v1", lambda: gymnasium.make("Pendulum-v1")])
@pytest.mark.parametrize(("limit", "length"), [(None, 200), (300, 300), (7, 7), (-1, None)])
def test_max_episode_steps_replaces_the_limit(id, limit, length):
    assert episode_length(envkit.make_env(id, max_episode_steps=limit)) == length
    assert gymnasium.spec("Pendulum-v1").max_episode_steps == 200


def test_wrappers_go_outside_monitor_in_order():
    wrappers = [
        {"type": "ScaleReward", "args": {"scale": 10}},
        {"type": FrameStack, "args": {"k": 2}},
        "FlattenObservation",
        {"type": "gymnasium.wrappers:ClipReward", "args": {"max_reward": 4}},
        lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: -reward),
    ]
    env = envkit.make_env(Count, wrappers=wrappers, env_kwargs={"length": 1})
    env.reset()
    observation, reward, _, _, info = env.step(0)
    assert (observation.tolist(), reward, info["episode"]["r"]) == ([0, 1], -4, 1)
    assert not any(
        isinstance(layer, envkit.wrappers.Monitor) for layer in layers(envkit.make_env(Count, monitor=False))
    )


def test_logs_by_rank_and_partial_resets_keep_other_episodes(backend, tmp_path):
    folder = tmp_path / "new" / "run"
    options = {"backend": backend, "start_rank": 2, "max_episode_steps": 4, "env_kwargs": lambda rank: {"g": rank}}
    with envkit.make_vec("Pendulum-v1", 2, log_dir=folder, **options) as envs:
        assert envs.get_attr("g") == (2, 3)
        envs.reset()
        envs.step(np.zeros((2, 1)))
        envs.reset(options={"reset_mask": np.array([True, False])})
        found = [
            [episode.index for episode in envkit.finished_episodes(envs.step(np.zeros((2, 1)))[4])] for _ in range(4)
        ]
    assert found == [[], [], [1], [0]]
    assert sorted(os.listdir(folder)) == ["2.monitor.csv", "3.monitor.csv"]
    assert envkit.load_results(folder)["l"].tolist() == [4, 4]


def test_mutable_arguments_are_never_shared(backend):
    def popping(lengths):
        return Count(lengths.pop())

    with envkit.make_vec(popping, 4, backend=backend, env_kwargs={"lengths": [9, 3]}) as envs:
        assert envs.get_attr("length") == (3,) * 4


def test_check_env_passes(tmp_path):
    check_env(envkit.make_env("CartPole-v1", seed=0, log_dir=tmp_path), skip_render_check=True)


def test_auto_keeps_a_few_light_envs_in_the_caller():
    assert envkit.make_vec("CartPole-v1", 2).backend == "dummy"
    with envkit.make_vec("Acrobot-v1", 2) as heavier:
        assert heavier.workers == min(2, usable_cpus())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"id": "CartPole-v9"}, "Did you mean 'CartPole-v"),
        ({"id": "Brekout"}, "Did you mean 'Breakout'"),
        ({"id": "MinAtar/Brekout-v1"}, "Did you mean 'MinAtar/Breakout-v1'"),
        ({"id": "nowhere:Env-v0"}, "module 'nowhere'"),
        ({"id": ""}, "no env"),
        ({"id": Count()}, "lambda"),
        ({"n": 0}, "n=0"),
        ({"n": 10**9}, "n=1000000000"),
        ({"n": 2.0}, "n must be an integer"),
        ({"seed": -1}, "seed"),
        ({"start_rank": -1}, "start_rank"),
        ({"backend": "threads"}, "backend must be one of"),
        ({"atari": "deepmid"}, "deepmind"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"env_kwargs": [1]}, "env_kwargs"),
        ({"env_kwargs": {"colour": 1}}, "colour"),
        ({"wrappers": FrameStack}, "must be a list"),
        ({"wrappers": [{"type": "FrameStak"}]}, "Did you mean 'FrameStack'"),
        ({"wrappers": [{"type": "FrameStack", "kwargs": {}}]}, "'args'"),
        ({"wrappers": [lambda env: None]}, "must return a gymnasium.Env"),
        ({"gravity": 3}, "env_kwargs={'gravity'"),
        ({"log_dir": "unused", "monitor": False}, "monitor=True"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError, ImportError, envkit.EnvError)) as caught:
        envkit.make_vec(**{"id": "CartPole-v1"} | arguments)
    assert message in str(caught.value)


def test_missing_libraries_say_what_to_install(monkeypatch, tmp_path):
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[logs\]"'):
        require("a_library_that_is_not_installed", "logs")
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(ModuleNotFoundError, match="'mujoco' extra"):
        envkit.make_env("Ant-v5")
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    with pytest.raises(ImportError, match=r"libGL.*opencv-python-headless"):
        opencv()


def test_importing_envkit_loads_nothing_heavy():
    code = (
        "import sys, envkit; envkit.make_vec('CartPole-v1').reset();"
        "print({'torch', 'ray', 'pandas', 'matplotlib', 'hypothesis', 'cv2', 'ale_py'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
