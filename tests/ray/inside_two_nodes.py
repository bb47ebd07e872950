"""A user's cluster of two nodes, joined by a veth pair. Run by test_clusters.py, in this order.

The far node has network, PID and mount namespaces of its own, and cannot see the caller's log folder.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import psutil
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import envkit
from envkit.testing.envs import Count
from envkit.vec.ray.cluster import Cluster
from tests.ray.namespace import refuse_to_run_outside, unshare
from tests.vec.same import assert_same

refuse_to_run_outside()
for pickler in (cloudpickle, ray.cloudpickle):  # So that no worker imports this module.
    pickler.register_pickle_by_value(sys.modules[__name__])

NEAR, FAR = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{NEAR}:6379"
RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--object-store-memory=100000000"]
# Ray's defaults take about a minute to give up on a silent node.
HEALTH = {"initial_delay_ms": "0", "period_ms": "1000", "timeout_ms": "3000", "failure_threshold": "3"}
FAR_SCRIPT = f"""set -e
mount -t tmpfs hidden "$0"; echo ready; read go
ip address add {FAR}/24 dev far; ip link set far up
exec "$@" >&2
"""
ON_FAR = {"num_cpus": 0, "resources": {"far": 1}}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class TwoNodes:
    """The near node has two CPUs, and the far one has one, and the resource "far"."""

    def __init__(self, hidden):
        self.hidden = hidden
        far_options = [f"--address={ADDRESS}", f"--node-ip-address={FAR}", "--num-cpus=1", '--resources={"far": 4}']
        self.far = subprocess.Popen(
            [*unshare(), "sh", "-c", FAR_SCRIPT, hidden, *RAY_START, *far_options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.far.stdout.readline() == b"ready\n"
        ip(f"link add near type veth peer name far netns {self.far.pid}")
        ip(f"address add {NEAR}/24 dev near")
        ip("link set near up")
        self.near = subprocess.Popen(
            [*RAY_START, "--head", f"--node-ip-address={NEAR}", "--num-cpus=2", "--include-dashboard=false"],
            env={**os.environ, **{f"RAY_health_check_{name}": value for name, value in HEALTH.items()}},
        )
        while not Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").exists():
            assert self.near.poll() is None
            time.sleep(0.1)
        self.far.stdin.write(b"go\n")
        self.far.stdin.flush()

    def cut_the_power(self):
        """The link goes first, so that no socket hears of it."""
        ip("link set near down")
        self.far.kill()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    nodes = TwoNodes(tmp_path_factory.mktemp("hidden"))
    yield nodes
    ray.shutdown()
    for node in (nodes.far, nodes.near):  # The rest end with the PID namespace.
        node.kill()
        node.wait()


@pytest.fixture
def joined(nodes):
    """As a user who has called `ray.init`."""
    if not ray.is_initialized():
        ray.init(ADDRESS)
    while len(ray.nodes()) < 2:
        assert nodes.far.poll() is None
        time.sleep(0.1)
    yield nodes
    assert ray.is_initialized()


def node(env):
    return "far" if "far" in psutil.net_if_addrs() else "near"


def rows(folder):
    """Each log's name, env id and lines, without the times."""
    found = {}
    for path in folder.glob("*.monitor.csv"):
        header, *lines = path.read_text().splitlines()
        found[path.name] = header.partition('"env_id"')[2], [line.rpartition(",")[0] for line in lines]
    return found


class DropsInfos(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}


def test_it_joins_by_ray_address_and_leaves_the_cluster_up(nodes, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ADDRESS)
    folder = nodes.hidden / "pool"
    with envkit.make_pool(Count, 2, 2, log_dir=folder, backend="ray", workers=1, ray_options=ON_FAR) as pool:
        assert pool.apply(node) == ("far", "far")
        pool.async_reset()
        for _ in range(3):
            pool.send([0, 0], pool.recv()[4]["env_id"])
        assert pool.recv()[2].all()
        assert envkit.load_results(folder)["l"].tolist() == [3, 3]

        (folder / "1.monitor.csv").unlink()
        (folder / "1.monitor.csv").mkdir()
        with pytest.raises(envkit.LogError, match=r"1\.monitor\.csv"):
            for _ in range(3):
                pool.send([0, 0], [0, 1])
                pool.recv()
    assert not ray.is_initialized()
    assert nodes.near.poll() is None and nodes.far.poll() is None


def test_too_few_resources(joined):
    options = {"num_gpus": 1, "start_timeout": 1}
    with pytest.raises(envkit.EnvError, match=r"envs 0 to 1 within 1 s.*1 GPU \(0 of the cluster's 0 free\)"):
        envkit.make_vec(Count, 2, backend="ray", ray_options=options)


@pytest.mark.parametrize(
    ("options", "workers"),
    [({}, 3), ({"num_cpus": 0.5}, 6), ({"num_cpus": 1.5}, 1), ({"num_cpus": 0}, 3), (ON_FAR, 1), ({"num_gpus": 1}, 1)],
)
def test_the_default_is_the_workers_that_fit(joined, options, workers):
    assert Cluster(options).capacity() == workers


def has_members(group, count):
    """Ray gives each bundle 1000 of a resource of which every member takes 0.001. Its count lags."""
    for _ in range(600):
        free = ray.available_resources()[f"bundle_group_{group.id.hex()}"]
        if round((1000 * group.bundle_count - free) / 0.001) == count:
            return True
        time.sleep(0.05)
    return False


