"""An env or a worker fails. The `vec` fixture then checks that closing raises nothing and leaves nothing."""

import os
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from envkit import EnvError, EnvTimeout
from tests.vec.conftest import with_threads
from tests.vec.envs import Faulty, Walk, pid
from tests.vec.projects import posix


def second_of_four(how, where=2):
    return [Faulty, partial(Faulty, how, where), Faulty, Faulty]


def run(vec, fns, backend, **options):
    envs = vec(fns, backend, **options)
    envs.reset()
    for _ in range(6):
        envs.step([0] * len(fns))


@pytest.mark.parametrize(
    ("where", "phase"), [("init", "its constructor"), ("reset", "reset"), (2, "step"), ("autoreset", "reset")]
)
@with_threads
def test_an_env_raises(vec, backend, where, phase):
    with pytest.raises(EnvError, match=f"Env 1 failed in {phase} with ZeroDivisionError: the cause") as caught:
        run(vec, second_of_four("raise", where), backend)
    assert caught.value.index == 1
    assert 'raise ZeroDivisionError("the cause")' in str(caught.value) and "envs.py" in str(caught.value)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@with_threads
def test_awkward_exceptions_and_going_on_afterwards(vec, backend):
    envs = vec([Faulty] * 4, backend)
    cases = [("unpicklable", "Unpicklable: holds a lock"), ("unloadable", "NeedsTwo: one and two"), ("sys.exit", "7")]
    for how, message in cases:
        envs.set_attr("how", how, indices=[2, 3])
        envs.reset()
        assert envs.step([0] * 4)[0].tolist() == [[1]] * 4
        with pytest.raises(EnvError, match=f"Env 2 .*{message}"):
            envs.step([0] * 4)
        with pytest.raises(RuntimeError, match="out of step"):
            envs.step([0] * 4)


@pytest.mark.parametrize(
    ("how", "where", "message"),
    [
        ("exit", 2, "code 3"),
        ("exit", "init", "code 3"),
        pytest.param("abort", 2, "SIGABRT", marks=posix),
        pytest.param("kill", "reset", "SIGKILL", marks=posix),
    ],
)
def test_a_worker_dies(vec, isolated, how, where, message):
    with pytest.raises(EnvError, match=f"Env 1 .*{message}") as caught:
        run(vec, second_of_four(how, where), isolated)
    assert caught.value.index == 1


def test_a_failed_first_reset_keeps_its_seed(vec, tmp_path):
    envs = vec([partial(Faulty, "raise", "reset", tmp_path / "once")], "dummy", seed=4)
    with pytest.raises(EnvError):
        envs.reset()
    envs.reset()
    assert envs.np_random_seed == (4,)


def test_nothing_counts_as_restarted_without_restarts(vec, tmp_path):
    envs = vec([partial(Faulty, "raise", "autoreset", tmp_path / "once", length=1)], "dummy")
    envs.reset()
    with pytest.raises(EnvError):
        envs.step([0])
    assert "restarted" not in envs.reset()[1]


@posix
def test_a_dead_worker_whose_child_holds_its_socket(vec):
    with pytest.raises(EnvError, match=r"Env 1 .*code 4"):
        run(vec, second_of_four("orphan"), "subproc", workers=1)


def test_a_worker_killed_between_steps_stays_dead(vec, isolated):
    envs = vec([Faulty] * 4, isolated)
    envs.reset()
    psutil.Process(envs.apply(pid, 2)[0]).kill()
    for call in (partial(envs.step, [0] * 4), envs.reset, envs.render):
        with pytest.raises(EnvError) as caught:
            call()
        assert caught.value.index == 2


@pytest.mark.parametrize(("how", "where"), [("hang", 2), ("hang with the GIL", "reset")])
def test_an_env_hangs(vec, isolated, how, where):
    with pytest.raises(EnvTimeout, match=r"Env 1 .*timeout of 2 s") as caught:
        run(vec, second_of_four(how, where), isolated, timeout=2)
    assert caught.value.index == 1


def test_a_stopped_worker_times_out(vec):
    envs = vec([Faulty], "subproc", timeout=2)
    envs.reset()
    psutil.Process(envs.apply(pid)[0]).suspend()
    with pytest.raises(EnvTimeout):
        envs.set_attr("gain", bytes(10_000_000))  # More than the socket holds.


def test_the_timeout_is_for_each_env_not_for_their_sum(vec, isolated, tmp_path, monkeypatch):
    class Ticking(Walk):
        """Each step takes 0.2 s by the caller's clock, however slow the machine. The pause lets the caller see it."""

        def step(self, action):
            (tmp_path / str(id(self))).touch()
            return super().step(action)

    envs = vec([partial(Ticking, pause=0.15)] * 10, isolated, workers=1, timeout=1)
    clock = SimpleNamespace(monotonic=lambda: 0.2 * len(os.listdir(tmp_path)))
    monkeypatch.setattr("envkit.vec.engine.backend.time", clock)
    envs.reset()
    assert envs.step([0] * 10)[0].shape == (10, 2)


def test_an_error_does_not_wait_for_a_stuck_env(vec, isolated):
    with pytest.raises(EnvError, match="Env 1 failed in step"):
        run(vec, [partial(Faulty, "hang"), partial(Faulty, "raise")], isolated)


def test_a_late_report_is_never_taken_for_a_new_one(vec, isolated):
    class Slow(Faulty):
        def step(self, action):
            time.sleep(1.5)
            return super().step(action)

    envs = vec([Slow, partial(Faulty, "raise", 1)], isolated)
    envs.reset()
    with pytest.raises(EnvError):
        envs.step([0, 0])
    observations, infos = envs.reset()
    assert observations.tolist() == [[0], [0]] and infos["t"].tolist() == [0, 0]
    assert envs.get_attr("t") == (0, 0)


def test_close_survives_envs_that_raise_or_hang_in_it(vec, isolated, tmp_path):
    mark = tmp_path / "closed"
    envs = vec([partial(Faulty, "raise", "close"), partial(Faulty, "hang", "close", mark)], isolated, workers=1)
    with pytest.warns(RuntimeWarning, match="Env 1 was still in close"):
        envs.close(timeout=2)
    assert mark.exists()


def test_an_env_that_raises_in_close_is_a_warning(vec):
    envs = vec([partial(Faulty, "raise", "close")], "dummy")
    with pytest.warns(RuntimeWarning, match="Env 0 raised in close"):
        envs.close()
