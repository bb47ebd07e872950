import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from envkit.testing import Count, Wander
from envkit.testing.strategies import boxes, elements
from envkit.wrappers import (
    ChannelsFirst,
    Float32,
    MaskObservation,
    OneHotObservation,
    RemoveTimeLimit,
    RescaleObservation,
    ScaleFrame,
    TimeLimit,
    TimeObservation,
)
from tests.wrappers.playing import episode, seeds


def with_element(space_strategy):
    return space_strategy.flatmap(lambda space: st.tuples(st.just(space), elements(space)))


def through(wrapper, space, value, *arguments):
    """What the wrapper makes of one value, which must lie in its space and leave the original alone."""
    env, original = wrapper(Wander(space), *arguments), repr(value)
    result = env.observation(value)
    assert result in env.observation_space
    assert repr(value) == original
    return result


def test_every_pixel_value_scales_as_in_gymnasiums_atari_preprocessing():
    pixels = np.arange(256, dtype=np.uint8)
    scaled = through(ScaleFrame, spaces.Box(0, 255, (256,), np.uint8), pixels)
    assert_array_equal(scaled, np.asarray(pixels, np.float32) / 255.0, strict=True)


@given(with_element(st.tuples(boxes([np.uint8]), boxes([bool]), boxes([np.float64])).map(spaces.Tuple)))
def test_scaling_touches_only_frames_and_loses_nothing(pair):
    pixels, bits, other = through(ScaleFrame, *pair)
    assert_array_equal(np.rint(pixels * 255), pair[1][0])
    assert_array_equal(bits, pair[1][1].astype(np.float32), strict=True)
    assert_array_equal(other, pair[1][2], strict=True)


@given(with_element(boxes(min_axes=3, max_axes=4)))
def test_each_channel_becomes_a_plane(pair):
    moved = through(ChannelsFirst, *pair)
    assert moved.flags.c_contiguous
    for channel in range(pair[1].shape[-1]):
        assert_array_equal(moved[..., channel, :, :], pair[1][..., channel], strict=True)


def test_a_matrix_is_an_image_only_when_it_is_the_whole_observation():
    matrix, image = spaces.Box(0, 1, (4, 5)), spaces.Box(0, 1, (4, 5, 3))
    assert through(ChannelsFirst, matrix, matrix.low).shape == (1, 4, 5)
    both = through(ChannelsFirst, spaces.Tuple([matrix, image]), (matrix.low, image.low))
    assert [part.shape for part in both] == [(4, 5), (3, 4, 5)]


def test_an_image_that_is_channels_first_already_warns():
    with pytest.warns(UserWarning, match="channels-first already"):
        ChannelsFirst(Wander(spaces.Box(0, 255, (4, 84, 84), np.uint8)))


discretes = st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-3, 3))
multis = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(lambda n: spaces.MultiDiscrete(n, start=n[::-1]))


@given(with_element(discretes | multis))
def test_one_hot_is_gymnasiums_flattening_in_float32(pair):
    assert_array_equal(through(OneHotObservation, *pair), spaces.flatten(*pair).astype(np.float32), strict=True)


@pytest.mark.parametrize("value", [[-1, 0], [2, 0], [0.5, 0], [0]])
def test_one_hot_refuses_an_observation_outside_its_space(value):
    with pytest.raises(ValueError, match="not in its space"):
        OneHotObservation(Wander(spaces.MultiDiscrete([2, 2]))).observation(np.array(value))


def test_one_hot_blackjack():
    total, card, ace = gymnasium.make("Blackjack-v1").reset(seed=0)[0]
    vectors = OneHotObservation(gymnasium.make("Blackjack-v1")).reset(seed=0)[0]
    assert [(len(v), v.argmax(), v.sum()) for v in vectors] == [(32, total, 1), (11, card, 1), (2, ace, 1)]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 3))
def test_time_rises_from_zero_to_one_in_every_episode(length, horizon, abandoned):
    env = TimeObservation(Count(length), horizon)
    episode(env, steps=abandoned)
    expected = np.float32([[step, min(step / horizon, 1)] for step in range(length + 1)])
    assert_array_equal(np.array(episode(env).observations), expected, strict=True)


@pytest.mark.parametrize(
    ("space", "time_at", "rest_at"),
    [
        (spaces.Dict(x=spaces.Discrete(9)), "time", "x"),
        (spaces.Tuple([spaces.Discrete(9)]), 1, 0),
        (spaces.Box(0, 255, (1,), np.uint8), "time", "obs"),
    ],
)
def test_where_time_goes_in_other_spaces(space, time_at, rest_at):
    env = TimeObservation(TimeLimit(Wander(space, length=99), 4))
    observation = episode(env, seed=0, steps=1).observations[1]
    assert observation in env.observation_space
    assert observation[time_at].tolist() == [0.25]
    plain = episode(Wander(space, length=99), seed=0, steps=1).observations[1]
    assert observation[rest_at] == (plain if rest_at == "obs" else plain[rest_at])


