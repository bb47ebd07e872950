"""Reset options, ordered pools, and the warnings and errors for what is probably a mistake."""

import multiprocessing
import os
import pickle
import signal
import warnings
from functools import partial

import numpy as np
import pytest

import envkit
from envkit.testing.envs import Count
from tests.vec.conftest import with_threads
from tests.vec.envs import Faulty, Gated, Says, Waits, Walk, pid
from tests.vec.same import assert_same


def shifts(observations):
    return (observations[:, 0] / 1000).round().astype(int).tolist()


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@with_threads
def test_reset_options_persist(backend, mode):
    options = {"backend": backend, "workers": 2, "autoreset": mode, "start_rank": 1}
    with envkit.make_vec(Walk, 3, 0, reset_options=lambda rank: {"shift": rank * 1000}, **options) as envs:
        assert shifts(envs.reset()[0]) == [1, 2, 3]
        assert shifts(envs.reset(options={"shift": 9000})[0]) == [9, 9, 9]
        assert shifts(envs.reset(options={"reset_mask": np.array([True, False, False])})[0]) == [1, 9, 9]
        envs.set_reset_options({"shift": 5000}, [1])
        state = pickle.dumps(envkit.snapshot(envs))
        envs.set_reset_options(None)
        assert shifts([envs.step([1] * 3) for _ in range(9)][-1][0]) == [0, 0, 0]
        envkit.restore(envs, pickle.loads(state))
        assert shifts([envs.step([1] * 3) for _ in range(9)][-1][0]) == [1, 5, 3]


@pytest.mark.filterwarnings("ignore:Restarting")
def test_reset_options_outlast_a_restart(vec, isolated):
    envs = vec([Walk] * 2, isolated, workers=1, on_error="restart", reset_options={"shift": 1000})
    envs.reset()
    envs.set_reset_options({"shift": 2000}, 1)
    os.kill(envs.apply(pid, 0)[0], signal.SIGKILL)
    assert shifts(envs.step([1, 1])[0]) == [1, 2]


def test_an_ordered_pool_returns_fixed_groups_with_lock_steps_results(backend):
    plan = np.random.default_rng(0).integers(3, size=(20, 6))
    slow = {"env_kwargs": lambda rank: {"pause": 0.002 * (rank == 0)}}
    with envkit.make_vec(Walk, 6, 7, backend="dummy") as envs:
        expected = [envs.reset()[0], *(envs.step(actions)[0] for actions in plan)]
    with envkit.make_pool(Walk, 6, 3, 7, ordered=True, backend=backend, workers=2, **slow) as pool:
        pool.async_reset()
        for actions, rows in zip(plan, expected, strict=False):
            for group in ([0, 1, 2], [3, 4, 5]):
                observations, *_, infos = pool.recv()
                assert infos["env_id"].tolist() == group
                assert_same(observations, rows[group])
                pool.send(actions[group], group)
        pool.recv()
        pool.send([0] * 3, pool.recv()[4]["env_id"])
        with pytest.raises(RuntimeError, match="never return: it needs envs 0 to 2"):
            pool.recv()


def test_an_ordered_pool_needs_whole_groups():
    with pytest.raises(ValueError, match="must divide n=5"):
        envkit.make_pool(Count, 5, 2, ordered=True)


def test_a_wait_that_runs_out_can_be_repeated(vec, isolated, tmp_path):
    envs = vec([partial(Gated, tmp_path / "open"), partial(Count, 99)], isolated)
    envs.reset_async()
    envs.reset_wait(timeout=60)
    envs.step_async([0, 0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout=0.05)
    (tmp_path / "open").touch()
    assert envs.step_wait()[0].tolist() == [[1], [1]]
    envs.call_async("t")
    assert envs.call_wait() == (1, 1) and envs.step([0, 0])[0].tolist() == [[2], [2]]


def test_set_attr_of_an_unknown_name(vec, backend):
    envs = vec([Faulty] * 2, backend)
    with pytest.warns(UserWarning, match="'gian'.*Did you mean 'gain'"):
        envs.set_attr("gian", 5)
    assert envs.get_attr("gian") == (5, 5)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("monitor", [False, True])
def test_a_vector_reward(size, monitor):
    with envkit.make_vec(partial(Says, reward=np.ones(size)), monitor=monitor) as envs:
        envs.reset()
        if size == 1 and np.lib.NumpyVersion(np.__version__) < "2.4.0":  # Those take it for its number.
            assert envs.step([0])[1].tolist() == [1]
            return
        with pytest.raises(envkit.EnvError, match=r"one number.*shape.*LinearReward"):
            envs.step([0])


@with_threads
def test_a_list_gives_each_env_its_own_reset_options(vec, backend):
    envs = vec([Walk] * 3, backend, reset_options={"shift": 7000})
    assert shifts(envs.reset(options=[{"shift": 1000}, None, {}])[0]) == [1, 7, 0]
    with pytest.raises(ValueError, match="one for each of the 3 envs, but has 2"):
        envs.reset(options=[{}, {}])
    with pytest.raises(TypeError, match="must be a dict or None, not 5"):
        envs.reset(options=[{}, {}, 5])
    assert envs.step([1] * 3)[0].shape == (3, 2)


@with_threads
def test_autoreset_can_be_disabled_for_a_block(vec, backend):
    envs = vec([partial(Count, 1)] * 2, backend)
    envs.reset()
    with envs.manual_resets():
        envs.reset()
        observations, *_, infos = envs.step([0, 0])
        assert observations.tolist() == [[1], [1]] and "final_obs" not in infos
        with pytest.raises(RuntimeError, match="have ended"):
            envs.step([0, 0])
    with pytest.raises(RuntimeError, match="reset"):
        envs.step([0, 0])
    envs.reset()
    assert envs.step([0, 0])[0].tolist() == [[0], [0]]


@pytest.mark.parametrize("pooled", [{}, {"batch_size": 2}])
def test_envs_that_wait_in_one_process_get_advice_once(vec, backend, pooled):
    envs = vec([partial(Waits, 0.004)] * 4, backend, **pooled)
    (envs.async_reset if pooled else envs.reset)()
    with pytest.warns(RuntimeWarning, match="backend='thread'.*workers=4") as warned:
        for _ in range(30):
            envs.send([0, 0], envs.recv()[4]["env_id"]) if pooled else envs.step([0] * 4)
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("where", "workers", "computes"), [("dummy", 1, True), ("thread", 1, False), ("subproc", 2, False)]
)
def test_no_advice_for_envs_that_compute_or_wait_side_by_side(vec, where, workers, computes):
    envs = vec([partial(Waits, 0.002, computes)] * 2, where, workers)
    envs.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(15):
            envs.step([0, 0])


def test_a_seed_may_be_an_array_of_no_dimensions():
    with envkit.vec.DummyVecEnv([Walk] * 2) as envs:
        assert_same(envs.reset(seed=np.array(3)), envs.reset(seed=[3, 4]))
