"""The methods, arguments and errors of Stable-Baselines3's VecEnv."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo import ParallelEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

import envkit
from envkit.adapters import SB3SubprocVecEnv, to_sb3
from envkit.testing.envs import Count, Wander
from tests.rollout.envs import Ladder, Nested

ACTIONS = np.zeros(2, int)


def test_it_serves_as_vec_env_cls():
    def history(env):
        with closing(env):
            steps = [env.reset(), *(env.step(np.array([t % 2, 0, 1])) for t in range(30))]
        episodes = [info["episode"]["l"] for step in steps[1:] for info in step[3] if "episode" in info]
        return steps[0], [step[:3] for step in steps[1:]], episodes

    ours = make_vec_env("CartPole-v1", 3, seed=1, vec_env_cls=SB3SubprocVecEnv, vec_env_kwargs={"workers": 1})
    assert isinstance(ours, VecEnv) and (ours.backend, ours.workers, ours.closed) == ("subproc", 1, False)
    assert data_equivalence(history(ours), history(make_vec_env("CartPole-v1", 3, seed=1)), exact=True)
    assert ours.closed
    ours.close()


def test_reset_cancels_a_pending_step(backend):
    with closing(to_sb3(envkit.make_vec(Ladder, 2, backend=backend))) as env:
        env.reset()
        env.step_async(ACTIONS)
        with pytest.raises(RuntimeError, match="under way"):
            env.step_async(ACTIONS)
        assert env.waiting and env.reset().tolist() == [[1, 0], [1, 0]]
        with pytest.raises(RuntimeError, match="step_async"):
            env.step_wait()
        assert env.step(ACTIONS)[0].tolist() == [[1, 1], [1, 1]]
        env.step_async(ACTIONS)


def test_a_step_keeps_the_actions_that_it_was_started_with(backend):
    with closing(to_sb3(envkit.make_vec(Ladder, 2, backend=backend))) as env:
        env.reset()
        env.step_async(actions := np.array([1, 2]))
        actions[:] = 0
        env.step_wait()
        assert env.get_attr("last_action") == [1, 2]


def test_indices_are_any_iterable(backend):
    lengths = {"env_kwargs": lambda rank: {"length": rank}}
    theirs = DummyVecEnv([partial(Ladder, rank) for rank in range(3)])
    with closing(to_sb3(envkit.make_vec(Ladder, 3, backend=backend, **lengths))) as env:
        for indices in (None, 1, -1, [], [2, 0], (1, 1), {2}, range(2), np.array([2, 1])):
            assert env.get_attr("length", indices) == theirs.get_attr("length", indices)
        assert env.get_attr("length", iter([2])) == env.get_attr("length", np.int64(2)) == [2]
        with pytest.raises(AttributeError, match="'fly'"):
            env.env_method("fly")
        env.set_options([{}])
        with pytest.raises(ValueError, match="1 dicts for 3 envs"):
            env.reset()


def test_a_batch_in_gymnasiums_form_is_taken_where_it_is_unambiguous():
    with closing(to_sb3(envkit.make_vec(Nested, 2, backend="dummy"))) as env:
        env.reset()
        assert env.step({"move": np.array([3, 1]), "push": np.zeros((2, 2), np.float32)})[1].tolist() == [3, 1]
    pairs = partial(Wander, action_space=spaces.Tuple([spaces.Discrete(9)] * 2))
    results = []
    for actions in ([(1, 2), (3, 4), (5, 6)], (np.array([1, 3, 5]), np.array([2, 4, 6]))):
        with closing(to_sb3(envkit.make_vec(pairs, 3, seed=0, backend="dummy"))) as env:
            env.reset()
            results.append(env.step(actions)[0].tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("actions", "text"),
    [
        ([{"move": 1, "push": [0, 0]}], "list of 2 actions"),
        ([{"move": 1, "push": [0, 0]}, {"move": 1}], r"actions\[1\] must be a dict with the keys"),
        ([{"move": 1, "push": [0, 0]}, {"move": 1, "push": [0]}], r"actions\['push'\] must be an array"),
    ],
)
def test_bad_actions_move_no_env(actions, text):
    with closing(to_sb3(envkit.make_vec(Nested, 2, backend="dummy"))) as env:
        env.reset()
        with pytest.raises(ValueError, match=text):
            env.step(actions)
        assert env.get_attr("t") == [0, 0] and not env.waiting


def test_each_env_gets_its_own_options_in_its_first_and_only_reset(backend):
    with closing(to_sb3(envkit.make_vec(Ladder, 3, backend=backend, normalize={"obs": False}))) as env:
        env.set_options([{"level": 1}, {}, {"level": 3}])
        assert env.reset()[:, 0].tolist() == [0, 0, 0]
        assert env.get_attr("options") == [{"level": 1}, None, {"level": 3}]


def test_the_envs_are_passed_on_where_they_are_in_the_caller():
    with closing(to_sb3(envkit.make_vec(Ladder, 2, backend="dummy", normalize=True))) as env:
        assert [type(one.unwrapped) for one in VecMonitor(env).envs] == [Ladder, Ladder]
    with closing(SB3SubprocVecEnv([partial(Count, 3), partial(Count, 9)], "forkserver", workers=1)) as env:
        with pytest.raises(AttributeError, match="apply"):
            VecMonitor(env).envs  # noqa: B018
        assert env.get_attr("length") == [3, 9]  # Their bounds differ, which Stable-Baselines3 allows.


class Pair(ParallelEnv):
    """Two agents, each of which is paid its action, for one step."""

    possible_agents = ("left", "right")
    render_mode = None

    def __init__(self, level):
        self.level = level

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents = []
        return dict.fromkeys(actions, 1), actions, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


def test_with_several_agents_every_method_answers_by_row():
    with closing(to_sb3(envkit.vec.DummyVecEnv([partial(Pair, 0), partial(Pair, 1)]))) as env:
        env.seed(0)
        env.reset()
        _, rewards, dones, infos = env.step(np.arange(4))
        assert rewards.tolist() == [0, 1, 2, 3] and dones.all() and infos[3]["terminal_observation"] == 1
        assert env.get_attr("level") == [0, 0, 1, 1]
        env.set_attr("level", 5, indices=3)
        assert env.get_attr("level") == [0, 0, 5, 5] and env.env_is_wrapped(Ladder) == [False] * 4
