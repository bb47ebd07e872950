import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import envkit
from envkit.testing import Wander
from tests.rollout.envs import Maze, Nested, constant, steer

pytestmark = pytest.mark.filterwarnings("ignore:.*(is set to None|env_spec is None)")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def pictures():
    return Wander(spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.MultiDiscrete([2, 3]))


@pytest.mark.parametrize("make", [Nested, pictures, Maze])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_minari_reads_back_exactly_what_was_collected(make, through_a_file, tmp_path):
    with envkit.make_vec(make, 2, seed=0, backend="dummy") as envs:
        data = envkit.collect(lambda _: envs.action_space.sample(), envs, 5, seed=0, max_episode_steps=4)
    data.save(tmp_path / "data.npz")
    (envkit.Trajectories.load(tmp_path / "data.npz") if through_a_file else data)[:].to_minari("toy/data-v0")
    dataset = minari.load_dataset("toy/data-v0")
    assert (dataset.observation_space, dataset.action_space) == (
        envs.single_observation_space,
        envs.single_action_space,
    )
    assert (len(dataset), dataset.total_steps) == (5, data.lengths.sum())
    for ours, theirs, noted in zip(data, dataset, dataset.storage.get_episode_metadata(range(5)), strict=True):
        for name in "observations", "actions", "rewards":
            assert data_equivalence(getattr(ours, name), getattr(theirs, name), exact=True)
        assert theirs.terminations.tolist() == [False] * (len(ours) - 1) + [ours.terminated]
        assert theirs.truncations.tolist() == [False] * (len(ours) - 1) + [ours.truncated]
        assert (noted["seed"], noted.get("success")) == (ours.seed, ours.success)


def test_minigrids_missions_go_through_a_file_and_into_minari(tmp_path):
    with envkit.make_vec("minigrid:MiniGrid-Fetch-5x5-N2-v0", 2, backend="dummy") as envs:
        envkit.collect(constant(envs), envs, 3, seed=0, max_episode_steps=2).save(tmp_path / "data.npz")
    data = envkit.Trajectories.load(tmp_path / "data.npz")
    env = envkit.make_env("minigrid:MiniGrid-Fetch-5x5-N2-v0")
    missions = [[env.reset(seed=each.seed)[0]["mission"]] * 3 for each in data]
    assert [each.observations["mission"].tolist() for each in data] == missions
    dataset = data.to_minari("grid-v0")
    assert [each.observations["mission"] for each in dataset] == missions
    assert missions[0][0] in dataset.observation_space["mission"]


def test_an_env_gives_its_spaces_and_can_be_recovered():
    env = envkit.make_env("CartPole-v1", wrappers=["RecordTrajectory"])
    env.reset(seed=0)
    while not (step := env.step(0))[2]:
        pass
    data = envkit.Trajectories([step[4]["trajectory"]])
    with pytest.raises(ValueError, match="observation_space="):
        data.to_minari("pole-v0")
    recovered = data.to_minari("pole-v0", env=env).recover_environment()
    np.testing.assert_equal(recovered.reset(seed=0)[0], data[0].observations[0])


def test_a_failure_leaves_the_id_free_and_a_taken_id_alone():
    with envkit.make_vec(Maze, backend="dummy") as envs:
        data = envkit.collect(steer, envs, 2)
    with pytest.raises(ValueError, match="formats"):
        data.to_minari("maze-v0", data_format="parchment")
    data.to_minari("maze-v0")
    with pytest.raises(ValueError, match="already exists"):
        data[:1].to_minari("maze-v0")
    assert len(minari.load_dataset("maze-v0")) == 2
