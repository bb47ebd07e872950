import json
import shutil

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.atari import ATARI_5, human_normalized
from envkit.logs import aggregate
from envkit.reports import make_report
from tests.reports.trees import write_run, write_tree

SCORES = {"ppo/Breakout": [10, 40, 70], "ppo/Pong": [-5, 0, 20], "dqn/Breakout": [2, 3, 7], "dqn/Pong": [1, 2, 6]}


def runs_of(report):
    methods = report.to_dict()["methods"]
    return {(m, t): len(task["runs"]) for m, method in methods.items() for t, task in method["tasks"].items()}


def test_atari_scores_are_human_normalised_and_aggregated(tmp_path):
    report = make_report(write_tree(tmp_path, SCORES), last=10)
    assert report.notes == []
    for name, method in report.to_dict()["methods"].items():
        table = np.array([human_normalized(game, SCORES[f"{name}/{game}"]) for game in ("Breakout", "Pong")]).T
        assert report.aggregates[name] == aggregate(table)
        assert method["iqm"] == list(aggregate(table)["iqm"])
    breakout = report.to_dict()["methods"]["ppo"]["tasks"]["breakout"]
    assert [breakout[key] for key in ("score", "std", "normalized")] == pytest.approx([40, 30, 38.3 / 28.8])


def test_the_last_episodes_are_taken_in_time_over_all_logs(tmp_path):
    write_run(tmp_path / "ppo", [0, 0, 4], "Maze-v0", rank=0)
    write_run(tmp_path / "ppo", [0, 2, 9], "Maze-v0", rank=1)
    assert make_report(tmp_path, last=3).to_dict()["methods"]["ppo"]["tasks"]["Maze-v0"]["score"] == 5


@pytest.mark.parametrize("named", [True, False], ids=["env ids", "no env ids"])
@pytest.mark.parametrize(
    "layout",
    [
        "{method}/{game}/{seed}",
        "{method}/{lower}/seed{seed}/logs",
        "{game}/{method}/s{seed}",
        "{method}/{game}NoFrameskip-v4/2024-01-0{seed}_10-00-00",
        "{method}/{game}/3fa85f6{seed}",
        "{method}/{game}/{method}_{seed}",
    ],
)
def test_usual_layouts(tmp_path, layout, named):
    for method in ("ppo", "dqn"):
        for game, lower in (("Pong", "pong"), ("MsPacman", "ms_pacman")):
            for seed in (1, 2):
                folder = tmp_path / layout.format(method=method, game=game, lower=lower, seed=seed)
                write_run(folder, [1], f"{game}NoFrameskip-v4" if named else "None")
    assert runs_of(make_report(tmp_path)) == {(m, g): 2 for m in ("dqn", "ppo") for g in ("ms_pacman", "pong")}


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ({"ppo/Pong-v4_1": "Pong-v4", "ppo/Pong-v4_2": "Pong-v4"}, {("ppo", "pong"): 2}),
        (dict.fromkeys(["ppo_pong_0", "ppo_pong_1", "a-Pong-s1"], "Pong-v4"), {("ppo", "pong"): 2, ("a", "pong"): 1}),
        (dict.fromkeys(["M-v0__a__1__1700000000", "M-v0__a__2__1700000009"], "M-v0"), {("a", "M-v0"): 2}),
        (
            {"a=1,env=Maze,seed=1": "Maze-v0", "a=2,env=Maze,seed=1": "Maze-v0"},
            {(f"a={a}", "Maze-v0"): 1 for a in "12"},
        ),
        ({"a/M-v0/lr_1": "M-v0", "a/M-v0/lr_2": "M-v0"}, {("lr_1", "M-v0"): 1, ("lr_2", "M-v0"): 1}),
        ({"s4/Pong/0": "Pong-v4", "s5/Pong/0": "Pong-v4"}, {("s4", "pong"): 1, ("s5", "pong"): 1}),
        ({"a/lr-1/0": "M-v0", "a/lr-2/0": "M-v0"}, {("lr-1", "M-v0"): 1, ("lr-2", "M-v0"): 1}),
        ({"a/easy/0": "M-v0", "a/hard/0": "M-v1"}, {("a", "M-v0"): 1, ("a", "M-v1"): 1}),
        ({"a/maze/0": None, "a/walk/0": None, "a/walk/1": None}, {("a", "maze"): 1, ("a", "walk"): 2}),
        ({"a/Breakout/0": "MinAtar/Breakout-v1"}, {("a", "MinAtar/Breakout-v1"): 1}),
        ({"a/Pong/0": "Pong-v4", "a/Pong/1": "ALE/Pong-v5"}, {("a", "Pong-v4"): 1, ("a", "ALE/Pong-v5"): 1}),
    ],
)
def test_methods_and_tasks_are_told_apart(tmp_path, runs, expected):
    for folder, env_id in runs.items():
        write_run(tmp_path / folder, [1], env_id)
    assert runs_of(make_report(tmp_path)) == expected


