import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from envkit.preprocessing.stacking import FrameStacker
from envkit.testing.strategies import boxes

masks = st.lists(st.booleans(), min_size=3, max_size=3).map(np.array)


@given(
    boxes(),
    st.integers(1, 4),
    st.sampled_from([None, 0, -1]),
    st.sampled_from(["reset", "zero"]),
    st.lists(st.tuples(st.sampled_from(["push", "reset"]), st.just(...) | masks), min_size=3, max_size=8),
)
def test_each_row_of_a_batch_is_the_last_frames_of_its_own_episode(box, k, axis, padding, calls):
    box.seed(0)
    stacker = FrameStacker(box, k, axis, padding, n=3)
    histories = [[], [], []]

    def expected(history):
        return np.stack(history[-k:]) if axis is None else np.concatenate(history[-k:], axis)

    for name, rows in [("reset", ...), *calls]:
        frames = np.stack([box.sample() for _ in range(3)])
        getattr(stacker, name)(frames, rows)
        for row in range(3) if rows is ... else np.flatnonzero(rows):
            if name == "reset":
                histories[row] = [frames[row] * (padding == "reset")] * k
            histories[row].append(frames[row])
        stacks, stacker = stacker.stacked(), FrameStacker(box, k, axis, padding, n=3)
        stacker.load(stacks)
        histories[1].append(box.sample())
        stacker.push(histories[1][-1], 1)
        np.testing.assert_array_equal(stacker.stacked(rows=1), expected(histories[1]), strict=True)
        for stack, history in zip(stacker.stacked(), histories, strict=True):
            np.testing.assert_array_equal(stack, expected(history), strict=True)
            assert stack in stacker.space


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ([1], r"shape \(1,\)"),
        (1, r"shape \(\)"),
        ([300.7, 1], "uint8, cannot hold"),
        ([np.nan, 1], "uint8, cannot hold"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused_and_changes_nothing(frame, message):
    stacker = FrameStacker(spaces.Dict(eye=spaces.Box(0, 255, (2,), np.uint8)), 2)
    stacker.reset({"eye": [1, 2]})
    stacker.push({"eye": [3.0, 4.0]})
    with pytest.raises(ValueError, match=rf"observation\['eye'\].*{message}"):
        stacker.push({"eye": frame})
    assert stacker.stacked()["eye"].tolist() == [[1, 2], [3, 4]]
