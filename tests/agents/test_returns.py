import numpy as np
import pytest

from envkit.agents.collector import Transitions

REWARDS, VALUES, NEXT_VALUES = np.array([1.0, 2, 3]), np.array([4.0, 8, 2]), np.array([8.0, 20, 12])
NEVER, MIDDLE = np.zeros(3, bool), np.array([False, True, False])


def gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    return Transitions(None, None, rewards, None, terminated, truncated).gae(values, next_values, gamma, lam)


# With gamma 0.5 the one-step errors are 1, 4 and 7, or 1, -6 and 7 if the middle step terminates.
@pytest.mark.parametrize(
    ("terminated", "truncated", "advantages"),
    [
        (NEVER, NEVER, [2.4375, 5.75, 7]),
        (NEVER, MIDDLE, [2, 4, 7]),
        (MIDDLE, NEVER, [-0.5, -6, 7]),
        (MIDDLE, MIDDLE, [-0.5, -6, 7]),
    ],
)
def test_gae_by_hand(terminated, truncated, advantages):
    assert gae(REWARDS, VALUES, NEXT_VALUES, terminated, truncated, 0.5, 0.5).tolist() == advantages


@pytest.mark.parametrize(
    ("terminated", "truncated", "returns"),
    [
        (NEVER, NEVER, [4.25, 6.5, 9]),
        (NEVER, MIDDLE, [7, 12, 9]),
        (MIDDLE, NEVER, [2, 2, 9]),
        (~NEVER, NEVER, [1, 2, 3]),
    ],
)
def test_returns_by_hand(terminated, truncated, returns):
    at_cuts = np.where(truncated | [False, False, True], NEXT_VALUES, 0)
    assert gae(REWARDS, 0, at_cuts, terminated, truncated, 0.5, 1).tolist() == returns


def test_envs_do_not_mix_and_arguments_are_unchanged():
    arguments = [np.stack([row, row], axis=1) for row in (REWARDS, VALUES, NEXT_VALUES)]
    arguments += [np.stack([MIDDLE, NEVER], axis=1), np.stack([NEVER, MIDDLE], axis=1)]
    copies = [argument.copy() for argument in arguments]
    assert gae(*arguments, 0.5, 0.5).T.tolist() == [[-0.5, -6, 7], [2, 4, 7]]
    np.testing.assert_equal(arguments, copies)
