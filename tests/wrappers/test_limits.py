"""Sizes that would run for ever or fill the memory, and switches that are not bools."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from envkit import wrappers
from envkit.testing import Wander, check_wrapper

PICTURES = spaces.Box(0, 255, (6, 6, 3), np.uint8)


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: wrappers.MaxAndSkip(Wander(), 10**12), 10**6),
        (lambda: wrappers.RandomStart(Wander(), 10**12), 10**6),
        (lambda: wrappers.OneHotObservation(Wander(spaces.MultiDiscrete([2**62] * 4))), 10**8),
        (lambda: check_wrapper(wrappers.Float32, examples=10**12), 10**6),
        (lambda: check_wrapper(wrappers.Float32, max_steps=10**12), 10**7),
    ],
)
def test_an_absurd_size_is_refused_with_the_limit(build, limit):
    with pytest.raises(ValueError, match=rf"\b{limit}\b"):
        build()


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (partial(wrappers.MaxAndSkip, Wander()), "pool"),
        (partial(wrappers.MaskObservation, Wander(), [0]), "drop"),
        (partial(wrappers.WarpFrame, Wander(PICTURES)), "grayscale"),
        (partial(wrappers.Normalize, Wander()), "reward"),
        (partial(wrappers.Normalize, Wander()), "obs"),
    ],
)
def test_a_switch_refuses_text(build, name):
    with pytest.raises(TypeError, match=f"{name} must be True"):
        build(**{name: "False"})
