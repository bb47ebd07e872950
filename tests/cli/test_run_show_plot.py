import io
import os
import re
import sys

import gymnasium
import numpy as np
import pytest
from matplotlib.image import imread

from envkit import load_results
from envkit.cli import main
from envkit.cli.panels import draw_view

COUNT = "envkit-test/Count-v0"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec(COUNT, "envkit.testing.envs:Count")
    monkeypatch.setitem(gymnasium.registry, COUNT, spec)


@pytest.fixture
def envkit(capfd):
    def run(command):
        assert main(command.split()) == 0
        out, err = capfd.readouterr()
        assert err == ""
        return out

    return run


def test_run_reports_what_it_logs_and_a_seed_repeats_it(envkit):
    outputs = [envkit(f"run CartPole-v1 -n 3 --steps 400 --seed 1 --log-dir {name} --backend dummy") for name in "ab"]
    first, second = (load_results(name).sort_values(["source", "t"])["r"].tolist() for name in "ab")
    assert first == second and len(first) > 5
    assert "402 steps in" in outputs[0] and "steps/s" in outputs[0]
    assert f"{len(first)} finished" in outputs[0]
    assert float(re.search(r"Score +mean ([\d.]+)", outputs[0])[1]) == pytest.approx(np.mean(first), abs=0.01)


def test_run_passes_env_options_on(envkit):
    out = envkit(f'run {COUNT} -n 2 --steps 20 --env-kwargs {{"length":50}} --max-episode-steps 5 --backend dummy')
    assert "4 finished, mean length 5.0" in out


def test_run_plays_atari_in_workers_without_a_banner(envkit):
    assert "raise --steps" in envkit("run Breakout -n 2 --steps 10 --backend subproc --workers 1")


def test_the_progress_bar_needs_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert main(f"run {COUNT} -n 1 --steps 7 --backend dummy".split()) == 0
    assert "0/7" in sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        ("Breakout", ["deepmind", "(4, 84, 84)", "NOOP FIRE RIGHT LEFT", "frame skip 4", "108,000", "EpisodicLife"]),
        ("ALE/Pong-v5 --atari raw --max-episode-steps 9", ["frame skip 4", "sticky actions 0.25", "9 steps"]),
        ("Pendulum-v1 --max-episode-steps 300", ["300 steps", "Monitor", "PendulumEnv"]),
    ],
)
def test_show(envkit, command, facts):
    out = envkit(f"show {command}")
    assert [fact for fact in facts if fact not in out] == []


def test_show_draws_the_screen_in_colour_beside_grey_frames(envkit):
    envkit("show Breakout -o pictures/view.png")
    picture = imread("pictures/view.png")[..., :3]
    left, right = picture[:, : picture.shape[1] // 5], picture[:, picture.shape[1] // 3 :]
    assert (np.ptp(left, axis=2) > 0.3).mean() > 0.05
    assert np.ptp(right, axis=2).max() == 0 and (right == 0).mean() > 0.2


def test_a_renderer_that_fails_costs_only_the_screen(monkeypatch, capfd):
    def render(self):
        raise RuntimeError("no OpenGL\nmore")

    monkeypatch.setattr("gymnasium.envs.classic_control.CartPoleEnv.render", render)
    for command, status in (("show CartPole-v1 -o a.png", 0), ("run CartPole-v1 -n 1 --video a.mp4", 1)):
        assert main(command.split()) == status
        (line,) = capfd.readouterr().err.splitlines()
        assert line.endswith("RuntimeError: no OpenGL.")
    assert os.listdir() == ["a.png"]


def test_any_observation_can_be_drawn():
    spaces = gymnasium.spaces
    space = spaces.Dict(
        camera=spaces.Box(0, 255, (2, 8, 8, 3), np.uint8),
        grid=spaces.Box(0, 1, (5, 5, 2), bool),
        rest=spaces.Tuple([spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (4,)), spaces.Text(5)]),
        seed=0,
    )
    observation = space.sample()
    figure = draw_view("$_$", None, space, observation)
    figure.savefig(io.BytesIO())
    assert len(figure.axes) == 7
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array(), observation["camera"][1])
    np.testing.assert_array_equal(figure.axes[3].images[0].get_array(), observation["grid"][..., 1])
    assert [bar.get_height() for bar in figure.axes[5].patches] == observation["rest"][1].tolist()


def test_plot(envkit):
    for seed in (0, 1):
        envkit(f"run CartPole-v1 -n 2 --steps 300 --seed {seed} --log-dir runs/{seed} --backend dummy")
    assert envkit("plot runs -x episodes --labels $random_$ -o curves.svg") == "Wrote curves.svg\n"
    with open("curves.svg", encoding="utf-8") as file:
        assert "(2 runs, mean" in file.read()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run Brekout", "Breakout"),
        ("run CartPole-v1 -n 0", "-n must be at least 1"),
        ("run CartPole-v1 --steps 0", "--steps must be at least 1"),
        ("run CartPole-v1 --backend threads", "subproc"),
        ("run CartPole-v1 --video a.avi", ".mp4 or .webm"),
        ("run CartPole-v1 -n 2 --video a.mp4 --video-env 2", "--video-env must be from 0 to 1"),
        ("run CartPole-v1 --video-env 1", "Add --video"),
        ("run CartPole-v1 -n 1 --log-dir file/logs", "file"),
        ("run CartPole-v1 -n 1 --video file/a.mp4", "a.mp4"),
        ("show Breakout --atari deep", "deepmind"),
        ("show CartPole-v1 -o view.txt", ".png"),
        ('show FrozenLake-v1 --env-kwargs {"map_name":"9x9"}', "KeyError: '9x9'"),
        ("plot ~nobody-of-that-name/logs", "nobody-of-that-name"),
        ("plot nowhere", "nowhere"),
        ("plot .", "no Monitor logs"),
        ("plot file", "file, line 1"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, capfd, command, cause):
    (tmp_path / "file").write_text("not a log\n")
    assert main(command.split()) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", ["run", "show"])
def test_a_module_that_fails_to_load_is_one_line(tmp_path, monkeypatch, capfd, command):
    (tmp_path / "faulty_envs.py").write_text("1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main([command, "faulty_envs:Maze-v0"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "faulty_envs:Maze-v0" in line and "division by zero" in line


def test_a_window_longer_than_any_run(envkit, tmp_path):
    (tmp_path / "0.monitor.csv").write_text("r,l,t\n1,2,3\n")
    assert envkit(f"plot . --window {10**30}") == "Wrote curves.png\n"
