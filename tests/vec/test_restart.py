import math
import pickle
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

import envkit
from tests.vec.conftest import with_threads
from tests.vec.envs import Faulty, Walk, pid
from tests.vec.same import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Restarting")


def restarted(infos):
    return np.flatnonzero(infos.get("restarted", [])).tolist()


@with_threads
def test_a_raising_env_restarts_alone_and_logs_no_episode(backend, tmp_path):
    faults = {1: {"how": "raise", "where": 3, "once": tmp_path / "once"}}
    options = {"backend": backend, "workers": 2, "on_error": "restart", "env_kwargs": lambda rank: faults.get(rank, {})}
    with envkit.make_vec(Faulty, 4, log_dir=tmp_path, **options) as envs:
        envs.set_attr("gain", 5)
        envs.reset()
        envs.step([0] * 4)
        envs.step([0] * 4)
        with pytest.warns(RuntimeWarning, match="Restarting env 1.*ZeroDivisionError"):
            observations, rewards, terminated, truncated, infos = envs.step([0] * 4)
        assert observations[:, 0].tolist() == [3, 0, 3, 3]
        assert rewards.tolist() == [1, 0, 1, 1]
        assert not terminated.any()
        assert truncated.tolist() == infos["restarted"].tolist() == infos["_final_obs"].tolist() == [0, 1, 0, 0]
        assert infos["final_obs"][1].tolist() == [2]
        assert envkit.finished_episodes(infos) == []
        assert envs.get_attr("gain") == (5,) * 4
        later = [envs.step([0] * 4)[4] for _ in range(5)]
    assert not any(map(restarted, later))
    assert envkit.load_results(tmp_path)["l"].tolist() == [5] * 4


@pytest.mark.parametrize("how", ["exit", "hang"])
def test_a_lost_worker_takes_only_its_own_envs(vec, isolated, tmp_path, how):
    fns = [Faulty, partial(Faulty, how, 3, tmp_path / "once"), Faulty, Faulty]
    envs = vec(fns, isolated, on_error="restart", timeout=2)
    envs.reset()
    others = envs.apply(pid, [2, 3])
    observations, _, _, truncated, infos = [envs.step([0] * 4) for _ in range(3)][-1]
    assert observations[:, 0].tolist() == [0, 0, 3, 3]
    assert truncated.tolist() == [True, True, False, False] and restarted(infos) == [0, 1]
    # Env 0 had taken the step when its worker was lost, but the caller never saw that.
    assert [final.tolist() for final in infos["final_obs"][:2]] == [[2], [2]]
    assert envs.step([0] * 4)[0][:, 0].tolist() == [1, 1, 4, 4]
    assert envs.apply(pid, [2, 3]) == others


def history(envs, steps):
    """The only env's (observation, terminated, truncated, restarted) at each step."""
    envs.reset()
    rows = []
    for _ in range(steps):
        observations, _, terminated, truncated, infos = envs.step([0])
        rows.append((observations[0, 0], terminated[0], truncated[0], bool(restarted(infos))))
        if envs.autoreset_mode.name == "DISABLED" and (terminated | truncated)[0]:
            envs.reset()
    return rows


@pytest.mark.parametrize(
    ("mode", "where", "expected"),
    [
        ("next_step", 2, [(1, 0, 0, 0), (1, 0, 1, 1), (0, 0, 0, 0), (1, 0, 0, 0)]),
        ("disabled", 2, [(1, 0, 0, 0), (1, 0, 1, 1), (1, 0, 0, 0), (2, 1, 0, 0)]),
        # An episode that had already ended keeps its true ending.
        ("next_step", "autoreset", [(1, 0, 0, 0), (2, 1, 0, 0), (0, 0, 0, 1), (1, 0, 0, 0)]),
        ("same_step", "autoreset", [(1, 0, 0, 0), (0, 1, 0, 1), (1, 0, 0, 0), (0, 1, 0, 0)]),
    ],
)
@with_threads
def test_restarts_in_each_mode(vec, backend, tmp_path, mode, where, expected):
    envs = vec(
        [partial(Faulty, "raise", where, tmp_path / "once", length=2)], backend, autoreset=mode, on_error="restart"
    )
    assert history(envs, 4) == expected


def test_a_failed_reset_is_tried_again(vec, isolated, tmp_path):
    envs = vec([Faulty, partial(Faulty, "kill", "reset", tmp_path / "once")], isolated, workers=1, on_error="restart")
    observations, infos = envs.reset(seed=10)
    assert observations.tolist() == [[0], [0]] and restarted(infos) == [0, 1]
    assert envs.np_random_seed[0] == 10 and envs.np_random_seed[1] != 11
    assert not envs.step([0, 0])[3].any()


def test_a_worker_lost_before_a_reset_keeps_its_seeds(vec, isolated):
    envs = vec([Faulty] * 2, isolated, workers=1, on_error="restart")
    psutil.Process(envs.apply(pid)[0]).kill()
    envs.reset(seed=10)
    assert envs.np_random_seed == (10, 11)


