"""Signals, threads, suspension, full disks and slow closes."""

import os
import signal
import sys
import threading
import time
from functools import partial

import gymnasium
import pytest

import envkit
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, SubprocVecEnv
from envkit.vec.engine.shard import Shard
from envkit.vec.process.launcher import Launcher
from tests.vec.conftest import with_threads
from tests.vec.envs import Faulty, Says, pid
from tests.vec.projects import start, wait_for


class Signals(Count):
    """In its first step it signals a process, and waits until that has dealt with it."""

    def __init__(self, target, handled):
        super().__init__(9)
        self.target, self.handled = target, handled

    def step(self, action):
        if not self.handled.exists():
            os.kill(self.target, signal.SIGUSR1)
            while not self.handled.exists():
                time.sleep(0.01)
        return super().step(action)


@pytest.fixture
def on_signal(tmp_path):
    """Installs a handler, and returns a function that builds an env which triggers it."""

    def install(action):
        def handler(*_):
            try:
                action()
            finally:
                (tmp_path / "handled").touch()

        signal.signal(signal.SIGUSR1, handler)
        return partial(Signals, os.getpid(), tmp_path / "handled")

    yield install
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.mark.parametrize("error", [SystemExit, TimeoutError])
@with_threads
def test_what_a_handler_raises_is_not_blamed_on_an_env(vec, backend, on_signal, error):
    def stop():
        raise error

    envs = vec([on_signal(stop), partial(Count, 9)], backend, on_error="restart")
    envs.reset()
    with pytest.raises(error):
        envs.step([0, 0])
    assert "restarted" not in envs.reset()[1]


def test_a_handler_or_a_thread_that_uses_the_envs_is_refused(vec, backend, on_signal):
    refusals = []

    def intrude():
        for call in (envs.reset, partial(envs.step, [0, 0]), partial(envs.get_attr, "t")):
            with pytest.raises(RuntimeError, match="another call") as caught:
                call()
            refusals.append(caught.type)

    def both():
        intrude()
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()

    envs = vec([on_signal(both), partial(Count, 9)], backend)
    envs.reset()
    assert [envs.step([0, 0])[0].tolist() for _ in range(2)] == [[[1], [1]], [[2], [2]]] and len(refusals) == 6


@with_threads
def test_close_in_a_handler_waits_for_the_step(vec, backend, on_signal):
    envs = vec([on_signal(lambda: envs.close()), partial(Count, 9)], backend)
    envs.reset()
    assert envs.step([0, 0])[0].tolist() == [[1], [1]] and envs.closed
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.step([0, 0])


def test_close_from_another_thread_ends_a_stuck_step(vec, tmp_path):
    envs = vec([partial(Faulty, "hang", 1, tmp_path / "stuck")], "subproc")
    envs.reset()
    threading.Thread(target=lambda: (wait_for(tmp_path / "stuck"), envs.close(terminate=True))).start()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.step([0])


@pytest.mark.filterwarnings("ignore:Restarting")
def test_reset_works_after_ctrl_c_in_a_restart(tmp_path):
    class Interrupted(Faulty):
        def close(self):
            if not (tmp_path / "interrupted").exists():
                (tmp_path / "interrupted").touch()
                raise KeyboardInterrupt

    with DummyVecEnv([partial(Interrupted, "raise", 1, tmp_path / "once")], on_error="restart") as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([0])
        assert envs.reset()[0].tolist() == [[0]] and envs.step([0])[0].tolist() == [[1]]


def test_workers_outlast_a_schedulers_sigterm(vec):
    envs = vec([Count], "subproc")
    envs.reset()
    os.kill(envs.apply(pid)[0], signal.SIGTERM)
    assert envs.step([0])[0].tolist() == [[1]]


def test_a_suspended_job_does_not_time_out(tmp_path):
    script = start(f"""
        class Waits(Count):
            def step(self, action):
                open({str(tmp_path / "stepping")!r}, "w").close()
                while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.01)
                time.sleep(0.3)
                return super().step(action)
        envs = SubprocVecEnv([Waits], timeout=3)
        envs.reset()
        print(*envs.apply(pid), flush=True)
        print(envs.step([0])[0].tolist())
    """)
    job = script.pid, int(script.stdout.readline())
    wait_for(tmp_path / "stepping")
    time.sleep(0.4)
    for number, pause in ((signal.SIGSTOP, 3.2), (signal.SIGCONT, 0)):
        for process in job:
            os.kill(process, number)
        (tmp_path / "go").touch()
        time.sleep(pause)
    assert script.communicate() == ("[[1.0]]\n", "")


