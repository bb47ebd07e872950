import json
import subprocess
import sys

import av
import gymnasium
import numpy as np
import pytest

import envkit
from envkit.cli import main


def envkit_command(words, **paths):
    try:
        return main([word.format(**paths) for word in words.split()])
    except SystemExit as stop:
        return stop.code


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    words = "train ppo CartPole-v1 --steps 200 --seed 3 --run-dir {run} --n-envs 2 --no-normalize --clip 0.3"
    env = ' --backend dummy --max-episode-steps 8 --env-kwargs {{"sutton_barto_reward":false}}'
    assert envkit_command(words + env, run=run_dir) == 0
    return run_dir


def test_flags_become_settings(run):
    stored = json.loads((run / "run.json").read_text())["settings"]
    assert [stored[name] for name in ("seed", "n_envs", "normalize", "clip")] == [3, 2, False, 0.3]
    assert stored["env_kwargs"] == {"sutton_barto_reward": False}


def test_eval_prints_json_and_records(run, tmp_path, capsys):
    words = "eval {run} --episodes 3 --json --video {tmp}/play.mp4 --save-episodes {tmp}/demos.npz"
    assert envkit_command(words, run=run, tmp=tmp_path) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["returns"], result["mean"], result["std"], result["checkpoint"]) == ([8, 8, 8], 8, 0, "best")
    np.testing.assert_equal(envkit.Trajectories.load(tmp_path / "demos.npz").raw_returns, result["returns"])
    with av.open(str(tmp_path / "play.mp4")) as video:
        assert len(list(video.decode())) >= 8


class ReportsSuccess(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest, info = self.env.step(action)
        return observation, *rest, {**info, "is_success": observation[0] > 0}


def test_eval_plays_the_episodes_of_evaluate_and_films_the_failures(run, tmp_path, capsys):
    wrappers = [f"{__name__}.ReportsSuccess"]
    with envkit.agents.make_envs(run, 2, wrappers=wrappers) as envs:
        expected = envkit.evaluate(envkit.agents.load_policy(run, envs), envs, 6, seed=4)
    words = f'eval {{run}} --wrappers ["{wrappers[0]}"] '
    assert (
        envkit_command(words + "--episodes 6 --seed 4 --json --video {tmp} --record failures", run=run, tmp=tmp_path)
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (tuple(result["seeds"]), result["success_rate"]) == (expected.seeds, expected.success_rate)
    assert [path is None for path in result["videos"]] == expected.successes.tolist()
    assert envkit_command(words + "--seeds " + " ".join(map(str, expected.seeds)), run=run) == 0
    assert f"over 6 episodes, success rate {expected.success_rate:.1%}" in capsys.readouterr().out


def test_resume_shows_progress(run, capsys):
    assert envkit_command("train ppo CartPole-v1 --steps 300 --run-dir {run} --resume --progress", run=run) == 0
    printed = capsys.readouterr()
    assert "Trained for 300 steps" in printed.out
    assert "300/300" in printed.err


def test_help_lists_an_algorithms_settings(capsys):
    assert envkit_command("train dqn --help") == 0
    assert "--no-dueling" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train ppo CartPole-v1 --steps 9 --run-dir {run}", "--resume"),
        ("train ppo CartPole-v1 --run-dir {tmp}", "--steps"),
        ("train ppo CartPole-v1 --steps 0 --run-dir {tmp}", "steps must be at least 1"),
        ("train ppo CartPole-v1 --resume --run-dir {tmp}", "holds no run"),
        ("train ppo CartPol-v1 --steps 9 --run-dir {tmp}", "CartPole"),
        ("train pop CartPole-v1 --steps 9 --run-dir {tmp}", "invalid choice"),
        ("train ppo CartPole-v1 --steps 9 --run-dir {tmp} --gamma 2", "gamma"),
        ("train ppo CartPole-v1 --steps 9 --run-dir {tmp} --device toaster", "toaster"),
        ("train ppo CartPole-v1 --steps 9 --run-dir {tmp} --env-kwargs g=3", "expected a JSON object"),
        ("train gail CartPole-v1 --steps 9 --run-dir {tmp}", "--demos"),
        ("train bc CartPole-v1 --steps 9 --run-dir {tmp} --demos {tmp}/none.npz", "none.npz"),
        ("eval {tmp}", "holds no run"),
        ("eval {run} --episodes 0", "--episodes"),
    ],
)
def test_a_mistake_gets_one_line(words, message, run, tmp_path, capsys):
    assert envkit_command(words, run=run, tmp=tmp_path) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["train", "eval"])
def test_without_torch_the_extra_is_named(command):
    script = (
        f"import sys; sys.modules['torch'] = None; from envkit.cli import main; sys.exit(main([{command!r}, '-h']))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert 'pip install ".[agents]"' in line