def test_a_worker_lost_during_a_call_reports_at_the_next_step(vec, isolated):
    envs = vec([Faulty], isolated, on_error="restart")
    envs.reset()
    envs.step([0])
    psutil.Process(envs.apply(pid)[0]).kill()
    assert envs.get_attr("gain") == (1,)
    envkit.restore(envs, envkit.snapshot(envs))
    _, _, _, truncated, infos = envs.step([0])
    assert truncated[0] and restarted(infos) == [0] and infos["final_obs"][0].tolist() == [1]


class Brittle(Walk):
    def step(self, action):
        if self.t == 2:
            raise ValueError("snapped")
        return super().step(action)


@with_threads
def test_restart_seeds_are_new_and_reproducible(vec, backend):
    envs, twin = vec([Brittle] * 2, backend, on_error="restart"), vec([Brittle] * 2, "dummy", on_error="restart")
    starts = envs.reset(seed=0)[1]["start"].tolist()
    twin.reset(seed=0)
    for _ in range(20):
        result = envs.step([1, 1])
        assert_same(result, twin.step([1, 1]))
        starts += [result[4]["start"][index] for index in restarted(result[4])]
    assert len(starts) > 8 and len(set(starts)) == len(starts)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_it_gives_up_after_five_failures_in_a_row(vec, backend, mode):
    envs = vec([partial(Faulty, "raise", 1)], backend, autoreset=mode, on_error="restart")
    with pytest.warns(RuntimeWarning) as warned, pytest.raises(envkit.EnvError, match="5 failures in a row"):
        history(envs, 10)
    assert sum("Restarting" in str(warning.message) for warning in warned) == 4


def test_it_gives_up_on_an_env_that_cannot_be_rebuilt(vec, tmp_path):
    def once_only():
        (tmp_path / "built").mkdir()
        return Faulty("raise", 1)

    with pytest.raises(envkit.EnvError, match=r"its constructor with FileExistsError.*5 failures"):
        history(vec([once_only], "dummy", on_error="restart"), 1)


class Masked(Walk):
    def action_masks(self):
        return self.position > 0  # Only a reset gives it a position.


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_call_after_a_restart_meets_an_env_that_was_reset_and_changes_no_result(vec, isolated, mode):
    runs = []
    for calls in (True, False):
        envs = vec([Masked] * 2, isolated, workers=1, on_error="restart", autoreset=mode)
        envs.reset(seed=0)
        psutil.Process(envs.apply(pid)[0]).kill()
        runs.append([])
        for _ in range(4):
            assert not calls or len(envs.call("action_masks")) == len(envs.render()) == 2
            runs[-1].append(envs.step([1, 1]))
    assert_same(*runs)


@with_threads
def test_a_restart_after_a_restore_has_the_snapshots_seeds_and_attributes(vec, backend):
    plain, whole, resumed = (vec([Brittle] * 2, backend, on_error=how) for how in ("raise", "restart", "restart"))
    for envs in (plain, whole):
        envs.set_attr("gain", 3.0)
        envs.reset(seed=5)
    envkit.restore(resumed, pickle.loads(pickle.dumps(envkit.snapshot(plain))))
    results = [whole.step([1, 1]) for _ in range(8)]
    assert_same([resumed.step([1, 1]) for _ in results], results)
    assert any(restarted(result[4]) for result in results) and resumed.get_attr("gain") == (3.0, 3.0)


class Picky(Faulty):
    """Refuses a negative `level`."""

    level = property(lambda self: self.gain**2, lambda self, value: setattr(self, "gain", math.sqrt(value)))


@with_threads
def test_a_restart_keeps_a_value_that_only_another_env_refused(vec, backend):
    envs = vec([partial(Picky, "raise", 1)] * 3, backend, on_error="restart")
    envs.reset()
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        envs.set_attr("level", [4, -1, 9])
    assert restarted(envs.step([0] * 3)[4]) == [0, 1, 2]
    assert envs.get_attr("level") == (4, 1, 9)


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("wrapper", [envkit.wrappers.Normalize, gymnasium.wrappers.NormalizeObservation])
def test_a_restart_keeps_frozen_statistics(vec, isolated, wrapper, restored):
    def statistics(env):
        return env.statistics if hasattr(env, "statistics") else vars(env.obs_rms), env.update_running_mean

    envs = vec([lambda: wrapper(Walk())], isolated, on_error="restart")
    envs.reset(seed=0)
    for _ in range(5):
        envs.step([1])
    envs.training = False
    before = envs.apply(statistics)
    if restored:
        state, envs = envkit.snapshot(envs), vec([lambda: wrapper(Walk())], isolated, on_error="restart")
        worker = envs.apply(pid)[0]
        envkit.restore(envs, state)
    psutil.Process(worker if restored else envs.apply(pid)[0]).kill()
    assert restarted(envs.step([1])[4]) == [0]
    assert_same(envs.apply(statistics), before)


def test_no_env_gets_a_call_twice_when_a_later_one_fails_to_be_rebuilt(vec, isolated, tmp_path):
    class Counts(Faulty):
        def increment(self):
            self.gain += 1
            return self.gain

    (built := tmp_path / "built").touch()
    envs = vec([Counts, partial(Counts, "raise", "init", built)], isolated, workers=1, on_error="restart")
    envs.reset()
    built.unlink()
    psutil.Process(envs.apply(pid)[0]).kill()
    assert envs.call("increment") == (2, 2) and built.exists()