def test_the_horizon_survives_a_rebuild_without_the_limit():
    env = gymnasium.make(RemoveTimeLimit(TimeObservation(gymnasium.make("CartPole-v1"))).spec)
    assert episode(env, steps=1).observations[1][-1] == np.float32(1 / 500)


@given(with_element(boxes()), st.data())
def test_masking_hides_the_chosen_entries_and_no_others(pair, data):
    size = pair[1].shape[-1]
    indices = data.draw(st.lists(st.integers(-size, size - 1), max_size=size - 1))
    shown = [place for place in range(size) if place not in [index % size for index in indices]]
    masked = through(MaskObservation, *pair, indices)
    assert not masked[..., indices].any()
    assert_array_equal(masked[..., shown], pair[1][..., shown], strict=True)
    assert_array_equal(through(MaskObservation, *pair, indices, True), pair[1][..., shown], strict=True)


def test_cartpole_without_velocities_moves_as_cartpole_does():
    whole = np.array(episode(gymnasium.make("CartPole-v1"), seed=0).observations)
    masked = episode(MaskObservation(gymnasium.make("CartPole-v1"), [1, 3]), seed=0).observations
    assert_array_equal(masked, whole * [1, 0, 1, 0])


@given(with_element(boxes(min_axes=0)), st.floats(-5, 5), st.floats(0.5, 5))
def test_rescaling_maps_bounds_to_the_ends_and_is_linear_between(pair, low, width):
    box, value = pair
    for bound, end in [(box.low, low), (box.high, low + width)]:
        result = through(RescaleObservation, box, bound, low, low + width)
        assert (result == result.dtype.type(end)).all()
    share = (through(RescaleObservation, box, value, low, low + width) - low) / width
    assert_allclose(box.low + share * (box.high.astype(float) - box.low), value, atol=1e-3)


def test_rescaling_at_the_edges():
    huge = np.finfo(np.float32).max
    box = spaces.Box(np.float32([0, -np.inf, 0, -huge, 3]), np.float32([4, np.inf, np.inf, huge, 3]))
    assert through(RescaleObservation, box, np.float32([5, 7, 7, 7, 3])).tolist() == [1, 7, 7, 7, 0]


def test_rescaling_pixels_is_where_gymnasiums_wrapper_goes_wrong():
    box, pixels = spaces.Box(0, 255, (3,), np.uint8), np.uint8([0, 51, 255])
    assert_array_equal(through(RescaleObservation, box, pixels, 0, 1), np.float32([0, 0.2, 1]), strict=True)
    assert gymnasium.wrappers.RescaleObservation(Wander(box), 0, 1).observation(pixels).tolist() == [0, 0, 0]


@given(boxes((np.float64, np.float16, np.int64, bool)), seeds)
def test_float32_rounds_arrays_and_rewards_and_leaves_discrete_parts(box, seed):
    space = spaces.Tuple([box, spaces.MultiBinary(2), spaces.Discrete(3)])
    env = Float32(Wander(space))
    ours, plain = episode(env, seed), episode(Wander(space), seed)
    assert ours.rewards == plain.rewards
    assert {type(reward) for reward in ours.rewards} == {np.float32}
    for new, old in zip(ours.observations, plain.observations, strict=True):
        assert new in env.observation_space
        for part, dtype in enumerate([np.float32, np.float32, np.int64]):
            assert_array_equal(new[part], old[part].astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("wrapper", "space", "arguments", "error", "message"),
    [
        (ScaleFrame, None, (), TypeError, "needs a uint8"),
        (ChannelsFirst, None, (), TypeError, "needs an image"),
        (OneHotObservation, None, (), TypeError, "needs a Discrete"),
        (RescaleObservation, spaces.Box(-np.inf, np.inf), (), TypeError, "Normalize"),
        (RescaleObservation, None, (1, 1), ValueError, "min_obs must be below"),
        (TimeObservation, None, (), ValueError, "needs horizon="),
        (TimeObservation, None, (0,), ValueError, "horizon=0"),
        (TimeObservation, spaces.Dict(time=spaces.Discrete(2)), (5,), ValueError, "already has the key 'time'"),
        (MaskObservation, None, ([3],), ValueError, "indices must be from -3 to 2"),
        (MaskObservation, None, ([True, False, True],), TypeError, "indices must be an integer"),
        (MaskObservation, None, (1,), TypeError, "list of integers"),
        (MaskObservation, None, (range(3), True), ValueError, "nothing to observe"),
        (MaskObservation, spaces.Discrete(2), ([0],), TypeError, "needs a Box"),
    ],
)
def test_refusals(wrapper, space, arguments, error, message):
    with pytest.raises(error, match=message):
        wrapper(Wander(space), *arguments)