@pytest.mark.parametrize("how", ["hang", "hang with the GIL"])
def test_a_timeout_shows_the_line(vec, isolated, how):
    envs = vec([partial(Faulty, how, 1)], isolated, timeout=2)
    envs.reset()
    with pytest.raises(envkit.EnvTimeout, match=r'envs\.py", line \d+ in misbehave'):
        envs.step([0])


def test_a_log_that_cannot_be_written_restarts_nothing(backend, tmp_path):
    with envkit.make_vec(Count, 2, log_dir=tmp_path, backend=backend, on_error="restart") as envs:
        envs.reset()
        (tmp_path / "1.monitor.csv").unlink()
        (tmp_path / "1.monitor.csv").mkdir()
        with pytest.raises(envkit.LogError, match=r"1\.monitor\.csv"):
            for _ in range(3):
                assert "restarted" not in envs.step([0, 0])[4]


def test_close_lets_slow_envs_save(vec, isolated, tmp_path, monkeypatch):
    class Saves(Count):
        def close(self):
            time.sleep(1)
            (tmp_path / str(id(self))).touch()

    monkeypatch.setattr("envkit.vec.engine.closing.STUCK_SECONDS", 0.8)
    vec([Saves] * 2, isolated, workers=1).close()
    assert len(list(tmp_path.iterdir())) == 2


def test_limits_that_are_infinite_or_no_number(vec):
    envs = vec([Count], "dummy", timeout=float("inf"))
    with pytest.raises(TypeError, match=r"timeout, in seconds, must be a number, not '3'"):
        envs.close(timeout="3")
    assert envs.reset()[0].tolist() == [[0]]
    envs.close(timeout=float("inf"))


@pytest.mark.parametrize("spare", [1, 5, 12])
def test_too_few_descriptors(vec, spare):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + spare, limits[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n"):
            vec([Count] * 30, "subproc", workers=30)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_buffers_over_a_memory_cap_are_refused_with_their_size():
    script = start("""
        import resource
        from tests.vec.envs import Says
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        try: SubprocVecEnv([lambda: Says(gymnasium.spaces.MultiBinary(10**7))] * 500, workers=1)
        except MemoryError as error: print(error)
    """)
    assert "need 10,0" in script.communicate()[0]


def test_a_simulator_that_allows_one_instance(vec):
    def only_one():
        assert not hasattr(sys, "simulator"), "already running"
        sys.simulator = True
        return Says()

    with pytest.raises(envkit.EnvError, match=r"(?s)Env 1 .*already running.*workers=n"):
        SubprocVecEnv([only_one] * 2, workers=1)
    assert vec([only_one] * 2, "subproc", workers=2).reset()[0].shape == (2, 2)


@pytest.mark.filterwarnings("ignore:Restarting")
def test_a_replacement_whose_start_was_interrupted_steps_nothing(vec, monkeypatch):
    started, start_worker = [], Launcher.start

    def interrupted(*arguments):
        started.append(start_worker(*arguments))
        if len(started) == 1:
            raise KeyboardInterrupt
        return started[-1]

    envs = vec([partial(Count, 99)], "subproc", on_error="restart")
    envs.reset()
    os.kill(envs.apply(pid)[0], signal.SIGKILL)
    monkeypatch.setattr(Launcher, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        envs.step([0])
    envs.reset()
    assert started[0].exit_code(5) is not None
    assert [envs.step([0])[0].item() for _ in range(50)] == list(range(1, 51))


def test_rendering_through_call_may_take_longer_than_the_timeout(vec):
    class Imports(Count):
        def render(self):
            time.sleep(2)
            return "frame"

    assert vec([Imports], "subproc", timeout=1).call("render") == ("frame",)


def test_an_error_whose_report_was_interrupted_is_not_raised_by_the_next_reset(vec, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    envs = vec([partial(Faulty, "raise", 1)], "dummy")
    envs.reset()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shard, "_answer", interrupted)
        envs.step([0])
    assert envs.reset()[0].tolist() == [[0]]
