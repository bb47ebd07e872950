"""With no cluster, envkit starts one. Run by test_clusters.py."""

import os
import signal
import sys
import tempfile
import time
from functools import partial

import cloudpickle
import gymnasium
import psutil
import pytest
import ray

import envkit
from envkit.testing.envs import Count
from envkit.vec import VecEnv
from tests.ray.namespace import refuse_to_run_outside
from tests.vec.envs import Faulty

refuse_to_run_outside()
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # So that no worker imports this module.


def others():
    """The live processes of this PID namespace, besides this one and its parent."""
    found = psutil.process_iter(["status", "cmdline"])
    return [p.info for p in found if p.pid not in (os.getpid(), os.getppid()) and p.info["status"] != "zombie"]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def parent(env):
    return os.getppid()


def test_bad_input_starts_nothing():
    with pytest.raises(ValueError, match="timeout"):
        envkit.make_vec("CartPole-v1", backend="ray", ray_options={"num_cpus": 1}, timeout=-1)
    with tempfile.TemporaryFile() as file, pytest.raises(TypeError, match="cannot be pickled"):
        VecEnv([partial(Count, file)], workers=1, backend="ray")
    assert not ray.is_initialized()


def test_the_last_to_close_stops_the_cluster_and_leaves_nothing(tmp_path, monkeypatch):
    class OnlyHere(Count):
        pass

    spools = tmp_path / "spools"
    spools.mkdir()
    monkeypatch.setenv("TMPDIR", str(spools))
    gymnasium.register("OnlyHere-v0", OnlyHere, kwargs={"length": 2})
    first = envkit.make_vec("OnlyHere-v0", 1, log_dir=tmp_path, backend="ray")
    # It asks for the id in the actor. With no dashboard, Ray has no address for one.
    second = VecEnv([lambda: gymnasium.make("OnlyHere-v0")], backend="ray", timeout=2)
    assert not ray._private.worker.global_worker.node.webui_url
    assert first.apply(lambda env: os.environ["RAY_USAGE_STATS_ENABLED"]) == ("0",)

    first.reset()
    first.step([0])
    first.step_async([0])  # Nobody reads the result, but the episode did finish.
    first.close()
    assert envkit.load_results(tmp_path)["l"].tolist() == [2]

    second.reset()
    assert second.step([0])[0].tolist() == [[1]]
    os.kill(second.apply(parent)[0], signal.SIGSTOP)  # A frozen actor cannot say that its env is stuck.
    with pytest.raises(envkit.EnvTimeout):
        second.step([0])

    here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    stuck = VecEnv([partial(Faulty, "hang with the GIL", 1)], backend="ray", ray_options=here)
    second.close()
    stuck.reset()
    stuck.step_async([0])
    stuck.close()
    assert not ray.is_initialized()
    assert wait_until(lambda: not others()), others()
    assert not list(spools.glob("envkit-*"))
