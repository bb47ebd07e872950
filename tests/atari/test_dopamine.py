"""`dopamine` against the installed dopamine-rl's own preprocessing: pip install --no-deps dopamine-rl."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from envkit import AtariConfig
from tests.atari.references import Twins, random_actions


@pytest.fixture(scope="module")
def dopamine():
    """Dopamine's `atari_lib`, with stand-ins for the imports that only its networks and other pipelines use."""
    package = find_spec("dopamine")
    if package is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("pip install --no-deps dopamine-rl")
    absent = {name: mock.MagicMock() for name in ("absl", "baselines", "baselines.common", "gym", "tensorflow")}
    absent["tensorflow"].keras.Model = object
    absent["gin"] = SimpleNamespace(configurable=lambda function=None, **_: function or (lambda function: function))
    with pytest.MonkeyPatch.context() as patch:
        for name, module in absent.items():
            patch.setitem(sys.modules, name, module)
        return runpy.run_path(str(Path(package.origin).parent / "discrete_domains" / "atari_lib.py"))


def play(theirs, ours, steps):
    """Hold the two equal, stacking Dopamine's frames as its agents do. Returns the number of games that ended."""
    theirs.environment.reset(seed=0)  # Dopamine's own reset takes no seed.
    ours.reset(seed=0)
    assert ours.action_space == theirs.action_space
    games, ended = -1, True
    for action in random_actions(ours, steps):
        if ended:
            games += 1
            stack = np.dstack([np.zeros((84, 84, 3), np.uint8), theirs.reset()])
            np.testing.assert_array_equal(ours.reset()[0], stack.transpose(2, 0, 1), strict=True)
        frame, their_reward, ended, their_info = theirs.step(action)
        observation, reward, terminated, truncated, info = ours.step(action)
        info.pop("episode", None)
        assert (reward, terminated or truncated, info) == (their_reward, ended, their_info)
        stack = np.dstack([stack[..., 1:], frame])
        # Dopamine says to ignore the frame of a step that the game's end cut short.
        frames = 3 if ended and info["episode_frame_number"] % 4 else 4
        np.testing.assert_array_equal(observation[:frames], stack.transpose(2, 0, 1)[:frames])
    return games


@pytest.mark.parametrize(("game", "steps"), [("Breakout", 300), ("Qbert", 450)])
def test_each_frame_equals_dopamines(dopamine, game, steps):
    assert play(dopamine["create_atari_environment"](game), Twins(game, "dopamine"), steps) >= 1


def test_the_atari_100k_set_up_has_no_sticky_actions(dopamine):
    theirs = dopamine["create_atari_environment"]("Breakout", sticky_actions=False)
    play(theirs, Twins("Breakout", AtariConfig.preset("dopamine", repeat_action_probability=0)), 60)
