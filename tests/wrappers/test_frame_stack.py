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


DISCRETE_PARTS = spaces.Dict(
    eye=spaces.Box(0, 255, (2, 2), np.uint8),
    room=spaces.Discrete(3, start=2),
    dials=spaces.MultiDiscrete([2, 5], start=[-1, 3]),
    lamps=spaces.MultiBinary(3),
)


def test_discrete_parts_are_stacked_as_gymnasium_stacks_them():
    ours = FrameStack(Wander(DISCRETE_PARTS), 3)
    theirs = gymnasium.wrappers.FrameStackObservation(Wander(DISCRETE_PARTS), 3)
    assert ours.observation_space == theirs.observation_space
    assert data_equivalence(episode(ours, 1).observations, episode(theirs, 1).observations, exact=True)


def test_a_discrete_part_beside_joined_and_zero_padded_frames():
    env = FrameStack(Wander(DISCRETE_PARTS), 3, axis=-1, padding="zero")
    rooms = [0, 0] + [frame["room"] for frame in episode(Wander(DISCRETE_PARTS), 1).observations]
    for step, stack in enumerate(episode(env, 1).observations):
        assert stack["room"].tolist() == rooms[step : step + 3]
        assert stack["eye"].shape == (2, 6) and stack in env.observation_space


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
        (spaces.Text(2), {}, TypeError, "observation is Text"),
    ],
)
def test_refusals(space, arguments, error, message):
    with pytest.raises(error, match=message):
        FrameStack(Wander(space), **arguments)
