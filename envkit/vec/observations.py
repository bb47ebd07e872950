"""The batch of observations: shards write checked rows, and the caller reads them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.spaces import assemble, cast, is_array, named_leaves, numbers, split
from envkit.vec.serialization import Packed, pack, unpack_copy

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
_NAME = "The observation"


class Observations:
    """One shared array for each array leaf of the space. Other leaves, such as Text, are packed and sent.

    Attributes:
        arrays: The array leaves, each with a row for every env.
        objects: Each row's other leaves.
        flat: The only array, if the space is not nested.
    """

    def __init__(self, space: spaces.Space[Any], n: int, allocate: Allocate) -> None:
        self._space, self._n = space, n
        self._leaves = [(name, leaf, is_array(leaf)) for name, leaf in named_leaves(space, _NAME)]
        self.arrays = [allocate((n, *leaf.shape), leaf.dtype) for _, leaf, array in self._leaves if array]
        self.objects: dict[int, list[Packed]] = {}
        self.flat = self.arrays[0] if is_array(space) else None
        self._form = None if self.flat is None else (space.shape, space.dtype)
        self._integers = range(0)
        if isinstance(space, spaces.Discrete):
            self._integers = range(int(space.start), int(space.start) + int(space.n))

    def write(self, row: int, value: Any) -> None:
        """Store one observation. Raises ValueError if it has another shape, or the space's dtype would change it."""
        kind = type(value)
        if (kind is np.ndarray and (value.shape, value.dtype) == self._form) or (
            kind is int and value in self._integers
        ):
            self.arrays[0][row] = value
            return
        position, objects = 0, []
        parts = split(self._space, value, _NAME) if self.flat is None else (value,)
        for (name, leaf, array), part in zip(self._leaves, parts, strict=True):
            if not array:
                objects.append(pack(part, name))
                continue
            if not (type(part) is np.ndarray and part.shape == leaf.shape and part.dtype == leaf.dtype):
                part = cast(numbers(part, leaf.shape, name), leaf.dtype, name)
            self.arrays[position][row] = part
            position += 1
        if objects:
            self.objects[row] = objects

    def has(self, row: int) -> bool:
        """False before the first reset, if the space has no blank value."""
        return len(self.arrays) == len(self._leaves) or row in self.objects

    def row(self, row: int) -> Any:
        """A copy of one observation. That of an ordinary Discrete is an int, as envs return it."""
        if self.flat is not None:
            return self.flat.item(row) if self._integers and self.flat.dtype == np.int64 else self.flat[row].copy()
        return self._join([array[row].copy() for array in self.arrays], map(unpack_copy, self.objects.get(row, ())))

    def batch(self, copy: bool) -> Any:
        """Every row, as a copy or as views."""
        if self.flat is not None:
            return self.flat.copy() if copy else self.flat.view()
        return self.nest([array.copy() if copy else array.view() for array in self.arrays])

    def take(self, rows: Sequence[int]) -> Any:
        """A copy of some rows, as a batch."""
        return self.nest([array.take(rows, axis=0) for array in self.arrays], rows)

    def nest(self, arrays: list[np.ndarray], rows: Sequence[int] | None = None) -> Any:
        """A batch with these array leaves, and with the other leaves of `rows`, by default of all."""
        if self.flat is not None:
            return arrays[0]
        others = [self.objects[row] for row in (range(self._n) if rows is None else rows)] if self.objects else []
        return self._join(arrays, (tuple(map(unpack_copy, column)) for column in zip(*others, strict=True)))

    def _join(self, arrays: Iterable[Any], others: Iterable[Any]) -> Any:
        sources = iter(others), iter(arrays)
        return assemble(self._space, (next(sources[array]) for _, _, array in self._leaves))
