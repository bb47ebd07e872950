import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from envkit.testing import Count, Wander
from envkit.testing.strategies import boxes, nested
from envkit.wrappers import FrameStack
from tests.wrappers.playing import episode, seeds


def test_frames_of_an_env_that_reuses_its_array():
    stacks = episode(FrameStack(Count(3, reuse=True), 3)).observations
    assert [stack.ravel().tolist() for stack in stacks] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


@given(nested(boxes(min_axes=0)), st.integers(1, 5), seeds)
def test_it_equals_gymnasiums_stack(space, k, seed):
    ours, theirs = FrameStack(Wander(space), k), gymnasium.wrappers.FrameStackObservation(Wander(space), k)
    assert ours.observation_space == theirs.observation_space
    for start in (seed, None):
        assert data_equivalence(episode(ours, start).observations, episode(theirs, start).observations, exact=True)


@given(boxes(min_axes=3), st.integers(1, 4), st.integers(-3, 2), seeds)
def test_zero_padded_frames_are_joined_along_the_axis(box, k, axis, seed):
    env = FrameStack(Wander(box), k, axis, padding="zero")
    frames = [np.zeros_like(box.low)] * (k - 1) + episode(Wander(box), seed).observations
    episode(env)
    for step, stack in enumerate(episode(env, seed).observations):
        np.testing.assert_array_equal(stack, np.concatenate(frames[step : step + k], axis), strict=True)
        assert stack in env.observation_space


def test_joined_bounds_follow_their_entries():
    box = spaces.Box(np.float32([1, 10]), np.float32([2, 20]))
    space = FrameStack(Wander(box), 2, axis=0).observation_space
    assert (space.low.tolist(), space.high.tolist()) == ([1, 10, 1, 10], [2, 20, 2, 20])


@pytest.mark.parametrize(
    ("space", "arguments", "error", "message"),
    [
        (None, {"k": -1}, ValueError, "k=-1"),
        (None, {"k": 2.0}, TypeError, "k must be an integer"),
        (None, {"k": 10**12}, ValueError, "too large.*GiB"),
        (None, {"axis": 1}, ValueError, r"axis.*\(3,\).*from -1 to 0"),
        (None, {"padding": "same"}, ValueError, "'reset', 'zero'"),
        (spaces.Box(0, 1, ()), {"axis": 0}, ValueError, "scalar"),
        (spaces.Dict(room=spaces.Discrete(2)), {}, TypeError, r"observation\['room'\].*OneHotObservation"),
    ],
)
def test_refusals(space, arguments, error, message):
    with pytest.raises(error, match=message):
        FrameStack(Wander(space), **arguments)
