"""From the caller's indices, masks, seeds and reset options to what each env gets."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.checks import whole_number
from envkit.outcomes.steppers import OPTIONS_BY_ROW
from envkit.vec.engine.commands import Command
from envkit.vec.gymnasium_api import Seeds
from envkit.vec.serialization import Packed, pack

Indices = int | Iterable[int] | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class Arguments:
    """Checks the arguments of `count` envs, which have `rows` in a batch."""

    def __init__(self, count: int, rows: int) -> None:
        self.count, self.rows = count, rows

    def indices(self, indices: Indices) -> Sequence[int]:
        if indices is None:
            return range(self.count)
        chosen = [indices] if isinstance(indices, Integral) else list(indices)  # type: ignore[arg-type]
        return [whole_number("An env index", index, 0, self.count - 1) for index in chosen]

    def seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.count
        seed = seed.tolist() if isinstance(seed, np.ndarray) else seed
        if not isinstance(seed, list | tuple | range):
            first = whole_number("seed", seed, 0)
            return list(range(first, first + self.count))
        return [None if entry is None else whole_number("seed", entry, 0) for entry in self._each("seeds", seed)]

    def masked(self, name: str, mask: Any) -> np.ndarray:
        """The envs that a mask of rows marks."""
        array = np.asarray(mask)
        if array.shape != (self.rows,):
            raise ValueError(f"{name} must have the shape ({self.rows},), but it has the shape {array.shape}.")
        if array.dtype != np.bool_:
            raise TypeError(f"{name} must be an array of bools, but its dtype is {array.dtype}.")
        array = array.reshape(self.count, -1)
        if self.rows > self.count and (partly := np.flatnonzero(array.any(1) != array.all(1))).size:
            raise ValueError(
                f"{name} marks only some of the agents of env {partly[0]}. They share one env, so mark all or none."
            )
        return array[:, 0].nonzero()[0]

    def reset(self, seed: Seeds, options: ResetOptions, defaults: Sequence[Packed], mode: AutoresetMode) -> Command:
        seeds, indices = self.seeds(seed), self.indices(None)
        given: Any = {OPTIONS_BY_ROW: options} if isinstance(options, list | tuple) else options
        masked = given is not None and "reset_mask" in given
        if masked:
            given = dict(given)
            indices = self.masked("options['reset_mask']", given.pop("reset_mask")).tolist()
            if not indices:
                raise ValueError("options['reset_mask'] must be True for at least one env.")
        if masked and not given:  # Gymnasium passes the empty dict on, but it must not hide an env's default options.
            own: dict[int, Packed] = {index: defaults[index] or ({},) for index in indices}
        elif isinstance(given, Mapping) and OPTIONS_BY_ROW in given:
            each = self._each("reset options", given[OPTIONS_BY_ROW])
            own = {index: None if each[index] is None else pack_options(each[index]) or ({},) for index in indices}
        else:
            own = dict.fromkeys(indices, None if given is None else pack((given,), "options", share=True))
        return Command("reset", indices, (mode,), {index: (seeds[index], own[index]) for index in indices})

    def _each(self, name: str, values: Any) -> Any:
        if len(values) == self.rows:  # One for each row. An env with several agents takes its first row's.
            return values[:: self.rows // self.count]
        if len(values) != self.count:
            raise ValueError(f"A list of {name} needs one for each of the {self.count} envs, but has {len(values)}.")
        return values


def pack_options(options: Any) -> Packed:
    """In a tuple, as snapshots store them."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"Reset options must be a dict or None, not {options!r:.80}.")
    if options and "reset_mask" in options:
        raise ValueError("'reset_mask' cannot be one env's reset option. Give reset() a dict that holds it.")
    return pack((dict(options),), "The reset options", share=True) if options else None
