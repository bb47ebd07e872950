"""`--import` and `--wrappers` are stored with a run, so later commands rebuild its envs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import envkit
from envkit.agents import make_envs, train
from envkit.cli import main
from tests.agents.runs import PPO, assert_same_run

MODULE = """
import gymnasium

gymnasium.register("ShortPole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=7)


class Tiring(gymnasium.ActionWrapper):
    def __init__(self, env, every):
        super().__init__(env)
        self.every, self.steps = every, 0

    def action(self, action):
        self.steps += 1
        return action if self.steps % self.every else 0
"""
WRAPPERS = [{"type": "pole_parts.Tiring", "args": {"every": 3}}, {"type": "FrameStack", "args": {"k": 2}}]


def test_a_new_process_rebuilds_the_envs_from_a_module_in_the_working_folder(tmp_path, monkeypatch):
    def in_a_new_process(*commands):
        # -I keeps the working folder off the path, as the installed `envkit` command does.
        start = (
            f"import sys; sys.path.insert(0, {str(Path(envkit.__file__).parents[1])!r}); from envkit.cli import main"
        )
        script = f"{start}; sys.exit(any(map(main, {commands!r})))"
        result = subprocess.run([sys.executable, "-I", "-c", script], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "not bit-exact" not in result.stderr
        return result.stdout.splitlines()[-1]

    (tmp_path / "pole_parts.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in PPO.items()]
    flags += ["--import", "pole_parts", "--wrappers", json.dumps(WRAPPERS)]
    for name, steps in ("long", 800), ("short", 400):
        assert main(["train", "ppo", "ShortPole-v0", f"--steps={steps}", f"--run-dir={name}", *flags]) == 0
    resume = ["train", "ppo", "ShortPole-v0", "--steps=800", "--run-dir=short", "--resume", "--backend=subproc"]
    assert json.loads(in_a_new_process(resume, ["eval", "short", "--json"]))["lengths"] == [7] * 10
    assert_same_run(tmp_path / "long", tmp_path / "short")
    with make_envs("short") as envs:
        assert (envs.single_observation_space.shape, envs.get_attr("every")) == ((2, 4), (3,))


def test_other_wrappers_may_be_evaluated_but_not_resumed(tmp_path, capsys):
    train("ppo", "CartPole-v1", tmp_path, 100, **PPO, wrappers=[{"type": "FrameStack", "args": {"k": 2}}])
    assert main(["train", "ppo", "CartPole-v1", f"--run-dir={tmp_path}", "--resume", "--wrappers", "[]"]) == 1
    assert "cannot be resumed with wrappers=[]" in capsys.readouterr().err
    assert main(["eval", str(tmp_path), "--wrappers", "[]"]) == 1
    assert "shape (2, 4)" in capsys.readouterr().err


def test_minigrid_trains_through_its_own_wrappers(tmp_path, capsys):
    words = ["train", "ppo", "MiniGrid-Empty-5x5-v0", "--import=minigrid", "--steps=100", f"--run-dir={tmp_path}"]
    words += ["--n-envs=2", "--rollout-steps=50", "--backend=dummy", "--eval-episodes=1"]
    assert main(words) == 1
    assert "ImgObsWrapper" in capsys.readouterr().err
    assert main([*words, "--wrappers", '["minigrid.wrappers.ImgObsWrapper"]']) == 0
    assert main(["eval", str(tmp_path), "--episodes=1"]) == 0
    assert "over 1 episodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"wrappers": [envkit.wrappers.ClipReward]}, TypeError, "Name each wrapper"),
        ({"imports": "minigrid"}, TypeError, "must be a list"),
        ({"imports": [3]}, TypeError, "module names"),
        ({"imports": ["no_such_envs"]}, ModuleNotFoundError, "no_such_envs.*PYTHONPATH"),
    ],
)
def test_what_cannot_be_stored_or_imported_is_refused_first(settings, error, message, tmp_path):
    with pytest.raises(error, match=message):
        train("ppo", "CartPole-v1", tmp_path, 100, **settings)
    assert os.listdir(tmp_path) == []
