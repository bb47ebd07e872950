import json
import re
import uuid

import pytest

from envkit import load_results
from envkit.cli import main
from envkit.logs import plot_results
from envkit.reports import make_report
from tests.reports.test_scores import runs_of
from tests.reports.trees import write_run

UUIDS = [str(uuid.UUID(int=7**44 + i)) for i in range(4)]


def tree(root, folders, env_id="Pong-v4"):
    for folder in folders:
        write_run(root / folder, [1], env_id)
    return root


def write_log(path, score, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#{json.dumps({'t_start': 0, 'env_id': 'Toy-v0', **header})}\nr,l,t\n{score},10,1\n{score},10,2\n")


def scores(report):
    return {
        (m, t): task["score"] for m, each in report.to_dict()["methods"].items() for t, task in each["tasks"].items()
    }


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ([f"ppo/Pong/{size}/seed{seed}" for size in (32, 64) for seed in (0, 1)], {"32": 2, "64": 2}),
        ([f"ppo/Pong/seed{seed}/{size}" for size in (32, 64) for seed in (0, 1)], {"32": 2, "64": 2}),
        ([f"ppo/Pong/{n}0000000/seed{seed}" for n in (1, 2) for seed in (0, 1)], {"10000000": 2, "20000000": 2}),
        ([f"ppo/Pong/{size}/run{seed}" for size in (32, 64) for seed in (0, 1)], {"32": 2, "64": 2}),
        ([f"{m}/Pong/32/{seed}" for m in "ab" for seed in (0, 1)], {"a": 2, "b": 2}),
        ([f"{m}/Pong/{seed}/{m}_1" for m in "ab" for seed in (0, 1)], {"a": 2, "b": 2}),
        ([f"{m}/Pong/{seed}/2024-01-0{seed}" for m in "ab" for seed in (1, 2)], {"a": 2, "b": 2}),
        ([f"ppo/Pong-v4_{1 + i // 2}_{name}" for i, name in enumerate(UUIDS)], {"ppo": 4}),
    ],
)
def test_common_trees_need_no_layout(tmp_path, folders, expected):
    assert runs_of(make_report(tree(tmp_path, folders))) == {(method, "pong"): n for method, n in expected.items()}


@pytest.mark.parametrize("last", [("32", "64"), UUIDS[:2]])
def test_a_tree_with_two_readings_lists_patterns_that_settle_it(tmp_path, last):
    tree(tmp_path, [f"ppo/Pong/{first}/{second}" for first in "012" for second in last])
    with pytest.raises(ValueError, match="--layout") as caught:
        make_report(tmp_path)
    readings = [runs_of(make_report(tmp_path, layout=each)) for each in re.findall('"(.*?)"', str(caught.value))]
    assert [{method: n for (method, _), n in each.items()} for each in readings] == [
        {f"ppo/{name}": 2 for name in "012"},
        {f"ppo/{name}": 3 for name in last},
        {"ppo": 6},
    ]


@pytest.mark.parametrize(
    ("layout", "folders", "env_id", "expected"),
    [
        ("{task}/{method}/{seed}", ["maze/a/x", "maze/a/y", "walk/a/x"], None, {("a", "maze"): 2, ("a", "walk"): 1}),
        ("{method}/{task}/*", ["a/easy/0", "a/hard/0"], "M-v0", {("a", "easy"): 1, ("a", "hard"): 1}),
        ("{method}_{task}_{seed}", ["a_b_ms_pacman_0", "a_b_ms_pacman_1"], "MsPacman-v4", {("a_b", "ms_pacman"): 2}),
        ("{method}-{seed}/logs/", ["a-b-0/logs", "a-b-1/logs"], "M-v0", {("a-b", "M-v0"): 2}),
    ],
)
def test_a_stated_layout(tmp_path, layout, folders, env_id, expected):
    assert runs_of(make_report(tree(tmp_path, folders, env_id), layout=layout)) == expected


def test_a_layout_names_what_does_not_fit_and_holds_for_a_part_of_the_tree(tmp_path):
    tree(tmp_path, ["a/Pong/0", "a/Pong/1", "a/Pong/1/eval", "."])
    report = make_report(tmp_path, layout="{method}/{task}/{seed}")
    assert runs_of(report) == {("a", "pong"): 2} and "do not fit the layout" in report.notes[-1]
    assert runs_of(make_report(tmp_path / "a/Pong/0", layout="{method}/{task}/{seed}")) == {("a", "pong"): 1}
    for layout, cause in [("{method}/{game}", "takes {method}"), ("a/b", "takes"), ("x{method}/{seed}", "fits")]:
        with pytest.raises(ValueError, match=cause):
            make_report(tmp_path, layout=layout)


def test_both_commands_take_a_layout(tmp_path, capsys):
    tree(tmp_path, [f"Pong/{seed}/{size}" for size in (32, 64) for seed in (0, 1)])
    layout, picture = ["--layout", "{task}/{seed}/{method}"], tmp_path / "a.svg"
    assert main(["report", str(tmp_path), "--json", *layout]) == 0
    assert list(json.loads(capsys.readouterr().out)["methods"]) == ["32", "64"]
    assert main(["plot", str(tmp_path), "-o", str(picture)]) == 1
    assert main(["plot", str(tmp_path), "-o", str(picture), *layout]) == 0
    assert "64 (2 runs" in picture.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "other", ["ppo/0/eval.monitor.csv", "ppo/0/test_1.monitor.csv", "eval.monitor.csv", "ppo/0/eval/0.monitor.csv"]
)
def test_training_is_scored_and_evaluation_is_named(tmp_path, other):
    for seed in (0, 1):
        write_log(tmp_path / f"ppo/{seed}/monitor.csv", 10)
    write_log(tmp_path / other, -10)
    report = make_report(tmp_path, last=2)
    assert scores(report) == {("ppo", "Toy-v0"): 10} and report.notes[-1].startswith("Evaluation logs are left out")
    assert list(scores(make_report(tmp_path / other)).values()) == [-10]


