"""What must work with nothing but the core dependencies, on any Python, with or without ale-py."""

import subprocess
import sys

PROGRAM = """
import sys
from typing import TYPE_CHECKING

sys.modules["ale_py"] = sys.modules["cv2"] = None

import gymnasium
import numpy as np

import envkit

if TYPE_CHECKING:
    from somewhere import Config


class Walk(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, config: CONFIG = None):
        self.position = 0.0

    def reset(self, *, seed: CONFIG = None, options=None):
        super().reset(seed=seed)
        self.position = np.random.uniform(-1, 1)
        return np.float32([self.position]), {}

    def step(self, action):
        self.position += np.random.uniform(0, action)
        return np.float32([self.position]), 1.0, self.position > 3, False, {}


def policy(observations: CONFIG):
    return np.ones(len(observations), int)


with envkit.make_vec(Walk, 4, seed=0, workers=2) as envs, envkit.make_vec(Walk, 1, seed=0) as alone:
    assert (envs.backend, alone.backend) == ("subproc", "dummy")
    envs.reset()
    state, first = envkit.snapshot(envs), envs.step([1] * 4)[0]
    envkit.restore(envs, state)
    assert (envs.step([1] * 4)[0] == first).all() and len(set(first[:, 0])) == 4
    returns = [list(envkit.evaluate(policy, each, 8, seed=1).returns) for each in (envs, alone)]
    assert returns[0] == returns[1] and len(set(returns[0])) > 1

try:
    envkit.make_vec("Breakout")
except ImportError as error:
    print(error)
"""


def test_a_users_env_runs_and_an_atari_id_says_what_is_missing(tmp_path):
    """From Python 3.14 on, an annotation may name what only type checkers import."""
    program = PROGRAM.replace("CONFIG", "Config" if sys.version_info >= (3, 14) else "'Config'")
    (tmp_path / "main.py").write_text(program)
    result = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "ale-py" in result.stdout and "3.14" in result.stdout
