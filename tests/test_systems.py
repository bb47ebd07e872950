"""What must hold on every operating system and with every version of a library. .ci/wine runs this on Windows."""

import contextlib
import hashlib
import os
import pickle
import platform
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest

import envkit

# Taken on Linux, with Gymnasium 1.4, ale-py 0.12.1, NumPy 2.4 and OpenCV 5.1.
DIGESTS = {
    "deepmind": "2793a79c4f8936ea",
    "gymnasium": "446eccb9d05aede6",
    "machado": "b459e6d5fcceef16",
    "ram": "41dd3b04c5fe0d41",
    "dopamine": "57666b341262b118",
}


def digest(envs, steps):
    seen = hashlib.sha256()
    for actions in np.random.default_rng(0).integers(4, size=(steps, envs.num_envs)):
        *arrays, infos = envs.step(actions)
        seen.update(b"".join(array.tobytes() for array in arrays))
        seen.update(repr([(e.index, float(e.r), int(e.l)) for e in envkit.finished_episodes(infos)]).encode())
    return seen.hexdigest()[:16]


def play(protocol, backend):
    with envkit.make_vec("Breakout", 2, seed=0, atari=protocol, backend=backend) as envs:
        envs.reset()
        return digest(envs, 450)  # Long enough for several games, and so for restored starts.


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="OpenCV may round otherwise here.")
@pytest.mark.filterwarnings("error:Atari runs on the slower")
@pytest.mark.parametrize("protocol", DIGESTS)
def test_the_bits_are_those_of_linux(protocol):
    assert play(protocol, {"deepmind": "auto", "machado": "subproc"}.get(protocol, "dummy")) == DIGESTS[protocol]


def test_the_main_job_runs_from_the_command_line(tmp_path):
    command = [sys.executable, "-m", "envkit", "run", "Breakout", "-n", "4", "--steps", "200"]
    run = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "steps/s" in run.stdout


def test_a_snapshot_from_workers_replays_in_the_caller():
    with envkit.make_vec("ALE/Breakout-v5", 2, seed=0, backend="subproc") as envs:
        envs.reset()
        digest(envs, 30)
        state, expected = pickle.dumps(envkit.snapshot(envs)), digest(envs, 60)
    with envkit.make_vec("ALE/Breakout-v5", 2, backend="dummy") as envs:
        envkit.restore(envs, pickle.loads(state))
        assert digest(envs, 60) == expected


class Shell(gymnasium.Env):
    """Lasts three steps. Action 1 hangs."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        time.sleep(1000 * int(action))
        return self.steps, 0.5, self.steps == 3, False, {}

    def pid(self):
        return os.getpid()

    def start_simulator(self):
        command = [sys.executable, "-c", "import time; time.sleep(1000)"]
        self.simulator = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        return self.simulator.pid


def shells(**options):
    envs = envkit.make_vec(Shell, 2, backend="subproc", workers=2, **options)
    envs.reset()
    return envs


def test_a_killed_worker_is_named():
    with shells() as envs:
        psutil.Process(envs.call("pid")[1]).kill()
        with pytest.raises(envkit.EnvError) as caught:
            envs.step([0, 0])
    assert caught.value.index == 1


@pytest.mark.filterwarnings("ignore:.*restart")
def test_a_killed_worker_is_restarted_and_its_log_goes_on(tmp_path):
    with shells(on_error="restart", log_dir=tmp_path / "läufe 1") as envs:
        for _ in range(3):
            envs.step([0, 0])
        assert len(envkit.load_results(tmp_path / "läufe 1")) == 2  # While the workers have the files open.
        psutil.Process(envs.call("pid")[1]).kill()
        assert envs.step([0, 0])[3].tolist() == [False, True]
        for _ in range(3):
            envs.step([0, 0])
    assert envkit.load_results(tmp_path / "läufe 1")[["r", "l"]].to_numpy().tolist() == [[1.5, 3]] * 4


def test_a_stuck_env_times_out():
    with shells(timeout=2) as envs, pytest.raises(envkit.EnvTimeout) as caught:
        envs.step([0, 1])
    assert caught.value.index == 1 and "test_systems.py" in str(caught.value)


def assert_they_end(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_close_ends_the_workers_and_their_children():
    with shells() as envs:
        processes = [psutil.Process(pid) for pid in (*envs.call("pid"), *envs.call("start_simulator"))]
    assert_they_end(processes)


CALLER = """if True:
    import os, envkit
    with envkit.make_vec("CartPole-v1", 1, backend="subproc") as envs:
        envs.apply(lambda env: os.write(1, b"%d\\n" % os.getpid()) + sum(range(10**18)))  # That keeps the GIL.
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="There, a worker needs the GIL to notice.")
def test_a_stuck_worker_ends_when_the_caller_is_killed():
    with subprocess.Popen([sys.executable, "-c", CALLER], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
    try:
        assert_they_end([worker])
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


def test_a_pool_returns_every_env():
    with envkit.make_pool(Shell, 4, batch_size=2) as pool:
        pool.async_reset()
        seen = set()
        while len(seen) < 4:
            ids = pool.recv()[-1]["env_id"]
            seen.update(ids.tolist())
            pool.send(np.zeros(2, int), ids)
    assert seen == {0, 1, 2, 3}


def test_statistics_are_saved_over_an_open_file_or_windows_keeps_the_old_one(tmp_path):
    with envkit.make_vec("CartPole-v1", 2, seed=0, normalize=True, backend="dummy") as envs:
        envs.reset()
        envs.save(path := tmp_path / "statistics.npz")
        before = path.read_bytes()
        envs.step([0, 1])
        refused = sys.platform == "win32"
        with np.load(path), pytest.raises(PermissionError, match="statistics") if refused else contextlib.nullcontext():
            envs.save(path)
    assert (path.read_bytes() == before) == refused
    envkit.vec.VecNormalize.load(path, envkit.make_vec("CartPole-v1", 1)).close()
