"""Lists of tasks, switches, and the other options that the factories apply themselves."""

import inspect
import json
from functools import partial

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.introspection.layers import layers
from envkit.make.options import EnvOptions
from envkit.testing.envs import Count
from envkit.vec import VecNormalize


class Level(Count):
    """Starts at the level in its reset's options, and uses them up."""

    def reset(self, *, seed=None, options=None):
        self.level = options.pop("level") if options else None
        return super().reset(seed=seed)

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "level": self.level, "is_success": True}


def logged_ids(folder):
    return [json.loads(path.read_text().partition("\n")[0][1:])["env_id"] for path in sorted(folder.iterdir())]


def test_games_take_turns_by_rank_with_all_actions_and_their_own_logs(backend, tmp_path):
    with envkit.make_vec(["Pong", "Breakout"], 3, 0, tmp_path, backend=backend, workers=2, start_rank=1) as envs:
        assert envs.env_ids == ("Breakout", "Pong", "Breakout")
        assert envs.single_action_space == gymnasium.spaces.Discrete(18)
        envs.reset()
        seen = envs.step(np.full(3, 17))[0][1]
    assert logged_ids(tmp_path) == ["ALE/Breakout-v5", "ALE/Pong-v5", "ALE/Breakout-v5"]
    pong = envkit.make_env("Pong", 0, 2, env_kwargs={"full_action_space": True})
    pong.reset()
    np.testing.assert_array_equal(seen, pong.step(17)[0])


def test_a_list_keeps_a_chosen_action_set():
    assert envkit.make_env(["Pong"], atari=envkit.AtariConfig(full_action_space=False)).action_space.n == 6


def test_callables_in_a_list_are_told_apart(tmp_path):
    short = partial(Count, reuse=True)
    with envkit.make_vec([short, Count, Level, short], 4, log_dir=tmp_path, backend="dummy") as envs:
        assert envs.get_attr("reuse") == (True, False, False, True)
        assert list(envs.env_ids) == logged_ids(tmp_path) == ["Count-0", "Count-1", "Level", "Count-0"]


@pytest.mark.parametrize(
    ("id", "name"),
    [("CartPole-v1", "CartPole-v1"), (Count, "Count"), (lambda: gymnasium.make("CartPole-v1"), "CartPole-v1")],
)
def test_a_single_task_has_env_ids_too(id, name):
    assert envkit.make_vec(id, 2, backend="dummy").env_ids == (name, name)


def test_spaces_that_differ_are_refused_with_both_ids(backend):
    with pytest.raises((ValueError, RuntimeError), match=r"observation_space.*'CartPole-v1'.*'Acrobot-v1'"):
        envkit.make_vec(["CartPole-v1", "Acrobot-v1"], 2, backend=backend, workers=2)


def test_both_ids_are_named_when_a_space_takes_several_lines():
    import Box2D  # noqa: F401 (without it, the error is another)

    with pytest.raises((ValueError, RuntimeError), match=r"(?s)\n.*'CartPole-v1'.*'LunarLander-v3'"):
        envkit.make_vec(["CartPole-v1", "LunarLander-v3"], 2, backend="dummy")


def test_make_env_points_to_make_vec():
    with pytest.raises(TypeError, match="make_vec builds several"):
        envkit.make_env("CartPole-v1", num_envs=2)


def test_tasks_that_no_env_plays_are_refused_unless_a_rank_is_given():
    with pytest.raises(ValueError, match=r"2 tasks but n=1.*start_rank"):
        envkit.make_vec([Count, Level])
    with envkit.make_vec([Count, Level], start_rank=0) as envs:
        assert envs.env_ids == ("Count",)


def test_a_pool_takes_the_same_options(tmp_path):
    options = {"workers": 1, "start_rank": 1, "info_keywords": ["is_success"], "env_kwargs": {"length": 1}}
    with envkit.make_pool([Count, Level], 1, 1, log_dir=tmp_path, normalize=False, **options) as pool:
        assert pool.env_ids == ("Level",)
        pool.async_reset()
        pool.send([0], pool.recv()[4]["env_id"])
        pool.recv()
    assert envkit.load_results(tmp_path)["is_success"].tolist() == [True]


def test_normalize_takes_the_arguments_of_vec_normalize():
    settings = {"reward": False, "clip": 0.5}
    ours = envkit.make_vec("CartPole-v1", 2, 0, normalize=settings)
    by_hand = VecNormalize(envkit.make_vec("CartPole-v1", 2, 0), **settings)
    ours.reset(), by_hand.reset()
    observations, rewards, *_ = ours.step([0, 1])
    np.testing.assert_array_equal(observations, by_hand.step([0, 1])[0])
    assert rewards.tolist() == [1, 1] and np.abs(observations).max() == 0.5
    assert isinstance(envkit.make_vec(Count, normalize={}), VecNormalize)
    assert not isinstance(envkit.make_vec(Count, normalize=None), VecNormalize)


