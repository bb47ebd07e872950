from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.checks import switch, whole_number
from envkit.wrappers._base import Wrapper


class MaskObservation(Wrapper, gymnasium.ObservationWrapper):
    """Sets the chosen entries to 0, or leaves them out. CartPole's velocities are `indices=[1, 3]`.

    Args:
        env: An env that observes a Box.
        indices: Places along the last axis to hide. Negative ones count from the end.
        drop: Remove the entries. Otherwise the shape stays, and the bounds of hidden entries widen to include 0.
    """

    def __init__(self, env: gymnasium.Env, indices: Iterable[int], drop: bool = False) -> None:
        space = env.observation_space
        if not isinstance(space, spaces.Box) or not space.shape:
            raise TypeError(
                f"MaskObservation needs a Box with at least one axis, but the observation space is {space}. "
                "For the keys of a Dict, use gymnasium.wrappers.FilterObservation."
            )
        if not isinstance(indices, Iterable):
            raise TypeError(f"indices must be a list of integers, not {indices!r}.")
        size, drop = space.shape[-1], switch("drop", drop)
        places = [whole_number("indices", index, -size, size - 1) for index in indices]
        super().__init__(env, indices=places, drop=drop)
        self._hidden = np.zeros(size, bool)
        self._hidden[places] = True
        self._drop = drop
        if drop and self._hidden.all():
            raise ValueError(f"indices={places} with drop=True would leave nothing to observe.")

        low, high = self.observation(space.low), self.observation(space.high)
        if not drop:  # Equal bounds would be tighter, but code that divides by a range fails on them.
            low, high = np.minimum(low, space.low), np.maximum(high, space.high)
        self.observation_space = spaces.Box(low, high, dtype=low.dtype.type)

    def observation(self, observation: Any) -> np.ndarray:
        if self._drop:
            return np.compress(~self._hidden, observation, axis=-1)
        masked = np.array(observation)
        masked[..., self._hidden] = 0
        return masked
