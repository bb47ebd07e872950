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
_ARRAYS = frozenset({np.ndarray, *np.sctypeDict.values()})


class _Leaf:
    """A part of the space, with a row for every env if it is an array."""

    def __init__(self, name: str, space: Any, n: int, allocate: Allocate) -> None:
        self._name, self._shape, self._dtype = name, space.shape, space.dtype
        self.array = allocate((n, *space.shape), space.dtype) if is_array(space) else None
        first, count = (int(space.start), int(space.n)) if isinstance(space, spaces.Discrete) else (0, 0)
        self._integers = range(first, first + count)

    def write(self, row: int, value: Any) -> Packed:
        """Store an array's value. Any other is returned, packed."""
        if self.array is None:
            return pack(value, self._name)
        if type(value) in _ARRAYS:
            fits = value.shape == self._shape and value.dtype == self._dtype
        else:
            fits = type(value) is int and value in self._integers
        self.array[row] = value if fits else cast(numbers(value, self._shape, self._name), self._dtype, self._name)
        return None


class Observations:
    """One shared array for each array leaf of the space. Other leaves, such as Text, are packed and sent.

    Attributes:
        arrays: The array leaves, each with a row for every env.
        objects: Each row's other leaves.
        flat: The only array, if the space is not nested.
    """

    def __init__(self, space: spaces.Space[Any], n: int, allocate: Allocate) -> None:
        self._space, self._n = space, n
        self._leaves = [_Leaf(name, leaf, n, allocate) for name, leaf in named_leaves(space, _NAME)]
        self.arrays = [leaf.array for leaf in self._leaves if leaf.array is not None]
        self.objects: dict[int, list[Packed]] = {}
        self.flat = self.arrays[0] if is_array(space) else None
        self._is_int = isinstance(space, spaces.Discrete) and space.dtype == np.int64

    def write(self, row: int, value: Any) -> None:
        """Store one observation. Raises ValueError if it has another shape, or the space's dtype would change it."""
        if self.flat is not None:
            self._leaves[0].write(row, value)
            return
        parts = split(self._space, value, _NAME)
        packed = [leaf.write(row, part) for leaf, part in zip(self._leaves, parts)]  # noqa: B905 (it costs time)
        if len(self.arrays) < len(packed):
            self.objects[row] = [part for leaf, part in zip(self._leaves, packed, strict=True) if leaf.array is None]

    def has(self, row: int) -> bool:
        """False before the first reset, if the space has no blank value."""
        return len(self.arrays) == len(self._leaves) or row in self.objects

    def row(self, row: int) -> Any:
        """A copy of one observation. That of an ordinary Discrete is an int, as envs return it."""
        if self.flat is not None:
            return self.flat.item(row) if self._is_int else self.flat[row].copy()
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
        if len(self.arrays) == len(self._leaves):
            return assemble(self._space, arrays)
        sources = iter(arrays), iter(others)
        return assemble(self._space, (next(sources[leaf.array is None]) for leaf in self._leaves))
