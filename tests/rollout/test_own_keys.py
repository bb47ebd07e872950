"""An env's own info keys never replace a report, nor pass for one."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.monitor import Monitor as SB3Monitor
from stable_baselines3.common.vec_env import DummyVecEnv as SB3DummyVecEnv

import envkit
from envkit.adapters import to_sb3
from envkit.infos import info_row
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from envkit.wrappers import Monitor, RecordTrajectory
from tests.rollout.envs import MODES, constant
from tests.vec.wrappers import insides

VALUES = [8, "eight", {"r": 99.0, "l": 77}, {"r": 99.0, "l": 77, "t": 0.5}]


class Talks(Count):
    """Has `extra` in every info."""

    def __init__(self, **extra):
        super().__init__(3)
        self.extra = extra

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.extra

    def step(self, action):
        return *super().step(action)[:4], self.extra


def all_infos(envs, steps=3):
    found = [envs.reset()[1], *(insides.step(envs)[4] for _ in range(steps))]
    return found, [episode for infos in found for episode in envkit.finished_episodes(infos)]


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("monitors", [1, 2])
def test_under_a_monitor_the_envs_value_moves(value, monitors):
    env = Talks(episode=value, env_episode="taken")
    for _ in range(monitors):
        env = Monitor(env)
    *before, last = [env.reset()[1], *(env.step(0)[4] for _ in range(3))]
    report = last.pop("episode")
    assert [*before, last] == [{"env_episode": value, "env_env_episode": "taken"}] * 4
    assert (report["r"], report["l"], *map(type, report.values())) == (3, 3, float, int, float)
    assert env.unwrapped.extra == {"episode": value, "env_episode": "taken"}


@pytest.mark.parametrize("key", ["episode", "env_episode"])
def test_the_envs_value_can_be_a_column(tmp_path, key):
    all_infos(DummyVecEnv([lambda: Monitor(Talks(episode=8), tmp_path / "a", [key])]))
    all_infos(VecMonitor(DummyVecEnv([partial(Talks, episode=8)]), tmp_path / "b", [key]))
    assert envkit.load_results(tmp_path)[key].tolist() == [8, 8]


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("mode", insides.MODES)
@pytest.mark.parametrize("vector", [DummyVecEnv, SyncVectorEnv])
@pytest.mark.parametrize("inner", [lambda env: env, Monitor], ids=["bare", "monitored"])
def test_under_a_vec_monitor_the_envs_value_moves(value, mode, vector, inner):
    infos, episodes = all_infos(VecMonitor(vector([lambda: inner(Talks(episode=value))] * 2, autoreset_mode=mode)))
    assert episodes == [(0, 3, 3), (1, 3, 3)]
    places = [*infos, infos[-1].get("final_info", infos[-1])]
    assert [info_row(place, 1)["env_episode"] for place in places] == [value] * 5


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("mode", insides.MODES)
def test_another_librarys_monitor_beside_an_env_without_one(value, mode):
    def make():
        return DummyVecEnv(
            [lambda: SB3Monitor(Talks(episode=value)), partial(Talks, episode=value)], autoreset_mode=mode
        )

    infos, episodes = all_infos(VecMonitor(make()))
    assert episodes == [(0, 3, 3), (1, 3, 3)]
    assert [info_row(each, 1)["env_episode"] for each in infos] == [value] * 4
    envs = make()
    assert envkit.evaluate(constant(envs), envs, 4).returns.tolist() == [3] * 4


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("monitor", [True, False])
def test_evaluate_is_not_misled(value, mode, monitor):
    make = partial(Talks, episode=value, restarted=True, terminated=False, env_id=5)
    with envkit.make_vec(make, 2, autoreset=mode, monitor=monitor, backend="dummy") as envs:
        result = envkit.evaluate(constant(envs), envs, 4)
    assert result.returns.tolist() == result.lengths.tolist() == [3] * 4
    assert result.infos[3]["env_episode" if monitor else "episode"] == value


def test_nor_is_it_on_stable_baselines3s_envs():
    envs = SB3DummyVecEnv([partial(Talks, episode=VALUES[-1], restarted=True)])
    assert envkit.evaluate(constant(envs), envs, 2).returns.tolist() == [3, 3]


def test_outside_same_step_mode_final_obs_is_the_envs_own():
    inner = DummyVecEnv([partial(Talks, final_obs="mine", final_info="too")], autoreset="next_step")
    infos, episodes = all_infos(VecFrameStack(VecNormalize(VecMonitor(inner))))
    assert episodes == [(0, 3, 3)] and {(each["final_obs"][0], each["final_info"][0]) for each in infos} == {
        ("mine", "too")
    }


def test_an_envs_own_trajectory_moves():
    env = RecordTrajectory(Talks(trajectory="mine"))
    infos = [env.reset()[1], *(env.step(0)[4] for _ in range(3))]
    assert [info["env_trajectory"] for info in infos] == ["mine"] * 4
    assert envkit.Trajectories([infos[-1]["trajectory"]]).raw_returns.tolist() == [3]


class Rounds(Count):
    """A game of three rounds, each an episode of two steps. It keeps its own score, and has no `info["lives"]`."""

    finished_game, played = None, 0

    def __init__(self):
        super().__init__(2)

    @property
    def current_game(self):
        return 10.0 * self.played, self.played

    def reset(self, **arguments):
        self.played, self.finished_game = self.played % 6 * (self.played % 2 == 0), None
        return super().reset(**arguments)

    def step(self, action):
        self.played += 1
        self.finished_game = self.current_game if self.played == 6 else None
        return super().step(action)


class EndsAtOnce(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, True, truncated, info


@pytest.mark.parametrize("mode", MODES)
def test_an_env_that_keeps_its_own_score_is_evaluated_on_whole_games(mode):
    with envkit.make_vec(Rounds, 2, autoreset=mode, backend="dummy") as envs:
        result = envkit.evaluate(constant(envs), envs, 3)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([60] * 3, [6] * 3)
    envs = envkit.make_vec(Rounds, 2, autoreset=mode, backend="dummy", wrappers=[EndsAtOnce])
    with envs:
        assert envkit.evaluate(constant(envs), envs, 3).returns.tolist() == [10] * 3


def test_a_vector_reward_is_named():
    env = Monitor(gymnasium.wrappers.TransformReward(Count(), lambda reward: np.array([reward, 0])))
    env.reset()
    with pytest.raises(TypeError, match=r"shape \(2,\).*LinearReward"):
        env.step(0)


@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("mode", MODES)
def test_an_envs_own_restarted_and_env_id_change_nothing(on_error, mode):
    def run(**extra):
        inner = DummyVecEnv([partial(Talks, **extra)] * 2, autoreset=mode, on_error=on_error)
        envs = VecFrameStack(VecNormalize(VecMonitor(inner)))
        episodes = all_infos(envs)[1]
        return episodes, insides.play(envs, 5), envkit.evaluate(constant(envs), to_sb3(inner), 2).returns

    np.testing.assert_equal(run(restarted=True, env_id=1), run())
