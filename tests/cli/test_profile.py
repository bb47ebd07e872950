"""The profiler's arithmetic, on a clock that only the layers move."""

import gymnasium
import pytest

from envkit.cli import main, profile
from envkit.testing import Count

NOW = [0.0]


class Slow(Count):
    def step(self, action):
        NOW[0] += 10e-6
        return super().step(action)

    def reset(self, **kwargs):
        NOW[0] += 40e-6
        return super().reset(**kwargs)


class Twice(gymnasium.Wrapper):
    def step(self, action):
        NOW[0] += 60e-6
        self.env.step(action)
        return self.env.step(action)


def test_each_layer_gets_its_own_time(monkeypatch, capsys):
    monkeypatch.setattr(profile, "perf_counter", lambda: NOW[0])
    spec = gymnasium.envs.registration.EnvSpec("Slow-v0", Slow, kwargs={"length": 4}, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Slow-v0", spec)
    assert main(["profile", "Slow-v0", "--steps", "10", "--wrappers", f'["{__name__}.Twice"]']) == 0
    title, _, *rows = capsys.readouterr().out.splitlines()
    assert title.startswith("Slow-v0: 10 random steps and 5 resets")
    assert [row.split() for row in rows] == [
        ["Twice", "60.0", "0.0", "60.0%"],
        ["Monitor", "0.0", "0.0", "0.0%"],
        ["OrderEnforcing", "0.0", "0.0", "0.0%"],
        ["Slow", "20.0", "20.0", "40.0%"],
        ["Total", "80.0", "20.0", "100.0%"],
    ]


def test_an_atari_game(capsys):
    assert main(["profile", "Pong", "--seconds", "0.05"]) == 0
    assert "FusedFrames + AtariEnv" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--steps", "--seconds"])
def test_nothing_to_time(flag, capsys):
    assert main(["profile", "CartPole-v1", flag, "0"]) == 1
    assert flag in capsys.readouterr().err
