"""MuJoCo, Box2D and MinAtar envs from the factories give the same bits as plain `gymnasium.make`."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import envkit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LIMIT, STEPS = 25, 60


def plain(env_id):
    if env_id.startswith("MinAtar/") and env_id not in gymnasium.registry:
        from minatar.gym import register_envs

        register_envs()
    return gymnasium.make(env_id, max_episode_steps=LIMIT)


@pytest.mark.parametrize(
    "env_id",
    ["Hopper-v5", "Ant-v5", "LunarLander-v3", "BipedalWalker-v3", "MinAtar/Breakout-v1", "MinAtar/Seaquest-v0"],
)
def test_one_env(env_id, tmp_path):
    returns = [0.0]
    with envkit.make_env(env_id, log_dir=tmp_path, max_episode_steps=LIMIT) as ours, plain(env_id) as theirs:
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0], strict=True)
        theirs.action_space.seed(0)
        for _ in range(STEPS):
            action = theirs.action_space.sample()
            got, expected = ours.step(action), theirs.step(action)
            assert_array_equal(got[0], expected[0], strict=True)
            assert got[1:4] == expected[1:4]
            np.testing.assert_equal({key: got[4][key] for key in expected[4]}, expected[4])
            returns[-1] += float(expected[1])
            if expected[2] or expected[3]:
                returns.append(0.0)
                assert_array_equal(ours.reset()[0], theirs.reset()[0])
    assert len(returns) > 2
    assert envkit.load_results(tmp_path)["r"].tolist() == pytest.approx(returns[:-1], abs=1e-5)


@pytest.mark.parametrize("backend", ["dummy", "subproc"])
@pytest.mark.parametrize("env_id", ["Hopper-v5", "LunarLander-v3", "MinAtar/Breakout-v1"])
def test_vector_env(env_id, backend):
    workers = {"workers": 1} if backend == "subproc" else {}
    episodes = 0
    with (
        envkit.make_vec(env_id, 2, backend=backend, max_episode_steps=LIMIT, **workers) as ours,
        closing(gymnasium.vector.SyncVectorEnv([partial(plain, env_id)] * 2, autoreset_mode="SameStep")) as theirs,
    ):
        assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0], strict=True)
        theirs.action_space.seed(0)
        for _ in range(STEPS):
            actions = theirs.action_space.sample()
            got, expected = ours.step(actions), theirs.step(actions)
            for one, other in zip(got[:4], expected[:4], strict=True):
                assert_array_equal(one, other, strict=True)
            for episode in envkit.finished_episodes(got[4]):
                episodes += 1
                assert_array_equal(got[4]["final_obs"][episode.index], expected[4]["final_obs"][episode.index])
    assert episodes >= 4


@pytest.mark.parametrize("env_id", ["Hopper-v5", "LunarLander-v3", "MinAtar/Asterix-v1"])
def test_the_factorys_seed_reaches_the_simulator(env_id):
    def seen(rank):
        with envkit.make_env(env_id, seed=1, rank=rank) as env:
            action = np.zeros_like(env.action_space.sample())[()]
            return [env.reset()[0].tolist()] + [env.step(action)[0].tolist() for _ in range(20)]

    assert seen(0) == seen(0) != seen(1)


def test_minatar_needs_no_import_or_registration():
    code = "import envkit; print(envkit.make_env('MinAtar/Freeway-v1').reset()[0].shape)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == ("(10, 10, 7)", "")
