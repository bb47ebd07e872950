"""How workers start and end, seen from real scripts."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from envkit.system.resources import usable_cpus, usable_memory
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, SubprocVecEnv
from tests.vec.conftest import held
from tests.vec.envs import Faulty, pid

PREAMBLE = f"""
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
sys.path.append({str(Path(__file__).parents[2])!r})
import gymnasium, envkit
from envkit.vec import SubprocVecEnv
from tests.vec.envs import Count, Faulty, pid
"""


def start(code, tmp_path=None):
    """Run code from a file with no `__main__` guard, or with `python -c`."""
    code = PREAMBLE + textwrap.dedent(code)
    if tmp_path:
        (tmp_path / "script.py").write_text(code)
    command = [sys.executable, *([tmp_path / "script.py"] if tmp_path else ["-c", code])]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def assert_end(pids):
    for _ in range(600):
        try:
            pids = [each for each in pids if psutil.pid_exists(each) and psutil.Process(each).status() != "zombie"]
        except psutil.NoSuchProcess:
            continue
        if not pids:
            return
        time.sleep(0.05)
    raise AssertionError(f"still running: {pids}")


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


@pytest.mark.parametrize("from_file", [True, False])
def test_classes_and_ids_that_exist_only_in_the_caller(tmp_path, from_file):
    code = """
        import types
        os.close(0)  # As in a daemon.
        class Mine(Count): pass
        gymnasium.register("ByClass-v0", Mine, kwargs={"length": 2})
        gymnasium.register("ByName-v0", "__main__:Mine", kwargs={"length": 2})
        sys.modules["cell"] = cell = types.ModuleType("cell")
        exec("from envkit.testing.envs import Count\\nclass Made(Count): pass", vars(cell))
        fns = [lambda: Mine(2), lambda: gymnasium.make("ByClass-v0"), lambda: gymnasium.make("ByName-v0")]
        envs = SubprocVecEnv([*fns, lambda: cell.Made(2)], workers=1)
        envs.reset()
        print(envs.step([0] * 4)[1].sum(), envkit.make_vec("ByName-v0", backend="subproc").reset()[0].shape)
    """
    assert start(code, tmp_path if from_file else None).communicate() == ("4.0 (1, 1)\n", "")


def test_workers_start_after_torch_and_threads_and_import_neither_it_nor_the_script(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        torch.ones(200, 200) @ torch.ones(200, 200)
        gymnasium.register("Heavy-v0", lambda: torch.ones(1))
        with ThreadPoolExecutor() as threads:  # The thread that starts the worker ends before the worker is used.
            envs = threads.submit(envkit.make_vec, "CartPole-v1", backend="subproc").result()
        envs.reset()
        print(envs.apply(lambda env: {"torch", "cv2", "ale_py", "pandas"} & set(sys.modules)))
    """
    assert start(code, tmp_path).communicate() == ("(set(),)\n", "")


def test_ctrl_c_reaches_the_caller_alone(tmp_path):
    script = start(f"""
        envs = SubprocVecEnv([Faulty, lambda: Faulty("hang", 1, {str(tmp_path / "stuck")!r})], workers=2)
        envs.reset()
        print(*envs.apply(pid), flush=True)
        try:
            envs.step([0, 0])
        except KeyboardInterrupt:
            print("interrupted", envs.get_attr("t", indices=[0]))
        envs.close()
    """)
    workers = list(map(int, script.stdout.readline().split()))
    wait_for(tmp_path / "stuck")
    os.killpg(script.pid, signal.SIGINT)
    os.kill(workers[0], signal.SIGINT)
    output, errors = script.communicate()
    assert output == "interrupted (1,)\n" and "Env 1 was still in step" in errors and "Traceback" not in errors
    assert_end(workers)


