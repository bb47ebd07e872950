from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.wrappers._leafwise import Leafwise

_LONGEST = 10**8


class OneHotObservation(Leafwise):
    """Turns a Discrete into a one-hot float32 vector, and a MultiDiscrete into such vectors end to end.

    The space's `start` takes the first place. Other parts of a Dict or Tuple pass unchanged.
    """

    needs = "a Discrete or MultiDiscrete"

    def _convert_space(self, leaf: Space[Any]) -> Space[Any] | None:
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            if (size := sum(_sizes(leaf).tolist())) > _LONGEST:
                raise ValueError(f"A one-hot vector for {leaf} would have {size} entries, and the limit is {_LONGEST}.")
            return spaces.Box(0, 1, (size,), np.float32)
        return None

    def _convert(self, value: Any, leaf: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
        sizes = _sizes(leaf)
        given = np.ravel(value)
        places = given.astype(np.int64) - np.ravel(leaf.start).astype(np.int64)
        # A negative or too large place would light up another entry's part of the vector.
        if given.shape != sizes.shape or np.any((places < 0) | (places >= sizes) | (given != given.astype(np.int64))):
            raise ValueError(f"The env's observation {value!r} is not in its space, {leaf}.")
        vector = np.zeros(sizes.sum(), np.float32)
        vector[np.cumsum(sizes) - sizes + places] = 1
        return vector


def _sizes(space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
