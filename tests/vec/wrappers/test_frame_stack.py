from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import envkit
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, VecFrameStack, VecNormalize
from envkit.wrappers import FrameStack
from tests.vec.wrappers.insides import MODES, NEXT, Noise, counts, noise, play, step

NESTED = spaces.Dict(image=spaces.Box(0, 255, (2, 3), np.uint8), pair=spaces.Tuple([spaces.Box(1, 2, (2,))]))


def stacked_each(mode, space=None, on_error="raise", **options):
    make = lambda: FrameStack(Noise(space), 3, **options)  # noqa: E731
    return DummyVecEnv([make] * 3, autoreset=mode, on_error=on_error, seed=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [None, NESTED])
@pytest.mark.parametrize("options", [{}, {"axis": -1, "padding": "zero"}])
def test_equals_a_stack_around_each_env(mode, space, options):
    envs, reference = VecFrameStack(noise(3, mode, space=space), 3, **options), stacked_each(mode, space, **options)
    assert envs.observation_space == reference.observation_space
    np.testing.assert_equal(play(envs), play(reference))


def test_the_last_stack_of_an_episode():
    envs = VecFrameStack(counts(3, 9), 3)
    envs.reset()
    observations, *_, infos = [step(envs) for _ in range(3)][-1]
    assert infos["final_obs"][0].ravel().tolist() == [1, 2, 3]
    assert observations[..., 0].tolist() == [[0, 0, 0], [1, 2, 3]]


@pytest.mark.parametrize("mode", MODES[:2])
def test_masked_steps_and_partial_resets_leave_other_stacks_alone(mode):
    pair, random = (VecFrameStack(noise(3, mode), 3), stacked_each(mode)), np.random.default_rng(0)
    for envs in pair:
        envs.reset(seed=0)
    for t in range(80):
        mask = (random.random(3) < 0.5) | (np.arange(3) == t % 3)
        if t % 7:
            np.testing.assert_equal(*(envs.step_masked([0, 0, 0], mask)[:4] for envs in pair))
        else:
            np.testing.assert_equal(*(envs.reset(options={"reset_mask": mask})[0] for envs in pair))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_restart_does_not_stack_the_last_frame_twice(mode):
    inner = DummyVecEnv([partial(Noise)] * 3, autoreset=mode, on_error="restart", seed=0)
    runs = []
    for envs in (VecFrameStack(inner, 3), stacked_each(mode, on_error="restart")):
        envs.reset(seed=3)
        envs.set_attr("poison", {"terminated": False, "truncated": False})
        step(envs)
        envs.apply(lambda env: env.unwrapped.poison.update(error=True), [1])
        results = [step(envs) for _ in range(4)]
        assert results[0][4]["restarted"][1]
        runs.append([(result[0], list(result[4].get("final_obs", ()))) for result in results])
    np.testing.assert_equal(*runs)


@pytest.mark.filterwarnings("ignore")
def test_a_restart_in_the_autoreset_keeps_the_real_last_frame():
    envs = VecFrameStack(DummyVecEnv([partial(Count, 2, truncate=True)], on_error="restart"), 3)
    envs.reset(), step(envs)
    envs.apply(lambda env: setattr(env, "reset", None))
    infos = step(envs)[4]
    assert infos["restarted"][0]
    assert infos["final_obs"][0].ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_stacks_are_restored(axis):
    envs, other = (VecFrameStack(noise(2, NEXT, space=NESTED), 3, axis) for _ in range(2))
    play(envs, 4)
    envkit.restore(other, envkit.snapshot(envs))
    np.testing.assert_equal(step(envs)[0], step(other)[0])


def test_a_bad_k_is_named():
    with pytest.raises(ValueError, match="k=-1"):
        VecFrameStack(noise(), -1)


@pytest.mark.filterwarnings("ignore")
def test_a_restart_is_recognised_through_a_normaliser():
    envs = VecFrameStack(VecNormalize(DummyVecEnv([Noise], on_error="restart")), 3)
    envs.reset(seed=0)
    envs.set_attr("poison", {"terminated": False, "truncated": False})
    before = step(envs)[0]
    envs.set_attr("poison", {"error": True})
    np.testing.assert_array_equal(step(envs)[4]["final_obs"][0], before[0])
    assert envs.restarts.placeholder.tolist() == [True]
