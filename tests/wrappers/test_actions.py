import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from envkit.testing import ContractError, Wander, check_wrapper
from envkit.testing.strategies import boxes, elements
from envkit.wrappers import ClipAction, Float32, RescaleAction
from tests.wrappers.playing import Listen

float_boxes = boxes((np.float32, np.float64))


def received(wrapper, space, action, *arguments):
    inner = Listen(Wander(action_space=space))
    env = wrapper(inner, *arguments)
    env.reset()
    env.step(action)
    return inner.heard[0]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@given(float_boxes, st.sampled_from([(-1.0, 1.0), (0.0, 1.0), (-0.3, 0.7)]), st.data())
def test_rescaled_actions_are_gymnasiums_but_never_leave_the_bounds(box, ends, data):
    ours = RescaleAction(Wander(action_space=box), *ends)
    theirs = gymnasium.wrappers.RescaleAction(Wander(action_space=box), *ends)
    assert ours.action_space == theirs.action_space
    action = data.draw(elements(ours.action_space))
    expected = np.clip(theirs.action(action), box.low, box.high)
    assert_array_equal(received(RescaleAction, box, action, *ends), expected, strict=True)
    assert_allclose(ours.action(ours.action_space.low), box.low, atol=1e-4)
    assert_array_equal(ours.action(ours.action_space.high + 9), box.high)


def test_gymnasiums_rescaled_actions_do_leave_the_bounds():
    def env():
        return Wander(action_space=spaces.Box(0.1, 0.3))

    with pytest.raises(ContractError, match="'actions'"):
        check_wrapper(lambda env: gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)), env)
    check_wrapper(RescaleAction, env, examples=3)


@given(float_boxes, st.data())
def test_clipping_moves_only_what_is_outside_and_only_to_the_nearer_bound(box, data):
    action = data.draw(elements(spaces.Box(-99, 99, box.shape, box.dtype)))
    expected = np.where(action < box.low, box.low, np.where(action > box.high, box.high, action))
    assert_array_equal(received(ClipAction, box, action), expected, strict=True)


@given(boxes([np.float64]), st.data())
def test_float32_actions_reach_the_env_in_its_own_space(box, data):
    space = spaces.Dict(push=box, gear=spaces.Discrete(3))
    offered = Float32(Wander(action_space=space)).action_space
    assert offered["push"].dtype == np.float32
    assert_allclose([offered["push"].low, offered["push"].high], [box.low, box.high], rtol=1e-6)
    action = data.draw(elements(offered))
    heard = received(Float32, space, action)
    assert heard in space
    assert heard["gear"] == action["gear"]
    assert_array_equal(heard["push"], action["push"].astype(np.float64), strict=True)


def test_float32_keeps_unbounded_actions_unbounded():
    space = Float32(Wander(action_space=spaces.Box(-np.inf, np.inf, (2,), np.float64))).action_space
    assert space == spaces.Box(-np.inf, np.inf, (2,), np.float32)


@pytest.mark.parametrize(
    ("space", "arguments", "error", "message"),
    [
        (spaces.Discrete(2), (), TypeError, "float Box"),
        (spaces.Box(0, 9, (1,), np.int64), (), TypeError, "float Box"),
        (spaces.Box(0, np.inf), (), TypeError, "finite bounds"),
        (spaces.Box(1, 1), (), ValueError, "bounds to differ"),
        (spaces.Box(0, 1), (1, -1), ValueError, "min_action must be below"),
    ],
)
def test_refusals(space, arguments, error, message):
    with pytest.raises(error, match=message):
        RescaleAction(Wander(action_space=space), *arguments)


def test_an_action_of_the_wrong_shape_is_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        received(RescaleAction, spaces.Box(0, 1, (3,)), np.float32([0]))