def test_wrappers_for_some_ranks_and_in_rl_zoos_form():
    wrappers = [
        {"envkit.wrappers.ScaleReward": {"scale": 10}},
        {"type": "StepPenalty", "args": {"penalty": 1}, "ranks": [2, 7]},
        {"ScaleReward": {"scale": 2}, "ranks": np.arange(2, 4)},
        {"gymnasium.wrappers.OrderEnforcing": None},
    ]
    envs = envkit.make_vec(Count, 3, backend="dummy", start_rank=1, wrappers=wrappers)
    envs.reset()
    assert envs.step([0, 0, 0])[1].tolist() == [10, 18, 20]


def test_reset_options_of_a_single_env_last_and_are_in_snapshots():
    env = envkit.make_env(Level, rank=3, reset_options=lambda rank: {"level": rank})
    levels = []
    for options in (None, {"level": 9}, None):
        env.reset(options=options)
        levels.append(env.unwrapped.level)
    assert levels == [3, 9, 3]
    env.get_wrapper_attr("set_reset_options")({"level": 4})
    other = envkit.make_env(Level, reset_options={"level": 0})
    envkit.restore(other, envkit.snapshot(env))
    other.reset()
    assert other.unwrapped.level == 4
    assert len(layers(envkit.make_env(Level))) == len(layers(env)) - 1


@pytest.mark.parametrize("factory", [envkit.make_vec, partial(envkit.make_pool, batch_size=1)], ids=["vec", "pool"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": []}, "empty list"),
        ({"id": ["CartPole-v1", 3]}, "id must be a string"),
        ({"num_envs": 8}, "write n="),
        ({"n_envs": 8}, "write n="),
        ({"monitor_dir": "logs"}, "write log_dir="),
        ({"wrapers": []}, "Did you mean 'wrappers'"),
        ({"normalize": "false"}, "normalize, if it is not a dict, must be True or False"),
        ({"normalize": {"norm_reward": False}}, "write reward="),
        ({"monitor": "no"}, "monitor must be True or False"),
        ({"debug": "no"}, "debug must be True or False"),
        ({"isolate_rng": "no"}, "isolate_rng must be True or False"),
        ({"copy": "no"}, "copy must be True or False"),
        ({"info_keywords": "is_success"}, "info_keywords"),
        ({"reset_options": [1]}, "reset_options must be a dict"),
        ({"wrappers": [{"type": "FrameStack", "ranks": 0}]}, r"such as \[0\]"),
        ({"wrappers": [{"type": "FrameStack", "ranks": [-1]}]}, "at least 0"),
        ({"wrappers": [{"FrameStack": 4}]}, "Each wrapper must be"),
        ({"wrappers": [{"FrameStack": {}, "ClipReward": {}}]}, "Each wrapper must be"),
        ({"wrappers": ["nowhere.Wrapper"]}, "'nowhere.Wrapper' cannot be imported"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(factory, arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError, ImportError), match=message):
        factory(**{"id": "CartPole-v1", "n": 2, "log_dir": tmp_path / "logs"} | arguments)
    assert not (tmp_path / "logs").exists()


def test_info_keywords_need_a_monitor():
    with pytest.raises(ValueError, match="info_keywords needs monitor=True"):
        envkit.make_env(Count, monitor=False, info_keywords=["is_success"])


def test_the_typed_options_are_the_real_arguments():
    parameters = inspect.signature(envkit.make_env).parameters.values()
    assert {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} == set(EnvOptions.__annotations__)


def test_options_that_are_iterators_serve_every_env():
    options = {"wrappers": iter([{"ScaleReward": {"scale": 3}}]), "info_keywords": iter(["is_success"])}
    with envkit.make_vec(Level, 2, backend="dummy", env_kwargs={"length": 1}, **options) as envs:
        envs.reset()
        _, rewards, _, _, infos = envs.step([0, 0])
    assert rewards.tolist() == [3, 3] and infos["final_info"]["episode"]["is_success"].tolist() == [True, True]


def test_a_file_in_place_of_the_log_folder_is_named(backend, tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(envkit.LogError, match=r"Cannot write the Monitor log.*runs"):
        envkit.make_vec(Count, 2, log_dir=tmp_path / "runs", backend=backend, workers=2)
