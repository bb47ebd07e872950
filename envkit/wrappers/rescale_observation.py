from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.checks import real_number
from envkit.wrappers._leafwise import Conversion, Leafwise


class RescaleObservation(Leafwise):
    """Maps each bounded entry of a Box linearly onto `[min_obs, max_obs]`.

    Unbounded entries keep their values and bounds; a bound as large as float32's largest counts as none.
    An entry whose bounds are equal gives the middle of the range, and a value beyond its declared bounds is
    clipped. float64 stays float64, and every other dtype becomes float32.
    """

    needs = "a Box with finite bounds (Normalize needs none)"

    def __init__(self, env: gymnasium.Env, min_obs: float = -1.0, max_obs: float = 1.0) -> None:
        self._min, self._max = real_number("min_obs", min_obs), real_number("max_obs", max_obs)
        if self._min >= self._max:
            raise ValueError(f"min_obs must be below max_obs, but min_obs={min_obs} and max_obs={max_obs} were given.")
        gymnasium.utils.RecordConstructorArgs.__init__(self, min_obs=self._min, max_obs=self._max)
        super().__init__(env)

    def _conversion(self, leaf: Space[Any]) -> Conversion:
        if not isinstance(leaf, spaces.Box) or not (bounded := _bounded(leaf)).any():
            return None
        dtype: Any = np.float64 if leaf.dtype == np.float64 else np.float32
        low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
        convert = partial(self._rescaled, bounded, low[bounded], high[bounded] - low[bounded], dtype)
        low[bounded], high[bounded] = self._min, self._max
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype), convert

    def _rescaled(self, bounded: np.ndarray, low: np.ndarray, width: np.ndarray, dtype: Any, value: Any) -> np.ndarray:
        result = np.array(value, np.float64)
        share = np.divide(result[bounded] - low, width, out=np.full_like(low, 0.5), where=width > 0)
        # This form gives both ends exactly.
        result[bounded] = np.clip((1 - share) * self._min + share * self._max, self._min, self._max)
        return result.astype(dtype, copy=False)


def _bounded(box: spaces.Box) -> np.ndarray:
    largest = np.maximum(np.abs(box.low, dtype=np.float64), np.abs(box.high, dtype=np.float64))
    # An integer Box stores an infinite bound as its dtype's extreme, and remembers it in these two masks.
    return np.asarray(box.bounded_below & box.bounded_above & (largest < np.finfo(np.float32).max))