def test_a_log_above_several_runs_is_a_question(tmp_path):
    with pytest.raises(ValueError, match=r'several folders below.*"{method}/{task}/{seed}"'):
        make_report(tree(tmp_path, [".", "a/Pong/0", "a/Pong/1"]))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("all.monitor.csv", "1.10000002,10,1\n3,10,1\n1.10000002,10,2\n3,10,2\n"),
        ("all.monitor.csv", "500,10,1\n" * 4),
        ("monitor.csv", "500,5,1\n" * 7),
    ],
    ids=["the same", "shaped", "shaped lives"],
)
def test_a_vector_monitors_log_beside_the_envs_own_counts_once(tmp_path, name, rows):
    write_log(tmp_path / "0.monitor.csv", 1.1)
    write_log(tmp_path / "1.monitor.csv", 3)
    (tmp_path / name).write_text(f"r,l,t\n{rows}")
    with pytest.warns(UserWarning, match=f"left out: .*{name}"):
        assert sorted(load_results(tmp_path)["r"]) == [1.1, 1.1, 3, 3]
    assert len(load_results(tmp_path / name)) == rows.count("\n")
    report = make_report(tmp_path)
    assert list(scores(report).values()) == [2.05] and "without a rank" in report.notes[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "t_start", "rows"),
    [
        ("monitor.csv", 0, "9,7,0.1\n9,8,0.2\n9,9,0.3\n9,9,0.4\n"),
        ("monitor.csv", 0, "9,7,1.1\n9,8,1.2\n9,9,1.3\n9,9,3.4\n"),
        ("monitor.csv", 50, "9,7,0.5\n9,8,1.5\n9,9,2.5\n9,9,3.5\n"),
        ("mine.monitor.csv", 50, "9,10,1\n9,10,2\n9,10,3\n"),
    ],
    ids=["before", "now and then", "after", "after, with the same time limit"],
)
def test_a_single_envs_log_beside_numbered_ones_is_loaded(tmp_path, name, t_start, rows):
    (tmp_path / "0.monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n1,10,1\n1,10,2\n1,10,3\n')
    (tmp_path / name).write_text(f'#{{"t_start": {t_start}}}\nr,l,t\n{rows}')
    assert sorted(load_results(tmp_path)["r"]) == [1] * 3 + [9] * rows.count("\n")
    assert list(scores(make_report(tmp_path)).values()) == [1 if name == "monitor.csv" else 5]


@pytest.mark.filterwarnings("error")
def test_other_logs_without_a_rank_are_loaded(tmp_path):
    write_log(tmp_path / "a/0.monitor.csv", 1)
    write_log(tmp_path / "a/eval.monitor.csv", 2)
    (tmp_path / "a/extra.monitor.csv").write_text("r,l,t\n3,7,3\n")
    assert sorted(load_results(tmp_path / "a")["r"]) == [1, 1, 2, 2, 3]
    write_log(tmp_path / "b/monitor.csv", 4)
    (tmp_path / "b/0.monitor.csv").touch()
    assert load_results(tmp_path / "b")["r"].tolist() == [4, 4]


@pytest.mark.parametrize("folders", [("0/logs", "1/logs", "0/eval"), ("0", "1", "eval_logs")])
def test_an_evaluation_folder_beside_training_is_no_method(tmp_path, folders):
    report = make_report(tree(tmp_path, [f"ppo/Pong/{folder}" for folder in folders]))
    assert runs_of(report) == {("ppo", "pong"): 2} and report.notes[-1].startswith("Evaluation logs are left out")


@pytest.mark.parametrize(
    ("header", "is_atari"),
    [
        ({"env_id": "Tennis-v1"}, False),
        ({"env_id": "Tennis-v0", "atari": False}, False),
        ({"env_id": None, "atari": False}, False),
        ({"env_id": "Tennis-v0"}, True),
        ({"env_id": None}, True),
        ({"env_id": "TennisNoFrameskip-v4", "atari": False}, True),
    ],
)
def test_only_atari_games_get_human_scores(tmp_path, header, is_atari):
    write_log(tmp_path / "a/Tennis/0/monitor.csv", 1, **header)
    assert bool(make_report(tmp_path).aggregates) == is_atari


def test_two_protocols_and_two_units_get_a_note_each(tmp_path):
    pong = {"env_id": "PongNoFrameskip-v4", "envkit_log_version": 1}
    write_log(tmp_path / "a/0/monitor.csv", 1, atari="deepmind", sticky=0.25, unit="steps", **pong)
    write_log(tmp_path / "b/0/monitor.csv", 1, atari="raw", sticky=0, unit="frames", **pong)
    notes = " ".join(make_report(tmp_path).notes)
    assert "deepmind and sticky actions 0.25 for a; raw for b" in notes and "b counts frames" in notes
    write_log(tmp_path / "c/0/monitor.csv", 1, env_id="PongNoFrameskip-v4")
    assert [plot_results(tmp_path / m).axes[0].get_xlabel() for m in "abc"] == ["Steps", "Frames", "Steps or frames"]
    assert make_report(tmp_path / "b").plot("curves").axes[0].get_xlabel() == "Frames"
