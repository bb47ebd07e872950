import time
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import envkit
from envkit.testing.envs import Count
from tests.vec.conftest import with_threads
from tests.vec.envs import Echo, Faulty, Gated, Says, Walk
from tests.vec.same import assert_same
from tests.vec.test_equals_sync import EVERY_SPACE


def row(result, at):
    observations, rewards, terminated, truncated, infos = result
    final = infos["final_obs"][at] if "final_obs" in infos else None
    return (
        observations[at],
        rewards[at],
        terminated[at],
        truncated[at],
        final,
        infos["t"][at] if "t" in infos else np.int64(0),
    )


def drive(pool, rounds):
    pool.async_reset()
    for _ in range(rounds):
        result = pool.recv()
        yield result
        pool.send([0] * pool.batch_size, result[4]["env_id"])


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@with_threads
def test_each_trajectory_equals_lock_step(backend, mode, tmp_path):
    plan = np.random.default_rng(0).integers(3, size=(200, 9))
    seen = defaultdict(list)
    with envkit.make_pool(Walk, 9, 5, 7, tmp_path, backend=backend, workers=2, autoreset=mode) as pool:
        pool.async_reset()
        while max(map(len, seen.values()), default=0) < len(plan):
            result = pool.recv()
            ids = result[4]["env_id"]
            for at, index in enumerate(ids):
                seen[index].append(row(result, at))
            if any(len(seen[index]) == len(plan) for index in ids):
                break
            pool.send([plan[len(seen[index]) - 1, index] for index in ids], ids)
    with envkit.make_vec(Walk, 9, 7, backend="dummy", autoreset=mode) as envs:
        observations, infos = envs.reset()
        steps = [(observations, np.zeros(9), *np.zeros((2, 9), bool), infos), *map(envs.step, plan)]
    for index, rows in seen.items():
        assert_same(rows, [row(step, index) for step in steps[: len(rows)]])
    logged = envkit.load_results(tmp_path)
    endings = sum(bool(entry[2] or entry[3]) for rows in seen.values() for entry in rows)
    assert 0 < endings <= len(logged) <= endings + 9


def test_no_env_starves(vec):
    pool = vec([Count] * 5, "dummy", batch_size=2)
    turns = np.bincount(np.concatenate([result[4]["env_id"] for result in drive(pool, 50)]))
    assert turns.tolist() == [20] * 5


def test_a_stuck_env_holds_up_only_its_own_worker(vec, isolated, tmp_path):
    pool = vec([partial(Gated, tmp_path / "open"), partial(Count, 99)], isolated, batch_size=1)
    pool.async_reset()
    pool.recv(), pool.recv()
    pool.send([0, 0], [0, 1])
    for _ in range(20):
        assert pool.recv()[4]["env_id"].tolist() == [1]
        pool.send([0], [1])
    (tmp_path / "open").touch()
    while pool.recv()[4]["env_id"][0] == 1:
        pool.send([0], [1])


def test_envs_step_while_the_caller_thinks(vec, tmp_path):
    class Marking(Count):
        def step(self, action):
            (tmp_path / "stepped").touch()
            return super().step(action)

    pool = vec([Marking], "auto", batch_size=1)
    pool.async_reset()
    pool.send([0], pool.recv()[4]["env_id"])
    while not (tmp_path / "stepped").exists():
        time.sleep(0.01)
    assert pool.recv()[0].tolist() == [[1]]


def test_every_space(vec, backend):
    pool = vec([partial(Echo, EVERY_SPACE)] * 2, backend, batch_size=2, workers=1)
    pool.async_reset()
    pool.recv()
    actions = pool.action_space.sample()
    pool.send(actions, [1, 0])
    observations, *_, infos = pool.recv()
    assert infos["env_id"].tolist() == [1, 0]
    assert_same(observations, actions)


