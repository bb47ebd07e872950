import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envkit.vec import DummyVecEnv, VecTransformObservation
from tests.vec.wrappers.insides import MODES, Noise, counts, noise, play, step

SPLIT = spaces.Dict(head=spaces.Box(-5, 20, (1,)), tail=spaces.Box(-10, 40, (2,)))


def split(observation):
    return {"head": observation[..., :1], "tail": observation[..., 1:] * 2}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batched", [False, True])
def test_equals_the_transform_around_each_env(mode, batched):
    envs = VecTransformObservation(noise(3, mode), split, SPLIT, batched=batched)
    each = [lambda: gymnasium.wrappers.TransformObservation(Noise(), split, SPLIT)] * 3
    reference = DummyVecEnv(each, autoreset=mode)
    assert envs.observation_space == reference.observation_space
    np.testing.assert_equal(play(envs), play(reference))


def test_results_take_the_dtype_of_the_space():
    envs = VecTransformObservation(counts(1), lambda o: o.astype(float) + 1, spaces.Box(0, 9, (1,), np.uint8))
    envs.reset()
    observations, *_, infos = step(envs)
    assert observations.dtype == infos["final_obs"][0].dtype == np.uint8
    assert infos["final_obs"][0].tolist() == [2]


def test_text():
    envs = VecTransformObservation(counts(1, 2), lambda o: f"t{o[0]:.0f}", spaces.Text(2))
    envs.reset()
    observations, *_, infos = step(envs)
    assert (observations, infos["final_obs"][0]) == (("t0", "t1"), "t1")


@pytest.mark.parametrize(
    ("func", "space", "problem"),
    [
        (lambda o: o[:2], None, r"shape \(3, 2\).*observation_space"),
        (lambda o: o + 300.7, spaces.Box(0, 255, (3,), np.uint8), "uint8, cannot hold"),
        (lambda o: o, SPLIT, "must be a dict with the keys"),
    ],
)
def test_a_result_outside_the_space_is_refused(func, space, problem):
    with pytest.raises(ValueError, match=problem):
        VecTransformObservation(noise(), func, space).reset()
