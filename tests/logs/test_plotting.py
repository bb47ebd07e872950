import pickle

import numpy as np
import pytest

from envkit.logs import plot_results


def write_run(folder, returns, env_id="Toy-v0", length=10):
    folder.mkdir(parents=True)
    rows = "".join(f"{r},{length},{100 * (i + 1)}\n" for i, r in enumerate(returns))
    (folder / "0.monitor.csv").write_text(f'#{{"t_start": 0, "env_id": "{env_id}"}}\nr,l,t\n{rows}')
    return folder


def legend(figure):
    return [text.get_text().partition(",")[0] for text in figure.axes[0].get_legend().get_texts()]


@pytest.mark.parametrize(
    ("x", "label", "positions"),
    [("steps", "Steps", [10, 20, 30]), ("episodes", "Episodes", [1, 2, 3]), ("time", "Minutes", [5 / 3, 10 / 3, 5])],
)
def test_a_moving_average_against_each_axis(tmp_path, x, label, positions):
    (axes,) = plot_results(write_run(tmp_path / "a", [0, 4, 10]), x=x, window=2).axes
    (line,) = axes.lines
    assert line.get_xdata().tolist() == pytest.approx(positions)
    assert line.get_ydata().tolist() == [0, 2, 7]
    assert (axes.get_xlabel(), axes.get_title()) == (label, "Toy-v0")


@pytest.mark.parametrize(("band", "reach"), [("std", 2**0.5 * 3), ("sem", 3), ("range", 3)])
def test_mean_and_band_cover_only_what_every_seed_covers(tmp_path, band, reach):
    write_run(tmp_path / "seed0", [2] * 4)
    write_run(tmp_path / "seed1", [8] * 4, length=20)
    (axes,) = plot_results(tmp_path, band=band).axes
    mean = axes.lines[-1]
    assert (mean.get_xdata()[[0, -1]].tolist(), set(mean.get_ydata())) == ([20, 40], {5})
    assert np.unique(axes.collections[0].get_paths()[0].vertices[:, 1]) == pytest.approx([5 - reach, 5 + reach])


@pytest.mark.parametrize(
    ("runs", "group", "expected"),
    [
        (["dqn/0", "ppo/0", "ppo/1"], "seeds", ["dqn", "ppo (2 runs"]),
        (["a_s1/logs", "a_s2/logs", "b-seed=1/logs"], "seeds", ["a (2 runs", "b"]),
        (["batch-32", "batch-64", "lr-0.1", "steps100"], "seeds", ["batch-32", "batch-64", "lr-0.1", "steps100"]),
        (["ppo/0", "ppo/1"], "none", ["0", "1"]),
        (["x/a", "x/b"], "all", ["x (2 runs"]),
        (["_a", "_b"], "none", ["_a", "_b"]),
    ],
)
def test_which_runs_make_a_curve(tmp_path, runs, group, expected):
    for run in runs:
        write_run(tmp_path / run, [1, 2])
    assert legend(plot_results(tmp_path, group=group)) == expected


def test_a_curve_for_each_path_with_labels(tmp_path):
    for run in ("x/a", "x/b", "y/a"):
        write_run(tmp_path / run, [1, 2])
    paths = [tmp_path / "x", tmp_path / "y", tmp_path / "y/a"]
    assert legend(plot_results(paths, group="path", labels=["X", "Y"])) == ["X (2 runs", "Y"]
    with pytest.raises(ValueError, match=r"one label for each curve \(x, y\)"):
        plot_results(paths, group="path", labels=["X"])


def test_what_is_left_out_is_said(tmp_path):
    write_run(tmp_path / "0", [])
    with pytest.raises(ValueError, match="no finished episode"):
        plot_results(tmp_path)
    write_run(tmp_path / "1", [1, float("nan"), 1])
    write_run(tmp_path / "2", [3, 3, 3])
    write_run(tmp_path / "2" / "eval", [50, 50])
    with pytest.warns(UserWarning) as caught:
        figure = plot_results(tmp_path, window=3)
    for warning, text in zip(caught, ["Evaluation logs", "no finished episode", "1 returns are NaN"], strict=True):
        assert text in str(warning.message)
    assert set(figure.axes[0].lines[-1].get_ydata()) == {2}


def heights(figure):
    return {axes.get_title(): sorted({float(line.get_ydata()[-1]) for line in axes.lines}) for axes in figure.axes}


@pytest.mark.parametrize("group", ["seeds", "path", "all", "none"])
@pytest.mark.parametrize("folders", [("ppo/0", "ppo/1"), ("ppo/Pong/0", "ppo/Breakout/0")])
def test_different_envs_get_a_panel_each(tmp_path, folders, group):
    write_run(tmp_path / folders[0], [-21, -21], "ALE/Pong-v5")
    write_run(tmp_path / folders[1], [3, 3], "ALE/Breakout-v5")
    figure = plot_results(tmp_path, group=group)
    assert heights(figure) == {"ALE/Breakout-v5": [3], "ALE/Pong-v5": [-21]}
    assert len(figure.legends) == 1 and not any(axes.get_legend() for axes in figure.axes)


def test_different_envs_in_one_folder_get_a_panel_each(tmp_path):
    folder = write_run(tmp_path / "run", [-21, -21], "Pong-v0")
    (folder / "1.monitor.csv").write_text('#{"t_start": 0, "env_id": "Maze-v0"}\nr,l,t\n3,7,150\n3,7,250\n')
    figure = plot_results(folder, title="Both")
    assert heights(figure) == {"Maze-v0": [3], "Pong-v0": [-21]}
    assert figure.axes[0].lines[0].get_xdata().tolist() == [7, 14]
    assert figure.get_suptitle() == "Both"


def test_labels_name_the_methods_or_each_curve(tmp_path):
    paths = [write_run(tmp_path / env, [1, 2], f"{env}-v0") for env in ("Maze", "Walk")]
    for labels in (["mine"], ["first", "second"]):
        assert [text.get_text() for text in plot_results(paths, labels=labels).legends[0].get_texts()] == labels
    paths = [write_run(tmp_path / name, [score]) for name, score in (("a", 1), ("b", 3))]
    assert heights(plot_results(paths, labels=["same", "same"])) == {"Toy-v0": [1, 3]}


def test_the_legend_of_50_runs_stands_below_the_curves(tmp_path):
    for run in range(50):
        write_run(tmp_path / f"learning-rate-{run}", [0, run])
    figure = plot_results(tmp_path)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    box = figure.legends[0].get_window_extent()
    assert 0 <= box.y0 < box.y1 <= axes.bbox.y0 and 0 <= box.x0 < box.x1 <= figure.bbox.x1
    assert axes.bbox.width > 6 * figure.dpi and axes.bbox.height > 3 * figure.dpi
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 50


def test_a_notebook_gets_a_picture_without_pyplot(tmp_path):
    figure = plot_results(write_run(tmp_path / "a", [1, 2]))
    assert pickle.loads(pickle.dumps(figure))._repr_png_().startswith(b"\x89PNG")