def test_misuse_is_an_error_and_not_a_hang(vec, backend):
    pool = vec([partial(Count, 1)] * 3, backend, batch_size=2, autoreset="disabled", workers=1)
    with pytest.raises(RuntimeError, match="async_reset"):
        pool.recv()
    pool.async_reset()
    assert pool.recv()[4]["env_id"].tolist() == [0, 1]
    with pytest.raises(RuntimeError, match=r"never return.*envs \[0, 1\]"):
        pool.recv()
    for actions, ids, message in [
        ([0, 0], [0, 0], "twice"),
        ([0, 0], [0, 2], r"\[2\] were already sent"),
        ([0], [3], "index"),
        ([0], [0, 1], "shape"),
        ([0, 5], [0, 1], "5 for env 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            pool.send(actions, ids)
    pool.send([0], [1])
    assert pool.get_attr("t") == (0, 1, 0)
    assert pool.recv()[2].tolist() == [False, True]
    with pytest.raises(RuntimeError, match="have ended"):
        pool.send([0], [1])
    pool.async_reset(options={"reset_mask": np.array([False, True, False])})
    pool.send([0], [0])
    assert pool.recv()[0].tolist() == [[0], [1]]
    pool.close()
    with pytest.raises(RuntimeError, match="closed"):
        pool.recv()


@pytest.mark.parametrize(("how", "error"), [("raise", "EnvError"), ("exit", "EnvError"), ("hang", "EnvTimeout")])
def test_failures(vec, isolated, how, error):
    pool = vec([Faulty, partial(Faulty, how), Faulty, Faulty], isolated, batch_size=2, timeout=2)
    with pytest.raises(getattr(envkit, error)) as caught:
        for _ in drive(pool, 10**9):
            pass
    assert caught.value.index == 1
    with pytest.raises(RuntimeError):
        pool.recv()


@pytest.mark.parametrize("how", ["raise", "exit"])
def test_restarts(vec, isolated, tmp_path, how):
    fns = [Faulty, partial(Faulty, how, 3, tmp_path / "once"), Faulty, Faulty]
    pool = vec(fns, isolated, batch_size=2, on_error="restart")
    last, restarts = {}, set()
    with pytest.warns(RuntimeWarning, match="Restarting"):
        for observations, _, terminated, truncated, infos in drive(pool, 10**9):
            for at, index in enumerate(infos["env_id"]):
                if truncated[at]:
                    assert infos["restarted"][at] and infos["final_obs"][at] == last[index]
                    restarts.add(index)
                expected = 0 if terminated[at] or truncated[at] else last.get(index, -1) + 1
                assert observations[at, 0] == expected
                last[index] = expected
            if restarts == ({1} if how == "raise" else {0, 1}) and last[1] == 4:
                break


def test_a_slow_caller_is_not_a_timeout(vec, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr("envkit.vec.engine.backend.time", clock)
    pool = vec([partial(Says, info={"text": "x" * 3_000_000}), Says], "subproc", batch_size=1, timeout=2)
    pool.async_reset()
    pool.recv(), pool.recv()
    pool.send([0], [0])
    time.sleep(0.3)
    pool.send([0], [1])
    pool.recv()
    clock.monotonic = lambda: 1000.0
    assert len(pool.recv()[0]) == 1


def test_a_failed_call_does_not_come_back(vec, isolated):
    def fail(env):
        time.sleep(env.gain)
        raise KeyError

    pool = vec([Faulty] * 2, isolated, batch_size=2)
    pool.set_attr("gain", [0, 0.8])
    pool.async_reset()
    with pytest.raises(KeyError):
        pool.apply(fail)
    pool.send([0, 0], pool.recv()[4]["env_id"])
    assert pool.recv()[1].tolist() == [1, 1]


def test_many_large_messages_in_both_directions_do_not_deadlock(vec):
    class Wordy(Count):
        def step(self, action):
            return *super().step(action)[:4], {"text": "x" * 100_000}

    pool = vec([Wordy] * 600, "subproc", workers=1, batch_size=600)
    assert [len(result[4].get("text", "")) for result in drive(pool, 2)] == [0, 600]


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"batch_size": 3}, {"batch_size": 1, "normalize": True}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=r"batch_size|Normalize"):
        envkit.make_pool("CartPole-v1", 2, **options)


def test_a_stuck_env_times_out_while_others_are_always_ready(vec):
    pool = vec([partial(Faulty, "hang", 1), Faulty], "subproc", batch_size=1, timeout=2)
    with pytest.raises(envkit.EnvTimeout, match="Env 0"):
        for _ in drive(pool, 10**9):
            time.sleep(0.02)


@pytest.mark.parametrize("where", ["subproc", "thread"])
def test_recv_returns_what_is_ready_when_its_time_is_up(vec, where, tmp_path):
    pool = vec([partial(Count, 99), partial(Gated, tmp_path / "open")], where, batch_size=2)
    pool.async_reset()
    pool.send([0, 0], pool.recv()[4]["env_id"])
    while not len(ids := pool.recv(timeout=0.02)[4]["env_id"]):
        pass
    *arrays, infos = pool.recv(timeout=0)
    assert ids.tolist() == [0] and [len(each) for each in (*arrays, infos["env_id"])] == [0] * 5
    pool.send([], infos["env_id"])
    (tmp_path / "open").touch()
    assert pool.recv(timeout=600)[4]["env_id"].tolist() == [1]  # It does not wait for envs that are not out.


def test_an_ordered_pool_refuses_a_timeout(vec):
    pool = vec([Count] * 2, "dummy", batch_size=1, ordered=True)
    pool.async_reset()
    with pytest.raises(ValueError, match=r"ordered pool.*no timeout"):
        pool.recv(timeout=1)
    assert pool.recv()[4]["env_id"].tolist() == [0]


def test_a_stuck_env_is_timed_while_the_caller_is_away(vec, tmp_path):
    pool = vec([partial(Faulty, "hang", 1, tmp_path / "stuck"), Faulty], "subproc", batch_size=1, timeout=2)
    pool.async_reset()
    pool.recv(), pool.recv()
    pool.send([0, 0], [0, 1])
    with pytest.raises(envkit.EnvTimeout, match="Env 0"):
        for _ in range(3):  # Counting each gap as one short look would take a dozen.
            time.sleep(2.5)
            pool.send([0], pool.recv()[4]["env_id"])


def test_a_few_of_many_sleeping_workers_are_woken(vec):
    pool = vec([Count] * 6, "subproc", workers=6, batch_size=1)
    pool.async_reset()
    for index in [pool.recv()[4]["env_id"][0] for _ in range(6)]:
        time.sleep(0.02)
        pool.send([0], [index])
        assert pool.recv()[4]["env_id"].tolist() == [index]
