from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.wrappers._leafwise import Conversion, Leafwise

_LONGEST = 10**8


class OneHotObservation(Leafwise):
    """Turns a Discrete into a one-hot float32 vector, and a MultiDiscrete into such vectors end to end.

    The space's `start` takes the first place. Other parts of a Dict or Tuple pass unchanged.
    """

    needs = "a Discrete or MultiDiscrete"

    def _conversion(self, leaf: Space[Any]) -> Conversion:
        if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            return None
        sizes = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).astype(np.int64)
        if (size := sum(sizes.tolist())) > _LONGEST:
            raise ValueError(f"A one-hot vector for {leaf} would have {size} entries, and the limit is {_LONGEST}.")
        return spaces.Box(0, 1, (size,), np.float32), partial(_one_hot, leaf, sizes)


def _one_hot(leaf: spaces.Discrete | spaces.MultiDiscrete, sizes: np.ndarray, value: Any) -> np.ndarray:
    given = np.ravel(value)
    places = given.astype(np.int64) - np.ravel(leaf.start).astype(np.int64)
    # A negative or too large place would light up another entry's part of the vector.
    if given.shape != sizes.shape or np.any((places < 0) | (places >= sizes) | (given != given.astype(np.int64))):
        raise ValueError(f"The env's observation {value!r} is not in its space, {leaf}.")
    vector = np.zeros(sizes.sum(), np.float32)
    vector[np.cumsum(sizes) - sizes + places] = 1
    return vector