def test_a_tune_trial_shares_its_only_bundle_with_two_vector_envs(joined, tmp_path):
    from ray import tune

    def trial(config):
        with envkit.make_vec(Count, 4, backend="ray") as envs, envkit.make_vec(Count, backend="ray") as evaluation:
            for each in (envs, evaluation):
                each.reset()
                assert each.step([0] * each.num_envs)[1].all()
            assert has_members(ray.util.get_current_placement_group(), 1 + 3)
            assert envs.apply(node) + evaluation.apply(node) == ("near",) * 5
            return {"workers": envs.workers}

    tuner = tune.Tuner(tune.with_resources(trial, {"cpu": 2}), run_config=tune.RunConfig(storage_path=str(tmp_path)))
    (result,) = tuner.fit()
    assert result.error is None and result.metrics["workers"] == 2


def test_a_placement_group_given_as_the_strategy(joined):
    group = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}, {"CPU": 1, "far": 2}])

    def inside(index=-1, **options):
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index), **options}

    def capacity(*index, **options):
        return Cluster(inside(*index, **options)).capacity()

    try:
        assert group.wait(60)
        assert (capacity(), capacity(1), capacity(num_cpus=0.5), capacity(2, num_cpus=0.25)) == (3, 1, 6, 4)
        assert capacity(num_cpus=0.25, resources={"far": 1}) == 2

        learner = ray.remote(type("Learner", (), {})).options(num_cpus=1, **inside(0)).remote()
        ray.get(learner.__ray_ready__.remote())
        assert has_members(group, 1)
        with envkit.make_vec(Count, 4, backend="ray", ray_options=inside()) as envs:
            assert envs.apply(node) == ("near", "near", "far", "far")
            assert has_members(group, 1 + 2)
            assert capacity() == capacity(num_cpus=1) == 2
        with pytest.raises(envkit.EnvError, match=r"1 CPU \(0 of the placement group's 1 free\)"):
            envkit.make_vec(Count, backend="ray", ray_options=inside(0, num_cpus=1, start_timeout=0.5))
    finally:
        ray.util.remove_placement_group(group)


def test_games_that_end_inside_a_reset_are_logged(joined):
    class EndsInReset(Count):
        """Keeps its own totals, as the Atari protocols do."""

        current_game, finished_game = (0.0, 0), (7.5, 9)

    folder = joined.hidden / "reset"
    with envkit.make_vec(EndsInReset, log_dir=folder, start_rank=4, backend="ray", ray_options=ON_FAR) as envs:
        envs.reset()
        assert rows(folder)["4.monitor.csv"][1] == ["r,l", "7.5,9"]

        os.kill(next(p.pid for p in psutil.process_iter() if p.name().startswith("ray::EnvShard")), signal.SIGKILL)
        with pytest.raises(envkit.EnvError, match=r"lost with its Ray actor or node.*env 0"):
            envs.step([0])


@pytest.mark.filterwarnings("ignore:Restarting")
def test_breakout_on_both_nodes_and_losing_one(joined, tmp_path):
    folder = joined.hidden / "breakout"
    common = {"n": 4, "seed": 0, "max_episode_steps": 20, "wrappers": [DropsInfos], "workers": 2}
    envs = envkit.make_vec("ALE/Breakout-v5", log_dir=folder, backend="ray", on_error="restart", **common)
    twin = envkit.make_vec("ALE/Breakout-v5", log_dir=tmp_path, backend="dummy", **common)
    raising = envkit.make_vec(Count, backend="ray", ray_options=ON_FAR)
    homeless = envkit.make_vec(Count, backend="ray", ray_options=ON_FAR, on_error="restart")
    homeless._supervisor.backend.cluster.start_timeout = 2  # Too short for the first start, on a busy machine.
    with envs, twin, raising, homeless:
        far = np.array(envs.apply(node)) == "far"
        assert far.sum() == 2
        assert_same(envs.reset(), twin.reset())
        for _ in range(50):
            actions = twin.action_space.sample()
            (*ours, infos), (*theirs, twin_infos) = envs.step(actions), twin.step(actions)
            assert_same([*ours, infos.get("final_obs")], [*theirs, twin_infos.get("final_obs")])
            assert envkit.finished_episodes(infos) == envkit.finished_episodes(twin_infos)
        assert rows(folder) == rows(tmp_path) and all(len(lines) == 3 for _, lines in rows(folder).values())
        # On the far node the folder is an empty disk, and stays so.
        assert envs.apply(lambda env: os.listdir(folder.parent), np.flatnonzero(far)) == ([], [])

        for source, target in ((envs, twin), (twin, envs)):
            state = envkit.snapshot(source)
            expected = [source.step(actions)[:4] for _ in range(8)]
            target.reset(seed=1)
            envkit.restore(target, state)
            assert_same([target.step(actions)[:4] for _ in range(8)], expected)
        before = rows(folder)

        raising.reset()
        homeless.reset()
        joined.cut_the_power()

        observations, _, _, truncated, infos = envs.step(actions)
        assert infos["restarted"].tolist() == truncated.tolist() == far.tolist()
        assert_same(observations[~far], twin.step(actions)[0][~far])
        assert rows(folder) == before
        assert envs.apply(node) == ("near",) * 4
        for _ in range(20):
            envs.step(actions)
        assert [len(lines) for _, lines in rows(folder).values()] == [5] * 4

        with pytest.raises(envkit.EnvError, match="Env 0 failed: its worker was lost with its Ray actor or node"):
            raising.step([0])
        with pytest.raises(envkit.EnvError, match=r"within 2 s.*1 far \(0 of the cluster's 0 free\)"):
            homeless.step([0])


def test_ray_shutdown_under_open_envs_starts_no_new_cluster(nodes):
    with envkit.make_vec(Count, backend="ray", on_error="restart") as envs:
        envs.reset()
        ray.shutdown()
        with pytest.warns(RuntimeWarning), pytest.raises(envkit.EnvError, match=r"ray\.shutdown"):
            while True:
                envs.step([0])
    assert not ray.is_initialized()
