"""A log holds the episodes that the caller saw, whatever the wrappers, restores, restarts and second starts."""

import json
import os
import pickle
import random
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envkit
from envkit import LogError, load_results
from envkit import wrappers as w
from envkit.logs import plot_results, relay, same_start
from envkit.logs.writer import LogWriter
from envkit.reports import make_report
from envkit.vec import VecMonitor


class Walk(gymnasium.Env):
    """Pays at random, says so in its info, and ends at random. Action 2 raises."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, chance=0.2, pay=None):
        self.chance, self.pay = chance, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if action == 2:
            raise RuntimeError("The simulator broke.")
        pay = self.pay or int(self.np_random.integers(1, 100))
        return np.zeros(1, np.float32), pay, bool(self.np_random.random() < self.chance), False, {"pay": pay}


class Changes(gymnasium.Wrapper):
    """Adds or hides terminations, by the step's pay."""

    def __init__(self, env, hides):
        super().__init__(env)
        self.hides = hides

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        chosen = info["pay"] % 4 == self.hides
        return observation, reward, terminated and not chosen if self.hides else terminated or chosen, truncated, info


class DropsReport(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"pay": info["pay"]}


WRAPPERS = [
    partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3),
    partial(w.TimeLimit, max_episode_steps=5),
    partial(Changes, hides=False),
    partial(Changes, hides=True),
    partial(w.ScaleReward, scale=0.5),
    partial(w.DelayedReward, delay=2),
    partial(w.StepPenalty, penalty=7),
    w.ClipReward,
    DropsReport,
]


def rows(path, source=None):
    table = load_results(path)
    return [tuple(row) for row in table[table["source"] == source if source else slice(None)][["r", "l"]].values]


def play(envs, steps):
    for _ in range(steps):
        envs.step(np.zeros(envs.num_envs, int))


def score(folder):
    report = make_report(folder)
    ((task,),) = (method["tasks"].values() for method in report.to_dict()["methods"].values())
    return task["score"], " ".join(report.notes)


@pytest.mark.filterwarnings("ignore:Restarting", "ignore:.*unreachable")
@pytest.mark.parametrize("seed", range(24))
def test_the_log_equals_what_the_caller_saw(tmp_path, seed):
    rng, n = random.Random(seed), 2
    mode, wrappers = rng.choice(["same_step", "next_step"]), rng.sample(WRAPPERS, rng.randrange(4))
    options = {"backend": "subproc", "workers": 2} if seed % 12 == 0 else {"backend": "dummy"}

    def build():
        return envkit.make_vec(
            Walk, n, seed, tmp_path, wrappers=wrappers, autoreset=mode, on_error="restart", **options
        )

    envs, saved, ever = build(), [], []
    envs.reset()
    seen, under_way = [[] for _ in range(n)], [[] for _ in range(n)]
    for move in rng.choices(["step", "crash", "reset", "save", "restore", "resume"], [80, 2, 2, 6, 7, 2], k=200):
        if move in ("step", "crash"):
            actions = np.array([2 * (move == "crash"), 0])
            _, _, terminated, truncated, infos = envs.step(actions)
            ended = []
            for i in range(n):
                last = infos["final_info"] if mode == "same_step" and (terminated | truncated)[i] else infos
                if envs.restarts is not None and envs.restarts.restarted[i]:
                    under_way[i] = []
                elif "pay" in last and last["_pay"][i]:
                    under_way[i].append(last["pay"][i])
                    if terminated[i] or truncated[i]:
                        ended.append((i, sum(under_way[i]), len(under_way[i])))
                        seen[i].append(ended[-1][1:])
                        under_way[i] = []
            assert envkit.finished_episodes(infos) == ended
            ever += [episode[1:] for episode in ended]
        elif move == "reset":
            envs.reset()
            under_way = [[] for _ in range(n)]
        elif move == "save":
            saved.append(pickle.dumps((envkit.snapshot(envs), seen, under_way)))
        elif saved:
            if move == "resume":
                envs.close()
                envs = build()
            state, seen, under_way = pickle.loads(rng.choice(saved))
            envkit.restore(envs, state)
    envs.close()
    assert [rows(tmp_path, f"{i}.monitor.csv") for i in range(n)] == seen
    assert "start" not in load_results(tmp_path)
    assert {row for path in tmp_path.glob("*.csv") for row in rows(path)} == set(ever) != set()


