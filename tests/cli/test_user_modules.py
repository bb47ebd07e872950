"""`--import` and `--wrappers`, with a module in the working folder."""

import sys

import gymnasium
import pytest

import envkit
from envkit.cli import main

MODULE = """
import gymnasium

class Corridor(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return self.place, 1.0, self.place == 3, False, {}

class Hurry(gymnasium.wrappers.TimeLimit):
    def close(self):
        open(f"closed-{self._max_episode_steps}", "w").close()

gymnasium.register("Corridor-v0", "corridors:Corridor")
"""
HURRY = '[{"type": "corridors.Hurry", "args": {"max_episode_steps": 7}}]'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "corridors.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("corridors", None)
    gymnasium.registry.pop("Corridor-v0", None)


def test_they_reach_workers(tmp_path):
    words = "run Corridor-v0 --import corridors -n 1 --steps 6 --backend subproc --log-dir logs --wrappers"
    assert main([*words.split(), HURRY]) == 0
    assert envkit.load_results("logs")["r"].tolist() == [3, 3]
    assert (tmp_path / "closed-7").exists()


def test_show_lists_the_wrappers(capsys):
    assert main(["show", "corridors:Corridor-v0", "--wrappers", '["PreviousAction", "FrameStack"]']) == 0
    assert "MultiDiscrete([4 4 4 4])" in capsys.readouterr().out


def test_bench_gives_its_peers_the_same_wrappers(capsys):
    words = "bench Corridor-v0 --import corridors -n 1 --rounds 1 --turn-seconds 0.01 --wrappers"
    assert main([*words.split(), HURRY]) == 0
    printed = capsys.readouterr().out
    assert "Gymnasium SyncVectorEnv" in printed and "EnvPool" not in printed


@pytest.mark.parametrize(("name", "message"), [("corridor", "No module named"), ("corridors.py", "without .py")])
def test_a_module_that_does_not_import(name, message, capsys):
    assert main(["show", "CartPole-v1", "--import", name]) == 1
    assert message in capsys.readouterr().err


def test_wrappers_that_are_not_json(capsys):
    with pytest.raises(SystemExit):
        main(["show", "CartPole-v1", "--wrappers", "[FrameStack]"])
    assert "expected a JSON list" in capsys.readouterr().err