@pytest.mark.parametrize("backend_name", ["dummy", "subproc", "mixed"])
def test_an_interrupt_at_any_moment_leaves_envs_that_reset(backend_name):
    script = start(f"""
        envs = envkit.make_vec(Count, 4, backend={backend_name!r}, workers=2, env_kwargs={{"length": 10**6}})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def play():  # In Python 3.13.0, an interrupt at the end of a loop escapes a `try` in the same function.
            for t in range(1, 10**6):
                observations, *_, infos = envs.step([0] * 4)
                assert observations[:, 0].tolist() == infos["t"].tolist() == [t] * 4
        for round in range(300):
            observations, infos = envs.reset()
            assert not observations.any() and not infos["t"].any()
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + round * 2e-6)
                play()
            except KeyboardInterrupt:
                pass
        print("fine")
    """)
    assert script.communicate() == ("fine\n", "")


def test_stuck_workers_end_when_the_caller_is_killed(tmp_path):
    script = start(f"""
        envs = SubprocVecEnv([Faulty, lambda: Faulty("hang with the GIL", 1, {str(tmp_path / "stuck")!r})], workers=2)
        envs.reset()
        print(*envs.apply(pid), flush=True)
        if os.fork() == 0:  # As a data loader does.
            print(os.getpid(), flush=True)
            time.sleep(200)
        envs.step([0, 0])
    """)
    lines = [list(map(int, script.stdout.readline().split())) for _ in range(2)]
    wait_for(tmp_path / "stuck")
    script.kill()
    try:
        assert_end(lines[0])
    finally:
        os.kill(lines[1][0], signal.SIGKILL)
        script.communicate()


def test_envs_are_closed_at_exit_and_a_forked_child_leaves_them_alone():
    script = start("""
        class Polite(Count):
            def close(self):
                print("closed")
        envs = SubprocVecEnv([Polite])
        envs.reset()
        if os.fork() == 0:
            try:
                envs.step([0])
            except RuntimeError as error:
                print("fork" in str(error))
            sys.exit()
        os.wait()
        print(envs.step([0])[0][0, 0], *envs.apply(pid), flush=True)
    """)
    refused, result, closed = script.communicate()[0].splitlines()
    assert (refused, result.split()[0], closed) == ("True", "1.0", "closed")
    assert_end([int(result.split()[1])])


def test_idle_workers_sleep(vec):
    envs = vec([Count] * 2, "auto")
    envs.reset()
    worker = psutil.Process(envs.apply(pid, 1)[0])
    for _ in range(200):
        envs.step([0, 0])

    def stays_asleep():
        before = worker.num_ctx_switches()
        time.sleep(0.3)
        return worker.num_ctx_switches() == before and worker.status() == "sleeping"

    assert any(stays_asleep() for _ in range(200))  # A busy machine may take any time to let it fall asleep.


def test_who_runs_where(vec):
    def in_caller(*arguments, **options):
        return [each == os.getpid() for each in vec([Faulty] * 2, *arguments, **options).apply(pid)]

    assert in_caller("dummy") == [True, True]
    assert in_caller("mixed") == [True, False]
    assert in_caller("auto") == [False, False]
    assert in_caller("subproc", 1) == in_caller("auto", 1, timeout=9) == [False, False]
    assert in_caller("auto", 1, on_error="restart") == [False, False]


def test_cycles_leave_nothing_even_without_close():
    gc.collect()
    before = held()
    for cycle in range(200):
        envs = SubprocVecEnv([Count]) if cycle % 50 == 0 else DummyVecEnv([Count])
        envs.reset()
        if cycle % 100:
            envs.close()
    assert held() == before


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "50 100"}
        | {"sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "4096"},
        {"proc/self/cgroup": "4:cpu,cpuacct:/x\n5:memory:/x", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100"}
        | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100", "sys/fs/cgroup/memory/x/memory.limit_in_bytes": "4096"},
    ],
)
def test_cgroup_limits(tmp_path, files):
    assert usable_cpus(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 50 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cpus(tmp_path), usable_memory(tmp_path)) == (1, 4096)