@pytest.mark.parametrize(("paths", "runs"), [(["ppo"], 6), (["ppo/Pong"], 3), (["ppo/Pong/0"], 1), (["ppo"] * 2, 6)])
def test_a_part_of_the_tree_keeps_its_method_name(tmp_path, paths, runs):
    write_tree(tmp_path, SCORES)
    found = runs_of(make_report([tmp_path / path for path in paths]))
    assert ({method for method, _ in found}, sum(found.values())) == ({"ppo"}, runs)


def test_a_missing_game_is_stated_and_left_out_for_everyone(tmp_path):
    report = make_report(write_tree(tmp_path, {**SCORES, "dqn/Pong": []}), last=10)
    assert report.notes[0] == "dqn is missing 1 task: pong." and "1 of 2 tasks" in report.notes[1]
    assert report.aggregates["ppo"]["mean"][0] == pytest.approx(human_normalized("breakout", 40))
    assert report.to_dict()["methods"]["dqn"]["missing"] == ["pong"]


def test_a_game_of_the_suite_that_nobody_has(tmp_path):
    report = make_report(write_tree(tmp_path, {f"a/{game}": [1, 2] for game in ATARI_5[:-1]}), last=10)
    assert report.notes == ["Every method is missing these games of Atari-5: qbert."]


def test_unequal_and_single_seeds(tmp_path):
    scores = {**SCORES, "ppo/Pong": [14.6], "dqn/Pong": [1], "dqn/Breakout": [2]}
    report = make_report(write_tree(tmp_path, scores), last=10)
    for text in ("dqn has a single seed,", "ppo has unequal numbers of seeds: 1 on pong", "single seed on pong"):
        assert text in str(report)
    assert report.to_dict()["methods"]["dqn"]["iqm"][1:] == [None, None]
    value, low, high = report.aggregates["ppo"]["mean"]
    assert [value, low, high] == pytest.approx([(human_normalized("breakout", s) + 1) / 2 for s in (40, 10, 70)])


def test_unfinished_runs(tmp_path):
    write_tree(tmp_path, SCORES)
    write_run(tmp_path / "ppo/Pong/0", [-21] * 4, "ALE/Pong-v5")
    (tmp_path / "ppo/Pong/1/0.monitor.csv").write_text("")
    (tmp_path / "dqn/Pong/0/run.json").write_text(json.dumps({"steps": 5000, "versions": {"envkit": "1"}}))
    with (tmp_path / "dqn/Pong/1/0.monitor.csv").open("a") as log:
        log.write("17.0,1")
    report = make_report(tmp_path, last=10)
    for text in ("40 steps against 200", "against 5,000 planned", "torn row", "no finished episode", "fewer than 10"):
        assert text in str(report)
    runs = report.to_dict()["methods"]["ppo"]["tasks"]["pong"]["runs"]
    assert [(run["score"], run["unfinished"]) for run in runs] == [(-21, True), (20, False)]


def test_a_game_or_a_method_that_stopped_early_on_every_seed(tmp_path):
    write_tree(tmp_path, SCORES)
    for seed in range(3):
        write_run(tmp_path / f"dqn/Pong/{seed}", [1] * 10, "ALE/Pong-v5")
    notes = make_report(tmp_path, last=10).notes
    assert sum("median Atari run" in note for note in notes) == 3
    assert "pong (100 steps for dqn, 200 for ppo)" in notes[-1]


