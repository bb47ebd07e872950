import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, VecNormalize
from envkit.wrappers import Normalize
from tests.vec.wrappers.insides import MODES, Noise, noise, play

SAMPLE = Path(__file__).parents[1] / "samples" / "statistics-v1.npz"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [None, spaces.Dict(a=spaces.Box(0, 255, (2,), np.uint8), b=spaces.Discrete(3))])
def test_equals_vec_normalize_of_one_env(mode, space):
    inside = DummyVecEnv([lambda: Normalize(Noise(space))], autoreset=mode)
    outside = VecNormalize(noise(1, mode, space=space))
    assert inside.observation_space == outside.observation_space
    ours, theirs = ([r[:4] if isinstance(r, tuple) else r for r in play(envs)] for envs in (inside, outside))
    np.testing.assert_equal(ours, theirs)
    np.testing.assert_equal(inside.get_attr("statistics")[0], outside.statistics)


@pytest.mark.parametrize("poison", [{"reward": np.inf}, {"observation": np.float32([0, np.nan, 0])}])
def test_a_value_that_is_not_finite_harms_nothing(poison):
    env = Normalize(Noise())
    env.reset(seed=0)
    before, env.unwrapped.poison = env.statistics, poison
    with pytest.raises(ValueError, match=r"Noise.*(nan|inf)"):
        env.step(0)
    np.testing.assert_equal(env.statistics, before)


def test_the_spec_rebuilds_it():
    env = Normalize(gymnasium.make("CartPole-v1"), reward=False, clip=3)
    rebuilt = gymnasium.make(env.spec)
    assert rebuilt.observation_space == spaces.Box(-3, 3, (4,))
    assert list(rebuilt.statistics) == ["observation.mean", "observation.var", "observation.count"]


def test_takes_the_statistics_of_a_vector_env(tmp_path):
    envs = VecNormalize(noise())
    shared = Normalize.shared(envs, Noise())
    play(envs)
    envs.save(tmp_path / "statistics.npz")
    for env in (shared, Normalize.load(tmp_path / "statistics.npz", Noise())):
        np.testing.assert_equal(env.reset(seed=1)[0], envs.normalize_observation(Noise().reset(seed=1)[0]))
        assert not env.training


def test_the_stored_sample_opens():
    env = Normalize.load(SAMPLE, Count(9))  # It saw the observations 0 to 4, and the returns 1 to 4.
    assert env.observation_space == spaces.Box(-5, 5, (1,))
    assert env.reset()[0] == pytest.approx([-2 / 2**0.5], rel=1e-3)
    assert env.step(0)[1] == pytest.approx(1 / 1.25**0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "damaged"),
        ({"return.var": np.nan}, "damaged"),
        ({"return.count": np.array([{}], object)}, "damaged"),
    ],
)
def test_a_file_with_wrong_contents_is_refused(tmp_path, change, problem):
    with np.load(SAMPLE) as archive:
        np.savez(tmp_path / "bad.npz", **(dict(archive) | change))
    with pytest.raises(ValueError, match=problem):
        Normalize.load(tmp_path / "bad.npz", Count(9))


def test_a_cut_or_foreign_file_is_refused(tmp_path):
    whole = SAMPLE.read_bytes()
    np.save(tmp_path / "array.npy", np.zeros(3))
    others = [pickle.dumps({"mean": 0}), (tmp_path / "array.npy").read_bytes()]
    for data in [*others, *(whole[:size] for size in range(0, len(whole), 97))]:
        (tmp_path / "bad.npz").write_bytes(data)
        with pytest.raises(ValueError, match=r"bad\.npz is damaged"):
            Normalize.load(tmp_path / "bad.npz", Count(9))
