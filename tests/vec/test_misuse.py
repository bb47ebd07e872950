"""A caller's mistake gets a clear error, and costs nothing."""

import pickle
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envkit
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, SubprocVecEnv
from tests.vec.conftest import with_threads
from tests.vec.envs import Echo, Faulty, Says


def test_bad_actions_move_no_env(vec, backend):
    envs = vec([Count] * 3, backend)
    envs.reset()
    for actions in (
        [0, 0],
        [0] * 4,
        [[0]] * 3,
        0,
        None,
        [0, 0, 1.5],
        [0, 0, np.nan],
        [0, 0, 2],
        [0, 0, -1],
        list("abc"),
    ):
        with pytest.raises(ValueError, match="actions"):
            envs.step(actions)
    assert envs.step([0, 1.0, True])[0].tolist() == [[1]] * 3


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Box(0, 1, (2,)), np.zeros(2), r"shape \(2, 2\)"),
        (spaces.Box(0, 1, (2,)), [[0, 0], [0]], "not an array"),
        (spaces.Box(0, 1, (2,)), [[0, 0], [0, np.nan]], "env 1.*NaN"),
        (spaces.Box(0, 9, (1,), np.uint8), [[0], [256]], "256"),
        (spaces.Discrete(2, start=5), [5, 0], "0 for env 1"),
        (spaces.MultiDiscrete([2, 3]), [[1, 2], [2, 0]], "env 1"),
        (spaces.MultiBinary(2), [[1, 2], [0, 0]], "env 0"),
        (spaces.Dict(a=spaces.Discrete(2)), [{"a": 0}, {"a": 0}], "must be a dict"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": [0, 2]}, r"actions\['a'\]"),
        (spaces.Tuple([spaces.Discrete(2)] * 3), ([0, 0], [0, 0]), "must be a tuple"),
        (spaces.OneOf([spaces.Discrete(2)]), ((0, 1), (7, 1)), "env 1"),
        (spaces.Sequence(spaces.Discrete(2)), ((0, 2), ()), "env 0"),
        (spaces.Text(3), "ab", "tuple of 2"),
        (spaces.Text(3), ("ab", 3), "env 1"),
    ],
)
def test_bad_actions_in_each_space(space, actions, message):
    with DummyVecEnv([partial(Echo, space)] * 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=message):
            envs.step(actions)
        assert envs.get_attr("t") == (0, 0)


@with_threads
def test_calls_out_of_order(vec, backend):
    envs = vec([partial(Count, 1)] * 2, backend, autoreset="disabled")
    with pytest.raises(gymnasium.error.ResetNeeded, match=r"reset\(\) before"):
        envs.step([0, 0])
    with pytest.raises(RuntimeError, match="every env"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    envs.reset()
    with pytest.raises(RuntimeError, match="step_async"):
        envs.step_wait()
    envs.step_async([0, 0])
    for call in (envs.reset, envs.render, partial(envs.step, [0, 0]), partial(envs.step_async, [0, 0])):
        with pytest.raises(RuntimeError, match="step_wait"):
            call()
    assert envs.step_wait()[2].all()
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(RuntimeError, match=r"Envs \[1\] have ended"):
        envs.step([0, 0])
    assert envs.get_attr("t") == (0, 1)
    envs.close()
    envs.close()
    for call in (envs.reset, envs.render, envs.step_wait, partial(envs.step, [0, 0]), partial(envs.get_attr, "t")):
        with pytest.raises(RuntimeError, match="closed"):
            call()


@with_threads
def test_failed_calls_leave_the_envs_working(vec, backend):
    envs = vec([Faulty] * 3, backend)
    envs.reset()
    with pytest.raises(AttributeError, match="missing"):
        envs.get_attr("missing")
    with pytest.raises(ZeroDivisionError, match="the cause") as caught:
        envs.call("explode", indices=[2])
    assert caught.value.__cause__.index == 2
    with pytest.raises(Exception, match="holds a lock"):
        envs.call("explode", "unpicklable")
    with pytest.raises(TypeError, match="result cannot be pickled"):
        envs.apply(lambda env: threading.Lock())
    with pytest.raises(TypeError, match="cannot be pickled"):
        envs.set_attr("gain", threading.Lock())
    with pytest.raises(ValueError, match="2 values for 3"):
        envs.set_attr("gain", [1, 2])
    with pytest.raises(ValueError, match="index"):
        envs.get_attr("gain", indices=[3])
    for arguments in ({"seed": [1]}, {"seed": -1}, {"seed": 0.5}, {"options": {"reset_mask": np.ones(3)}}):
        with pytest.raises((ValueError, TypeError), match=r"seed|reset_mask"):
            envs.reset(**arguments)
    with pytest.raises(TypeError, match="snapshot"):
        pickle.dumps(envs)
    assert envs.step([0] * 3)[0].tolist() == [[1]] * 3


@with_threads
def test_a_failed_call_reaches_every_env_whatever_the_workers(vec, backend):
    def mark(env):
        env.gain = 1 / env.gain + 1

    envs = vec([Faulty] * 4, backend)
    envs.set_attr("gain", 0, indices=0)
    with pytest.raises(ZeroDivisionError):
        envs.apply(mark)
    assert envs.get_attr("gain") == (0, 2, 2, 2)


def test_envs_that_disagree(vec, backend):
    with pytest.raises(ValueError, match=r"same observation_space, but env 2 has"):
        vec([Count, Count, partial(Count, 9)], backend)


def test_one_env_object_given_twice(vec, backend):
    env = Count()
    with pytest.raises(ValueError, match="Envs 0 and 1 are the same object"):
        vec([lambda: env, lambda: gymnasium.Wrapper(env)], backend)


def test_a_function_that_cannot_be_pickled(vec):
    lock = threading.Lock()
    fns = [lambda: lock and Count()] * 2
    with pytest.raises(TypeError, match=r"Env 0.*cannot be pickled.*backend='dummy'"):
        vec(fns, "subproc")
    with pytest.warns(UserWarning, match="workers=2 is ignored"):
        assert vec(fns, "auto").backend == "dummy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_fns": []}, r"len\(env_fns\)=0"),
        ({"env_fns": [Count()]}, "must be functions"),
        ({"workers": 0}, "workers"),
        ({"autoreset": "always"}, "autoreset must be one of"),
        ({"timeout": 0}, "timeout"),
        ({"on_error": "ignore"}, "on_error"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SubprocVecEnv(**{"env_fns": [Count]} | arguments)


def test_a_timeout_that_could_not_be_kept_is_refused():
    with pytest.raises(ValueError, match=r"timeout needs.*subproc"):
        DummyVecEnv([Count], timeout=1)


def test_a_function_that_returns_no_env():
    with pytest.raises(envkit.EnvError, match=r"must return a gymnasium\.Env"):
        DummyVecEnv([lambda: None])


def test_buffers_larger_than_memory(vec):
    built = []

    def huge():
        built.append(True)
        env = Count()
        env.observation_space = spaces.MultiBinary(10**14)
        return env

    with pytest.raises(MemoryError, match=r"n=2 envs need 400,000,000,00\d,\d+ bytes"):
        vec([huge] * 2, "dummy")
    assert len(built) == 1


def test_too_little_room_in_shared_memory(vec):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000_000, limits[1]))
    try:
        with pytest.raises(MemoryError, match=r"no room for [\d,]{11} bytes of shared memory"):
            vec([partial(Says, spaces.MultiBinary(30_000_000))] * 2, "subproc", workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
