"""The factories' options in combination, and those that they hand on to the vector env."""

import multiprocessing
import pickle
import random
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import envkit
from envkit.infos import info_row
from envkit.vec import DummyVecEnv, VecMonitor
from envkit.wrappers import SnapshotStart

MODES = ["same_step", "next_step", "disabled"]
REPORT = {"r": 99.0, "l": 99, "t": 0.0}
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")


class Walk(gymnasium.Env):
    """Shows its step, its level and some noise, for three steps."""

    def __init__(self, pay=1.0, high=50.0, info=None, fails_at=None):
        self.observation_space = gymnasium.spaces.Box(-high, high, (3,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.pay, self.info, self.fails_at = pay, info or {}, fails_at
        self.t = self.total = self.level = 0

    def noise(self):
        return self.np_random.normal()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.level = 0, (options or {}).get("level", 0)
        return np.array([0, self.level, self.noise()], np.float32), dict(self.info)

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        if self.total == self.fails_at:
            raise RuntimeError("The simulator fell over.")
        return np.array([self.t, self.level, self.noise()], np.float32), self.pay, self.t == 3, False, dict(self.info)


class Careless(Walk):
    def noise(self):
        return np.random.normal() + random.random()


def idle(observations):
    return np.zeros(len(observations), int)


def play(envs, steps):
    results = []
    for _ in range(steps):
        results.append(envs.step(np.zeros(envs.num_envs, int)))
        ended = results[-1][2] | results[-1][3]
        if envs.autoreset_mode is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    return results


def numbers(results):
    return [[part.tolist() for part in result[:4]] for result in results]


@pytest.mark.parametrize("mode", MODES)
def test_tasks_keep_their_names_and_raw_scores_under_normalize(mode, tmp_path):
    tasks = [partial(Walk, pay=10.0), Careless]
    with envkit.make_vec(tasks, 2, 0, tmp_path, backend="dummy", autoreset=mode, normalize=True, start_rank=1) as envs:
        envs.reset(), envs.step(idle(range(2)))
        result = envkit.evaluate(idle, envs, 3)
    assert list(zip(result.env_ids, result.returns, strict=True)) == [("Careless", 3), ("Walk", 30), ("Careless", 3)]
    assert envkit.load_results(tmp_path).groupby("env_id", observed=True).r.sum().to_dict() == {
        "Careless": 6,
        "Walk": 30,
    }


@pytest.mark.filterwarnings("ignore:Restarting")
def test_isolated_envs_replay_through_restarts_on_any_back_end(backend):
    make = partial(
        envkit.make_vec, Careless, 2, 0, isolate_rng=True, on_error="restart", env_kwargs={"fails_at": 5}, workers=2
    )
    with make(backend="dummy", reset_options={"level": 1}) as envs, make(backend=backend, debug=True) as other:
        envs.reset()
        envs.set_reset_options({"level": 2}, [1])
        play(envs, 2)
        envkit.restore(other, pickle.loads(pickle.dumps(envkit.snapshot(envs))))
        results = play(other, 9)
        assert numbers(results) == numbers(play(envs, 9))
    assert results[2][4]["restarted"].all() and results[-1][0][:, 1].tolist() == [1, 2]


def test_a_function_applied_to_an_isolated_env_draws_from_its_state():
    make = partial(envkit.make_vec, Careless, 2, 0, backend="dummy", isolate_rng=True)
    before = pickle.dumps((np.random.get_state(), random.getstate()))
    with make() as envs, make() as twin:
        assert envs.apply(lambda env: env.unwrapped.noise()) == twin.call("noise")
    assert pickle.dumps((np.random.get_state(), random.getstate())) == before


@pytest.mark.parametrize("isolate_rng", [False, True])
def test_a_start_fits_whatever_the_reset_options_and_leaves_them_alone(isolate_rng):
    make = partial(envkit.make_env, Walk, 0, isolate_rng=isolate_rng, debug=True)
    source = make(reset_options={"level": 2})
    source.reset()
    observation = source.step(0)[0]
    start = partial(SnapshotStart, starts=[(envkit.snapshot(source), observation)], probability=0.5)
    for env in (start(make(reset_options={"level": 7})), make(reset_options={"level": 7}, wrappers=[start])):
        firsts = [tuple(env.reset()[0][:2]) for _ in range(20)]
        assert set(firsts[firsts.index((1, 2)) :]) == {(1, 2), (0, 7)}


def test_debug_does_not_name_an_episode_that_it_never_saw_begin():
    source, env = (envkit.make_env(Walk, debug=debug) for debug in (False, True))
    source.reset()
    source.unwrapped.pay = np.nan
    envkit.restore(env, envkit.snapshot(source))
    with pytest.raises(envkit.EnvError, match="at step 1 after a restore"):
        env.step(0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("vector_monitor", [False, True])
@pytest.mark.parametrize(
    "key, value",
    [("final_info", {"episode": REPORT}), *((key, 7) for key in ("_episode", "_final_obs", "_final_info"))],
)
def test_an_envs_own_key_is_kept_and_changes_no_report(key, value, vector_monitor, mode):
    options = {"env_kwargs": {"info": {key: value}}, "monitor": not vector_monitor}
    envs = envkit.make_vec(Walk, 2, backend="dummy", autoreset=mode, **options)
    with VecMonitor(envs) if vector_monitor else envs as envs:
        envs.reset()
        results = play(envs, 3)
    assert [envkit.finished_episodes(result[4]) for result in results] == [[], [], [(0, 3, 3), (1, 3, 3)]]
    info = info_row(results[-1][4], 1)
    assert info.get(f"env_{key}", info.get(key)) == value


def test_a_pool_keeps_an_envs_key_that_is_named_as_its_mask():
    with envkit.make_pool(Walk, 2, 2, backend="dummy", env_kwargs={"info": {"_env_id": 7}}) as pool:
        pool.async_reset()
        assert info_row(pool.recv()[4], 1) == {"env_id": 1, "_env_id": 7}


def test_one_envs_own_underscore_key_is_no_mask():
    assert envkit.finished_episodes({"episode": REPORT, "_episode": 7}) == [(0, 99, 99)]


@needs_fork
@pytest.mark.parametrize("name", ["start_method", "context"])
def test_fork_takes_a_function_that_cannot_be_pickled(name):
    queue = multiprocessing.get_context("fork").SimpleQueue()

    def build():
        queue.put("built")
        return Walk()

    with envkit.make_vec(build, 2, workers=2, shared_memory=False, daemon=False, **{name: "fork"}) as envs:
        assert (envs.backend, queue.get(), queue.get()) == ("subproc", "built", "built")


@needs_fork
def test_a_wrapper_can_wait_again_after_a_wait_ran_out():
    gate = multiprocessing.get_context("fork").Semaphore(0)

    class Gated(Walk):
        def noise(self):
            gate.acquire()
            return 0.5

    with envkit.make_vec(Gated, backend="subproc", context="fork", normalize={"obs": False}) as envs:
        for start, wait in ((envs.reset_async, envs.reset_wait), (partial(envs.call_async, "noise"), envs.call_wait)):
            start()
            with pytest.raises(multiprocessing.TimeoutError):
                wait(0.01)
            gate.release()
            assert np.ravel(wait()[0])[-1] == 0.5


@pytest.mark.parametrize("mode", [*AutoresetMode, "NextStep"])
def test_gymnasiums_name_for_the_mode(mode):
    for factory in (partial(envkit.make_vec, Walk, 2), partial(envkit.make_pool, Walk, 2, 1)):
        with factory(backend="dummy", autoreset_mode=mode) as envs:
            assert envs.autoreset_mode is AutoresetMode(mode)


def test_bounds_may_differ_only_when_asked():
    make = partial(envkit.make_vec, Walk, 2, backend="dummy", env_kwargs=lambda rank: {"high": 50.0 + rank})
    with make(observation_mode="different") as envs:
        assert envs.observation_space.high[:, 0].tolist() == [50, 51]
    with pytest.raises(ValueError, match="space"):
        make()


def test_an_ordered_pool_gives_each_group_its_own_options():
    options = {"ordered": True, "start_rank": 3, "reset_options": lambda rank: {"level": rank}}
    with envkit.make_pool(Walk, 4, 2, backend="dummy", **options) as pool:
        pool.async_reset()
        for turn in range(10):
            observations, *_, infos = pool.recv()
            assert observations[:, 1].tolist() == [[3, 4], [5, 6]][turn % 2]
            pool.send(idle(observations), infos["env_id"])
    with pytest.raises(ValueError, match="must divide"):
        envkit.make_pool(Walk, 4, 3, backend="dummy", ordered=True)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"autoreset": "next_step", "autoreset_mode": "disabled"}, "are one setting"),
        ({"start_method": "fork", "context": "spawn"}, "are one setting"),
        ({"context": "thread"}, "start_method must be one of"),
        ({"daemon": "no"}, "daemon must be True or False"),
        ({"shared_memory": "no"}, "shared_memory must be True or False"),
        ({"ordered": True}, "make_pool a pool"),
    ],
)
def test_bad_run_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        envkit.make_vec(Walk, 2, backend="dummy", **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry", ["RecordEpisodeStatistics", gymnasium.wrappers.RecordEpisodeStatistics])
def test_gymnasiums_monitor_around_envkits_gets_a_warning(entry):
    with pytest.warns(UserWarning, match="monitor=False"):
        envkit.make_env(Walk, wrappers=[entry])
    envkit.make_env(Walk, wrappers=[entry], monitor=False)
    envkit.make_env(Walk, wrappers=[{"type": entry, "args": {"stats_key": "mine"}}])


def test_a_vector_class_points_to_the_factories():
    with pytest.raises(TypeError, match=r"make_env\(..., debug=True\)"):
        DummyVecEnv([Walk], debug=True)


def test_the_testing_package_is_imported_on_first_use():
    code = "import sys, envkit; assert 'envkit.testing' not in sys.modules; envkit.testing.check_snapshot"
    subprocess.run([sys.executable, "-c", code], check=True)