def test_methods_with_no_task_in_common(tmp_path):
    report = make_report(write_tree(tmp_path, {"a/Pong": [1, 2], "b/Breakout": [1, 2]}))
    assert report.aggregates == {} and "share no task" in str(report)
    with pytest.raises(ValueError, match="no profiles"):
        report.plot("profiles")


class Pay(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, True, False, {}


def test_own_envs_logged_by_envkit_and_stable_baselines3(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    for method, monitor in (("ours", envkit.wrappers.Monitor), ("theirs", Monitor)):
        for seed, pay in enumerate((2.0, 4.0)):
            with monitor(Pay(pay), str(tmp_path / method / "pay" / str(seed) / "0")) as env:
                env.reset()
                env.step(0)
    raw = make_report(tmp_path, last=1)
    assert raw.aggregates == {} and raw.notes[0].endswith("no reference scores were given: pay.")
    assert "iqm" not in raw.to_dict()["methods"]["ours"]
    scaled = make_report(tmp_path, last=1, reference={"Pay": (1, 5)})
    assert [estimates["mean"][0] for estimates in scaled.aggregates.values()] == [0.5, 0.5]


REFERENCES = [
    b"task,low,high\nWalk-v1,-0.5,1234.5\n",
    b"game,random,human,source\nwalk,-0.5,1234.5,paper\nPong,0,1,\n",
    "Scores für 2024;;\r\n\r\nHigh;Env ID;Low\r\n1.234,5;Walk-v1;\u22120,5\r\n;;\r\n".encode("utf-16"),
]


@pytest.mark.parametrize("content", REFERENCES)
def test_reference_files_as_people_save_them(tmp_path, content):
    write_run(tmp_path / "runs/a", [617], "Walk-v1")
    (tmp_path / "scores.csv").write_bytes(content)
    assert make_report(tmp_path / "runs", reference=tmp_path / "scores.csv").aggregates["a"]["mean"][0] == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Walk,0,1\n", "column names task,low,high"),
        ("task,low,high\n", "line 1: no scores"),
        ("task,low,high\nWalk,0,n/a\n", "line 2: the high score of 'Walk' is 'n/a'"),
        ("task;low;high\nWalk;0;1,234\n", "line 2: .* may mean 1234 or 1.234"),
        ("task,low,high\nWalk,3,3\n", "line 2: .* low below high"),
        ("task,low,high\nWalk,0,1\nwalk,0,2\n", "line 3: 'walk' is given twice"),
        ("task,low,high\nWalk,0,1,5\n", "line 2: 4 cells"),
        pytest.param("x" * 1_000_001, "must be a CSV file", id="huge"),
    ],
)
def test_a_bad_reference_file_is_refused_before_any_log_is_read(tmp_path, content, message):
    (tmp_path / "scores.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        make_report(tmp_path / "nowhere", reference=tmp_path / "scores.csv")


def test_a_link_to_a_run_counts_once_and_one_to_another_disk_counts(tmp_path):
    root = write_tree(tmp_path / "runs", SCORES)
    shutil.move(root / "dqn", tmp_path / "disk")
    try:
        (root / "dqn").symlink_to(tmp_path / "disk")
        (root / "ppo/Pong/latest").symlink_to(root / "ppo/Pong/2")
    except OSError:
        pytest.skip("This account may not make links")
    assert list(runs_of(make_report(root)).values()) == [3] * 4


def test_a_folder_name_as_macos_stores_it_finds_its_reference(tmp_path):
    write_run(tmp_path / "a/Fore\u0302t/0", [3], None)
    assert make_report(tmp_path, reference={"For\u00eat": (1, 5)}).aggregates["a"]["mean"][0] == 0.5


def test_many_methods_are_in_natural_order_and_may_be_seeds(tmp_path):
    names = [f"ppo-{number}" for number in range(12)]
    report = make_report(write_tree(tmp_path, {f"{name}/Pong": [1] for name in names}), last=10)
    assert list(report.aggregates) == names
    assert "ppo-7 and 4 more each have a single seed" in report.notes[0] and "are seeds rather" in report.notes[1]
