"""Envs of the old `gym` package, in the styles of its releases 0.21, 0.24 and 0.26."""

import copy
import sys

import gym
import gymnasium
import numpy as np
import pytest

import envkit


class Walk21(gym.Env):
    metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=3):
        self.observation_space = gym.spaces.Dict({"place": gym.spaces.Box(0, 99, (1,), np.float32)})
        self.action_space = gym.spaces.Discrete(2)
        self.length, self.rng, self.drawn = length, np.random.RandomState(), 0

    def seed(self, seed=None):
        self.rng = np.random.RandomState(seed)

    def reset(self):
        self.place = 0
        return {"place": np.float32([0])}

    def step(self, action):
        self.place += 1
        return {"place": np.float32([self.place])}, self.rng.rand(), self.place == self.length, {}

    def render(self, mode="human"):
        self.drawn += 1
        return np.full((2, 2, 3), self.place, np.uint8) if mode == "rgb_array" else None


class Walk24(Walk21):
    def reset(self, seed=None):
        if seed is not None:
            self.rng = np.random.RandomState(seed)
        return super().reset()


class Walk26(Walk21):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.RandomState(seed)
        return super().reset(), {}

    def step(self, action):
        *result, info = super().step(action)
        return *result, False, info

    def render(self):
        pass


class HalfPorted(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self):
        return 0

    def step(self, action):
        return 1, self.np_random.random(), True, {"TimeLimit.truncated": bool(action)}


@pytest.fixture(params=[Walk21, Walk24, Walk26])
def kind(request):
    gym.register("OldWalk-v0", entry_point=request.param, max_episode_steps=4, kwargs={"length": 6})
    yield request.param
    del getattr(gym.envs.registry, "env_specs", gym.envs.registry)["OldWalk-v0"]


def episode(env, seed=7):
    env.reset(seed=seed)
    steps = [env.step(0)]
    while not any(steps[-1][2:4]):
        steps.append(env.step(0))
    return [step[1] for step in steps], "terminated" if steps[-1][2] else "truncated"


def draws(count, seed=7):
    return np.random.RandomState(seed).rand(count).tolist()


def test_an_instance_is_seeded_and_ends_as_it_should(kind):
    env = envkit.make_env(kind, env_kwargs={"length": 2})
    assert env.observation_space == gymnasium.spaces.Dict(place=gymnasium.spaces.Box(0, 99, (1,), np.float32))
    assert episode(env) == episode(copy.deepcopy(env)) == (draws(2), "terminated")
    env.set_wrapper_attr("length", 5)
    assert episode(env) == (draws(5), "terminated")


@pytest.mark.parametrize("id", ["OldWalk-v0", lambda: gym.make("OldWalk-v0")], ids=["id", "gym.make"])
def test_a_registered_env_keeps_its_id_arguments_and_limit(kind, id):
    assert envkit.make_env(id).unwrapped.spec.id == "OldWalk-v0"
    assert episode(envkit.make_env(id)) == (draws(4), "truncated")
    assert episode(envkit.make_env(id, max_episode_steps=5)) == (draws(5), "truncated")
    assert episode(envkit.make_env(id, max_episode_steps=-1)) == (draws(6), "terminated")


def test_a_snapshot_replays(kind):
    env, other = envkit.make_env("OldWalk-v0"), envkit.make_env("OldWalk-v0")
    env.reset(seed=7), env.step(0)
    envkit.restore(other, envkit.snapshot(env))
    assert [other.step(0)[1] for _ in range(2)] == draws(3)[1:]


def test_a_worker_builds_an_id_that_only_the_caller_registered(tmp_path):
    gym.register("OldWalk-v1", entry_point=f"{__name__}:Walk21")
    with envkit.make_vec("OldWalk-v1", 2, log_dir=tmp_path, backend="subproc", workers=1) as envs:
        envs.reset(seed=7)
        assert [envs.step([0, 0])[1][1] for _ in range(3)] == draws(3, seed=8)
    assert envkit.load_results(tmp_path)["l"].tolist() == [3, 3]


def test_an_old_class_in_gymnasiums_registry():
    spec = gymnasium.envs.registration.EnvSpec("Mixed-v0", f"{__name__}:Walk21")
    assert episode(envkit.make_env(spec)) == (draws(3), "terminated")


def test_gyms_own_cartpole_under_a_users_wrapper():
    env = envkit.make_env(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2 * reward))
    rewards, ending = episode(gymnasium.make("CartPole-v1"))
    assert episode(env) == ([2 * reward for reward in rewards], ending)


def test_an_old_env_draws_only_when_asked():
    env = envkit.make_env(Walk21, render_mode="rgb_array")
    episode(env)
    assert env.render().tolist() == np.full((2, 2, 3), 3).tolist()
    assert env.get_wrapper_attr("drawn") == 1
    with pytest.raises(TypeError, match="takes no options"):
        env.reset(options={"level": 1})


def test_an_env_that_only_changed_its_import():
    env = envkit.make_env(HalfPorted)
    assert episode(env) == ([np.random.default_rng(7).random()], "terminated")
    env.reset()
    assert env.step(1)[2:4] == (False, True)


def test_without_shimmy_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(ModuleNotFoundError, match=r"Walk21 has the old Gym API.*'gym' extra"):
        envkit.make_env(Walk21)
