import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

from envkit import finished_episodes, make_pool
from envkit.testing.envs import Count
from tests.logs.envs import counts


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_episode_is_found_in_the_step_that_ends_it(mode):
    envs = SyncVectorEnv(counts(5, 3, 3, wrapper=RecordEpisodeStatistics), autoreset_mode=mode)
    envs.reset()
    found = [finished_episodes(envs.step(np.zeros(3, int))[4]) for _ in range(3)]
    assert found == [[], [], [(1, 3.0, 3), (2, 3.0, 3)]]
    episode = found[2][0]
    assert (episode.index, episode.r, episode.l) == (1, 3.0, 3)
    assert list(map(type, episode)) == [int, float, int]


def test_gymnasiums_vector_statistics():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(counts(2, 1)))
    envs.reset()
    assert finished_episodes(envs.step(np.zeros(2, int))[4]) == [(1, 1.0, 1)]


BATCH = {"episode": {"r": np.array([0.0, 2.5]), "l": np.array([0, 4])}, "_episode": np.array([False, True])}
ONE = {"episode": {"r": 2.5, "l": 4}}


@pytest.mark.parametrize(
    ("infos", "index"),
    [
        pytest.param({**BATCH, "env_id": np.array([7, 3])}, 3, id="pool"),
        pytest.param({**BATCH, "final_info": BATCH}, 1, id="reported twice"),
        pytest.param({"final_info": [None, ONE]}, 1, id="CleanRL"),
        pytest.param([{}, {}, ONE], 2, id="Stable-Baselines3"),
        pytest.param(ONE, 0, id="single env"),
    ],
)
def test_other_layouts(infos, index):
    assert finished_episodes(infos) == [(index, 2.5, 4)]


def test_an_envs_own_episode_counter_is_not_a_report():
    assert finished_episodes({"episode": np.array([1, 2]), "_episode": np.array([True, True])}) == []


def test_a_whole_step_result_is_refused():
    with pytest.raises(TypeError, match="last value of step"):
        finished_episodes((np.zeros(2), np.zeros(2), {}))


def test_a_pool_reports_env_ids():
    found = []
    with make_pool(Count, 4, 2, workers=2) as pool:
        pool.async_reset()
        while {episode.index for episode in found} != {0, 1, 2, 3}:
            _, _, terminated, _, infos = pool.recv()
            episodes = finished_episodes(infos)
            assert episodes == [(index, 3, 3) for index in infos["env_id"][terminated]]
            found += episodes
            pool.send(np.zeros(2, int), infos["env_id"])
