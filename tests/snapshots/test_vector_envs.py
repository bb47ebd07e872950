import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector

import envkit
from envkit.testing.envs import Count, Wander
from envkit.vec import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize, VecTransformObservation
from tests.snapshots.replaying import assert_replays, play, started

RUNS = {
    "ALE/Breakout-v5": {"max_episode_steps": 25},
    "Ant-v5": {"max_episode_steps": 25, "normalize": True},
    "Pendulum-v1": {"max_episode_steps": 15, "normalize": True, "autoreset": "next_step"},  # Saved at a truncation.
}

RESUME = """
import pickle, sys, envkit
from tests.snapshots.replaying import play

results = {}
with open(sys.argv[1], "rb") as file:
    runs = pickle.load(file)
for id, (options, state) in runs.items():
    with envkit.make_vec(id, 2, seed=99, backend="subproc", workers=1, **options) as envs:
        envkit.restore(envs, state)
        results[id] = play(envs, 50)
with open(sys.argv[1], "wb") as file:
    pickle.dump(results, file)
"""

SCRIPT = """
import dataclasses, enum, pickle, sys, envkit
from envkit.testing.envs import Wander
from tests.snapshots.replaying import play, started

class Side(enum.Enum):
    LEFT = -1
    RIGHT = 1

@dataclasses.dataclass
class Walker:
    side: Side
    def turn(self):
        self.side = Side.LEFT if self.side is Side.RIGHT else Side.RIGHT
        return self.side.value

class Walk(Wander):
    def reset(self, **options):
        self.walker = Walker(Side.LEFT)
        return super().reset(**options)
    def step(self, action):
        assert isinstance(self.walker, Walker)
        observation, _, *rest = super().step(action)
        return observation, self.walker.turn(), *rest

path, backend = sys.argv[1:]
with envkit.make_vec(Walk, 4, backend=backend, workers=1) as envs:
    if backend == "dummy":
        with open(path, "wb") as file:
            pickle.dump(envkit.snapshot(started(envs)), file)
    else:
        with open(path, "rb") as file:
            envkit.restore(envs, pickle.load(file))
    print(play(envs, 20))
"""


def python(*arguments):
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_new_process_goes_on_exactly_on_another_back_end(tmp_path):
    pytest.importorskip("mujoco")
    runs, expected = {}, {}
    for id, options in RUNS.items():
        with envkit.make_vec(id, 2, backend="dummy", **options) as envs:
            runs[id] = options, envkit.snapshot(started(envs, 15))
            expected[id] = play(envs, 50)
            assert expected[id][1] >= 4
    (tmp_path / "runs").write_bytes(pickle.dumps(runs))
    python(RESUME, tmp_path / "runs")
    np.testing.assert_equal(pickle.loads((tmp_path / "runs").read_bytes()), expected)


def test_classes_of_a_script(tmp_path):
    first = python(SCRIPT, tmp_path / "state", "dummy")
    assert "array" in first
    assert python(SCRIPT, tmp_path / "state", "subproc") == first


def test_from_workers_into_the_caller():
    with envkit.make_vec("CartPole-v1", 3, backend="subproc", workers=2) as envs:
        new = envkit.make_vec("CartPole-v1", 3, backend="dummy")
        envkit.restore(new, envkit.snapshot(started(envs)))
        np.testing.assert_equal(play(new, 50), play(envs, 50))


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("inside", [DummyVecEnv, gymnasium.vector.SyncVectorEnv])
def test_vector_wrappers(inside, mode):
    def make():
        envs = VecMonitor(inside([partial(Wander, length=4)] * 3, autoreset_mode=mode), None)
        return VecFrameStack(VecTransformObservation(VecNormalize(envs), lambda o: o / 2), 3)

    for before in (4, 5):
        assert_replays(make, steps=12, before=before)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_gymnasiums_vector_envs_and_wrappers(mode):
    def make():
        envs = vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 3, vectorization_mode=mode))
        return vector.NormalizeReward(vector.NormalizeObservation(vector.ClipReward(envs, 0, 0.5)))

    assert_replays(make)


def test_vector_envs_out_of_reach_are_refused():
    envs = gymnasium.vector.AsyncVectorEnv([Count])
    with pytest.raises(envkit.SnapshotError, match="AsyncVectorEnv"):
        envkit.snapshot(envs)
    envs.close()
    with pytest.raises(envkit.SnapshotError, match="closed"):
        envkit.snapshot(envs)


def test_ales_vector_env_is_refused():
    from ale_py.vector_env import AtariVectorEnv

    with pytest.raises(envkit.SnapshotError, match=r"AtariVectorEnv\.ale"):
        envkit.snapshot(AtariVectorEnv("pong", 1, num_threads=1))


def test_an_env_that_cannot_be_saved_leaves_its_vector_env_working():
    pytest.importorskip("Box2D")
    with envkit.make_vec("LunarLander-v3", 1, backend="subproc") as envs:
        with pytest.raises(envkit.SnapshotError, match="Box2D"):
            envkit.snapshot(started(envs))
        assert envs.step([0])[0].shape == (1, 8)