def test_other_libraries_read_a_folder_that_was_rewound_and_started_again(tmp_path):
    from stable_baselines3.common.monitor import load_results as theirs

    for pay in (1, 2):
        with envkit.make_vec(Walk, 1, 0, tmp_path, env_kwargs={"chance": 1, "pay": pay}, backend="dummy") as envs:
            envs.reset()
            play(envs, 2)
            state = envkit.snapshot(envs)
            play(envs, 3)
            envkit.restore(envs, state)
    assert theirs(str(tmp_path))["r"].tolist() == [1, 1, 2, 2]
    assert load_results(tmp_path)["start"].tolist() == [0, 0, 1, 1]
    assert rows(tmp_path / "0.monitor.undone.csv") == [(1, 1)] * 3 + [(2, 1)] * 3


def one_step_env(folder, pay=1, **options):
    env = envkit.make_env(Walk, seed=0, log_dir=folder, env_kwargs={"chance": 1, "pay": pay}, **options)
    env.reset()
    return env


def episodes(env, count):
    for _ in range(count):
        env.step(0)
        env.reset()


def test_search_adds_nothing_to_the_log_and_going_back_and_forth_adds_nothing_at_all(tmp_path):
    env = one_step_env(tmp_path)
    root = envkit.snapshot(env)
    envkit.restore(env, root)
    assert os.listdir(tmp_path) == ["0.monitor.csv"]
    episodes(env, 3)
    leaf, sizes = envkit.snapshot(env), []
    for _ in range(5):
        envkit.restore(env, root)
        assert rows(tmp_path) == []
        envkit.restore(env, leaf)
        sizes.append({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert len(rows(tmp_path)) == 3 and sizes == sizes[:1] * 5


def test_restores_that_choose_a_start_keep_the_rows(tmp_path):
    env = one_step_env(tmp_path / "a")
    state = envkit.snapshot(env)
    episodes(w.SnapshotStart(env, [(state, np.zeros(1, np.float32))]), 3)
    with same_start():
        envkit.restore(env, state)
    assert len(rows(tmp_path / "a")) == 3

    class Returns(gymnasium.Wrapper):
        state = None

        def reset(self, **arguments):
            result = self.env.reset(**arguments)
            self.state = self.state or envkit.snapshot(self.env)
            envkit.restore(self.env, self.state)
            return result

    episodes(one_step_env(tmp_path / "b", wrappers=[Returns]), 3)
    assert len(rows(tmp_path / "b")) == 3


def test_a_snapshot_of_another_log_or_of_an_edited_one_changes_nothing(tmp_path):
    first, second = one_step_env(tmp_path / "a"), one_step_env(tmp_path / "b")
    episodes(first, 1)
    state = envkit.snapshot(first)
    for env in (first, second):
        episodes(env, 2)
    envkit.restore(second, state)
    assert len(rows(tmp_path / "b")) == 2
    log = tmp_path / "a/0.monitor.csv"
    log.write_bytes(log.read_bytes().replace(b"\n1.0,", b"\n5.0,", 1))
    with pytest.warns(UserWarning, match="was edited"):
        envkit.restore(one_step_env(tmp_path / "a"), state)
    assert rows(log) == [(5, 1), (1, 1), (1, 1)]


@pytest.mark.parametrize(("kind", "kept"), [("position", 2), ("size", 2), ("none", 5)])
def test_a_run_resumes_without_a_snapshot(tmp_path, kind, kept):
    env = one_step_env(tmp_path)
    episodes(env, 2)
    position = json.loads(json.dumps(env.get_wrapper_attr("log_position")()))
    position = {"position": position, "size": (tmp_path / "0.monitor.csv").stat().st_size}.get(kind)
    episodes(env, 3)
    one_step_env(tmp_path)  # An attempt that dies before it resumes.
    env = one_step_env(tmp_path, pay=2)
    env.get_wrapper_attr("rewind_log")(position)
    episodes(env, 1)
    assert rows(tmp_path) == [(1, 1)] * kept + [(2, 1)] and "start" not in load_results(tmp_path)


def test_a_vector_monitor_is_rewound(tmp_path):
    with VecMonitor(envkit.make_vec(Walk, 2, 0, monitor=False, backend="dummy"), tmp_path) as envs:
        envs.reset()
        play(envs, 10)
        state = envkit.snapshot(envs)
        play(envs, 10)
        once = rows(tmp_path)
        envkit.restore(envs, state)
        assert len(rows(tmp_path)) < len(once)
        play(envs, 10)
    assert rows(tmp_path) == once


@pytest.mark.parametrize("sizes", [(2, 2), (3, 1), (1, 3), (3, 2, 1), (1, 3, 2)])
def test_a_report_scores_the_last_start_and_a_plot_marks_each(tmp_path, sizes):
    for pay, n in enumerate(sizes, 1):
        with envkit.make_vec(Walk, n, 0, tmp_path, env_kwargs={"chance": 1, "pay": pay}, backend="dummy") as envs:
            envs.reset()
            play(envs, 4)
    one_step_env(tmp_path)  # A start without an episode is none.
    found, notes = score(tmp_path)
    assert found == len(sizes) and f"({4 * sum(sizes[:-1])} earlier episodes)" in notes
    *marks, curve = plot_results(tmp_path, window=50).axes[0].lines
    assert [mark.get_xdata()[0] for mark in marks] == [4 * sum(sizes[:i]) + 1 for i in range(1, len(sizes))]
    assert set(curve.get_ydata()) == set(range(1, len(sizes) + 1))


def test_a_second_run_of_stable_baselines3_with_fewer_envs_is_kept_apart(tmp_path):
    from stable_baselines3.common.env_util import make_vec_env

    for pay, n in ((1, 3), (5, 2)):
        envs = make_vec_env(partial(Walk, 1, pay), n, monitor_dir=str(tmp_path))
        envs.reset()
        play(envs, 4)
        envs.close()
    found, notes = score(tmp_path)
    assert found == 5 and "(4 earlier episodes)" in notes


def test_a_second_start_with_other_columns_is_kept_apart(tmp_path):
    episodes(one_step_env(tmp_path), 2)
    with pytest.warns(UserWarning, match=r"0-2\.monitor\.csv"):
        episodes(one_step_env(tmp_path, pay=5, info_keywords=["pay"]), 2)
    assert score(tmp_path)[0] == 5


def test_logs_on_another_machine_are_written_and_rewound_by_the_caller(tmp_path):
    def worker():
        relay.divert(sent.append)
        try:
            return LogWriter(tmp_path / "0", "Walk-v0", ["goal"])
        finally:
            relay.divert(None)

    def deliver(receiver):
        while sent:
            receiver.apply(pickle.loads(pickle.dumps(sent.pop(0))))

    sent, receiver = [], relay.Receiver()
    worker().write(1, 1, {"goal": np.float32(0.5)})
    restarted = worker()
    position = restarted.position()
    restarted.write(2, 1, {"goal": np.int64(2)})
    assert not os.listdir(tmp_path)
    deliver(receiver)
    assert load_results(tmp_path)[["r", "goal"]].values.tolist() == [[1, 0.5], [2, 2]]
    resumed = worker()
    resumed.rewind(position)
    resumed.write(3, 1, {"goal": 0})
    deliver(relay.Receiver())
    assert rows(tmp_path) == [(1, 1), (3, 1)] and "start" not in load_results(tmp_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("backend", ["dummy", "subproc"])
def test_a_full_disk_is_a_log_error(tmp_path, backend, on_error):
    with envkit.make_vec(Walk, 1, 0, tmp_path, env_kwargs={"chance": 1}, backend=backend, on_error=on_error) as envs:
        envs.reset()
        (log := tmp_path / "0.monitor.csv").unlink()
        log.symlink_to("/dev/full")
        with warnings.catch_warnings(), pytest.raises(LogError, match="No space left") as caught:
            warnings.simplefilter("error")
            play(envs, 1)
    assert caught.value.filename == str(log.parent.resolve() / log.name)
