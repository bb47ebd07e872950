import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import find, given
from hypothesis import strategies as st

from envkit.testing import Rewards, Wander
from envkit.testing.strategies import boxes, elements, nested
from tests.wrappers.playing import episode

UNUSUAL = [
    spaces.Box(-np.inf, np.inf, (2,)),
    spaces.Box(5000, np.inf, ()),
    spaces.Box(-np.inf, np.inf, (2,), np.int8),
    spaces.Box(0, 255, (8, 8), np.uint8),
    spaces.Box(0.1, 0.7, (2,), np.float16),
    spaces.Box(0, 1, (2,), bool),
    spaces.Discrete(3, start=-7),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Text(4),
    spaces.Sequence(spaces.Discrete(2)),
    spaces.Graph(spaces.Box(0, 1), spaces.Discrete(2)),
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.data())
def test_elements_lie_in_their_spaces(data):
    for space in [*UNUSUAL, data.draw(nested(boxes(min_axes=0)))]:
        assert data.draw(elements(space)) in space


def test_elements_reach_both_bounds_at_once():
    box = spaces.Box(0.1, 0.7, (2,))
    find(elements(box), lambda value: (value[0], value[1]) == (box.low[0], box.high[1]))


def test_wander_follows_its_seed_and_its_actions():
    def seen(seed, action):
        return episode(Wander(), seed, action, steps=1).observations[1].tolist()

    assert seen(0, 0) == seen(0, np.int64(0))
    assert seen(0, 1) != seen(0, 0) != seen(1, 0)


def test_wander_ends_in_every_way():
    played = [episode(Wander(length=3), seed) for seed in range(40)]
    assert {(one.terminated, one.truncated) for one in played} == {(True, False), (False, True), (True, True)}
    assert {len(one.rewards) for one in played} == {1, 2, 3}


def test_rewards_pays_its_script():
    played = episode(Rewards([2, -1.5], truncate=True))
    assert (played.rewards, played.terminated, played.truncated) == ([2, -1.5], False, True)
    with pytest.raises(ValueError, match="at least one"):
        Rewards([])
