from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.checks import real_number
from envkit.wrappers._leafwise import Leafwise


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

    def _convert_space(self, leaf: Space[Any]) -> Space[Any] | None:
        if not isinstance(leaf, spaces.Box) or not (bounded := _bounded(leaf)).any():
            return None
        low = np.where(bounded, self._min, leaf.low.astype(np.float64))
        high = np.where(bounded, self._max, leaf.high.astype(np.float64))
        return spaces.Box(low.astype(_dtype(leaf)), high.astype(_dtype(leaf)), dtype=_dtype(leaf))

    def _prepare(self, leaf: spaces.Box) -> tuple[Any, ...]:
        bounded = _bounded(leaf)
        low = leaf.low[bounded].astype(np.float64)
        return bounded, low, leaf.high[bounded] - low, _dtype(leaf)

    def _convert(self, value: Any, plan: tuple[Any, ...]) -> np.ndarray:
        bounded, low, width, dtype = plan
        result = np.array(value, np.float64)
        share = np.divide(result[bounded] - low, width, out=np.full_like(low, 0.5), where=width > 0)
        # This form gives both ends exactly.
        result[bounded] = np.clip((1 - share) * self._min + share * self._max, self._min, self._max)
        return result.astype(dtype, copy=False)


def _bounded(box: spaces.Box) -> np.ndarray:
    largest = np.maximum(np.abs(box.low, dtype=np.float64), np.abs(box.high, dtype=np.float64))
    # An integer Box stores an infinite bound as its dtype's extreme, and remembers it in these two masks.
    return np.asarray(box.bounded_below & box.bounded_above & (largest < np.finfo(np.float32).max))


def _dtype(box: spaces.Box) -> Any:
    return np.float64 if box.dtype == np.float64 else np.float32
