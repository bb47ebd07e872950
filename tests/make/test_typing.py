"""What a type checker, and so an editor, knows about the factories."""

import re
import subprocess
import sys
from pathlib import Path

import envkit

PROGRAM = """
from pathlib import Path

import gymnasium
import numpy as np

import envkit
from envkit.wrappers import FrameStack

class Maze(gymnasium.Env[np.ndarray, int]): ...

env = envkit.make_env(Maze, seed=0, env_kwargs=lambda rank: {"size": rank}, debug=True)
envs = envkit.make_vec(["Pong", "Breakout"], 8, log_dir=Path("logs"), wrappers=[FrameStack, {"ClipReward": {}}])
workers: int = envs.workers
envkit.make_vec("Hopper-v5", normalize={"reward": False}, info_keywords=["x"]).save("statistics.npz")
envkit.make_pool("Pong", 8, 4, ordered=True, timeout=5).async_reset()

envkit.make_env(Maze, max_episode_steps="9")  # wrong
envkit.make_vec(Maze, num_envs=8)  # wrong
envkit.make_vec(Maze, monitor="no")  # wrong
envkit.make_vec(Maze).save("statistics.npz")  # wrong
envkit.make_pool(Maze, 8, 4, workers="all")  # wrong
envkit.make_pool(Maze, 8, 4, normalize=True)  # wrong
"""
# Only what the signatures need is read: following imports into torch and the like would take a minute.
SETTINGS = """
[mypy]
follow_imports = skip
ignore_missing_imports = True
[mypy-envkit.*,gymnasium,gymnasium.core,gymnasium.vector,gymnasium.vector.vector_env,gymnasium.envs.registration]
follow_imports = silent
"""


def test_a_users_program_has_just_the_mistakes_that_it_was_given(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    monkeypatch.setenv("MYPYPATH", str(Path(envkit.__file__).parents[1]))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    result = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"^program.py:(\d+): error", result.stdout, re.MULTILINE)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, result.stdout + result.stderr
