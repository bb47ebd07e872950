"""How workers start and end, seen from real scripts."""

import gc
import gzip
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import psutil
import pytest

import envkit
from envkit.system.resources import usable_cpus, usable_memory
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, SubprocVecEnv
from tests.vec.conftest import held
from tests.vec.envs import Faulty, pid
from tests.vec.projects import Project, assert_end, linux, restart, start, wait_for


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


@linux
def test_a_daemon_whose_own_files_have_taken_the_numbers_of_its_streams(tmp_path):
    code = f"""
        os.closerange(1, 3)
        sys.stdout, sys.stderr = (open({str(tmp_path)!r} + name, "w") for name in ("/out", "/err"))
        with SubprocVecEnv([Count]) as envs:
            print(envs.apply(lambda env: (print("said"), os.write(1, b"dropped"))))
    """
    start(code).communicate()
    assert [(tmp_path / name).read_text() for name in ("out", "err")] == ["said\n((None, 7),)\n", ""]


def test_workers_start_after_torch_and_threads_and_import_neither_it_nor_the_script(tmp_path):
    pytest.importorskip("torch")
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


@linux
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
@linux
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


@linux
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


@linux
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


def parents(envs):
    return {psutil.Process(each).ppid() for each in envs.apply(pid)}


@linux
@pytest.mark.parametrize(
    ("left", "forked"),
    [
        ("import numpy; numpy.ones((300, 300)) @ numpy.ones((300, 300)); open(__file__).read()", True),
        ("import threading, time; threading.Thread(target=time.sleep, args=(99,), daemon=True).start()", False),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (99,))", False),
        ("import contextlib\nwith contextlib.suppress(ImportError): import pyarrow", True),
        ("DATA = open(__file__)", False),
        ("import socket; PAIR = socket.socketpair()", False),
    ],
)
def test_workers_are_forked_from_a_template_only_if_the_imports_left_it_safe(tmp_path, monkeypatch, left, forked):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS")
    Project(tmp_path).write(user_leaves=left)
    spec = gymnasium.envs.registration.EnvSpec("Leaves-v0", "user_leaves:Count")
    with envkit.make_vec(spec, 2, workers=2, on_error="restart") as envs:
        (parent,) = parents(envs)
        restart(envs)
        assert parents(envs) == {parent} and (parent != os.getpid()) == forked


@linux
@pytest.mark.parametrize("how", [getattr(signal, "SIGKILL", 0), getattr(signal, "SIGSTOP", 0)])
def test_losing_the_template_loses_no_env_and_restarts_go_on(vec, monkeypatch, how):
    monkeypatch.setattr("envkit.vec.process.child._FORK_SECONDS", 1.0)
    envs = vec([Count] * 2, "subproc", on_error="restart")
    envs.reset()
    os.kill(*parents(envs), how)
    assert envs.step([0, 0])[0].tolist() == [[1], [1]]
    workers = envs.apply(pid)
    restart(envs)
    assert envs.step([0, 0])[0].tolist() == [[1], [1]] and envs.apply(pid)[1] == workers[1]
    envs.close()
    assert_end(workers)


@pytest.mark.parametrize(
    ("line", "error", "text"),
    [("os._exit(7)", envkit.EnvError, "code 7"), ("raise KeyError(7)", envkit.EnvError, "KeyError: 7")],
)
def test_an_import_that_fails_in_a_worker_is_reported(vec, tmp_path, monkeypatch, line, error, text):
    monkeypatch.syspath_prepend(tmp_path)
    Project(tmp_path).write(user_fails=f"import os; {line}")
    spec = gymnasium.envs.registration.EnvSpec("Fails-v0", "user_fails:Count")
    with pytest.raises(error, match=text):
        vec([lambda: gymnasium.make(spec)], "subproc")


@linux
def test_the_template_ends_with_a_caller_that_is_killed_during_the_imports(tmp_path):
    stuck = tmp_path / "stuck"
    Project(tmp_path).write(user_slow=f"import time; open({str(stuck)!r}, 'w').close(); time.sleep(200)")
    script = start("gymnasium.register('Slow-v0', 'user_slow:Count'); envkit.make_vec('Slow-v0', timeout=99)", tmp_path)
    wait_for(stuck)
    (template,) = psutil.Process(script.pid).children()
    script.kill()
    assert_end([template.pid])
    script.communicate()


@pytest.mark.parametrize("method", [None, "spawn"])
def test_close_waits_for_what_an_env_left_to_finish(tmp_path, method, recwarn):
    class Saves(Count):
        def close(self):
            import atexit
            import multiprocessing

            threading.Thread(target=lambda: (time.sleep(0.5), (tmp_path / "thread").touch())).start()
            later = f"import time; time.sleep(1); open({str(tmp_path / 'child')!r}, 'w')"
            sys.left_open = [
                subprocess.Popen([sys.executable, "-c", later]),
                multiprocessing.get_context("spawn").Lock(),
            ]
            atexit.register((tmp_path / "atexit").touch)
            sys.left_open += [open(tmp_path / "plain", "w"), gzip.open(tmp_path / "zipped", "wt")]  # noqa: SIM115
            for file in sys.left_open[2:]:
                file.write("saved")

    SubprocVecEnv([Saves], start_method=method).close()
    assert {path.name for path in tmp_path.iterdir()} == {"thread", "child", "atexit", "plain", "zipped"}
    assert (tmp_path / "plain").read_bytes() == gzip.decompress((tmp_path / "zipped").read_bytes()) == b"saved"
    assert not recwarn.list


def test_a_child_that_does_not_end_is_killed_with_a_warning():
    def serve(env):
        env.server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        return env.server.pid

    envs = SubprocVecEnv([Count])
    servers = envs.apply(serve)
    with pytest.warns(RuntimeWarning, match="still running 3 s after"):
        envs.close()
    assert_end(servers)


@linux
def test_a_reset_after_ctrl_c_says_which_env_it_waits_for():
    script = start("""
        class Slow(Count):
            def step(self, action):
                os.kill(caller, signal.SIGINT)
                time.sleep(4)
                return super().step(action)
        caller = os.getpid()
        envs = SubprocVecEnv([Count, Slow], workers=2)
        envs.reset()
        try:
            envs.step([0, 0])
        except KeyboardInterrupt:
            print(envs.reset()[0].tolist())
    """)
    output, errors = script.communicate()
    assert output == "[[0.0], [0.0]]\n" and "env 1" in errors.lower()


def test_slurms_page_cache_in_a_group_below_counts_as_free(tmp_path):
    files = {"limit_in_bytes": "1000", "usage_in_bytes": "990", "stat": "inactive_file 0\ntotal_inactive_file 700"}
    (group := tmp_path / "sys/fs/cgroup/memory/job").mkdir(parents=True)
    for name, text in files.items():
        (group / f"memory.{name}").write_text(text)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("5:memory:/job/step")
    assert usable_memory(tmp_path) == 710


@linux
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


@linux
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
@linux
def test_cgroup_limits(tmp_path, files):
    assert usable_cpus(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 50 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cpus(tmp_path), usable_memory(tmp_path)) == (1, 4096)
