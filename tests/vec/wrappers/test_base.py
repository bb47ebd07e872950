import gc

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.testing.envs import Count
from envkit.vec import VecFrameStack, VecNormalize, VecTransformObservation, VecWrapper
from envkit.wrappers import Monitor
from tests.vec.wrappers.insides import INSIDES, MODES, NEXT, SAME, counts, noise, play, step


def tower(envs):
    return VecFrameStack(VecNormalize(VecTransformObservation(envs, np.negative)), 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inside", ["views", "subproc", "sync", "async"])
def test_results_do_not_depend_on_the_vector_env_inside(inside, mode):
    with tower(noise(3, mode, inside)) as envs, tower(noise(3, mode)) as reference:
        assert envs.autoreset_mode is envs.metadata["autoreset_mode"] is mode
        np.testing.assert_equal(play(envs), play(reference))
    assert envs.closed


@pytest.mark.parametrize("inside", INSIDES)
def test_attributes_reach_the_chosen_envs(inside):
    with tower(counts(3, 3, 3, inside=inside)) as envs:
        envs.reset()
        envs.set_attr("length", 5, indices=[1])
        envs.set_attr("t", [7, 8], indices=[2, 0])
        assert envs.get_attr("length") == (3, 5, 3)
        assert envs.get_attr("t", indices=2) == (7,)
        assert envs.call("has_wrapper_attr", "t", indices=[0, 1]) == (True, True)
        assert callable(envs.get_attr("render", [0])[0])
        with pytest.raises(AttributeError, match="missing"):
            envs.get_attr("missing")
        with pytest.raises((ValueError, IndexError)):
            envs.get_attr("t", [3])
        with pytest.raises(ValueError, match="values"):
            envs.set_attr("t", [1, 2])
        assert step(envs)[2].tolist() == [True, False, True]
        if inside == "async":
            with pytest.raises(NotImplementedError, match="SubprocVecEnv"):
                envs.apply(id)
        else:
            assert envs.apply(lambda env: env.length, [1]) == (5,)


@pytest.mark.parametrize("inside", ["subproc", "sync", "async"])
def test_a_step_in_two_halves_is_a_step(inside):
    with tower(noise(inside=inside)) as envs, tower(noise()) as reference:
        envs.reset(seed=0), reference.reset(seed=0)
        for _ in range(10):
            envs.step_async(np.zeros(3, int))
            np.testing.assert_equal(envs.step_wait()[:4], step(reference)[:4])


def test_halves_out_of_order_are_refused():
    envs = VecWrapper(counts(3, inside="sync"))
    envs.reset()
    with pytest.raises(RuntimeError, match="step_async"):
        envs.step_wait()
    envs.step_async([0])
    with pytest.raises(RuntimeError, match="step_wait"):
        envs.reset()
    assert envs.step_wait()[0].tolist() == [[1]]


class Trips(VecWrapper):
    """Raises `error` once."""

    error = None

    def after_step(self, *step):
        self.after_reset(None, None, None)
        return step[:5]

    def after_reset(self, observations, infos, mask):
        error, self.error = self.error, None
        if error:
            raise error
        return observations, infos


CALLS = {
    "step": step,
    "halves": lambda envs: (envs.step_async([0, 0]), envs.step_wait()),
    "reset": lambda envs: envs.reset(),
}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("inside", ["dummy", "sync"])
def test_a_call_that_a_wrapper_cut_short_needs_a_reset_or_a_restore(inside, call, error):
    with VecFrameStack(trips := Trips(counts(9, 9, inside=inside)), 2) as envs:
        envs.reset()
        saved = envkit.snapshot(envs)
        for recover in (envs.reset, lambda: envkit.restore(envs, saved)):
            trips.error = error
            with pytest.raises(error):
                CALLS[call](envs)
            with pytest.raises(RuntimeError, match="Reset"):
                step(envs)
            with pytest.raises(RuntimeError, match="Reset"):
                envs.reset(options={"reset_mask": np.array([True, False])})
            with pytest.raises(envkit.SnapshotError, match="did not finish"):
                envkit.snapshot(envs)
            recover()
            assert step(envs)[0].tolist() == [[[0], [1]]] * 2


def test_an_error_in_a_foreign_wrapper_in_between_needs_a_reset_and_bad_actions_do_not(backend):
    inner = envkit.make_vec(Count, 2, backend=backend)
    with VecFrameStack(gymnasium.wrappers.vector.TransformReward(inner, lambda rewards: 1 / 0), 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="shape"):
            envs.step([0])
        with pytest.raises(ZeroDivisionError):
            step(envs)
        with pytest.raises(RuntimeError, match="Reset"):
            step(inner)


def test_a_foreign_wrapper_in_between_is_never_skipped():
    envs = VecWrapper(gymnasium.wrappers.vector.TransformReward(counts(3, 3), lambda rewards: rewards * 7))
    envs.reset()
    envs.step_async([0, 0])
    assert envs.step_wait()[1].tolist() == [7, 7]
    assert envs.get_attr("t") == (1, 1)
    with pytest.raises(NotImplementedError, match="TransformReward"):
        envs.step_masked([0, 0], np.array([True, False]))


def test_a_partial_reset_leaves_the_options_alone():
    envs = VecWrapper(counts(3, 3, inside="sync"))
    envs.reset()
    options = {"reset_mask": np.array([True, False])}
    envs.reset(options=options)
    assert list(options) == ["reset_mask"]


def test_render_is_passed_on():
    pytest.importorskip("pygame")
    with VecNormalize(INSIDES["dummy"]([lambda: gymnasium.make("CartPole-v1", render_mode="rgb_array")])) as envs:
        envs.reset()
        assert envs.render()[0].shape == envs.render([0])[0].shape == (400, 600, 3)


def test_ale_final_observations_come_out_in_gymnasiums_layout():
    from ale_py.vector_env import AtariVectorEnv

    def make():
        options = {"max_num_frames_per_episode": 100, "noop_max": 0, "img_height": 8, "img_width": 8}
        return AtariVectorEnv("breakout", 2, autoreset_mode=SAME, num_threads=1, **options)

    plain, inner = make(), make()
    AtariVectorEnv("breakout", 1, autoreset_mode=NEXT, num_threads=1)  # Overwrites the mode in their metadata.
    normalizer = VecNormalize(inner)
    envs = VecFrameStack(VecTransformObservation(normalizer, np.negative), 2)
    assert envs.autoreset_mode is SAME
    for each in (plain, envs):
        each.reset(seed=0)
        step(each), step(each)
        stacks = each.reset(options={"reset_mask": np.array([False, True])})[0]
    while "final_obs" not in (infos := (result := step(envs))[4]):
        stacks = result[0]
        step(plain)
    last = step(plain)[4]["final_obs"][0]
    assert infos["_final_obs"].tolist() == [True, False]
    assert infos["final_obs"][1] is None
    np.testing.assert_array_equal(infos["final_obs"][0], [stacks[0, 1], -normalizer.normalize_observation(last)])
    with pytest.raises(NotImplementedError, match="AtariVectorEnv"):
        envs.get_attr("lives")


def test_a_single_env_is_refused():
    with pytest.raises(TypeError, match="make_vec"):
        VecNormalize(Count())


def test_a_partial_reset_that_would_reset_every_env_is_refused():
    with VecFrameStack(gymnasium.make_vec("CartPole-v1", 2), 2) as envs:
        first, _ = envs.reset(seed=0)
        with pytest.raises(NotImplementedError, match="ignores reset_mask"):
            envs.reset(options={"reset_mask": np.array([True, False])})
        np.testing.assert_allclose(envs.unwrapped.state.T, first[:, -1], rtol=1e-6)


@pytest.mark.parametrize("inside", ["sync", "async"])
def test_a_method_runs_only_in_the_chosen_envs_even_if_the_others_lack_it(inside):
    with VecWrapper(INSIDES[inside]([Count, lambda: Monitor(Count()), Count])) as envs:
        envs.reset()
        envs.call("set_wrapper_attr", "t", 2, indices=[2])
        assert envs.get_attr("t") == (0, 0, 2)
        assert envs.get_attr("episode_length", [1]) == (0,)


@pytest.mark.parametrize("inside", ["subproc", "sync", "async"])
def test_resets_and_calls_in_two_halves(inside):
    with tower(noise(inside=inside)) as envs, tower(noise()) as reference:
        for options in (None, {"reset_mask": np.array([False, True, False])}):
            envs.reset_async(seed=4, options=options)
            with pytest.raises(gymnasium.error.AlreadyPendingCallError, match="reset"):
                step(envs)
            np.testing.assert_equal(envs.reset_wait(timeout=60)[0], reference.reset(seed=4, options=options)[0])
            envs.step_async(np.zeros(3, int))
            np.testing.assert_equal(envs.step_wait(timeout=60)[:4], step(reference)[:4])
        envs.call_async("has_wrapper_attr", "poison")
        with pytest.raises(gymnasium.error.NoAsyncCallError, match="reset_async"):
            envs.reset_wait()
        assert envs.call_wait(timeout=60) == (True,) * 3
        envs.close(terminate=True)


def test_the_inner_envs_attributes_are_passed_on_and_a_subclass_may_reuse_their_names():
    with tower(envkit.make_vec("CartPole-v1", 2, backend="dummy")) as envs:
        assert (envs.backend, envs.workers, envs.env_ids, envs.agents) == ("dummy", 1, ("CartPole-v1",) * 2, None)
        envs.set_reset_options({"low": 0.01, "high": 0.01}, [1])
        envs.reset()
        assert [(env.unwrapped.state == 0.01).all() for env in envs.envs] == [False, True]
    envs = VecWrapper(inner := counts(3, inside="sync"))
    assert envs.envs is inner.envs and not hasattr(envs, "backend")
    with pytest.raises(NotImplementedError, match="set_reset_options"):
        envs.set_reset_options({})
    envs.workers = "mine"
    assert envs.workers == "mine"


def test_a_wrapper_that_is_dropped_leaves_the_envs_open(monkeypatch):
    # As Gymnasium does before version 1.4.
    monkeypatch.setattr(gymnasium.vector.VectorWrapper, "__del__", lambda self: self.close(), raising=False)
    VecNormalize(inner := counts(3))
    gc.collect()
    assert not inner.closed
