"""An env's own info keys never disturb an adapter's, and stay reachable."""

import sys
from functools import partial

import numpy as np
import pytest

import envkit
from envkit.adapters import to_cleanrl, to_sb3, to_tianshou
from envkit.infos import info_row, info_rows
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv
from tests.rollout.envs import MODES

ACTIONS = np.zeros(2, int)


class Talks(Count):
    """Has `extra` in every info, and is truncated at step 2."""

    def __init__(self, extra):
        super().__init__(2, truncate=True)
        self.extra = extra

    def _observe(self):
        return super()._observe()[0], dict(self.extra)


def make(extra, mode, **options):
    return envkit.make_vec(partial(Talks, extra), 2, backend="dummy", autoreset=mode, **options)


@pytest.mark.parametrize("mode", MODES)
def test_sb3(mode):
    env = to_sb3(make({"terminal_observation": "mine", "TimeLimit.truncated": 7}, mode, monitor=False))
    env.reset()
    moved = {"env_terminal_observation": "mine", "env_TimeLimit.truncated": 7}
    assert env.step(ACTIONS)[3][1] == {**moved, "TimeLimit.truncated": False}
    assert env.step(ACTIONS)[3][1] == {**moved, "TimeLimit.truncated": True, "terminal_observation": [2]}


def test_sb3_moves_a_key_that_only_the_last_info_has():
    class Old(Count):
        def step(self, action):
            return *super().step(action)[:4], {"TimeLimit.truncated": "mine"}

    env = to_sb3(DummyVecEnv([partial(Old, 1)] * 2))
    env.reset()
    info = env.step(ACTIONS)[3][0]
    assert (info["env_TimeLimit.truncated"], info["TimeLimit.truncated"]) == ("mine", False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [8, {"r": 8, "l": 8}], ids=["counter", "like a report"])
def test_sb3_invents_no_report_from_a_resets_info(mode, value):
    class Announces(Count):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"episode": value}

    env = to_sb3(DummyVecEnv([partial(Announces, 1)] * 2, autoreset=mode))
    env.reset()
    assert "episode" not in env.step(ACTIONS)[3][0] and env.reset_infos[0] == {"episode": value}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [8, {"r": 8, "l": 8}], ids=["counter", "like a report"])
def test_sb3_gets_the_monitors_report_beside_the_envs_own_episode(mode, value):
    env = to_sb3(make({"episode": value}, mode))
    env.reset()
    assert env.step(ACTIONS)[3][0] == {"env_episode": value, "TimeLimit.truncated": False}
    info = env.step(ACTIONS)[3][0]
    assert (info["episode"]["r"], info["env_episode"], env.reset_infos[0]) == (2, value, {"env_episode": value})


@pytest.mark.parametrize("mode", MODES)
def test_cleanrl(mode):
    with to_cleanrl(make({"final_observation": 7, "_final_observation_count": 8}, mode)) as envs:
        seen = [envs.reset()[1], envs.step(ACTIONS)[4], envs.step(ACTIONS)[4]]
    for infos in seen:
        assert infos["env_final_observation"].tolist() == [7, 7] and infos["_env_final_observation"].all()
        assert infos["_final_observation_count"].tolist() == [8, 8]
    assert ["final_observation" in infos for infos in seen] == [False, False, True]
    assert seen[2]["final_observation"] == [[2], [2]] and seen[2]["final_info"][0]["episode"]["r"] == 2


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Tianshou 2 needs Python 3.11.")
@pytest.mark.parametrize("mode", MODES)
def test_tianshou(mode):
    env = to_tianshou(make({"env_id": "maze", "env_env_id": 3}, mode, monitor=False))
    moved = {"env_env_id": "maze", "env_env_env_id": 3}
    assert env.reset()[1].tolist() == [moved] * 2
    for _ in range(2):
        assert env.step(ACTIONS)[4].tolist() == [{**moved, "env_id": 0}, {**moved, "env_id": 1}]


@pytest.mark.parametrize("mode", MODES)
def test_an_envs_own_restarted_and_final_keys_are_no_signals(mode):
    class Boasts(Count):
        def _observe(self):
            return super()._observe()[0], {"restarted": self.t, "final_obs": 7, "final_info": 8}

    env = to_sb3(DummyVecEnv([partial(Boasts, 1)] * 2, autoreset=mode))
    env.reset()
    info, prefix = env.step(ACTIONS)[3][0], "env_" if mode == "same_step" else ""
    assert (info["restarted"], env.reset_infos[0]["restarted"], info["terminal_observation"]) == (1, 0, [1])
    assert (info[f"{prefix}final_obs"], info[f"{prefix}final_info"]) == (7, 8)
    with to_cleanrl(DummyVecEnv([partial(Boasts, 1)] * 2, autoreset=mode)) as envs:
        envs.reset()
        infos = envs.step(ACTIONS)[4]
    assert [infos[key].tolist() for key in ("restarted", "env_final_obs", "env_final_info")] == [[0, 0], [7, 7], [8, 8]]
    assert infos["final_info"][0]["restarted"] == 1 and infos["final_obs"] == [[1], [1]]


@pytest.mark.parametrize(
    "extra", [{"_x": 1}, {"x": 1, "_x": 2}, {"x": 1, "__x": 2}, {0: 1, "_": 2, "a": {"_b": 3}}], ids=str
)
def test_keys_that_look_like_masks(extra):
    with make(extra, "same_step") as envs:
        infos = envs.reset()[1]
    assert info_rows(infos, 2) == [extra, extra] and info_row(infos, 1) == extra
